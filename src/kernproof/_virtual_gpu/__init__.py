"""A GPU that is not here, as a launcher and a compiler see it. Importing this does not import Triton."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch

from kernproof._virtual_gpu import cuda, tensors
from kernproof._virtual_gpu.models import MODELS

chosen: ContextVar[str | None] = ContextVar("chosen_gpu", default=None)


@contextmanager
def plugged_in() -> Iterator[None]:
    """torch shows a GPU to the code that runs meanwhile, once Triton is imported. Its tensors are in host memory."""
    with cuda.visible(), tensors.Tracker(shows_cuda=True):
        yield


@contextmanager
def choosing(name: str | None) -> Iterator[None]:
    """Which GPU it is. Without a name it is an H100."""
    with ExitStack() as stack:
        if name:
            from kernproof.kernels.triton.gpus import TARGETS, assuming

            stack.enter_context(assuming(TARGETS[MODELS[name].target]))
            stack.callback(chosen.reset, chosen.set(name))
        yield


@contextmanager
def calling(shows_cuda: bool) -> Iterator[None]:
    """Around a call whose tensors were `put` on the device. Without `shows_cuda` they are only followed."""
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # which would compile for the GPU, or trace the tracker
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(plugged_in() if shows_cuda else tensors.Tracker(shows_cuda=False))
        stack.callback(vars(tensors.host).update, needs_device_tensors=False, is_capturing=False)
        tensors.host.needs_device_tensors = shows_cuda
        yield
