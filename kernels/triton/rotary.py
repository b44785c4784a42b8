"""rotary_embedding. One launch turns the heads of the query and of the key."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.launching import kernel
from kernproof.kernels.triton.runs import columns_from, own_runs, tile_runs
from kernproof.kernels.triton.strided import Matrix, Stack, Vector, item, load, matrix, stack, store, vector

__all__ = ["rotary_embedding"]

Tensor = torch.Tensor


@triton.jit
def _turn(
    heads: Stack,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    half: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> None:
    """(a, b) = (a cos - b sin, b cos + a sin), for the pairs from `start` on."""
    RUNS: tl.constexpr = cos.shape[0]
    COLUMNS: tl.constexpr = cos.shape[1]
    own = Matrix(heads.ptr + token * heads.matrix_stride, heads.row_stride, heads.column_stride)
    if INTERLEAVED:
        column = columns_from(2 * start, 2 * COLUMNS)
        inside = live & (column < 2 * half)
        a, b = tl.split(tl.reshape(load(own, head, column, inside).to(tl.float32), (RUNS, COLUMNS, 2)))
        store(own, head, column, tl.interleave(a * cos - b * sin, b * cos + a * sin), inside)
    else:
        column = columns_from(start, COLUMNS)
        inside = live & (column < half)
        a, b = load(own, head, column, inside).to(tl.float32), load(own, head, half + column, inside).to(tl.float32)
        store(own, head, column, a * cos - b * sin, inside)
        store(own, head, half + column, b * cos + a * sin, inside)


@kernel
def _rotate(
    positions: Vector,
    query: Stack,
    key: Stack,
    cos_sin: Matrix,
    T: tl.tensor,
    H: tl.tensor,
    G: tl.tensor,
    P: tl.tensor,
    half: tl.tensor,
    INTERLEAVED: tl.constexpr,
    RUNS: tl.constexpr,
    ACROSS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A position out of range is masked, since a GPU cannot raise."""
    token, head, live = own_runs(T, tl.maximum(H, G), RUNS, ACROSS)
    position = item(positions, token, live, -1).to(tl.int64)
    live = (position >= 0) & (position < P)
    for start in range(0, half, COLUMNS):
        pair = columns_from(start, COLUMNS)
        cos = load(cos_sin, position, pair, live & (pair < half)).to(tl.float32)
        sin = load(cos_sin, position, half + pair, live & (pair < half)).to(tl.float32)
        _turn(query, token, head, live & (head < H), start, half, cos, sin, INTERLEAVED)
        _turn(key, token, head, live & (head < G), start, half, cos, sin, INTERLEAVED)


def rotary_embedding(positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    (tokens, heads, _), kv_heads, half = query.shape, key.shape[1], cos_sin.shape[1] // 2
    if tokens and heads + kv_heads and half:
        grid, tile = tile_runs("rotary", tokens, max(heads, kv_heads), half)
        tensors = vector(positions), stack(query), stack(key), matrix(cos_sin)
        _rotate[grid](*tensors, tokens, heads, kv_heads, len(cos_sin), half, INTERLEAVED=interleaved, **tile)
