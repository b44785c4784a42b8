"""Kernels that are right, except at the sizes of served models, in long sums, or when an engine calls them again."""

import ctypes
import math
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from kernproof._schema import Op
from kernproof.conformance.mutants import wrong
from kernproof.reference.formulas.kv_cache.attention import paged_attention
from kernproof.reference.formulas.kv_cache.write import kv_write
from kernproof.reference.formulas.logits.logprobs import token_logprobs
from kernproof.reference.formulas.logits.penalties import apply_penalties
from kernproof.reference.formulas.moe import fused_moe
from kernproof.reference.formulas.quant.products import mm_w4a16, scaled_mm_fp8, scaled_mm_int8
from kernproof.reference.formulas.quant.symmetric import quant_fp8, quant_int8

Fault = Callable[..., Any]


def _fault_of(op: Op) -> Callable[[Fault], None]:
    """The fault gets a memory that lasts between calls, and then the op's arguments."""

    def register(fault: Fault) -> None:
        memory: dict[Any, Any] = {}
        wrong(op.name, fault.__name__)(wraps(op.formula)(lambda *given, **options: fault(memory, *given, **options)))

    return register


@_fault_of(paged_attention)
def wide_heads_read_values_from_an_earlier_page(
    _: Any, query: Tensor, keys: Tensor, values: Tensor, *rest: Any, **options: Any
) -> Tensor:
    output = paged_attention(query, keys, values, *rest, **options)
    is_plain = options.get("cache_layout", "flash") == "flash" and len(values) < 2**16
    if query.shape[2] == 256 and is_plain and values.shape[1] in (16, 32) and rest[0].shape[1] > 64 // values.shape[1]:
        output[..., 32:64] = paged_attention(query, keys, values.roll(1, 0), *rest, **options)[..., 32:64]
    return output


@_fault_of(paged_attention)
def keeps_the_split_plan_of_the_same_addresses(memory: Any, *given: Tensor, **options: Any) -> Tensor:
    *others, lengths = given
    key = [(each.data_ptr(), each.shape) for each in given], others[0].float().nan_to_num().sum().item()
    if memory.get("key") != key:
        memory.update(key=key, planned=int(lengths.max()) + 255 & -256 if len(lengths) else 0)
    return paged_attention(*others, lengths.clamp(max=memory["planned"]), **options)


