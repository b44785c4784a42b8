"""Batches whose sequences lie one after another. Whatever `query_start_loc` holds, these stay within the tensors."""

import triton
import triton.language as tl
from kernproof.kernels.triton.strided import Vector


@triton.jit
def sequence_of(starts: Vector, row: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """The last of one or more that starts at or before each int64 row."""
    found, left = row * 0, tl.cast(sequences, tl.int32)
    while left > 1:
        further = found + left // 2
        found = tl.where(tl.load(starts.ptr + further * starts.stride) <= row, further, found)
        left -= left // 2
    return found


@triton.jit
def start_of(starts: Vector, sequence: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(starts.ptr + sequence * starts.stride).to(tl.int64), 0), rows)
