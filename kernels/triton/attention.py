"""The kernels behind paged_attention and mla_attention.

A few long decodes would leave most of a GPU idle, so each is cut into segments that are merged afterwards. The cuts
depend on a sequence's own length alone, and tiles on no batch size: a row has the same bits in any batch.
"""

from typing import Any, NamedTuple

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.attention_tile import Cache, Rows, Shape, attend_tile, unit_of, weight_of
from kernproof.kernels.triton.kv_pages import Heads, Side, cache_arguments, static_scale
from kernproof.kernels.triton.launching import kernel, scratch
from kernproof.kernels.triton.ragged import sequence_of
from kernproof.kernels.triton.runs import columns_from
from kernproof.kernels.triton.strided import Matrix, Stack, Vector, at, item, matrix, stack, vector
from kernproof.kernels.triton.tiles import tiles_for
from kernproof.reference.formulas.kv_cache.pages import Pages

Tensor = torch.Tensor
_SEGMENTS = 32
_SHORTEST_SEGMENT = 256
_TILED_HEAD_BYTES = 256
_WIDEST_TILE = 256
_LOWEST = tl.constexpr(-3.4028234663852886e38)


class Parts(NamedTuple):
    """For each row and segment: its largest score, its sum of weights, and its weighted sum of values."""

    tops: Any
    totals: Any
    sums: Any


