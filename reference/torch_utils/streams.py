"""Accelerator streams, and a guard against starting CUDA too early."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class _CpuStream(torch.cpu.Stream):
    def synchronize(self) -> None:
        """Return at once: work on a CPU is done when its call returns."""


class _ThreadStreams(threading.local):
    def __init__(self) -> None:
        self.cpu = _CpuStream()
        self.by_device: dict[int, torch.cuda.Stream] = {}


_own = _ThreadStreams()
_auxiliary: dict[int, torch.cuda.Stream] = {}


def current_stream() -> Any:
    """The stream that this thread's work goes to. Without an accelerator, a stand-in whose waits return at once.

    On CUDA and ROCm it is never the default stream, which cannot capture a graph: a thread that is on that one moves
    to a stream of its own, made once for each device, after the work already queued. Any other stream is kept.
    """
    if not torch.cuda.is_available():
        return torch.accelerator.current_stream() if torch.accelerator.is_available() else _own.cpu
    device, active = torch.cuda.current_device(), torch.cuda.current_stream()
    if device not in _own.by_device:
        _own.by_device[device] = torch.cuda.Stream()
    own = _own.by_device[device]
    if active == torch.cuda.default_stream():
        own.wait_stream(active)
        torch.cuda.set_stream(own)
        return own
    return own if active == own else active


def aux_stream() -> torch.cuda.Stream | None:
    """The current device's one extra stream, shared by all threads. None without CUDA or ROCm."""
    if not torch.cuda.is_available():
        return None
    device = torch.cuda.current_device()
    return _auxiliary[device] if device in _auxiliary else _auxiliary.setdefault(device, torch.cuda.Stream())


@contextmanager
def guard_cuda_initialization() -> Iterator[None]:
    """Empty CUDA_VISIBLE_DEVICES inside the context, so that code which would start CUDA fails instead.

    Any error inside comes out as a RuntimeError, with the original as its cause.
    """
    before = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        yield
    except Exception as error:
        raise RuntimeError(f"{type(error).__name__} while CUDA initialization is blocked: {error}") from error
    finally:
        if before is None:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = before
