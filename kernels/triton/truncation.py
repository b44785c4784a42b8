"""top_k_top_p and min_p."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.logits_rows import INF, drop, launch_on_rows, read, row_maxima

__all__ = ["min_p", "top_k_top_p"]


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between the bits of floats and integers in the same order, either way."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A float from low up to but not including high, halfway by the count of floats."""
    a, b = _flip(low.to(tl.int32, bitcast=True)), _flip(high.to(tl.int32, bitcast=True))
    middle = _flip((a & b) + ((a ^ b) >> 1)).to(tl.float32, bitcast=True)
    return tl.where(middle < high, middle, low)  # -0 is not below +0


@triton.jit
def _search(
    rows: tl.tensor,
    wanted: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    need: tl.tensor,
    BY_MASS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The largest logit, from `low` up, at which the count or mass reaches `need`, and the count or mass above it.

    Both ends of the bisection move onto logits of the row, so it takes 32 passes at most and usually far fewer.
    """
    high, above = top, tl.zeros_like(top)
    searching = wanted & (low < high)
    while tl.max(searching.to(tl.int32), 0) > 0:
        pivot = _between(low, high)
        total, next_up, next_down = tl.zeros_like(top), high, low
        for start in range(0, width, COLUMNS):
            x, _ = read(rows, searching, start, width, stride, COLUMNS)
            is_above = x > pivot[:, None]
            if BY_MASS:
                total += tl.sum(tl.where(is_above, tl.exp(x - top[:, None]), 0.0), 1)
            else:
                total += tl.sum(is_above.to(tl.float32), 1)
            next_up = tl.minimum(next_up, tl.min(tl.where(is_above, x, INF), 1))
            next_down = tl.maximum(next_down, tl.max(tl.where(is_above, -INF, x), 1))
        falls_short = searching & (total < need)
        low = tl.where(searching & (total >= need), next_up, low)
        high, above = tl.where(falls_short, next_down, high), tl.where(falls_short, total, above)
        searching = searching & (low < high)
    return low, above


@triton.jit
def _top_k_top_p(
    logits: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    ks: tl.tensor,
    ps: tl.tensor,
    k_stride: tl.tensor,
    p_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = logits + row * row_stride
    k = tl.load(ks + row * k_stride, mask=row < batch, other=0)
    p = tl.load(ps + row * p_stride, mask=row < batch, other=1.0)
    has_k = (k > 0) & (k < width)
    top, live = row_maxima(rows, has_k | (p < 1), width, stride, ROWS, COLUMNS)
    has_p = live & (p < 1)

    lowest = tl.full((ROWS,), -INF, tl.float32)
    lowest, _above = _search(rows, live & has_k, width, stride, lowest, top, k.to(tl.float32), False, COLUMNS)
    total = tl.zeros_like(top)
    for start in range(0, width, COLUMNS):
        x, _token = read(rows, has_p, start, width, stride, COLUMNS)
        total += tl.sum(tl.where(x >= lowest[:, None], tl.exp(x - top[:, None]), 0.0), 1)
    # The best token weighs 1, so asking for at least that keeps one. Tokens 64 below it weigh nothing in float32.
    need = tl.maximum(p * total, 1.0)
    lowest = tl.where(has_p, tl.maximum(lowest, top - 64), lowest)
    lowest, above = _search(rows, has_p, width, stride, lowest, top, need, True, COLUMNS)
    ties = tl.where(has_p, tl.maximum(tl.ceil((need - above) / tl.exp(lowest - top)), 1.0), INF)

    for start in range(0, width, COLUMNS):
        x, token = read(rows, live, start, width, stride, COLUMNS)
        is_tied = x == lowest[:, None]
        tied = is_tied.to(tl.float32)
        dropped = (x < lowest[:, None]) | (is_tied & (tl.cumsum(tied, 1) > ties[:, None]))
        drop(rows, token, stride, dropped & (x > -INF))
        ties -= tl.sum(tied, 1)


def top_k_top_p(logits: torch.Tensor, k: torch.Tensor, p: torch.Tensor) -> None:
    if logits.numel():
        launch_on_rows(_top_k_top_p, logits, k, p, *k.stride(), *p.stride())


@triton.jit
def _min_p(
    logits: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    ps: tl.tensor,
    p_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = logits + row * row_stride
    p = tl.load(ps + row * p_stride, mask=row < batch, other=0.0)
    top, live = row_maxima(rows, p > 0, width, stride, ROWS, COLUMNS)
    log_p = tl.minimum(tl.log(p), 0.0)
    for start in range(0, width, COLUMNS):
        x, token = read(rows, live, start, width, stride, COLUMNS)
        drop(rows, token, stride, (x - top[:, None] < log_p[:, None]) & (x > -INF))


def min_p(logits: torch.Tensor, p: torch.Tensor) -> None:
    if logits.numel():
        launch_on_rows(_min_p, logits, p, *p.stride())
