"""paged_attention."""

from typing import Any

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton import kv_pages
from kernproof.kernels.triton.kv_pages import cast, read_heads

__all__ = ["paged_attention"]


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
def _attend(
    query: tl.tuple,
    output: tl.tuple,
    table: tl.tuple,
    lengths: tl.tuple,
    starts: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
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

    dtype: tl.constexpr = query[0].dtype.element_ty
    columns = tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    own_columns = tl.program_id(1) * COLUMNS + columns
    query_at = query[0] + (own_query * query[1] + own_head * query[2])
    q = tl.load(query_at + columns * query[3], mask=is_row & (columns < WIDTH), other=0.0)
    # The maximum starts finite, so that a row whose keys are all hidden so far has weights of 0.
    top = tl.full((ROWS, 1), -3.4028234663852886e38, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(begin, end, TOKENS):
        tokens = start + tl.arange(0, TOKENS)
        token = tokens[:, None]
        block = tl.load(table[0] + sequence * table[1] + token // SIZE * table[2], mask=token < end, other=-1)
        block, place = block.to(tl.int64), token % SIZE
        live = (block >= 0) & (block < blocks)

        k = read_heads(keys, block, place, head, columns, live, WIDTH, FORMAT, OWN_SCALES, TILE, K_SCALE)
        scores = tl.dot(q, tl.trans(cast(k, dtype)), input_precision="ieee")
        if WIDTH > COLUMNS:
            for offset in range(COLUMNS, WIDTH, COLUMNS):
                more = offset + columns
                more_q = tl.load(query_at + more * query[3], mask=is_row & (more < WIDTH), other=0.0)
                more_k = read_heads(keys, block, place, head, more, live, WIDTH, FORMAT, OWN_SCALES, TILE, K_SCALE)
                scores = tl.dot(more_q, tl.trans(cast(more_k, dtype)), scores, input_precision="ieee")
        is_seen = tokens[None, :] < end
        if CAUSAL:
            is_seen = is_seen & (tokens[None, :] <= position) & (tokens[None, :] > position - window)
        scores = tl.where(is_seen, scores * scale, float("-inf"))

        highest = tl.maximum(top, tl.max(scores, axis=1)[:, None])
        weights, rescale = tl.exp(scores - highest), tl.exp(top - highest)
        top, total = highest, total * rescale + tl.sum(weights, axis=1)[:, None]
        v = read_heads(values, block, place, head, own_columns, live, WIDTH, FORMAT, OWN_SCALES, TILE, V_SCALE)
        sums = tl.dot(weights.to(dtype), cast(v, dtype), sums * rescale, input_precision="ieee")

    result = sums * tl.where(length > 0, tl.div_rn(1.0, total), 0.0)
    output_at = output[0] + (own_query * output[1] + own_head * output[2]) + own_columns * output[3]
    tl.store(output_at, result.to(dtype), mask=is_row & (own_columns < WIDTH))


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

    # A tile of keys takes at most 16 KiB. Tiles depend on no batch size, so neither do a row's bits.
    columns = min(max(triton.next_power_of_2(width), 16), 256)
    tokens = min(16384 // (columns * query.itemsize), 64)
    if query_start_loc is None:
        rows = min(max(triton.next_power_of_2(group), 16), tokens)
        tiles, starts = sequences * triton.cdiv(group, rows), seq_lens
    else:
        rows = tokens
        tiles, starts = queries * group // rows + sequences, query_start_loc
    _attend[(tiles * heads, triton.cdiv(width, columns))](
        *((each, *each.stride()) for each in (query, output, block_table, seq_lens, starts)),
        *(kv_pages.side(keys), kv_pages.side(values), width**-0.5 if scale is None else float(scale)),
        *(sliding_window or longest, queries, sequences, heads, len(key_cache), longest),
        **kv_pages.constants(keys, values),
        GROUP=group,
        WIDTH=width,
        SIZE=max(keys.size, 1),
        DECODE=query_start_loc is None,
        CAUSAL=causal,
        ROWS=rows,
        TOKENS=tokens,
        COLUMNS=columns,
        num_stages=2,
    )
