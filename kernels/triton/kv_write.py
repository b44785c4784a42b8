"""kv_write."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.tiles import row_tile

__all__ = ["kv_write"]


@triton.jit
def _write(
    source: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    runs: int,
    heads: int,
    width: int,
    size: int,
    capacity: int,
    source_token: int,
    source_head: int,
    source_column: int,
    cache_block: int,
    cache_place: int,
    cache_head: int,
    cache_column: int,
    slots_token: int,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A run is one head of one token. A slot out of range is masked, since a GPU cannot raise."""
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)
    token, head = run // heads, run % heads
    slot = tl.load(slots + token * slots_token, mask=run < runs, other=-1).to(tl.int64)
    live = ((slot >= 0) & (slot < capacity))[:, None]
    source += (token * source_token + head * source_head)[:, None]
    cache += (slot // size * cache_block + slot % size * cache_place + head * cache_head)[:, None]
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
        inside = live & (column < width)
        tl.store(cache + column * cache_column, tl.load(source + column * source_column, mask=inside), mask=inside)


def kv_write(
    key: torch.Tensor, value: torch.Tensor, key_cache: torch.Tensor, value_cache: torch.Tensor, slots: torch.Tensor
) -> None:
    if key.numel() == 0 or key_cache.numel() == 0:
        return
    tokens, heads, width = key.shape
    blocks, size = key_cache.shape[:2]
    runs_per_program, columns = row_tile(width)
    for source, cache in ((key, key_cache), (value, value_cache)):
        _write[(triton.cdiv(tokens * heads, runs_per_program),)](
            *(source, cache, slots, tokens * heads, heads, width, size, blocks * size),
            *(*source.stride(), *cache.stride(), *slots.stride()),
            RUNS=runs_per_program,
            COLUMNS=columns,
        )
