"""The loop of every product on tensor cores.

Weights are the left operand. Hopper's instruction takes 64 rows there, which a few tokens would not fill, and only
that side can come from registers, where codes are decoded. So a tile of sums is [BLOCK_N, BLOCK_M].
"""

import math
from typing import Any, NamedTuple

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import centered, decode, decode_e8m0, nibbles
from kernproof.kernels.triton.strided import Matrix, load
from kernproof.kernels.triton.tiles import Tiles, tiles_for

_BAND = tl.constexpr(8)


class Operand(NamedTuple):
    """A program's rows of a matrix. With a descriptor they are read through that, from the row `first` on."""

    matrix: Any
    rows: Any
    live: Any
    descriptor: Any
    first: Any


class Scaling(NamedTuple):
    """Matrices with an entry for each group. The last two may be None."""

    group_size: Any
    group_rows: Any
    scales: Any
    zero_points: Any
    x_scales: Any


class Loop(NamedTuple):
    """A kernel's constant, which `plan_loop` makes."""

    block_k: int
    slices: int
    is_even: bool
    """Whether K is whole steps, which need no mask."""
    scaled: str
    """When scales apply: "never", "once" after the loop, after each "step", or to each "element" in float32."""


def plan_loop(kernel: str, rows: float, depth: int, group_size: int | None, dtype: torch.dtype) -> tuple[Tiles, Loop]:
    """A step lies within one group, if a tensor core can take so short a step. `dtype` is that of the products."""
    tiles = tiles_for("float32" if dtype == torch.float32 else kernel, rows)
    if group_size is None or group_size == depth:
        scaled, block_k = "once" if group_size else "never", tiles.k
    elif (block_k := math.gcd(group_size, tiles.k)) >= 32 // min(dtype.itemsize, 2):
        scaled = "step"
    else:
        tiles = tiles_for("float32", rows)
        scaled, block_k = "element", tiles.k
    return tiles, Loop(block_k, tiles.slices, depth % (block_k * tiles.slices) == 0, scaled)


