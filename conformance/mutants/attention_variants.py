"""paged_attention's further options, mla_attention and merge_attention, with keys in splits that are merged."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from kernproof.conformance.mutants import slips
from kernproof.conformance.mutants.switches import register
from kernproof.reference.formulas.kv_cache.latent import read_latents
from kernproof.reference.formulas.kv_cache.pages import Pages

_SPLIT = 2048


def _merged(fault: str, outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    dtype, outputs = outputs.dtype, outputs.float()
    if fault == "at_most_64_parts":
        outputs, lses = outputs[:64], lses[:64]
    if fault == "stops_at_the_first_empty_part":
        lses = lses.masked_fill((lses == -math.inf).cumsum(0) > 0, -math.inf)
    if fault != "multiplies_an_empty_part_by_zero":
        outputs = outputs.masked_fill((lses == -math.inf)[..., None], 0.0)
    if fault in ("one_by_one", "rounds_after_each_part"):
        output, lse = outputs.new_zeros(outputs.shape[1:]), lses.new_full(lses.shape[1:], -math.inf)
        for part, log in zip(outputs, lses, strict=True):
            output, lse = _merged("", torch.stack([output, part]), torch.stack([lse, log]))
            output = output if fault == "one_by_one" else output.to(dtype).float()
        return output.to(dtype), lse
    floor = {"all_empty_gives_nan": -math.inf, "maximum_has_a_floor": -1e30}.get(fault, -3e38)
    top = torch.cat([lses, lses.new_full((1, *lses.shape[1:]), floor)]).amax(0)
    top = top * 0 if fault == "does_not_subtract_the_maximum" else top
    weights = (lses - top).exp2() if fault == "takes_logs_as_base_2" else (lses - top).exp()
    weights = ((lses - top) * math.log2(math.e)).exp2() if fault == "in_base_2" else weights
    weights = weights.to(dtype).float() if fault == "weights_in_the_outputs_dtype" else weights
    weights = weights * (weights > 1e-3) if fault == "skips_faint_parts" else weights
    total = weights.sum(0) + 1e-10 * (fault == "epsilon_in_the_total")
    output = (weights[..., None] * outputs).sum(0) / total.where(total != 0, 1.0)[..., None]
    if fault == "heads_of_at_most_256":
        output[..., 256:] = 0
    if fault == "tokens_times_heads_in_16_bits":
        output.flatten(0, 1)[65536:] = 0
    return output.to(dtype), top if fault == "lse_is_the_maximum" else top + total.log()


register(
    "merge_attention",
    _merged,
    ways="at_once one_by_one in_base_2",
    faults="""all_empty_gives_nan maximum_has_a_floor epsilon_in_the_total multiplies_an_empty_part_by_zero
    does_not_subtract_the_maximum takes_logs_as_base_2 lse_is_the_maximum stops_at_the_first_empty_part at_most_64_parts
    rounds_after_each_part weights_in_the_outputs_dtype skips_faint_parts heads_of_at_most_256
    tokens_times_heads_in_16_bits""",
)


def _in_splits(fault: str, scores: Tensor, value: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Of scores [heads, queries, keys] and values [heads or 1, keys, D]: the output and lse, with the queries first."""
    step = max(scores.shape[2], 1) if fault == "in_one_split" else _SPLIT
    outputs: list[Tensor] = []
    lses: list[Tensor] = []
    for part, v in zip(scores.split(step, 2), value.split(step, 1), strict=True):
        if sinks is not None and (not lses or fault == "sink_in_every_split"):
            part = torch.cat([part, sinks.float()[:, None, None].expand(-1, part.shape[1], 1)], 2)
        lses.append(part.logsumexp(2))
        outputs.append(part.softmax(2)[..., : v.shape[1]] @ v)
    most = 16 if fault == "at_most_16_splits" else None
    output, lse = _merged("", torch.stack(outputs[:most]), torch.stack(lses[:most]))
    if fault == "lse_of_the_first_split":
        lse = lses[0]
    elif fault == "lse_without_the_sink":
        lse = scores.logsumexp(2)
    return output.transpose(0, 1), lse.T / (math.log(2) if fault == "lse_in_base_2" else 1)


def _capped(fault: str, scores: Tensor, cap: float | None) -> Tensor:
    if cap is None or (fault == "no_cap_in_long_decodes" and scores.shape[1] == 1 and scores.shape[2] > _SPLIT):
        return scores
    x = scores / cap
    if fault == "tanh_overflows":
        return cap * (x.exp() - (-x).exp()) / (x.exp() + (-x).exp())
    return cap * (2 * (2 * x).sigmoid() - 1 if fault == "tanh_by_sigmoid" else x.tanh())


