"""What a launcher needs to know of its GPU. Where there is none, it takes an H100's launch configs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch

import triton

_KIB_OF_SHARED_MEMORY: dict[int | str, int] = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


class Gpu(NamedTuple):
    """The fields of Triton's GPUTarget."""

    backend: str
    arch: int | str
    warp_size: int

    @property
    def shared_memory(self) -> int:
        """The most bytes that one program may use."""
        return 1024 * _KIB_OF_SHARED_MEMORY.get(self.arch, 64)

    def warps(self, threads: int) -> int:
        return max(threads // self.warp_size, 1)

    def stages(self, bytes_each: int) -> int:
        """Of a loop's loads in flight. AMD's wait in registers. NVIDIA's leave shared memory for a second program."""
        return 2 if self.backend == "hip" else min(max(self.shared_memory // (2 * bytes_each), 2), 4)

    def readable(self, codes: torch.Tensor) -> torch.Tensor:
        """fp8 as it is if an instruction widens it, or else as bytes. `formats.decode` takes either."""
        if isinstance(self.arch, int):
            is_native = self.arch >= 89 and codes.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
        else:
            is_native = self.arch == "gfx942" and codes.dtype == torch.float8_e4m3fnuz
        return codes if is_native else codes.view(torch.uint8)


TARGETS = {
    "sm_80": Gpu("cuda", 80, 32),
    "sm_90": Gpu("cuda", 90, 32),
    "sm_100": Gpu("cuda", 100, 32),
    "gfx942": Gpu("hip", "gfx942", 64),
}
_assumed: ContextVar[Gpu | None] = ContextVar("assumed_gpu", default=None)


def current_gpu() -> Gpu:
    return _assumed.get() or (_of(torch.cuda.current_device()) if torch.cuda.is_initialized() else TARGETS["sm_90"])


@contextmanager
def assuming(gpu: Gpu) -> Iterator[None]:
    """For compiling or interpreting what another GPU would be given."""
    token = _assumed.set(gpu)
    try:
        yield
    finally:
        _assumed.reset(token)


@cache
def _of(current_device: int) -> Gpu:
    target = triton.runtime.driver.active.get_current_target()
    return Gpu(target.backend, target.arch, target.warp_size)
