"""Rows of different lengths as one rectangle."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from kernproof.reference.torch_utils.dtypes import TORCH_DTYPE_TO_NUMPY_DTYPE
from kernproof.reference.torch_utils.transfers import can_pin_memory


def make_ndarray_with_pad(
    x: Sequence[Sequence[Any]], pad: Any, dtype: npt.DTypeLike, *, max_len: int | None = None
) -> np.ndarray:
    """[len(x), max_len], each row followed by `pad`. `max_len` is the longest row's by default; no row is ever cut."""
    lengths = [len(row) for row in x]
    longest = max(lengths, default=0)
    if max_len is not None and max_len < longest:
        raise ValueError(f"max_len is {max_len}, but the longest row has {longest} elements")
    padded = np.full((len(x), longest if max_len is None else max_len), pad, dtype=dtype)
    for target, row, length in zip(padded, x, lengths, strict=True):
        target[:length] = row
    return padded


def make_tensor_with_pad(
    x: Sequence[Sequence[Any]],
    pad: Any,
    dtype: torch.dtype,
    *,
    max_len: int | None = None,
    device: str | torch.device | None = None,
    pin_memory: bool = False,
) -> torch.Tensor:
    """`make_ndarray_with_pad` as a tensor, on the CPU by default. `pin_memory` does nothing without an accelerator."""
    staging = TORCH_DTYPE_TO_NUMPY_DTYPE.get(dtype, np.complex128 if dtype.is_complex else np.float64)
    padded = torch.from_numpy(make_ndarray_with_pad(x, pad, staging, max_len=max_len)).to(dtype)
    if pin_memory and can_pin_memory():
        padded = padded.pin_memory()
    return padded if device is None else padded.to(device)