def _variant(
    fault: str,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor | None,
    sliding_window: int | None,
    chunk_size: int | None,
    soft_cap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    value_size: int | None,
    lse: Tensor | None,
) -> Tensor:
    heads, width = query.shape[1:]
    own_head = torch.arange(heads) // (heads // key_cache.shape[2])
    scale = ((value_size or width) if fault == "scale_of_the_value_size" else width) ** -0.5
    output = query.new_zeros(len(query), heads, value_size or width)
    if sinks is not None:
        sinks = sinks[own_head] if fault == "sink_of_the_kv_head" else sinks.float()
        sinks = _capped("", sinks, soft_cap) if fault == "caps_the_sink" else sinks
        sinks = None if fault == "no_sink_with_a_window" and sliding_window else sinks
    if lse is not None and fault != "lse_of_an_empty_sequence_unwritten":
        lse[:] = -math.inf if sinks is None else sinks
    starts = range(len(query) + 1) if query_start_loc is None else query_start_loc.tolist()
    for blocks, length, (begin, end) in zip(block_table, seq_lens.tolist(), pairwise(starts), strict=True):
        if not length or begin == end:
            continue
        own = torch.arange(length - end + begin, length)[:, None]
        first = (own + 1 - (sliding_window or length)).clamp(min=0)
        if chunk_size:
            of_chunk = (own[:1] if fault == "chunk_of_the_first_query" else own) // chunk_size * chunk_size
            of_chunk = own + 1 - chunk_size if fault == "chunk_is_a_window" else of_chunk
            first = of_chunk if fault == "chunk_overrides_the_window" else first.maximum(of_chunk)
        tokens = torch.arange(int(first.min()), length)
        key, value = (
            Pages.of(each).read_sequence(blocks, int(tokens[0]), length).float()[:, own_head]
            for each in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[begin:end].float(), key) * scale
        behind = (own - tokens).short().float() if fault == "alibi_distance_in_16_bits" else (own - tokens).float()
        behind = behind[-1:] if fault == "alibi_from_the_last_query" else behind
        bias = 0 if alibi_slopes is None else -alibi_slopes[:, None, None] * behind
        scores = (
            _capped(fault, scores + bias, soft_cap)
            if fault == "alibi_before_the_cap"
            else _capped(fault, scores, soft_cap) + bias
        )
        hidden = -soft_cap if soft_cap and fault == "masks_before_the_cap" else -math.inf
        scores = scores.masked_fill((tokens > own) | (tokens < first), hidden)
        output[begin:end], logs = _in_splits(fault, scores, value.transpose(0, 1), sinks)
        if lse is not None:
            lse[begin:end] = logs
    if fault == "values_no_wider_than_keys":
        output[..., width:] = 0
    return output


register(
    "paged_attention",
    _variant,
    ways="tanh_by_sigmoid",
    faults="""sink_in_every_split sink_of_the_kv_head caps_the_sink no_sink_with_a_window tanh_overflows
    no_cap_in_long_decodes masks_before_the_cap alibi_before_the_cap alibi_distance_in_16_bits alibi_from_the_last_query
    chunk_of_the_first_query chunk_is_a_window chunk_overrides_the_window scale_of_the_value_size
    values_no_wider_than_keys lse_in_base_2 lse_of_the_first_split lse_without_the_sink
    lse_of_an_empty_sequence_unwritten""",
)


def _listed(fault: str, listed: Tensor) -> Tensor:
    if fault == "list_ends_at_the_first_padding":
        return listed[(listed < 0).cumsum(0) == 0]
    if fault == "padding_is_token_0":
        return listed.clamp(min=0)
    listed = listed[: 1024 if fault == "lists_of_at_most_1024" else None]
    return listed[listed >= 0]


def _latent(
    fault: str,
    query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    value_size: int,
    query_start_loc: Tensor | None,
    token_indices: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | None,
    lse: Tensor | None,
) -> Tensor:
    output, size = query.new_zeros(*query.shape[:2], value_size), cache.shape[1]
    logs = torch.full(query.shape[:2], 0.0 if fault == "empty_lse_is_zero" else -math.inf)
    query = slips.as_if_contiguous(query) if fault == "ignores_the_query_strides" else query
    scale = query.shape[2] ** -0.5 if fault == "scale_of_the_latent_size" else scale

    def attend(rows: slice, blocks: Tensor, tokens: Tensor, hidden: Tensor) -> None:
        latents = read_latents(cache, blocks[tokens // size], tokens % size, value_size, kv_cache_dtype, k_scale)[
            :, 0
        ].float()
        if fault == "rotary_part_misses_k_scale" and k_scale is not None:
            latents[:, value_size:] /= k_scale
        q = query[rows].float().transpose(0, 1)
        if fault == "heads_past_64_repeat":
            q = q[torch.arange(len(q)) % 64]
        if fault == "in_two_products":
            scores = q[..., :value_size] @ latents[:, :value_size].T + q[..., value_size:] @ latents[:, value_size:].T
        else:
            width = value_size if fault == "no_rotary_part_in_long_contexts" and len(tokens) > _SPLIT else None
            scores = q[..., :width] @ latents[:, :width].T
        value = latents[:, -value_size:] if fault == "value_is_the_end_of_the_key" else latents[:, :value_size]
        output[rows], logs[rows] = _in_splits(fault, (scores * scale).masked_fill(hidden, -math.inf), value[None])

    starts = range(len(query) + 1) if query_start_loc is None else query_start_loc.tolist()
    for blocks, length, (begin, end) in zip(block_table, seq_lens.tolist(), pairwise(starts), strict=True):
        if token_indices is None and length and end > begin:
            own = torch.arange(length - end + begin, length)[:, None]
            own = own[-1:] if fault == "drafts_see_each_other" else own
            attend(slice(begin, end), blocks, torch.arange(length), torch.arange(length) > own)
        for row in range(begin, end) if token_indices is not None and length else ():
            assert token_indices is not None
            if len(tokens := _listed(fault, token_indices[begin if fault == "drafts_share_a_list" else row].long())):
                attend(slice(row, row + 1), blocks, tokens, tokens < 0)
            elif fault == "empty_list_gives_nan":
                output[row] = math.nan
    if lse is not None:
        lse.copy_(logs)
    return output


register(
    "mla_attention",
    _latent,
    ways="in_splits in_one_split in_two_products",
    faults="""value_is_the_end_of_the_key scale_of_the_latent_size rotary_part_misses_k_scale
    no_rotary_part_in_long_contexts heads_past_64_repeat drafts_see_each_other drafts_share_a_list padding_is_token_0
    list_ends_at_the_first_padding lists_of_at_most_1024 empty_list_gives_nan empty_lse_is_zero lse_in_base_2
    lse_of_the_first_split at_most_16_splits ignores_the_query_strides""",
)
