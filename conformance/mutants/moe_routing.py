"""moe_route and moe_align in plain torch, with one fault switched on at a time."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernproof.conformance.mutants.switches import register, register_conventions


def _scores(way: str, logits: Tensor, scoring: str) -> Tensor:
    wide = logits.float()
    if scoring == "sigmoid":
        scores = (1 + torch.tanh(wide / 2)) / 2 if way == "takes_sigmoid_from_tanh" else wide.sigmoid()
    elif way == "softmax_without_the_maximum":
        scores = wide.exp() / wide.exp().sum(1, keepdim=True)
    elif way == "padding_joins_the_softmax":
        scores = pad(wide, (0, -wide.shape[1] % 32)).softmax(1)[:, : wide.shape[1]]
    else:
        scores = wide.softmax(1)
    return scores.to(logits.dtype).float() if way == "rounds_the_scores" else scores


def _best(way: str, merits: Tensor, count: int) -> Tensor:
    if way == "ties_go_to_the_last":
        return merits.shape[1] - 1 - merits.flip(1).argsort(dim=1, descending=True, stable=True)[:, :count]
    if way == "ids_share_the_bits_of_the_merits" and merits.shape[1] > 64:
        merits = (merits.contiguous().view(torch.int32) & -(2**12)).view(torch.float32)
    ids = merits.argsort(dim=1, descending=True, stable=True)[:, :count]
    if way == "nan_rows_repeat_expert_zero":
        return ids * ~merits.isnan().all(1, keepdim=True)
    if way == "chosen_scores_become_zero":
        return ids.where(merits.gather(1, ids) != 0, 0)
    return ids.flip(1) if way == "in_rising_order" else ids


def _in_best_groups(way: str, merits: Tensor, count: int, kept: int, has_bias: bool) -> Tensor:
    """The experts that compete."""
    grouped = merits.unflatten(1, (count, -1))
    summed = {"a_group_is_its_best_expert": 1, "a_group_is_always_its_best_two": 2}.get(way, 1 + has_bias)
    best = grouped.topk(min(summed, grouped.shape[2])).values
    if way == "a_tie_for_best_counts_once" and best.shape[2] == 2:
        best[..., 1] = grouped.masked_fill(grouped == best[..., :1], -math.inf).amax(2)
    groups = best.sum(2).topk(kept).indices
    return (groups[..., None] * grouped.shape[2] + torch.arange(grouped.shape[2])).flatten(1)


def _route(
    way: str,
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    if bias is not None and way == "bias_before_the_scoring":
        logits, bias = logits + bias, torch.zeros_like(bias)
    scores = _scores(way, logits, scoring)
    merits = scores if bias is None else scores + (bias.bfloat16() if way == "bias_in_bfloat16" else bias)
    competing = _in_best_groups(way, merits, num_groups, top_groups, bias is not None)
    if way == "dropped_groups_count_as_zero":
        ids = _best(way, torch.zeros_like(merits).scatter(1, competing, merits.gather(1, competing)), top_k)
    elif way == "many_tokens_ignore_the_groups" and len(logits) > 512:
        ids = _best(way, merits, top_k)
    else:
        ids = competing.gather(1, _best(way, merits.gather(1, competing), top_k))
    is_biased = way == "weights_have_the_bias" or (
        way == "top_8_of_128_has_the_bias" and (top_k, *scores.shape[1:]) == (8, 128)
    )
    weights = (merits if is_biased else scores).gather(1, ids) * (scale if way == "scales_first" else 1)
    if renormalize and not (way == "one_expert_is_not_renormalized" and top_k == 1):
        total = weights.sum(1, keepdim=True) + (1e-20 if way == "adds_eps_to_the_sum" else 0)
        weights = weights / (total if way == "divides_zero_by_zero" else total.masked_fill(total == 0, 1))
    return weights * (1 if way == "scales_first" else scale), (ids % 256 if way == "ids_in_a_byte" else ids).int()


register(
    "moe_route",
    _route,
    ways="in_float32 ties_go_to_the_last in_rising_order",
    faults="""softmax_without_the_maximum padding_joins_the_softmax ids_share_the_bits_of_the_merits
    nan_rows_repeat_expert_zero chosen_scores_become_zero a_group_is_its_best_expert a_group_is_always_its_best_two
    a_tie_for_best_counts_once bias_before_the_scoring bias_in_bfloat16 dropped_groups_count_as_zero
    many_tokens_ignore_the_groups weights_have_the_bias top_8_of_128_has_the_bias scales_first
    one_expert_is_not_renormalized divides_zero_by_zero ids_in_a_byte""",
)


def _align(
    way: str, topk_ids: Tensor, num_experts: int, block_size: int, expert_map: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The results are no longer than they must be."""
    ids = (topk_ids.T if way == "routes_count_down_the_tokens" else topk_ids).flatten().long()
    count = len(ids)
    if way == "minus_one_is_the_last_expert" or (way == "small_batches_miss_the_guard" and count < 64):
        ids = ids % num_experts
    if way == "experts_in_a_byte":
        ids = ids.where(ids < 0, ids % 256)
    if expert_map is not None and way not in ("ignores_the_map", "keeps_absent_experts"):
        ids = expert_map[ids].long().where((ids >= 0) | (way == "maps_minus_one"), -1)
    counts = ids[ids >= 0].bincount(minlength=num_experts)
    blocks = counts // block_size + 1 if way == "a_full_block_gets_another" else (counts + block_size - 1) // block_size
    blocks = blocks.clamp(min=1) if way == "idle_experts_get_a_block" else blocks * (counts > 0)
    routes = count - 1 - ids.flip(0).argsort(stable=True) if way == "backwards" else ids.argsort(stable=True)
    routes = routes[ids[routes] >= 0]
    ranks = torch.arange(len(routes)) - (counts.cumsum(0) - counts)[ids[routes]]
    if way == "padding_comes_first":
        ranks += (blocks * block_size - counts)[ids[routes]]
    ranks = {"only_the_first_route": ranks * 0, "ranks_in_15_bits": ranks % 2**15}.get(way, ranks)
    padding = {"pads_with_minus_one": -1, "pads_with_the_token_count": len(topk_ids)}.get(way, count)
    used = int(blocks.sum()) * block_size
    places = torch.full((used + 5 * (way == "with_room_to_spare"),), padding)
    if way == "fills_only_4096_places":
        places[4096:] = 0
    places[(blocks.cumsum(0) - blocks)[ids[routes]] * block_size + ranks] = routes
    owners = torch.repeat_interleave(blocks)
    owners = expert_map[owners] if expert_map is not None and way == "keeps_absent_experts" else owners
    return places.int(), owners.int(), torch.tensor([len(routes) if way == "count_lacks_the_padding" else used]).int()


register(
    "moe_align",
    _align,
    ways="backwards padding_comes_first with_room_to_spare",
    faults="""routes_count_down_the_tokens minus_one_is_the_last_expert small_batches_miss_the_guard experts_in_a_byte
    ignores_the_map maps_minus_one a_full_block_gets_another idle_experts_get_a_block only_the_first_route
    ranks_in_15_bits pads_with_minus_one pads_with_the_token_count fills_only_4096_places count_lacks_the_padding""",
)
register_conventions(
    "moe_route",
    _route,
    rounds_the_scores={"intermediates": "input"},
    takes_sigmoid_from_tanh={"sigmoid": "tanh"},
    adds_eps_to_the_sum={"sum_eps": 1e-20},
)
register_conventions("moe_align", _align, keeps_absent_experts={"absent_experts": "kept"})
