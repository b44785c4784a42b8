"""Settings of glibc's allocator, for a worker process. With another C library they do nothing."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_PERTURB = -1, -2, -3, -6
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda parameter, value: 0)


def keep_freed_memory() -> None:
    """Judging makes many short-lived tensors. Taking fresh pages for each would double the time of a check."""
    _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    _mallopt(_M_TOP_PAD, 64 << 20)


@contextmanager
def poisoned_heap(poison: int) -> Iterator[None]:
    """Fresh allocations hold poison, so a buffer that is never written cannot hold a right answer by luck."""
    _mallopt(_M_PERTURB, 0x100 | poison ^ 0xFF)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)
