"""rotary_embedding in plain torch, with one fault switched on at a time."""

import torch
from torch import Tensor

from kernproof.conformance.mutants import slips
from kernproof.conformance.mutants.switches import register, register_conventions


def _rows(way: str, positions: Tensor, cos_sin: Tensor) -> Tensor:
    positions = positions.long()
    match way:
        case "positions_in_16_bits":
            positions = positions % 2**16
        case "positions_end_at_131072":
            positions = positions.clamp(max=2**17 - 1)
        case "prefill_counts_on_from_the_first_position" if len(positions) > 256:
            positions = (positions[0] + torch.arange(len(positions))) % len(cos_sin)
        case "ignores_the_tables_stride":
            cos_sin = slips.as_if_contiguous(cos_sin)
    return cos_sin[positions, None]


def _turn(way: str, heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    half = cos.shape[2]
    partner = heads.shape[2] // 2 if way == "pairs_across_the_whole_head" else half
    if interleaved and way != "is_always_neox":
        first, second = heads[..., 0 : 2 * half : 2], heads[..., 1 : 2 * half : 2]
    else:
        first, second = heads[..., :half], heads[..., partner : partner + half]
    a, b = first.to(cos.dtype, copy=True), second.to(cos.dtype, copy=True)
    if way == "as_complex_numbers":
        turned = torch.complex(a, b) * torch.complex(cos, sin)
        first.copy_(turned.real), second.copy_(turned.imag)
        return
    first.copy_(a * cos - b * sin)
    second.copy_(b * cos + (first if way == "reads_what_it_has_just_written" else a) * sin)
    if way == "turns_on_to_a_power_of_two":
        heads[..., 2 * half : 1 << (2 * half - 1).bit_length()] *= cos[..., :1]


def _rotary(
    way: str, positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, interleaved: bool = False
) -> None:
    rows = _rows(way, positions, cos_sin)
    rows = rows.to(query.dtype) if way in ("narrows_a_float32_table", "rounds_each_product") else rows
    wide = {"in_float64": torch.float64, "rounds_each_product": query.dtype}.get(way, torch.float32)
    cos, sin = rows.to(wide).tensor_split(2, dim=2)
    match way:
        case "turns_backwards":
            sin = -sin
        case "skips_position_zero":
            cos, sin = cos.masked_fill(positions[:, None, None] == 0, 1), sin * (positions[:, None, None] != 0)
        case "key_has_the_token_stride_of_query":
            key = key.as_strided(key.shape, (query.stride(0), *key.stride()[1:]))
        case "heads_are_dense":
            query = query.as_strided(query.shape, (query.stride(0), query.shape[2], query.stride(2)))
        case "no_more_key_heads_than_query_heads":
            key = key[:, : query.shape[1]]
        case "at_most_4096_pairs_a_token" if query.shape[1] * cos.shape[2] > 4096:
            query = query[:, : 4096 // cos.shape[2]]
    for heads in (query, key):
        _turn(way, heads, cos, sin, interleaved)


register(
    "rotary_embedding",
    _rotary,
    ways="in_float32 in_float64 as_complex_numbers",
    faults="""positions_in_16_bits positions_end_at_131072 prefill_counts_on_from_the_first_position
    ignores_the_tables_stride pairs_across_the_whole_head is_always_neox reads_what_it_has_just_written
    turns_on_to_a_power_of_two narrows_a_float32_table turns_backwards skips_position_zero
    key_has_the_token_stride_of_query heads_are_dense no_more_key_heads_than_query_heads at_most_4096_pairs_a_token""",
)
register_conventions("rotary_embedding", _rotary, rounds_each_product={"intermediates": "input"})
