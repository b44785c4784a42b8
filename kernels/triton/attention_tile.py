"""One tile of keys in the online softmax, for every kind of attention."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import cast
from kernproof.kernels.triton.kv_pages import Side, Slots, column_at, read_heads, static_scale
from kernproof.kernels.triton.runs import columns_from
from kernproof.kernels.triton.strided import Vector, at, item

LOG2_E = tl.constexpr(1.4426950408889634)


class Cache(NamedTuple):
    key_side: Any
    value_side: Any
    table: Any
    blocks: Any
    listed: Any
    """Each query's tokens, or None."""


class Rows(NamedTuple):
    """A program's rows. `q` is their first tile of columns, and `position` each one's own token.

    Some row sees each of the keys from `begin` to `end`, which count places in the list if the query has one. A product
    of q and a key, times `unit`, is a score.
    """

    q: Any
    queries: Any
    live: Any
    sequence: Any
    head: Any
    position: Any
    earliest: Any
    unit: Any
    alibi: Any
    query: Any
    length: Any
    begin: Any
    end: Any


class Shape(NamedTuple):
    """A kernel's constant. `sign` is that of the scale. Scores that a cap or ALiBi shapes are scaled before that."""

    group: int
    width: int
    value_width: int
    block_size: int
    prefills: bool
    causal: bool
    sign: float
    is_shaped: bool
    is_mixed: bool


@triton.jit
def unit_of(k_scale: Vector, head: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Never 0, which would turn -inf into NaN."""
    return tl.maximum(scale * static_scale(k_scale, head), 2.0**-126, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def weight_of(score: tl.tensor, top: tl.tensor, unit: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return tl.exp2((score - top) * (LOG2_E if SHAPE.is_shaped else tl.minimum(unit * LOG2_E, 3e38)))


@triton.jit
def _word(of: Side, slots: Slots, byte: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """A float32, or its upper bytes, from anywhere in a cache of bytes."""
    bits = tl.zeros(mask.shape, tl.int32)
    for i in tl.static_range(BYTES):
        bits |= tl.load(column_at(of.data, slots, byte + i), mask=mask, other=0).to(tl.int32) << (8 * (4 - BYTES + i))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _read(
    of: Side,
    slots: Slots,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    SHAPE: tl.constexpr,
    FORMAT: tl.constexpr,
    E4M3: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """`read_heads`, which also knows fp8_ds_mla."""
    if not SHAPE.is_mixed:
        x = read_heads(of, slots, first, WIDTH, FORMAT, E4M3, COLUMNS)
    else:
        CODES: tl.constexpr = SHAPE.value_width
        x = read_heads(of, slots, first, CODES, FORMAT, E4M3, COLUMNS).to(tl.float32)
        group = columns_from(first // 128, COLUMNS // 128)
        scales = _word(of, slots, CODES + 4 * group, slots.live & (group < CODES // 128), 4)
        x = tl.reshape(tl.reshape(x, (x.shape[0], COLUMNS // 128, 128)) * scales[:, :, None], x.shape)
        if WIDTH > CODES:
            rotary = columns_from(first, COLUMNS) - CODES
            is_rotary = slots.live & (rotary >= 0) & (rotary < WIDTH - CODES)
            x += _word(of, slots, CODES + CODES // 32 + 2 * rotary, is_rotary, 2)
    return x


@triton.jit
def attend_tile(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    rows: Rows,
    cache: Cache,
    cap: tl.tensor,
    start: tl.tensor,
    MASKED: tl.constexpr,
    SHAPE: tl.constexpr,
    FORMAT: tl.constexpr,
    E4M3: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax. Without MASKED, every row sees all of these keys."""
    BLOCK_D: tl.constexpr = rows.q.shape[1]
    BLOCK_V: tl.constexpr = sums.shape[1]
    dtype: tl.constexpr = rows.q.dtype
    token = start + tl.arange(0, BLOCK_N)
    exists = (token >= rows.begin) & (token < rows.end)
    if cache.listed is not None:
        listed = tl.load(at(cache.listed, rows.query, token.to(tl.int64)), mask=exists, other=-1)
        exists = (listed >= 0) & (listed < rows.length)
        token = tl.where(exists, listed, 0).to(tl.int32)
    entries = at(cache.table, rows.sequence, (token.to(tl.uint32) // SHAPE.block_size).to(tl.int64))
    block = (tl.load(entries, mask=exists, other=-1) if MASKED else tl.load(entries))[:, None]
    in_blocks = token
    if cache.listed is None and BLOCK_N % SHAPE.block_size == 0:
        in_blocks = tl.arange(0, BLOCK_N)  # which is the same in every step
    place = (in_blocks.to(tl.uint32) % SHAPE.block_size).to(tl.int64)[:, None]
    slots = Slots(block.to(tl.int64), place, rows.head, (block >= 0) & (block < cache.blocks))

    k = _read(cache.key_side, slots, 0, SHAPE.width, SHAPE, FORMAT, E4M3, BLOCK_D)
    scores = tl.dot(rows.q, tl.trans(cast(k, dtype)), input_precision="ieee")
    if SHAPE.width > BLOCK_D:
        for first in range(BLOCK_D, SHAPE.width, BLOCK_D):
            column = columns_from(first, BLOCK_D)
            more_q = item(rows.queries, column, rows.live & (column < SHAPE.width), 0.0)
            k = _read(cache.key_side, slots, first, SHAPE.width, SHAPE, FORMAT, E4M3, BLOCK_D)
            scores = tl.dot(more_q, tl.trans(cast(k, dtype)), scores, input_precision="ieee")
    if SHAPE.sign != 1:
        scores *= SHAPE.sign
    if SHAPE.is_shaped:
        scores *= rows.unit
    if cap is not None:
        small = tl.exp2(tl.abs(scores) * tl.div_rn(-2 * LOG2_E, cap))
        scores = tl.where(scores < 0, -cap, cap) * ((1 - small) / (1 + small))
    if rows.alibi is not None:
        scores += rows.alibi * (token[None, :] - rows.position).to(tl.float32)
    if MASKED:
        is_seen = exists[None, :]
        if SHAPE.causal and SHAPE.prefills:
            is_seen = is_seen & (token[None, :] <= rows.position) & (token[None, :] >= rows.earliest)
        scores = tl.where(is_seen, scores, float("-inf"))

    highest = tl.maximum(top, tl.max(scores, 1)[:, None])
    weights, rescale = weight_of(scores, highest, rows.unit, SHAPE), weight_of(top, highest, rows.unit, SHAPE)
    own_first = 0 if SHAPE.value_width <= BLOCK_V else tl.program_id(1) * BLOCK_V
    v = _read(cache.value_side, slots, own_first, SHAPE.value_width, SHAPE, FORMAT, E4M3, BLOCK_V)
    sums = tl.dot(weights.to(dtype), cast(v, dtype), sums * rescale, input_precision="ieee")
    return highest, total * rescale + tl.sum(weights, 1)[:, None], sums
