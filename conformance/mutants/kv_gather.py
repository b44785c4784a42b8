"""kv_gather in plain torch and in Triton, with one fault switched on at a time."""

from collections.abc import Callable
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernproof._integers import ceil_div
from kernproof.conformance.mutants import right, slips, wrong
from kernproof.reference.formats import E4M3FN, E5M2, INT4, UINT4B8, Format
from kernproof.reference.formulas.kv_cache.pages import Pages

_MISREAD: dict[object, Format] = {("e5m2_read_as_e4m3", E5M2): E4M3FN, ("int4_biased_by_8", INT4): UINT4B8}


def _block_by_block(cache: Tensor, table: Tensor, lengths: Tensor, fault: str) -> Tensor:
    size = cache.shape[1]
    cache = slips.as_if_contiguous(cache) if fault == "ignores_the_cache_strides" else cache
    table = slips.as_if_contiguous(table) if fault == "ignores_the_table_strides" else table
    make = cache.new_empty if fault == "leaves_the_padding_unwritten" else cache.new_zeros
    out = make(len(table), table.shape[1], *cache.shape[1:])
    for row, (blocks, length) in enumerate(zip(table.tolist(), lengths.tolist(), strict=True)):
        count = length // size if fault == "drops_the_last_partial_block" else ceil_div(length, size)
        if fault == "reads_a_block_of_an_empty_sequence" and blocks:
            length, count = max(length, 1), max(count, 1)
        for column, block in enumerate(blocks[:count]):
            live = size if fault == "copies_whole_blocks" else min(size, length - column * size)
            if fault == "blocks_are_consecutive":
                block = (blocks[0] + column) % len(cache)
            page = slips.row_by_32_bit_offset(cache, block) if fault == "offsets_in_32_bits" else cache[block]
            if fault == "masks_by_multiplying":
                out[row, column, live:] = page[live:] * 0
            if block or fault != "block_zero_is_padding":
                out[row, column, :live] = page[:live]
    return out.flatten(1, 2)


def _all_at_once(cache: Tensor, table: Tensor, lengths: Tensor, fault: str) -> Tensor:
    size = cache.shape[1]
    is_live = torch.arange(table.shape[1] * size) < lengths[:, None]
    safe = table if fault == "follows_unused_entries" else table * is_live[:, ::size]
    return torch.where(is_live[:, :, None, None], cache[safe].flatten(1, 2), 0)


@triton.jit
def _block_kernel(
    cache: tl.tuple,
    table: tl.tuple,
    lengths: tl.tuple,
    out: tl.tensor,
    size: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    FAULT: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    live = tl.load(lengths[0] + row * lengths[1]) - column * size
    block = tl.load(table[0] + row * table[1] + column * table[2])
    block = block if FAULT == "offsets_in_32_bits" else block.to(tl.int64)
    count = size * heads * width
    for start in range(0, count, 4096):
        index = start + tl.arange(0, 4096).to(tl.int64)
        place = index // width // heads
        at = (
            cache[0]
            + block * cache[1]
            + place * cache[2]
            + index // width % heads * cache[3]
            + index % width * cache[4]
        )
        is_read = (index < count) & (place < live)
        x = tl.load(at, mask=is_read) if FAULT == "load_without_other" else tl.load(at, mask=is_read, other=0.0)
        tl.store(out + (row * tl.num_programs(1) + column) * count + index, x, mask=index < count)


def _in_triton(cache: Tensor, table: Tensor, lengths: Tensor, fault: str) -> Tensor:
    out = cache.new_empty(len(table), table.shape[1] * cache.shape[1], *cache.shape[2:])
    _block_kernel[table.shape](
        *((each, *each.stride()) for each in (cache, table, lengths)), out, *cache.shape[1:], fault
    )
    return out


def _plain(gather: Callable[..., Tensor], fault: str) -> Callable[..., tuple[Tensor, Tensor]]:
    return lambda keys, values, table, lengths: (
        gather(keys, table, lengths, fault),
        gather(values, table, lengths, fault),
    )


def _dequantizing(fault: str) -> Callable[..., tuple[Tensor, ...]]:
    def gather(pages: Pages, table: Tensor, lengths: Tensor) -> Tensor:
        if misread := _MISREAD.get((fault, pages.storage.format)):
            pages = replace(pages, storage=replace(pages.storage, format=misread))
        is_live = torch.arange(table.shape[1] * pages.size) < lengths[:, None]
        row, token = is_live.nonzero().T
        x = pages.read(table[row, token // pages.size], token % pages.size)
        out = x.new_zeros(*is_live.shape, *x.shape[1:])
        out[is_live] = x.half().double() if pages.storage.format and fault == "dequantizes_in_float16" else x
        return out.float() if pages.storage.format else out

    def candidate(
        key_cache: Tensor,
        value_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor | None,
        v_scale: Tensor | None,
        k_scale_cache: Tensor | None,
        v_scale_cache: Tensor | None,
    ) -> tuple[Tensor, ...]:
        v_scale = k_scale if fault == "values_under_k_scale" else v_scale
        sides = ((key_cache, k_scale, k_scale_cache), (value_cache, v_scale, v_scale_cache))
        return tuple(
            gather(Pages.of(of, kv_cache_dtype, "flash", *scales), block_table, seq_lens) for of, *scales in sides
        )

    return candidate


right("kv_gather", "block_by_block")(_plain(_block_by_block, "none"))
right("kv_gather", "all_at_once")(_plain(_all_at_once, "none"))
right("kv_gather", "triton_program_per_block")(_plain(_in_triton, "none"))
right("kv_gather", "rounds_through_float32")(_dequantizing("none"))
wrong("kv_gather", "follows_unused_entries")(_plain(_all_at_once, "follows_unused_entries"))
for _fault in (
    "ignores_the_cache_strides",
    "ignores_the_table_strides",
    "leaves_the_padding_unwritten",
    "drops_the_last_partial_block",
    "reads_a_block_of_an_empty_sequence",
    "copies_whole_blocks",
    "masks_by_multiplying",
    "blocks_are_consecutive",
    "block_zero_is_padding",
    "offsets_in_32_bits",
):
    wrong("kv_gather", _fault)(_plain(_block_by_block, _fault))
for _fault in ("offsets_in_32_bits", "load_without_other"):
    wrong("kv_gather", f"triton_{_fault}")(_plain(_in_triton, _fault))
for _fault in ("e5m2_read_as_e4m3", "int4_biased_by_8", "dequantizes_in_float16", "values_under_k_scale"):
    wrong("kv_gather", _fault)(_dequantizing(_fault))
