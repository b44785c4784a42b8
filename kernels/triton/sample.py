"""sample."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.logits_rows import launch_on_rows, read, row_maxima

__all__ = ["sample"]


@triton.jit
def _uniform(seed: tl.tensor, step: tl.tensor) -> tl.tensor:
    """float64 in [0, 1): the first 53 bits of Philox4x32-10."""
    low_step, high_step = step.to(tl.uint32), (step >> 32).to(tl.uint32)
    high, low, _, _ = tl.philox(seed, low_step, high_step, tl.zeros_like(low_step), tl.zeros_like(low_step), 10)
    return (high.to(tl.int64) << 21 | low.to(tl.int64) >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def _weights(x: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """At temperature 0 the best tokens weigh 1 and the others 0."""
    return tl.where(x == top[:, None], 1.0, tl.exp((x - top[:, None]) / tl.abs(temperature)[:, None]))


@triton.jit
def _sample(
    logits: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    steps: tl.tensor,
    tokens: tl.tensor,
    temperature_stride: tl.tensor,
    seed_stride: tl.tensor,
    step_stride: tl.tensor,
    token_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows, in_batch = logits + row * row_stride, row < batch
    temperature = tl.load(temperatures + row * temperature_stride, mask=in_batch, other=0.0)
    seed = tl.load(seeds + row * seed_stride, mask=in_batch, other=0)
    step = tl.load(steps + row * step_stride, mask=in_batch, other=0).to(tl.int64)
    top, live = row_maxima(rows, in_batch, width, stride, ROWS, COLUMNS)

    total = tl.zeros((ROWS,), tl.float64)
    for start in range(0, width, COLUMNS):
        x, _token = read(rows, live & (temperature > 0), start, width, stride, COLUMNS)
        total += tl.sum(_weights(x, top, temperature), 1).to(tl.float64)

    # The last token that has weight and starts at or before the target. Rounding cannot make that a dropped one.
    ahead = tl.where(temperature > 0, _uniform(seed, step) * total, 0.0)
    chosen = tl.full((ROWS,), -1, tl.int32)
    for start in range(0, width, COLUMNS):
        x, token = read(rows, live & (ahead >= 0), start, width, stride, COLUMNS)
        weights = _weights(x, top, temperature)
        is_reached = (weights > 0) & (tl.cumsum(weights, 1) - weights <= ahead.to(tl.float32)[:, None])
        chosen = tl.maximum(chosen, tl.max(tl.where(is_reached, token, -1), 1))
        ahead -= tl.sum(weights, 1).to(tl.float64)
    tl.store(tokens + row * token_stride, tl.where(live, chosen, -1), mask=in_batch)


def sample(
    logits: torch.Tensor, temperature: torch.Tensor, seeds: torch.Tensor, steps: torch.Tensor, tokens: torch.Tensor
) -> None:
    if len(logits):
        vectors = (temperature, seeds, steps, tokens)
        launch_on_rows(_sample, logits, *vectors, *(each.stride(0) for each in vectors), most_rows=256)
