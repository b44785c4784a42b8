"""sample. The survey's masses choose a chunk, and then that chunk's weights a token."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.launching import kernel
from kernproof.kernels.triton.logits_rows import (
    INF,
    Survey,
    chunking,
    coldness_of,
    read,
    take_survey,
    tokens_of,
    weights_of,
)
from kernproof.kernels.triton.strided import Matrix, Vector, item, matrix, vector

__all__ = ["sample"]

Tensor = torch.Tensor
_TILE_ELEMENTS = 1024


@triton.jit
def _share(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    return (high.to(tl.int64) << 21 | low.to(tl.int64) >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def uniforms(seed: tl.tensor, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two float64 in [0, 1): the first 53 bits of each half of Philox4x32-10."""
    low_step, high_step = step.to(tl.uint32), (step >> 32).to(tl.uint32)
    a, b, c, d = tl.philox(seed, low_step, high_step, tl.zeros_like(low_step), tl.zeros_like(low_step), 10)
    return _share(a, b), _share(c, d)


@triton.jit
def reached(weights: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last place that has weight and starts at or before the target, and what is left of the target there.

    Rounding cannot make that a place without weight.
    """
    place, before = tl.arange(0, weights.shape[1])[None, :], tl.cumsum(weights, 1) - weights
    chosen = tl.max(tl.where((weights > 0) & (before <= target), place, 0), 1, keep_dims=True)
    return chosen, target - tl.sum(tl.where(place == chosen, before, 0.0), 1, keep_dims=True)


@kernel
def _sample(
    logits: Matrix,
    survey: Survey,
    temperatures: Vector,
    seeds: Vector,
    steps: Vector,
    tokens: Vector,
    batch: tl.tensor,
    width: tl.tensor,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    index, live = row * CHUNKS + tl.arange(0, CHUNKS)[None, :], row < batch
    coldness = coldness_of(temperatures, row, live)
    share, _ = uniforms(item(seeds, row, live, 0), item(steps, row, live, 0).to(tl.int64))
    tops = tl.load(survey.tops + index, mask=live, other=-INF)
    top = tl.max(tops, 1, keep_dims=True)
    masses = (tl.load(survey.masses + index, mask=live, other=0.0) * weights_of(tops, top, coldness)).to(tl.float64)
    target = tl.where(item(temperatures, row, live, 0.0) > 0, share * tl.sum(masses, 1, keep_dims=True), 0.0)

    chunk, target = reached(masses, target)
    token = tokens_of(chunk, CHUNK)
    weights = weights_of(read(logits, row, token, live & (token < width)), top, coldness)
    place, _ = reached(weights.to(tl.float64), target)
    tl.store(tokens.ptr + row * tokens.stride, tl.where(tl.abs(top) < INF, chunk * CHUNK + place, -1), mask=live)


def sample(logits: Tensor, temperature: Tensor, seeds: Tensor, steps: Tensor, tokens: Tensor) -> None:
    if len(logits) == 0:
        return
    chunks, chunk = chunking(logits.shape[1])
    block_m = min(max(_TILE_ELEMENTS // max(chunks, chunk), 1), 128)
    _sample[(triton.cdiv(len(logits), block_m),)](
        matrix(logits),
        take_survey(logits, temperatures=temperature),
        vector(temperature),
        vector(seeds),
        vector(steps),
        vector(tokens),
        batch=len(logits),
        width=logits.shape[1],
        CHUNKS=chunks,
        CHUNK=chunk,
        BLOCK_M=block_m,
    )
