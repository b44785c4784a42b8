"""Memory for weights."""

import math
import mmap
from contextlib import suppress

import torch

_WORTH_A_MAPPING = 2**18


def empty_on_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Where Linux has them. Small ones take longer to fault in than to fill, and miss the TLB as they are streamed.

    Neighbouring mappings merge, so tensors smaller than a huge page share one.
    """
    size = math.prod(shape) * dtype.itemsize
    if size >= _WORTH_A_MAPPING and hasattr(mmap, "MADV_HUGEPAGE") and torch.empty(0).is_cpu:
        with suppress(OSError, OverflowError):
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            pages.madvise(mmap.MADV_HUGEPAGE)
            return torch.frombuffer(pages, dtype=dtype).view(shape).detach()
    return torch.empty(shape, dtype=dtype)
