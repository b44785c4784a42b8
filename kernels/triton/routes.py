"""Sorts routes into tiles that each have one expert or adapter, in one launch and without the host knowing any id."""

from typing import Any, NamedTuple

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.launching import kernel, scratch
from kernproof.kernels.triton.strided import Vector, item, vector
from kernproof.kernels.triton.tiles import Tiles

_MOST_BINS = 512
_MOST_AT_ONCE = 4096


class Routes(NamedTuple):
    order: Any
    """The routes, by expert."""
    experts: Any
    begins: Any
    ends: Any
    """For each tile, with its places in `order`. Spare tiles are empty."""
    tiles: Any


@triton.jit
def _experts_of(ids: Vector, expert_map: Vector, route: tl.tensor, count: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """An id out of range counts as one more expert, since a GPU cannot raise."""
    own = item(ids, route.to(tl.int64), route < count, -1)
    if expert_map is not None:
        own = item(expert_map, own.to(tl.int64), (own >= 0) & (own < experts), -1)
    return tl.where((own >= 0) & (own < experts), own, experts).to(tl.int32)


@kernel
def _plan_routes(
    ids: Vector,
    expert_map: Vector,
    routes: Routes,
    count: tl.tensor,
    experts: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """A program counts the routes of the experts before its own, and so knows where its own go."""
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    first_tile, begin = 0, 0
    for first_bin in range(0, expert, BINS):
        counts = tl.zeros((BINS,), tl.int32)
        for start in range(0, count, BLOCK):
            own = _experts_of(ids, expert_map, start + lane, count, experts)
            is_counted = (own >= first_bin) & (own < tl.minimum(expert, first_bin + BINS))
            counts += tl.histogram(tl.where(is_counted, own - first_bin, 0), BINS, mask=is_counted).to(tl.int32)
        first_tile += tl.sum(tl.cdiv(counts, BLOCK_M))
        begin += tl.sum(counts)

    end = begin
    for start in range(0, count, BLOCK):
        is_mine = (_experts_of(ids, expert_map, start + lane, count, experts) == expert) & (start + lane < count)
        tl.store(routes.order + end + tl.cumsum(is_mine.to(tl.int32)) - 1, start + lane, mask=is_mine)
        end += tl.sum(is_mine.to(tl.int32))

    last_tile = tl.where(expert == experts, routes.tiles, first_tile + tl.cdiv(end - begin, BLOCK_M))
    for start in range(first_tile, last_tile, BLOCK):
        tile = start + lane
        tl.store(routes.experts + tile, expert, mask=tile < last_tile)
        tl.store(routes.begins + tile, begin + (tile - first_tile) * BLOCK_M, mask=tile < last_tile)
        tl.store(routes.ends + tile, end, mask=tile < last_tile)


def plan_routes(ids: torch.Tensor, experts: int, block_m: int, expert_map: torch.Tensor | None = None) -> Routes:
    count = len(ids)
    tiles = min(experts + 1, count) + count // block_m
    experts_of_tiles, begins, ends = (scratch(ids, (tiles,), torch.int32) for _ in range(3))
    routes = Routes(scratch(ids, (count,), torch.int32), experts_of_tiles, begins, ends, tiles)
    block = min(max(triton.next_power_of_2(count), 128), _MOST_AT_ONCE)
    _plan_routes[(experts + 1,)](
        vector(ids),
        vector(expert_map),
        routes,
        count,
        experts,
        BLOCK_M=block_m,
        BLOCK=block,
        BINS=min(max(triton.next_power_of_2(experts), 64), _MOST_BINS),
        **Tiles(threads=max(block // 8, 128), stages=1).options,
    )
    return routes


@triton.jit
def routes_of(routes: Routes, tile: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its routes [BLOCK_M], and which of those exist."""
    place = tl.load(routes.begins + tile) + tl.arange(0, BLOCK_M)
    live = place < tl.load(routes.ends + tile)
    route = tl.load(routes.order + place, mask=live, other=0)
    return tl.load(routes.experts + tile).to(tl.int64), route.to(tl.int64), live
