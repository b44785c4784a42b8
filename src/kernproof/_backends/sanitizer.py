"""Under AddressSanitizer, makes the bytes beside a view as forbidden to a kernel as those beside an allocation."""

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kernproof._schema.op import Launch

_MARGIN = 4096
_process = ctypes.CDLL(None)

UNDER_SANITIZER = hasattr(_process, "__asan_poison_memory_region")


def with_poisoned_margins(launch: Launch) -> Launch:
    """The harness's tensors lie between guard bands, where the sanitizer alone would let a stray read pass."""

    def run(*values: Any) -> None:
        margins = [(ctypes.c_void_p(start), ctypes.c_size_t(end - start)) for start, end in _margins(values)]
        for margin in margins:
            _process["__asan_poison_memory_region"](*margin)
        try:
            launch(*values)
        finally:
            for margin in margins:
                _process["__asan_unpoison_memory_region"](*margin)

    return run


def _margins(values: Iterable[Any]) -> Iterator[tuple[int, int]]:
    """Of each storage, the addresses just before and just after all that the tensors use of it."""
    used: dict[tuple[int, int], list[int]] = {}
    for tensor in values:
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            storage, start = tensor.untyped_storage(), tensor.data_ptr()
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            bounds = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
            used.setdefault(bounds, []).extend((start, start + (last + 1) * tensor.itemsize))
    for (low, high), ends in used.items():
        yield max(low, min(ends) - _MARGIN), min(ends)
        yield max(ends), min(high, max(ends) + _MARGIN)