@triton.jit
def own_tile(tiles_m: tl.tensor, tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Neighbouring programs go down a band of tokens, and share their weights in the L2 cache."""
    per_band = _BAND * tiles_n
    first, place = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(tiles_m - first, _BAND)
    return first + place % height, place // height


@triton.jit
def _slice_starts(LOOP: tl.constexpr) -> tl.tensor:
    return 0 if LOOP.slices == 1 else tl.arange(0, LOOP.slices)[:, None, None] * LOOP.block_k


@triton.jit
def load_weights(
    weights: Operand, start: tl.tensor, depth: tl.tensor, LOOP: tl.constexpr, PER_BYTE: tl.constexpr
) -> tl.tensor:
    if weights.descriptor is not None:
        tile = weights.descriptor.load([weights.first, start // PER_BYTE])
    else:
        first = tl.multiple_of(start // PER_BYTE, [LOOP.block_k // PER_BYTE])
        k = first + (_slice_starts(LOOP) // PER_BYTE + tl.arange(0, LOOP.block_k // PER_BYTE)[None, :])
        inside = weights.live if LOOP.is_even else weights.live & (k < depth // PER_BYTE)
        tile = load(weights.matrix, weights.rows, k.to(tl.int64), inside)
    return tile


@triton.jit
def load_tokens(x: Operand, start: tl.tensor, depth: tl.tensor, LOOP: tl.constexpr) -> tl.tensor:
    if x.descriptor is not None:
        tile = tl.trans(x.descriptor.load([x.first, start]))
    else:
        k = start + (_slice_starts(LOOP) + tl.arange(0, LOOP.block_k)[:, None])
        tile = load(x.matrix, x.rows, k.to(tl.int64), x.live if LOOP.is_even else x.live & (k < depth))
    return tile


@triton.jit
def _of_groups(
    of: Matrix, operand: Operand, band: tl.tensor, k: tl.tensor, depth: tl.tensor, group_size: tl.tensor
) -> tl.tensor:
    """As it is stored, since converting it would wait for the load."""
    return load(of, band, (k // group_size).to(tl.int64), operand.live & (k < depth))


@triton.jit
def _first_columns(start: tl.tensor, LOOP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The columns by which a step looks up the groups of the weights, and those of x."""
    left, right = start + _slice_starts(LOOP), start + _slice_starts(LOOP)
    if LOOP.scaled == "element":
        left, right = left + tl.arange(0, LOOP.block_k)[None, :], right + tl.arange(0, LOOP.block_k)[:, None]
    return left, right


@triton.jit
def _scales_at(
    weights: Operand, x: Operand, scaling: Scaling, start: tl.tensor, depth: tl.tensor, LOOP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    left, right = _first_columns(start, LOOP)
    scale = _of_groups(scaling.scales, weights, weights.rows // scaling.group_rows, left, depth, scaling.group_size)
    x_scale = 1.0
    if scaling.x_scales is not None:
        x_scale = _of_groups(scaling.x_scales, x, x.rows, right, depth, scaling.group_size)
    return scale, x_scale


@triton.jit
def _scale_values(scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT is None:
        values = scales.to(tl.float32)
    elif FORMAT.mantissa_bits == 0:
        values = decode_e8m0(scales)
    else:
        values = decode(scales, FORMAT)
    return values


@triton.jit
def multiply(
    weights: Operand,
    x: Operand,
    scaling: Scaling,
    begin: tl.tensor,
    end: tl.tensor,
    LOOP: tl.constexpr,
    FORMAT: tl.constexpr,
    X_FORMAT: tl.constexpr,
    SCALE_FORMAT: tl.constexpr = None,
) -> tl.tensor:
    """weights @ x.T over the columns from `begin` to `end`, in float32. A format is None for what needs no decoding.

    Codes are exact in 16 bits, and scales come after the product, so no weight is ever rounded.
    """
    PER_BYTE: tl.constexpr = 1 if FORMAT is None else 8 // FORMAT.bits
    SLICES: tl.constexpr = LOOP.slices
    STEP: tl.constexpr = SLICES * LOOP.block_k
    IN_LOOP: tl.constexpr = LOOP.scaled == "step" or LOOP.scaled == "element"
    BLOCK_N: tl.constexpr = weights.rows.shape[0]
    BLOCK_M: tl.constexpr = x.rows.shape[1]
    OF_X: tl.constexpr = x.matrix.ptr.dtype.element_ty if X_FORMAT is None else tl.float16
    dtype: tl.constexpr = tl.float32 if LOOP.scaled == "element" else OF_X
    sums = tl.zeros((BLOCK_N, BLOCK_M) if SLICES == 1 else (SLICES, BLOCK_N, BLOCK_M), tl.float32)
    if LOOP.scaled != "never":
        scale, x_scale = _scales_at(weights, x, scaling, begin, end, LOOP)
    for start in range(begin, end, STEP):
        left, right = load_weights(weights, start, end, LOOP, PER_BYTE), load_tokens(x, start, end, LOOP)
        if IN_LOOP:
            upcoming = _scales_at(weights, x, scaling, start + STEP, end, LOOP)
        if SCALE_FORMAT is not None:  # only e2m1 has such scales
            left = decode(nibbles(left), FORMAT, dtype)
        elif PER_BYTE == 2 and scaling.zero_points is not None:
            k, _ = _first_columns(start, LOOP)
            zero_point = _of_groups(scaling.zero_points, weights, weights.rows, k, end, scaling.group_size)
            left = centered(left, zero_point, dtype)
        elif PER_BYTE == 2:
            left = centered(left, None, dtype)
        elif FORMAT is not None:
            left = decode(left, FORMAT, dtype)
        if X_FORMAT is not None:
            right = decode(right, X_FORMAT, dtype)

        if not IN_LOOP:
            sums = tl.dot(left, right, sums, input_precision="ieee")
        else:
            if LOOP.scaled == "step":
                sums += tl.dot(left, right, input_precision="ieee") * _scale_values(scale, SCALE_FORMAT) * x_scale
            else:
                sums = tl.dot(
                    left * _scale_values(scale, SCALE_FORMAT),
                    right.to(tl.float32) * x_scale,
                    sums,
                    input_precision="ieee",
                )
            scale, x_scale = upcoming
    if LOOP.scaled == "once":
        sums = sums * _scale_values(scale, SCALE_FORMAT) * x_scale
    return sums if SLICES == 1 else tl.sum(sums, 0)
