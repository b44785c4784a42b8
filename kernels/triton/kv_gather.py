"""kv_gather."""

from typing import Any

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton import kv_pages
from kernproof.kernels.triton.gpus import current_gpu
from kernproof.kernels.triton.kv_pages import cast, read_heads
from kernproof.kernels.triton.tiles import row_tile

__all__ = ["kv_gather"]


@triton.jit
def _gather(
    keys: tl.tuple,
    values: tl.tuple,
    key: tl.tuple,
    value: tl.tuple,
    table: tl.tuple,
    lengths: tl.tuple,
    runs: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    blocks: tl.tensor,
    FORMAT: tl.constexpr,
    OWN_SCALES: tl.constexpr,
    TILE: tl.constexpr,
    K_SCALE: tl.constexpr,
    V_SCALE: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A run is one head of one token. A block out of range reads as zeros, since a GPU cannot raise."""
    run = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS))[:, None]
    sequence, token, head = run // heads // tokens, run // heads % tokens, run % heads
    length = tl.load(lengths[0] + sequence * lengths[1], mask=run < runs, other=0)
    block = tl.load(table[0] + sequence * table[1] + token // size * table[2], mask=token < length, other=-1)
    block, place = block.to(tl.int64), token % size
    live = (block >= 0) & (block < blocks)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
        inside = (run < runs) & (column < width)
        k = read_heads(keys, block, place, head, start, live, width, FORMAT, OWN_SCALES, TILE, K_SCALE, COLUMNS)
        v = read_heads(values, block, place, head, start, live, width, FORMAT, OWN_SCALES, TILE, V_SCALE, COLUMNS)
        key_at = key[0] + (sequence * key[1] + token * key[2] + head * key[3]) + column * key[4]
        value_at = value[0] + (sequence * value[1] + token * value[2] + head * value[3]) + column * value[4]
        tl.store(key_at, cast(k, key[0].dtype.element_ty), mask=inside)
        tl.store(value_at, cast(v, value[0].dtype.element_ty), mask=inside)


def kv_gather(
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    dtype: torch.dtype | None,
    *options_and_results: Any,
) -> None:
    *options, key, value = options_and_results
    if key.numel() == 0:
        return
    keys, values = kv_pages.both_pages(key_cache, value_cache, *options)
    runs, width = key.shape[:3].numel(), key.shape[3]
    runs_per_program, columns = row_tile(max(width, 2))
    _gather[(triton.cdiv(runs, runs_per_program),)](
        *(kv_pages.side_to_read(keys), kv_pages.side_to_read(values)),
        *((each, *each.stride()) for each in (key, value, block_table, seq_lens)),
        *(runs, *key.shape[1:], keys.size, len(key_cache)),
        **kv_pages.constants(keys, values),
        RUNS=runs_per_program,
        COLUMNS=columns,
        num_warps=current_gpu().warps(256),
    )
