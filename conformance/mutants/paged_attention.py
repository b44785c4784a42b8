"""paged_attention as an online softmax in plain torch, with one fault switched on at a time."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kernproof._backends import declare
from kernproof._integers import ceil_div, round_up
from kernproof.conformance.mutants import right, slips, wrong
from kernproof.reference.formulas.kv_cache.pages import Pages


def _is_seen(count: int, length: int, window: int | None, causal: bool, fault: str) -> Tensor:
    own = torch.arange(count)[:, None] + (0 if fault == "chunk_starts_at_zero" and count > 1 else length - count)
    behind = own - torch.arange(length)
    if not causal:
        return torch.ones_like(behind, dtype=torch.bool)
    if fault == "window_of_the_first_query" and window:
        return (behind >= 0) & (behind[:1] < window)
    reach = (window or length) + {"window_one_too_wide": 1, "window_one_too_narrow": -1}.get(fault, 0) * bool(window)
    return (behind >= (-1 if fault == "sees_the_next_token" else 0)) & (behind < reach)


def _online(scores: Tensor, value: Tensor, dtype: torch.dtype, fault: str) -> Tensor:
    """scores [heads, queries, tokens] and value [heads, tokens, D], in a few tiles."""
    start = {"maximum_starts_at_zero": 0.0, "hidden_tile_gives_nan": -math.inf}.get(fault, -3e38)
    top, total, sums = torch.full_like(scores[..., :1], start), torch.zeros(()), torch.zeros(())
    tile = max(32, scores.shape[2] // 16)
    for part, v in zip(scores.split(tile, 2), value.split(tile, 1), strict=True):
        highest = top * 0 if fault == "does_not_subtract_the_maximum" else top.maximum(part.amax(2, keepdim=True))
        weights, rescale = (part - highest).exp(), (top - highest).exp()
        total = total * rescale + weights.sum(2, keepdim=True)
        weights = weights.to(torch.bfloat16 if fault == "weights_in_bfloat16" else dtype).float()
        top, sums = highest, sums * (1 if fault == "does_not_rescale_the_sums" else rescale) + weights @ v
    return sums / (total + 1e-3 * (fault == "epsilon_in_the_total"))


def _attend(query: Tensor, key: Tensor, value: Tensor, is_seen: Tensor, scale: float, fault: str) -> Tensor:
    heads = torch.arange(query.shape[1])
    heads = heads % key.shape[1] if fault == "heads_interleaved" else heads // (len(heads) // key.shape[1])
    if fault == "flushes_subnormal_keys":
        key = slips.flushed(key, torch.float32)
    if fault == "widens_float16_values_without_subnormals" and value.dtype == torch.float16:
        value = slips.flushed(value)
    key, value = (each.to(query.dtype).float()[:, heads].transpose(0, 1) for each in (key, value))
    width = {"skips_the_tail_of_a_head": query.shape[2] // 8 * 8 or None, "heads_of_at_most_256": 256}.get(fault)
    scores = query.float().transpose(0, 1)[..., :width] @ key.mT[:, :width] * scale
    if fault == "scores_in_the_query_dtype":
        scores = scores.to(query.dtype).float()
    scores = scores.masked_fill(~is_seen, -1e3 if fault == "hides_with_a_finite_number" else -math.inf)
    return _online(scores, value, query.dtype, fault).transpose(0, 1)


def _tokens(first: int, length: int, size: int, fault: str) -> Tensor:
    first = first // size * size if fault == "reads_stale_values_before_the_window" else first
    end = round_up(length, size) if fault == "reads_stale_values_past_the_end" else length
    tokens = torch.arange(first, end)[: 32768 if fault == "at_most_32768_tokens" else None]
    return tokens[tokens != 511] if fault == "drops_the_end_of_a_partition" and length > 512 else tokens


def _candidate(fault: str) -> Callable[..., Tensor]:
    def candidate(
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        query_start_loc: Tensor | None,
        scale: float | None,
        causal: bool,
        sliding_window: int | None,
        kv_cache_dtype: str,
        k_scale: Tensor | None,
        v_scale: Tensor | None,
        k_scale_cache: Tensor | None,
        v_scale_cache: Tensor | None,
    ) -> Tensor:
        query = slips.as_if_contiguous(query) if fault == "ignores_the_query_strides" else query
        keys = Pages.of(key_cache, kv_cache_dtype, "flash", k_scale, k_scale_cache)
        values = Pages.of(value_cache, kv_cache_dtype, "flash", v_scale, v_scale_cache)
        values = replace(values, scale=None) if fault == "forgets_v_scale" else values
        if scale is None or (not scale and fault == "zero_scale_is_the_default"):
            scale = query.shape[2] ** -0.5
        starts = range(len(query) + 1) if query_start_loc is None else query_start_loc.tolist()
        output = torch.full(query.shape, math.nan if fault == "empty_sequence_gives_nan" else 0.0, dtype=query.dtype)
        for blocks, length, (begin, end) in zip(block_table, seq_lens.tolist(), pairwise(starts), strict=True):
            if length and end > begin:
                is_seen = _is_seen(end - begin, length, sliding_window, causal, fault)
                tokens = _tokens(int(is_seen.any(0).int().argmax()), length, keys.size, fault)
                key, value = (each.read(blocks[tokens // keys.size], tokens % keys.size) for each in (keys, values))
                is_seen = is_seen[:, tokens.clamp(max=length - 1)] & (tokens < length)
                output[begin:end] = _attend(query[begin:end], key, value, is_seen, scale, fault)
        return output

    return candidate


right("paged_attention", "online_softmax")(_candidate("none"))
right("paged_attention", "flushes_and_says_so")(
    declare(conventions={"subnormals": "flush"})(_candidate("flushes_subnormal_keys"))
)
for _fault in (
    "reads_stale_values_past_the_end",
    "reads_stale_values_before_the_window",
    "sees_the_next_token",
    "chunk_starts_at_zero",
    "window_one_too_wide",
    "window_one_too_narrow",
    "window_of_the_first_query",
    "hidden_tile_gives_nan",
    "hides_with_a_finite_number",
    "maximum_starts_at_zero",
    "does_not_subtract_the_maximum",
    "does_not_rescale_the_sums",
    "epsilon_in_the_total",
    "weights_in_bfloat16",
    "scores_in_the_query_dtype",
    "flushes_subnormal_keys",
    "widens_float16_values_without_subnormals",
    "heads_interleaved",
    "skips_the_tail_of_a_head",
    "heads_of_at_most_256",
    "at_most_32768_tokens",
    "drops_the_end_of_a_partition",
    "ignores_the_query_strides",
    "forgets_v_scale",
    "zero_scale_is_the_default",
    "empty_sequence_gives_nan",
):
    wrong("paged_attention", _fault)(_candidate(_fault))


def _decoder(attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """With the leading arguments alone. `attend` takes [H, group, D] and [H, tokens, D]."""

    def candidate(query: Tensor, key_cache: Tensor, value_cache: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        output, (size, heads) = torch.zeros_like(query), key_cache.shape[1:3]
        for row, length in enumerate(lengths.tolist()):
            if length:
                blocks = table[row, : ceil_div(length, size)]
                key, value = (each[blocks].flatten(0, 1)[:length].transpose(0, 1) for each in (key_cache, value_cache))
                output[row] = attend(query[row].unflatten(0, (heads, -1)), key, value).flatten(0, 1)
        return output

    return candidate


def _rounds_query_and_weights(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scaled = (query.float() * query.shape[2] ** -0.5).to(query.dtype)
    return (scaled.float() @ key.float().mT).softmax(2).to(query.dtype).float() @ value.float()


right("paged_attention", "torch_sdpa")(
    declare(conventions={"subnormals": "flush"})(  # where the processor has a bfloat16 dot product
        _decoder(lambda *three: scaled_dot_product_attention(*(x[None] for x in three))[0])
    )
)
right("paged_attention", "rounds_query_and_weights")(
    declare(conventions={"scaled_query": "query"})(_decoder(_rounds_query_and_weights))
)
