"""What the kernels on logits share. A program has a tile of whole rows, and walks along them."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.gpus import current_gpu
from kernproof.kernels.triton.tiles import row_tile

INF = tl.constexpr(float("inf"))
_TILE_ELEMENTS = 8192


def launch_on_rows(
    kernel: triton.JITFunction, logits: torch.Tensor, *arguments: object, most_rows: int = 16, **constants: int
) -> None:
    """The kernel takes the logits, their shape and their strides first."""
    rows, columns = row_tile(logits.shape[1], _TILE_ELEMENTS)
    rows = min(rows, most_rows)
    kernel[(triton.cdiv(len(logits), rows),)](
        *(logits, *logits.shape, *logits.stride(), *arguments),
        **constants,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=current_gpu().warps(rows * columns // 16),
    )


@triton.jit
def read(
    rows: tl.tensor, live: tl.tensor, start: tl.tensor, width: tl.tensor, stride: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The float32 tile at column `start` of these rows, with -inf outside them, and its token ids."""
    token = start + tl.arange(0, COLUMNS)[None, :]
    pointers = rows[:, None] + token.to(tl.int64) * stride
    return tl.load(pointers, mask=live[:, None] & (token < width), other=-INF).to(tl.float32), token


@triton.jit
def drop(rows: tl.tensor, token: tl.tensor, stride: tl.tensor, dropped: tl.tensor) -> None:
    tl.store(rows[:, None] + token.to(tl.int64) * stride, -INF, mask=dropped)


@triton.jit
def row_maxima(
    rows: tl.tensor, live: tl.tensor, width: tl.tensor, stride: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Each row's maximum, and whether it has a softmax: no NaN, no +inf, and something above -inf."""
    top = tl.full((ROWS, COLUMNS), -INF, tl.float32)
    for start in range(0, width, COLUMNS):
        x, _ = read(rows, live, start, width, stride, COLUMNS)
        top = tl.maximum(top, tl.where(x == x, x, INF))
    best = tl.max(top, 1)
    return best, tl.abs(best) < INF
