"""paged_attention.

A few long decodes would leave most of a GPU idle, so each is cut into segments that are merged afterwards. The cuts
depend on a sequence's own length alone, and tiles on no batch size: a row has the same bits in any batch.
"""

from typing import Any

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton import kv_pages
from kernproof.kernels.triton.gpus import current_gpu
from kernproof.kernels.triton.kv_pages import cast, read_heads

__all__ = ["paged_attention"]

_KEY_TILE_BYTES = 16384
_SEGMENTS = tl.constexpr(16)
_SHORTEST_SEGMENT = tl.constexpr(256)
_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _find_rows(
    starts: tl.tuple, tile: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The sequence, its first query, their number, and the tile's first row.

    Sequence b's tiles begin at starts[b] * GROUP // ROWS + b. That leaves some tiles empty, but needs no prefix sum.
    """
    low = tile * 0
    high = low + sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(starts[0] + middle * starts[1]).to(tl.int64) * GROUP // ROWS + middle <= tile
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    first = tl.load(starts[0] + low * starts[1]).to(tl.int64)
    count = tl.load(starts[0] + (low + 1) * starts[1]).to(tl.int64) - first
    return low, first, count, (tile - first * GROUP // ROWS - low) * ROWS


@triton.jit
def _lane_of(offset: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """In 32 bits, since a 64-bit comparison for each score takes twice the registers and instructions."""
    return tl.minimum(tl.maximum(offset, -1), TOKENS).to(tl.int32)


@triton.jit
def _attend(
    query: tl.tuple,
    output: tl.tuple,
    table: tl.tuple,
    lengths: tl.tuple,
    starts: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    parts: tl.tuple,
    scale: float,
    window: tl.tensor,
    queries: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    blocks: tl.tensor,
    longest: tl.tensor,
    FORMAT: tl.constexpr,
    OWN_SCALES: tl.constexpr,
    TILE: tl.constexpr,
    K_SCALE: tl.constexpr,
    V_SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    DECODE: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes ROWS rows of one KV head, and COLUMNS of their result. Row r is query r // GROUP.

    Whatever is out of range is masked, since a GPU cannot raise.
    """
    program = tl.program_id(0).to(tl.int64)
    tile, head = program // heads, program % heads
    if DECODE:
        tiles_each = (GROUP + ROWS - 1) // ROWS
        sequence, first_row = tile // tiles_each, tile % tiles_each * ROWS
        first_query, count = sequence, sequence * 0 + 1
    else:
        sequence, first_query, count, first_row = _find_rows(starts, tile, sequences, GROUP, ROWS)
    row = (first_row + tl.arange(0, ROWS))[:, None]
    own_query, own_head = first_query + row // GROUP, head * GROUP + row % GROUP
    is_row = (row < count * GROUP) & (own_query >= 0) & (own_query < queries)

    length = tl.minimum(tl.load(lengths[0] + sequence * lengths[1]).to(tl.int64), longest)
    begin, end = length * 0, length
    position = length - count + row // GROUP
    if CAUSAL:
        begin = tl.maximum(length - count + first_row // GROUP + 1 - window, 0)
        end = tl.minimum(length - count + (first_row + ROWS - 1) // GROUP + 1, length)
    end = tl.where(first_row < count * GROUP, end, 0)
    if parts is not None:
        span = tl.maximum(tl.cdiv(end - begin, _SEGMENTS * TOKENS) * TOKENS, _SHORTEST_SEGMENT)
        begin += tl.program_id(2) * span
        end = tl.minimum(end, begin + span)

    dtype: tl.constexpr = query[0].dtype.element_ty
    columns = tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    own_first = tl.program_id(1) * COLUMNS
    own_columns = own_first + columns
    query_at = query[0] + (own_query * query[1] + own_head * query[2])
    q = tl.load(query_at + columns * query[3], mask=is_row & (columns < WIDTH), other=0.0)
    # The maximum starts finite, so that a row whose keys are all hidden so far has weights of 0.
    top = tl.full((ROWS, 1), _LOWEST, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(begin, end, TOKENS):
        token = start + tl.arange(0, TOKENS)[:, None]
        block = tl.load(table[0] + sequence * table[1] + token // SIZE * table[2], mask=token < end, other=-1)
        block, place = block.to(tl.int64), token % SIZE
        live = (block >= 0) & (block < blocks)

        k = read_heads(keys, block, place, head, 0, live, WIDTH, FORMAT, OWN_SCALES, TILE, K_SCALE, COLUMNS)
        scores = tl.dot(q, tl.trans(cast(k, dtype)), input_precision="ieee")
        if WIDTH > COLUMNS:
            for offset in range(COLUMNS, WIDTH, COLUMNS):
                more = offset + columns
                more_q = tl.load(query_at + more * query[3], mask=is_row & (more < WIDTH), other=0.0)
                k = read_heads(
                    keys, block, place, head, offset, live, WIDTH, FORMAT, OWN_SCALES, TILE, K_SCALE, COLUMNS
                )
                scores = tl.dot(more_q, tl.trans(cast(k, dtype)), scores, input_precision="ieee")
        lane = tl.arange(0, TOKENS)[None, :]
        is_seen = lane < _lane_of(end - start, TOKENS)
        if CAUSAL:
            own = position - start
            is_seen = is_seen & (lane <= _lane_of(own, TOKENS)) & (lane > _lane_of(own - window, TOKENS))
        scores = tl.where(is_seen, scores * scale, float("-inf"))

        highest = tl.maximum(top, tl.max(scores, axis=1)[:, None])
        weights, rescale = tl.exp(scores - highest), tl.exp(top - highest)
        top, total = highest, total * rescale + tl.sum(weights, axis=1)[:, None]
        v = read_heads(values, block, place, head, own_first, live, WIDTH, FORMAT, OWN_SCALES, TILE, V_SCALE, COLUMNS)
        sums = tl.dot(weights.to(dtype), cast(v, dtype), sums * rescale, input_precision="ieee")

    is_result = is_row & (own_columns < WIDTH)
    if parts is None:
        output_at = output[0] + (own_query * output[1] + own_head * output[2]) + own_columns * output[3]
        tl.store(output_at, _normalised(sums, total, length).to(dtype), mask=is_result)
    else:
        part = (own_query * heads * GROUP + own_head) * tl.num_programs(2) + tl.program_id(2)
        tl.store(parts[0] + part, top, mask=is_row & (own_first == 0))
        tl.store(parts[1] + part, total, mask=is_row & (own_first == 0))
        tl.store(parts[2] + part * WIDTH + own_columns, sums, mask=is_result & (begin < end))


@triton.jit
def _normalised(sums: tl.tensor, total: tl.tensor, length: tl.tensor) -> tl.tensor:
    return sums * tl.where(length > 0, tl.div_rn(1.0, total), 0.0)


@triton.jit
def _merge(
    parts: tl.tuple,
    output: tl.tuple,
    lengths: tl.tuple,
    rows: tl.tensor,
    heads: tl.tensor,
    segments: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one query head of one sequence. An empty segment has the total 0, and its sums were never written."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    segment = tl.arange(0, _SEGMENTS)[None, :]
    part, exists = row * segments + segment, (row < rows) & (segment < segments)
    tops = tl.load(parts[0] + part, mask=exists, other=_LOWEST)
    totals = tl.load(parts[1] + part, mask=exists, other=0.0)
    is_written = (totals != 0)[:, :, None] & (column < WIDTH)[:, None, :]
    sums = tl.load(parts[2] + part[:, :, None] * WIDTH + column[:, None, :], mask=is_written, other=0.0)

    rescale = tl.exp(tops - tl.max(tops, axis=1)[:, None])
    length = tl.load(lengths[0] + row // heads * lengths[1], mask=row < rows, other=0)
    result = _normalised(tl.sum(sums * rescale[:, :, None], axis=1), tl.sum(totals * rescale, axis=1)[:, None], length)
    output_at = output[0] + (row // heads * output[1] + row % heads * output[2]) + column * output[3]
    tl.store(output_at, result.to(output[0].dtype.element_ty), mask=(row < rows) & (column < WIDTH))


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start_loc: torch.Tensor | None,
    scale: float | None,
    causal: bool,
    sliding_window: int | None,
    *options_and_result: Any,
) -> None:
    *options, output = options_and_result
    if query.numel() == 0 or len(seq_lens) == 0:
        return
    keys, values = kv_pages.both_pages(key_cache, value_cache, *options)
    queries, sequences, heads, width = len(query), len(seq_lens), keys.data.shape[2], query.shape[2]
    group, longest = query.shape[1] // heads, block_table.shape[1] * keys.size
    gpu, window = current_gpu(), sliding_window or longest
    sides = kv_pages.side_to_read(keys), kv_pages.side_to_read(values)

    columns = min(max(triton.next_power_of_2(width), 16), 256)
    tokens = min(_KEY_TILE_BYTES // (columns * query.itemsize), 64)
    if query_start_loc is None:
        rows = min(max(triton.next_power_of_2(group), 16), tokens)
        tiles, starts = sequences * triton.cdiv(group, rows), seq_lens
        segments = min(triton.cdiv(max(min(window, longest), 1), _SHORTEST_SEGMENT.value), _SEGMENTS.value)
    else:
        rows, segments = tokens, 1
        tokens = max(tokens // 2, 16)  # many rows leave fewer registers for the keys
        if sides[0][0].dtype == torch.uint8:  # and so does decoding those by arithmetic
            rows = tokens
        tiles, starts = queries * group // rows + sequences, query_start_loc
    parts, across = None, triton.cdiv(width, columns)
    if segments > 1:  # each one's maximum, total and sums
        shape = (*query.shape[:2], segments)
        parts = tuple(query.new_empty(each, dtype=torch.float32) for each in (shape, shape, (*shape, width)))
    _attend[(tiles * heads, across, segments)](
        *((each, *each.stride()) for each in (query, output, block_table, seq_lens, starts)),
        *(*sides, parts),
        *(width**-0.5 if scale is None else float(scale), window, queries, sequences, heads, len(key_cache), longest),
        **kv_pages.constants(keys, values),
        GROUP=group,
        WIDTH=width,
        SIZE=max(keys.size, 1),
        DECODE=query_start_loc is None,
        CAUSAL=causal,
        ROWS=rows,
        TOKENS=tokens,
        COLUMNS=columns,
        num_stages=min(gpu.stages(2 * _KEY_TILE_BYTES), 3),
    )
    if parts is not None:
        merged, at_once = queries * query.shape[1], 256 // columns
        _merge[(triton.cdiv(merged, at_once), across)](
            *(parts, (output, *output.stride()), (seq_lens, *seq_lens.stride()), merged, query.shape[1], segments),
            WIDTH=width,
            ROWS=at_once,
            COLUMNS=columns,
        )
