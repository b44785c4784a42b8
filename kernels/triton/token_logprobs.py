"""token_logprobs."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.logits_rows import INF, launch_on_rows, read, row_maxima

__all__ = ["token_logprobs"]

_NO_KEY = tl.constexpr(-(2**63))
_LAST_ID = tl.constexpr(2**31 - 1)
_MOST_SLOTS = 32


@triton.jit
def _keys(x: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Distinct integers in the order of the top: by logit, with both zeros alike, then by lower id."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << 32 | (~token & _LAST_ID)


@triton.jit
def _next_best(
    rows: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    below: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """The SLOTS largest keys under `below`, in no order. A tile displaces the least of them for as long as it can."""
    best = tl.zeros((ROWS, SLOTS), tl.int64) + _NO_KEY + tl.arange(1, SLOTS + 1)[None, :]
    for start in range(0, width, COLUMNS):
        x, token = read(rows, live, start, width, stride, COLUMNS)
        keys = _keys(x, token)
        keys = tl.where(live[:, None] & (token < width) & (keys < below[:, None]), keys, _NO_KEY)
        offer, least = tl.max(keys, 1), tl.min(best, 1)
        while tl.max((offer > least).to(tl.int32), 0) > 0:
            best = tl.where(best == least[:, None], tl.maximum(offer, least)[:, None], best)
            offer, least = tl.max(tl.where(keys < offer[:, None], keys, _NO_KEY), 1), tl.min(best, 1)
    return best


@triton.jit
def _token_logprobs(
    logits: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    num_top: tl.tensor,
    token_ids: tl.tensor,
    logprob: tl.tensor,
    rank: tl.tensor,
    top_logprobs: tl.tensor,
    top_ids: tl.tensor,
    token_stride: tl.tensor,
    logprob_stride: tl.tensor,
    rank_stride: tl.tensor,
    top_logprobs_row: tl.tensor,
    top_logprobs_column: tl.tensor,
    top_ids_row: tl.tensor,
    top_ids_column: tl.tensor,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A token id out of range gets NaN and rank 0, since a GPU cannot raise."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, live = logits + row * row_stride, row < batch
    own_id = tl.load(token_ids + row * token_stride, mask=live, other=-1).to(tl.int64)
    own = tl.load(rows + own_id * stride, mask=(own_id >= 0) & (own_id < width), other=float("nan")).to(tl.float32)
    top, has_softmax = row_maxima(rows, live, width, stride, ROWS, COLUMNS)

    total, at_least_own = tl.zeros_like(top), tl.zeros((ROWS,), tl.int32)
    for start in range(0, width, COLUMNS):
        x, token = read(rows, live, start, width, stride, COLUMNS)
        total += tl.sum(tl.exp(x - top[:, None]), 1)
        at_least_own += tl.sum(((x >= own[:, None]) & (token < width)).to(tl.int32), 1)
    log_sum = tl.where(has_softmax, tl.log(total), float("nan"))
    tl.store(logprob + row * logprob_stride, own - top - log_sum, mask=live)
    tl.store(rank + row * rank_stride, at_least_own, mask=live)

    below = tl.full((ROWS,), 2**63 - 1, tl.int64)
    for done in range(0, num_top, SLOTS):
        best = _next_best(rows, live, width, stride, below, ROWS, COLUMNS, SLOTS)
        place = done + tl.sum((best[:, None, :] > best[:, :, None]).to(tl.int64), 2)
        wanted, ids = live[:, None] & (place < num_top), ~best & _LAST_ID
        chosen = tl.load(rows[:, None] + ids * stride, mask=wanted, other=-INF).to(tl.float32)
        values = chosen - top[:, None] - log_sum[:, None]
        tl.store(top_logprobs + row[:, None] * top_logprobs_row + place * top_logprobs_column, values, mask=wanted)
        tl.store(top_ids + row[:, None] * top_ids_row + place * top_ids_column, ids, mask=wanted)
        below = tl.min(best, 1)


def token_logprobs(logits: torch.Tensor, token_ids: torch.Tensor, num_top: int, *results: torch.Tensor) -> None:
    if len(logits):
        tensors = (token_ids, *results)
        strides = (stride for each in tensors for stride in each.stride())
        slots = min(triton.next_power_of_2(max(num_top, 2)), _MOST_SLOTS)
        launch_on_rows(_token_logprobs, logits, num_top, *tensors, *strides, SLOTS=slots)
