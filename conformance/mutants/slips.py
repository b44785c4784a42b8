"""Slips of C and Triton code, acted out on torch tensors."""

import torch

from kernproof._integers import round_up
from kernproof._schema.overlap import byte_span


def as_if_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def as_if_last_stride_were_one(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided(tensor.shape, (*tensor.stride()[:-1], 1))


def as_if_aligned(tensor: torch.Tensor) -> torch.Tensor:
    """An aligned load ignores the low bits of its address."""
    return tensor.as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset() - tensor.data_ptr() % 16 // tensor.itemsize
    )


def past_the_end(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """The elements that follow the last one in memory."""
    return tensor.as_strided((count,), (1,), tensor.storage_offset() + byte_span(tensor) // tensor.itemsize)


def widened(matrix: torch.Tensor, multiple: int) -> torch.Tensor:
    """Rows as an unmasked vector loop sees them."""
    return matrix.as_strided((matrix.shape[0], round_up(matrix.shape[1], multiple)), matrix.stride())


def row_by_32_bit_offset(tensor: torch.Tensor, row: int) -> torch.Tensor:
    offset = (row * tensor.stride(0) + 2**31) % 2**32 - 2**31
    return tensor.as_strided(tensor.shape[1:], tensor.stride()[1:], tensor.storage_offset() + offset)


def flushed(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Zeros for what is subnormal in `dtype`, or else in its own."""
    return tensor.masked_fill(tensor.float().abs() < torch.finfo(dtype or tensor.dtype).tiny, 0)