@triton.jit
def _find_rows(
    starts: Vector, tile: tl.tensor, sequences: tl.tensor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sequence, its first query, their number, and the tile's first row.

    Sequence b's tiles begin at starts[b] * GROUP // BLOCK_M + b. That leaves some empty, but needs no prefix sum.
    """
    low = tile * 0
    high = low + sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_before = tl.load(starts.ptr + middle * starts.stride).to(tl.int64) * GROUP // BLOCK_M + middle <= tile
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    first = tl.load(starts.ptr + low * starts.stride).to(tl.int64)
    count = tl.load(starts.ptr + (low + 1) * starts.stride).to(tl.int64) - first
    return low, first, count.to(tl.int32), ((tile - first * GROUP // BLOCK_M - low) * BLOCK_M).to(tl.int32)


@triton.jit
def _first_seen(position: tl.tensor, window: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    first = position + 1 - window
    return first if chunk is None else tl.maximum(first, tl.maximum(position, 0) // chunk * chunk)


@kernel
def _attend(
    query: Stack,
    output: Stack,
    lse: Matrix,
    table: Matrix,
    lengths: Vector,
    starts: Vector,
    listed: Matrix,
    slopes: Vector,
    sinks: Vector,
    parts: Parts,
    scale: float,
    cap: float,
    window: tl.tensor,
    chunk: tl.tensor,
    topk: tl.tensor,
    queries: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    longest: tl.tensor,
    blocks: tl.tensor,
    SHAPE: tl.constexpr,
    k_data: Heads,
    k_own_scales: Heads,
    k_scale: Vector,
    v_data: Heads,
    v_own_scales: Heads,
    v_scale: Vector,
    FORMAT: tl.constexpr,
    E4M3: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SHORTEST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program takes BLOCK_M rows of one KV head, and BLOCK_V columns of their result. Row r is query r // group.

    Unless it prefills, all its rows are of one query. Whatever is out of range is masked, since a GPU cannot raise.
    """
    GROUP: tl.constexpr = SHAPE.group
    cache = Cache(Side(k_data, k_own_scales, k_scale), Side(v_data, v_own_scales, v_scale), table, blocks, listed)
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last rows take longest, so they start first
    tile, head = (program // heads).to(tl.int64), (program % heads).to(tl.int64)
    if not SHAPE.prefills:
        TILES_EACH: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
        sequence, first_row = tile // TILES_EACH, (tile % TILES_EACH * BLOCK_M).to(tl.int32)
        first_query, count = sequence, 1
        if starts is not None:
            sequence = sequence_of(starts, first_query, sequences)
    else:
        sequence, first_query, count, first_row = _find_rows(starts, tile, sequences, GROUP, BLOCK_M)
    row = (first_row + tl.arange(0, BLOCK_M))[:, None]
    own_query, own_head = first_query + row // GROUP, head * GROUP + row % GROUP
    live = (row < count * GROUP) & (own_query >= 0) & (own_query < queries)
    own_queries = Vector(
        query.ptr + (own_query * query.matrix_stride + own_head * query.row_stride), query.column_stride
    )
    column = columns_from(0, BLOCK_D)
    q = item(own_queries, column, live & (column < SHAPE.width), 0.0)

    length = tl.minimum(tl.maximum(tl.load(lengths.ptr + sequence * lengths.stride), 0), longest).to(tl.int32)
    position = length - count + row // GROUP
    if listed is not None and starts is not None:  # a row that pads the batch sees nothing
        length = tl.where(first_query < tl.load(starts.ptr + sequences * starts.stride), length, 0)
    # Every row sees the keys from `clear_begin` to `clear_end`.
    begin, end, clear_begin, clear_end = length * 0, length, length * 0, length
    if listed is not None:
        end = length * 0 + topk
    elif SHAPE.causal:
        earliest, latest = length - count + first_row // GROUP, length - count + (first_row + BLOCK_M - 1) // GROUP
        begin, end = tl.maximum(_first_seen(earliest, window, chunk), 0), tl.minimum(latest + 1, length)
        clear_begin, clear_end = _first_seen(latest, window, chunk), tl.minimum(earliest + 1, length)
    end = tl.where(first_row < count * GROUP, end, 0)
    first_key, begin = begin, begin // BLOCK_N * BLOCK_N
    if parts is not None:
        span = tl.maximum(tl.cdiv(end - begin, SEGMENTS * BLOCK_N) * BLOCK_N, SHORTEST)
        begin += tl.program_id(2) * span
        end = tl.minimum(end, begin + span)

    unit, own_first = unit_of(k_scale, head, scale), _first_seen(position, window, chunk)
    alibi = None if slopes is None else item(slopes, own_head, live, 0.0)
    rows = Rows(
        q, own_queries, live, sequence, head, position, own_first, unit, alibi, first_query, length, first_key, end
    )
    # The maximum starts finite, so that a row whose keys are all hidden so far has weights of 0.
    top = tl.full((BLOCK_M, 1), _LOWEST, tl.float32)
    total, sums = tl.zeros((BLOCK_M, 1), tl.float32), tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
    steps, leading, clear = tl.cdiv(tl.maximum(end - begin, 0), BLOCK_N), 0, 0
    if SHAPE.prefills:
        leading = tl.cdiv(tl.maximum(clear_begin - begin, 0), BLOCK_N)
        clear = tl.maximum(tl.maximum(tl.minimum(clear_end, end) - begin, 0) // BLOCK_N - leading, 0)
        for start in range(begin + leading * BLOCK_N, begin + (leading + clear) * BLOCK_N, BLOCK_N):
            top, total, sums = attend_tile(
                top, total, sums, rows, cache, cap, start, False, SHAPE, FORMAT, E4M3, BLOCK_N
            )
    for step in range(steps - clear):
        start = begin + tl.where(step < leading, step, step + clear) * BLOCK_N
        top, total, sums = attend_tile(top, total, sums, rows, cache, cap, start, True, SHAPE, FORMAT, E4M3, BLOCK_N)

    column = columns_from(tl.program_id(1) * BLOCK_V, BLOCK_V)
    if parts is None:
        result, logs = _finish(sums, total, top, unit, static_scale(v_scale, head), sinks, own_head, SHAPE)
        if SHAPE.prefills:  # the last sequence's tiles also cover the rows that pad the batch
            result, logs = tl.where(live, result, 0.0), tl.where(live, logs, float("-inf"))
            live |= (sequence == sequences - 1) & (own_query >= 0) & (own_query < queries)
        _store(output, lse, own_query, own_head, column, result, logs, live, SHAPE)
    else:
        part = (own_query * heads * GROUP + own_head) * tl.num_programs(2) + tl.program_id(2)
        tl.store(parts.tops + part, top, mask=live & (tl.program_id(1) == 0))
        tl.store(parts.totals + part, total, mask=live & (tl.program_id(1) == 0))
        tl.store(
            parts.sums + part * SHAPE.value_width + column,
            sums,
            mask=live & (column < SHAPE.value_width) & (begin < end),
        )


@triton.jit
def _finish(
    sums: tl.tensor,
    total: tl.tensor,
    top: tl.tensor,
    unit: tl.tensor,
    value_scale: tl.tensor,
    sinks: Vector,
    head: tl.tensor,
    SHAPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The results and the log-sum-exp. A row that saw nothing has the total 0."""
    result = sums * tl.where(total != 0, tl.div_rn(1.0, total), 0.0) * value_scale
    logs = tl.where(total != 0, (top if SHAPE.is_shaped else top * unit) + tl.log(total), float("-inf"))
    if sinks is not None:
        sink = tl.load(sinks.ptr + head * sinks.stride).to(tl.float32)
        lesser = tl.where(sink == float("-inf"), 0.0, tl.exp(-tl.abs(sink - logs)))
        result *= tl.where(sink > logs, lesser, 1.0) / (1 + lesser)
        logs = tl.maximum(logs, sink) + tl.log(1 + lesser)
    return result, logs


@triton.jit
def _store(
    output: Stack,
    lse: Matrix,
    query: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    result: tl.tensor,
    logs: tl.tensor,
    live: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    places = output.ptr + (query * output.matrix_stride + head * output.row_stride) + column * output.column_stride
    tl.store(places, result.to(output.ptr.dtype.element_ty), mask=live & (column < SHAPE.value_width))
    if lse is not None:
        tl.store(at(lse, query, head), logs, mask=live & (tl.program_id(1) == 0))


@kernel
def _merge(
    parts: Parts,
    output: Stack,
    lse: Matrix,
    k_scale: Vector,
    v_scale: Vector,
    sinks: Vector,
    scale: float,
    heads: tl.tensor,
    segments: tl.tensor,
    SHAPE: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program takes one query head of one sequence. An empty segment has the total 0, and sums that are unwritten."""
    sequence, head = (tl.program_id(0) // heads).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64)
    segment, column = tl.arange(0, SEGMENTS)[:, None], columns_from(tl.program_id(1) * BLOCK_V, BLOCK_V)
    part = tl.program_id(0).to(tl.int64) * segments + segment
    tops = tl.load(parts.tops + part, mask=segment < segments, other=_LOWEST)
    totals = tl.load(parts.totals + part, mask=segment < segments, other=0.0)
    sums = tl.load(
        parts.sums + part * SHAPE.value_width + column, mask=(totals != 0) & (column < SHAPE.value_width), other=0.0
    )

    top, unit = tl.max(tops), unit_of(k_scale, head // SHAPE.group, scale)
    rescale, value_scale = weight_of(tops, top, unit, SHAPE), static_scale(v_scale, head // SHAPE.group)
    sums, total = tl.sum(sums * rescale, 0, keep_dims=True), tl.sum(totals * rescale)
    result, logs = _finish(sums, total, top, unit, value_scale, sinks, head, SHAPE)
    _store(output, lse, sequence, head, column, result, logs, head >= 0, SHAPE)


def attend(
    query: Tensor,
    keys: Pages,
    values: Pages,
    block_table: Tensor,
    seq_lens: Tensor,
    starts: Tensor | None,
    scale: float,
    output: Tensor,
    lse: Tensor | None,
    *,
    causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
    cap: float | None = None,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    listed: Tensor | None = None,
    is_mixed: bool = False,
) -> None:
    if query.numel() == 0 or len(seq_lens) == 0:
        output.zero_()
        if lse is not None:
            lse.fill_(float("-inf"))
        return
    (queries, query_heads, width), sequences, heads = query.shape, len(seq_lens), keys.data.shape[2]
    longest = min(block_table.shape[1] * keys.size, 2**31 - 1)
    window = min(window or longest, chunk or longest, longest)
    shape = Shape(
        group=query_heads // heads,
        width=width,
        value_width=output.shape[2],
        block_size=max(keys.size, 1),
        prefills=starts is not None and listed is None,
        causal=causal,
        sign=float((scale > 0) - (scale < 0)),
        is_shaped=cap is not None or slopes is not None,
        is_mixed=is_mixed,
    )

    phase = "prefill" if shape.prefills else "decode"
    tiles = tiles_for(f"{phase} codes" if keys.storage.format or query.itemsize == 4 else phase)
    block_d, block_v = (min(max(triton.next_power_of_2(each), 16), _WIDEST_TILE) for each in (width, shape.value_width))
    fewer = max(max(block_d, block_v) * max(query.itemsize, keys.data.itemsize) // _TILED_HEAD_BYTES, 1)
    block_m, block_n = max(tiles.m // fewer, 16), max(tiles.n // fewer, 16)
    if width > block_d:  # a loop over columns, which takes its own shared memory
        tiles = tiles._replace(stages=min(tiles.stages, 2))
    if shape.prefills:
        tiles_m = queries * shape.group // block_m + sequences
    else:
        block_m = min(max(triton.next_power_of_2(shape.group), block_m), max(64 // fewer, 16))
        tiles_m = queries * triton.cdiv(shape.group, block_m)
    most_seen = min(window + block_n - 1, longest) if listed is None else listed.shape[1]
    segments = min(triton.cdiv(max(most_seen, 1), _SHORTEST_SEGMENT), _SEGMENTS) if starts is None else 1

    parts, across = None, triton.cdiv(shape.value_width, block_v)
    if segments > 1:
        count = queries * query_heads * segments
        parts = Parts(*(scratch(query, (count, each), torch.float32) for each in (1, 1, shape.value_width)))
    shared = {
        "output": stack(output),
        "lse": matrix(lse),
        "sinks": vector(sinks),
        "parts": parts,
        "scale": float(abs(scale) or 1.0),
        "SHAPE": shape,
        "SEGMENTS": _SEGMENTS,
        "BLOCK_V": block_v,
    }
    _attend[(tiles_m * heads, across, segments)](
        stack(query),
        table=matrix(block_table),
        lengths=vector(seq_lens),
        starts=vector(starts),
        listed=matrix(listed),
        slopes=vector(slopes),
        cap=None if cap is None else float(cap),
        window=window,
        chunk=chunk,
        topk=0 if listed is None else listed.shape[1],
        queries=queries,
        sequences=sequences,
        heads=heads,
        longest=longest,
        blocks=len(keys.data),
        SHORTEST=_SHORTEST_SEGMENT,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_D=block_d,
        **shared,
        **cache_arguments(keys, values),
        **tiles.options,
    )
    if parts is not None:
        _merge[(queries * query_heads, across)](
            k_scale=vector(keys.scale), v_scale=vector(values.scale), heads=query_heads, segments=segments, **shared
        )