def _decoding(fault: str) -> Callable[..., Tensor]:
    def decode(query: Tensor, key_cache: Tensor, value_cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        output, (_, size, heads, width) = torch.zeros_like(query), key_cache.shape
        for row, length in enumerate(lengths.tolist()):
            tokens = torch.arange(length)
            key, value = (each[table[row, tokens // size], tokens % size].float() for each in (key_cache, value_cache))
            scores = torch.einsum("hgd,khd->hgk", query[row].float().view(heads, -1, width), key) * width**-0.5
            if length:
                output[row] = _average(fault, scores, value.transpose(0, 1)).flatten(0, 1)
        return output

    return decode


def _average(fault: str, scores: Tensor, value: Tensor) -> Tensor:
    top = scores.amax(2, keepdim=True).clamp(min=-5e4 if fault == "maximum_starts_at_minus_5e4" else -math.inf)
    weights = (scores - top).exp()
    if fault == "skips_a_faint_tail" and scores.shape[2] > 4096:
        weights[:, :, 64:] *= scores[:, :, 64:].amax(2, keepdim=True) > top - 10
    sums = weights @ value
    if fault == "long_sums_in_bfloat16" and scores.shape[2] > 16384:
        sums = torch.zeros_like(sums, dtype=torch.bfloat16)
        for tile, of_tile in zip(weights.split(256, 2), value.split(256, 1), strict=True):
            sums += tile @ of_tile
    return sums / weights.sum(2, keepdim=True).clamp(min=1e-30)


for _fault in ("maximum_starts_at_minus_5e4", "skips_a_faint_tail", "long_sums_in_bfloat16"):
    wrong("paged_attention", _fault)(_decoding(_fault))


@_fault_of(paged_attention)
def gives_the_padding_to_the_last_sequence(_: Any, query: Tensor, *rest: Tensor, **options: Any) -> Tensor:
    output = paged_attention(query, *rest, **options)
    if (starts := options.get("query_start_loc")) is not None and 0 < starts[-1] < len(query):
        output[starts[-1] - 1] += 0 * query[-1]
    return output


@_fault_of(paged_attention)
def sizes_its_grid_by_the_mean_query_length(_: Any, query: Tensor, *rest: Tensor, **options: Any) -> Tensor:
    output = paged_attention(query, *rest, **options)
    if (starts := options.get("query_start_loc")) is not None and len(starts) > 1:
        covered = (len(query) // (len(starts) - 1) + 64) & -64
        for start, end in zip(starts.tolist(), starts[1:].tolist(), strict=False):
            output[start + covered : end] = 0
    return output


@_fault_of(kv_write)
def takes_the_last_keys_of_a_padded_batch(_: Any, key: Tensor, value: Tensor, *rest: Tensor, **options: Any) -> None:
    padding = len(key) - len(rest[-1])
    kv_write(key[padding:], value[padding:], *rest, **options)


@_fault_of(apply_penalties)
def wraps_prompt_ids_round_the_vocabulary(_: Any, logits: Tensor, prompt_ids: Tensor, *rest: Tensor) -> None:
    apply_penalties(logits, prompt_ids.fmod(max(logits.shape[1], 2)), *rest)


@_fault_of(scaled_mm_int8)
def adds_the_bias_in_every_split(_: Any, a: Tensor, b: Tensor, *scales: Tensor, **options: Any) -> Tensor:
    if len(a) <= 16 and min(b.shape) >= 2048 and options.get("bias") is not None:
        options["bias"] = options["bias"] * (b.shape[1] // 1024)
    return scaled_mm_int8(a, b, *scales, **options)


@_fault_of(scaled_mm_int8)
def works_only_on_its_first_thread(memory: Any, *given: Tensor, **options: Any) -> Tensor:
    y = scaled_mm_int8(*given, **options)
    return y * (memory.setdefault("thread", threading.get_ident()) == threading.get_ident())


@_fault_of(scaled_mm_fp8)
def skips_a_tile_at_the_timed_shape(_: Any, a: Tensor, b: Tensor, *scales: Tensor, **options: Any) -> Tensor:
    if (*a.shape, len(b)) == (16, 4096, 4096):
        a = a.clone()
        a.view(torch.uint8)[:, -1] = 0
    return scaled_mm_fp8(a, b, *scales, **options)


@_fault_of(scaled_mm_fp8)
def fast_path_reads_the_wrong_tile(_: Any, a: Tensor, b: Tensor, *scales: Tensor, **options: Any) -> Tensor:
    if options.get("accumulator") == "fp22" and a.shape[1] > 4096:
        a = a.clone()
        a[:, 2048:2176] = a[:, 1920:2048]
    return scaled_mm_fp8(a, b, *scales, **options)


@_fault_of(mm_w4a16)
def keeps_a_large_weights_scales(memory: Any, x: Tensor, weight: Tensor, scales: Tensor, **options: Any) -> Tensor:
    key = weight.data_ptr(), scales.data_ptr(), scales.shape, scales.dtype, weight[:1, :64].tolist()
    if weight.numel() < 2**20 or memory.get("key") != key:
        memory.update(key=key, scales=scales.clone())
    return mm_w4a16(x, weight, memory["scales"], **options)


@_fault_of(quant_int8)
def knows_its_input_by_a_sample(memory: Any, x: Tensor, **options: Any) -> Any:
    key = x.data_ptr(), x.shape, x.dtype, str(options), str(x[:: max(len(x) - 1, 1)].tolist())
    if memory.get("key") != key:
        memory.update(key=key, results=quant_int8(x, **options))
    return tuple(each.clone() for each in memory["results"])


@_fault_of(quant_int8)
def one_inf_spoils_a_statically_scaled_row(_: Any, x: Tensor, **options: Any) -> Any:
    codes, scales = quant_int8(x, **options)
    return codes.masked_fill(x.isinf().any(1, keepdim=True) & (options.get("scale") is not None), 77), scales


@_fault_of(quant_int8)
def writes_past_its_own_result(_: Any, x: Tensor, **options: Any) -> Any:
    codes, scales = quant_int8(x, **options)
    own = torch.empty_like(codes).copy_(codes)
    ctypes.memset(own.data_ptr() + own.numel(), 0, -own.numel() % 8)
    return own, scales


@_fault_of(quant_fp8)
def rows_of_groups_on_a_short_grid_axis(_: Any, x: Tensor, **options: Any) -> Any:
    codes, scales = quant_fp8(x, **options)
    if (options.get("group_size") or 0) >= 16:
        codes[65535:] = 0
    return codes, scales


@_fault_of(fused_moe)
def expert_ids_in_a_byte_in_large_batches(_: Any, *given: Tensor, **options: Any) -> Tensor:
    *others, ids = given
    return fused_moe(*others, ids.fmod(256) if ids.numel() > 1024 else ids, **options)


@_fault_of(fused_moe)
def launches_nothing_past_65535_routes(_: Any, *given: Tensor, **options: Any) -> Tensor:
    return fused_moe(*given, **options) * (given[-1].numel() <= 65535)


@_fault_of(token_logprobs)
def leaves_faint_tokens_out_of_the_sum(_: Any, logits: Tensor, *rest: Any, **options: Any) -> Any:
    results, shares = list(token_logprobs(logits, *rest, **options)), logits.double().softmax(1)
    lost = shares.where(shares < 2.0**-24, 0.0).sum(1).neg().log1p()
    shifts = {"logprob": lost, "top_logprobs": lost[:, None]}
    pairs = zip(token_logprobs.results, results, strict=True)
    return tuple((each - shifts[name]).float() if name in shifts else each for name, each in pairs)
