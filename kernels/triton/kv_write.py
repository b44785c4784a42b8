"""kv_write."""

from typing import Any

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton import kv_pages
from kernproof.kernels.triton.formats import decode_e4m3, encode, encode_e2m1, encode_e4m3, magnitude_bits
from kernproof.kernels.triton.gpus import current_gpu
from kernproof.kernels.triton.kv_pages import cast, data_at, own_scales_at, static_scale
from kernproof.kernels.triton.tiles import row_tile

__all__ = ["kv_write"]


@triton.jit
def _encode(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Infinity gets the NaN code, where there is one."""
    quotient = tl.div_rn(x, tl.broadcast_to(scale, x.shape))
    if FORMAT == "int8":
        code = encode(quotient, 0, 0, 0, 0, 127.0)
    elif FORMAT == "int4":
        code = encode(quotient, 0, 0, 0, 0, 7.0)
    elif FORMAT == "e4m3fn":
        code = encode_e4m3(quotient + x * 0.0)
    else:
        code = encode(quotient + x * 0.0, 5, 2, 15, 0x7F, 57344.0)
    return code


@triton.jit
def _encode_nvfp4(x: tl.tensor, global_scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    RUNS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    blocks = tl.reshape(x, (RUNS, COLUMNS // 16, 16))
    amax = tl.max(magnitude_bits(blocks), axis=2).to(tl.float32, bitcast=True)
    scale_codes = encode_e4m3(tl.div_rn(tl.div_rn(amax, tl.broadcast_to(global_scale, amax.shape)), 6.0) + amax * 0.0)
    scales = tl.broadcast_to(decode_e4m3(scale_codes)[:, :, None], blocks.shape)
    quotient = tl.div_rn(tl.div_rn(blocks, tl.broadcast_to(global_scale[:, :, None], blocks.shape)), scales)
    return tl.reshape(tl.where(scales > 0, encode_e2m1(quotient), 0), (RUNS, COLUMNS)), scale_codes


@triton.jit
def _write_side(
    source: tl.tuple,
    pages: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    OWN_SCALES: tl.constexpr,
    TILE: tl.constexpr,
    SCALE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    runs = source[0] + (token * source[1] + head * source[2])
    columns = tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    scale = static_scale(pages, head) if SCALE else tl.full(head.shape, 1.0, tl.float32)
    if OWN_SCALES and FORMAT != "e2m1":
        top = tl.zeros(head.shape, tl.int32)
        for start in range(0, width, COLUMNS):
            part = tl.load(runs + (start + columns) * source[3], mask=live & (start + columns < width), other=0.0)
            top = tl.maximum(top, tl.max(magnitude_bits(part.to(tl.float32)), axis=1)[:, None])
        QMAX: tl.constexpr = 127.0 if FORMAT == "int8" else 7.0 if FORMAT == "int4" else 448.0
        # As bits, so that a NaN stays on top of the smallest scale.
        scale = tl.maximum(magnitude_bits(tl.div_rn(top.to(tl.float32, bitcast=True), QMAX)), 1 << 23)
        scale = scale.to(tl.float32, bitcast=True)
        tl.store(own_scales_at(pages, block, place, head), scale, mask=live)

    for start in range(0, width, COLUMNS):
        inside = live & (start + columns < width)
        x = tl.load(runs + (start + columns) * source[3], mask=inside, other=0.0)
        if FORMAT == "float":
            stored = cast(x, pages[0].dtype.element_ty)
        elif FORMAT == "e2m1":
            stored, scale_codes = _encode_nvfp4(x.to(tl.float32), scale)
            group = start // 16 + tl.arange(0, COLUMNS // 16)[None, :]
            scales_at = own_scales_at(pages, block, place, head) + group
            tl.store(scales_at, scale_codes.to(tl.uint8), mask=live & (group < width // 16))
        else:
            stored = _encode(x.to(tl.float32), scale, FORMAT)
        if FORMAT == "int4" or FORMAT == "e2m1":
            low, high = tl.split(tl.reshape(stored & 15, (head.shape[0], COLUMNS // 2, 2)))
            pair = start // 2 + tl.arange(0, COLUMNS // 2).to(tl.int64)[None, :]
            pairs_at = data_at(pages, block, place, head, pair, TILE)
            tl.store(pairs_at, (low | high << 4).to(tl.uint8), mask=live & (pair < width // 2))
        else:
            elements_at = data_at(pages, block, place, head, start + columns, TILE)
            tl.store(elements_at, stored.to(pages[0].dtype.element_ty), mask=inside)


@triton.jit
def _write(
    key: tl.tuple,
    value: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    slots: tl.tensor,
    slots_token: tl.tensor,
    runs: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    capacity: tl.tensor,
    FORMAT: tl.constexpr,
    OWN_SCALES: tl.constexpr,
    TILE: tl.constexpr,
    K_SCALE: tl.constexpr,
    V_SCALE: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A run is one head of one token. A slot out of range is masked, since a GPU cannot raise."""
    run = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS))[:, None]
    token, head = run // heads, run % heads
    slot = tl.load(slots + token * slots_token, mask=run < runs, other=-1).to(tl.int64)
    block, place, live = slot // size, slot % size, (slot >= 0) & (slot < capacity)
    _write_side(key, keys, token, head, block, place, live, width, FORMAT, OWN_SCALES, TILE, K_SCALE, COLUMNS)
    _write_side(value, values, token, head, block, place, live, width, FORMAT, OWN_SCALES, TILE, V_SCALE, COLUMNS)


def kv_write(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots: torch.Tensor,
    *options: Any,
) -> None:
    keys, values = kv_pages.both_pages(key_cache, value_cache, *options)
    (tokens, heads, width), capacity = key.shape, len(key_cache) * keys.size
    if tokens * heads * capacity == 0:
        return
    runs_per_program, columns = row_tile(max(width, 16), 2048)
    _write[(triton.cdiv(tokens * heads, runs_per_program),)](
        *((key, *key.stride()), (value, *value.stride()), kv_pages.side(keys), kv_pages.side(values)),
        *(slots, *slots.stride(), tokens * heads, heads, width, keys.size, capacity),
        **kv_pages.constants(keys, values),
        RUNS=runs_per_program,
        COLUMNS=columns,
        num_warps=current_gpu().warps(128),
    )
