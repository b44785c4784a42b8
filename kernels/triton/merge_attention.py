"""merge_attention."""

from typing import Any, NamedTuple

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.launching import kernel
from kernproof.kernels.triton.runs import columns_from, own_runs, tile_runs
from kernproof.kernels.triton.strided import Matrix, Stack, at, matrix, stack

__all__ = ["merge_attention"]

Tensor = torch.Tensor
_EMPTY = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(-3.4028234663852886e38)


class Outputs(NamedTuple):
    ptr: Any
    part_stride: Any
    token_stride: Any
    head_stride: Any
    column_stride: Any


@kernel
def _merge_parts(
    outputs: Outputs,
    lses: Stack,
    output: Stack,
    lse: Matrix,
    parts: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    RUNS: tl.constexpr,
    ACROSS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """output = sum(exp(lses[s] - lse) * outputs[s]). An empty part's output is not read."""
    token, head, live = own_runs(tokens, heads, RUNS, ACROSS)
    column = columns_from(tl.program_id(1) * COLUMNS, COLUMNS)
    logs = lses.ptr + token * lses.row_stride + head * lses.column_stride
    rows = outputs.ptr + (token * outputs.token_stride + head * outputs.head_stride) + column * outputs.column_stride
    top = tl.full((RUNS, 1), _LOWEST, tl.float32)
    for part in range(parts):
        top = tl.maximum(top, tl.load(logs + tl.cast(part, tl.int64) * lses.matrix_stride, mask=live, other=_EMPTY))
    total, sums = tl.zeros((RUNS, 1), tl.float32), tl.zeros((RUNS, COLUMNS), tl.float32)
    for part in range(parts):
        own = tl.load(logs + tl.cast(part, tl.int64) * lses.matrix_stride, mask=live, other=_EMPTY)
        is_read, weight = (own != _EMPTY) & (column < width), tl.exp(own - top)
        sums += weight * tl.load(rows + tl.cast(part, tl.int64) * outputs.part_stride, mask=is_read, other=0.0).to(
            tl.float32
        )
        total += weight
    result = sums * tl.where(total != 0, tl.div_rn(1.0, total), 0.0)
    places = output.ptr + (token * output.matrix_stride + head * output.row_stride) + column * output.column_stride
    tl.store(places, result.to(output.ptr.dtype.element_ty), mask=live & (column < width))
    tl.store(at(lse, token, head), top + tl.log(total), mask=live & (tl.program_id(1) == 0))


def merge_attention(outputs: Tensor, lses: Tensor, output: Tensor, lse: Tensor) -> None:
    parts, tokens, heads, width = outputs.shape
    if lse.numel():
        (programs,), constants = tile_runs("merge", tokens, heads, width)
        _merge_parts[(programs, triton.cdiv(max(width, 1), constants["COLUMNS"]))](
            Outputs(outputs, *outputs.stride()),
            stack(lses),
            stack(output),
            matrix(lse),
            parts,
            tokens,
            heads,
            width,
            **constants,
        )
