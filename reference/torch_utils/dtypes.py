"""Sizes of dtypes, and which casts between them keep every value."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

TORCH_DTYPE_TO_NUMPY_DTYPE: dict[torch.dtype, type[np.generic]] = {
    getattr(torch, name): getattr(np, name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}


class _Values(NamedTuple):
    """The multiples of `step` from `min` to `max` that have at most `digits` significant bits."""

    digits: int
    step: float
    min: float
    max: float
    has_infinity: bool = False


# Significant bits, and whether there is an infinity. torch.finfo does not tell the second, and errs on e5m2fnuz's eps.
_FLOATS = {
    torch.float8_e8m0fnu: (1, False),
    torch.float8_e5m2fnuz: (3, False),
    torch.float8_e5m2: (3, True),
    torch.float8_e4m3fnuz: (4, False),
    torch.float8_e4m3fn: (4, False),
    torch.bfloat16: (8, True),
    torch.float16: (11, True),
    torch.float32: (24, True),
    torch.float64: (53, True),
}
_WIDER = (
    *(torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
)


def get_dtype_size(dtype: torch.dtype) -> int:
    """The bytes in one element."""
    return dtype.itemsize


@contextmanager
def set_default_torch_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Make `dtype` torch's default inside the context."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def is_lossless_cast(src_dtype: torch.dtype, tgt_dtype: torch.dtype) -> bool:
    """Whether every value of `src_dtype`, subnormals, infinities and NaN included, is a value of `tgt_dtype`."""
    if src_dtype == tgt_dtype:
        return True
    source, target = _values(src_dtype), _values(tgt_dtype)
    return (
        source.digits <= target.digits
        and source.step >= target.step
        and target.min <= source.min
        and source.max <= target.max
        and source.has_infinity <= target.has_infinity
        and src_dtype.is_complex <= tgt_dtype.is_complex
    )


def common_broadcastable_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The one of `dtypes` that holds every value of them all or, failing that, the smallest dtype that does.

    So float16 with bfloat16 is float32. Where there is none, as for int64 with any float, it raises.
    """
    given = list(dict.fromkeys(dtypes))
    if not given:
        raise ValueError("there is no common dtype of no dtypes")
    for candidate in (*given, *_WIDER):
        if all(is_lossless_cast(dtype, candidate) for dtype in given):
            return candidate
    raise ValueError(f"no dtype holds every value of {' and '.join(map(str, given))}")


def _values(dtype: torch.dtype) -> _Values:
    """Of a real dtype, or of each part of a complex one."""
    real = dtype.to_real() if dtype.is_complex else dtype
    if real in _FLOATS:
        digits, has_infinity = _FLOATS[real]
        limits = torch.finfo(real)
        return _Values(digits, limits.smallest_normal / 2 ** (digits - 1), limits.min, limits.max, has_infinity)
    if real == torch.bool:
        return _Values(1, 1, 0, 1)
    if real in TORCH_DTYPE_TO_NUMPY_DTYPE:
        bounds = torch.iinfo(real)
        return _Values(bounds.max.bit_length(), 1, bounds.min, bounds.max)
    raise ValueError(f"torch has no casts for {dtype}: its elements are not plain numbers")
