"""The keys or the values of a paged cache inside kernels, whatever their layout and dtype.

A kernel gets one side as the tuple that `side` makes, and both sides' kind as the constants of `constants`.
"""

from typing import Any

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import decode, decode_e2m1, decode_e4m3, nibbles
from kernproof.kernels.triton.gpus import current_gpu
from kernproof.reference.kv_cache.pages import Pages

_FP8 = {"e4m3fn": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def side(pages: Pages) -> tuple[Any, ...]:
    """The data and its five strides, the cache's own scales and their three, the caller's scale and its one."""
    data = pages.data
    tile_stride = data.stride(3) * (1 if data.ndim == 5 else 16 // data.itemsize)
    own = data if pages.own_scales is None else pages.own_scales
    static = data if pages.scale is None else pages.scale
    per_head = static.stride(0) if static.ndim == 1 and len(static) > 1 else 0
    return (data, *data.stride()[:3], tile_stride, data.stride(-1), own, *own.stride()[:3], static, per_head)


def side_to_read(pages: Pages) -> tuple[Any, ...]:
    data, *others = side(pages)
    fp8 = _FP8.get(pages.storage.format.name) if pages.storage.format else None
    return (current_gpu().readable(data.view(fp8)) if fp8 else data, *others)


def constants(keys: Pages, values: Pages) -> dict[str, Any]:
    storage = keys.storage
    return {
        "FORMAT": storage.format.name if storage.format else "float",
        "OWN_SCALES": keys.own_scales is not None,
        "TILE": 16 // keys.data.itemsize if keys.data.ndim == 5 else 0,
        "K_SCALE": keys.scale is not None,
        "V_SCALE": values.scale is not None,
    }


def both_pages(key_cache: torch.Tensor, value_cache: torch.Tensor, *options: Any) -> tuple[Pages, Pages]:
    """`options` are the six that describe a cache, in the ops' order."""
    kv_cache_dtype, cache_layout, k_scale, v_scale, k_scale_cache, v_scale_cache = options
    return (
        Pages.of(key_cache, kv_cache_dtype, cache_layout, k_scale, k_scale_cache),
        Pages.of(value_cache, kv_cache_dtype, cache_layout, v_scale, v_scale_cache),
    )


@triton.jit
def data_at(
    pages: tl.tuple, block: tl.tensor, place: tl.tensor, head: tl.tensor, index: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """All indices are int64."""
    within = index * pages[5] if TILE == 0 else index // TILE * pages[4] + index % TILE * pages[5]
    return pages[0] + (block * pages[1] + place * pages[2] + head * pages[3]) + within


@triton.jit
def own_scales_at(pages: tl.tuple, block: tl.tensor, place: tl.tensor, head: tl.tensor) -> tl.tensor:
    return pages[6] + (block * pages[7] + place * pages[8] + head * pages[9])


@triton.jit
def static_scale(pages: tl.tuple, head: tl.tensor) -> tl.tensor:
    return tl.load(pages[10] + head * pages[11])


@triton.jit
def cast(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x if x.dtype == dtype else x.to(tl.float32).to(dtype)


@triton.jit
def read_heads(
    pages: tl.tuple,
    block: tl.tensor,
    place: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    OWN_SCALES: tl.constexpr,
    TILE: tl.constexpr,
    SCALE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[runs, COLUMNS] from column `first` on: floats as they are, and codes dequantized to float32.

    What is not `live` is zero, unread.
    """
    column = first + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    inside = live & (column < width)
    if FORMAT == "int4" or FORMAT == "e2m1":
        pair = first // 2 + tl.arange(0, COLUMNS // 2).to(tl.int64)[None, :]
        pairs = tl.load(data_at(pages, block, place, head, pair, TILE), mask=live & (pair < width // 2), other=0)
        code = nibbles(pairs).to(tl.int32)
    else:
        code = tl.load(data_at(pages, block, place, head, column, TILE), mask=inside, other=0.0)

    if FORMAT == "float":
        x = code
    elif FORMAT == "int8":
        x = code.to(tl.int8, bitcast=True).to(tl.float32)
    elif FORMAT == "int4":
        x = ((code ^ 8) - 8).to(tl.float32)
    elif FORMAT == "e4m3fn":
        x = decode_e4m3(code)
    elif FORMAT == "e5m2":
        x = decode(code, 5, 2, 15, 0x7F, 57344.0)
    else:
        group = first // 16 + tl.arange(0, COLUMNS // 16)[None, :]
        scales = tl.load(own_scales_at(pages, block, place, head) + group, mask=live & (group < width // 16), other=0)
        blocks = tl.reshape(decode_e2m1(code), (code.shape[0], COLUMNS // 16, 16))
        x = tl.reshape(blocks * decode_e4m3(scales)[:, :, None], (code.shape[0], COLUMNS))

    if OWN_SCALES and FORMAT != "e2m1":
        x = tl.where(inside, x * tl.load(own_scales_at(pages, block, place, head), mask=live, other=0.0), 0.0)
    if SCALE:
        x *= static_scale(pages, head)
    return x
