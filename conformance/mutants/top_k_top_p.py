"""top_k_top_p in plain torch: right ones, and a sort-softmax-cumsum with one fault switched on at a time."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kernproof._backends import declare
from kernproof.conformance.mutants import right, slips, wrong
from kernproof.conformance.mutants.switches import register

OP = "top_k_top_p"


def _outside_k(x: Tensor, k: Tensor, fault: str) -> Tensor:
    width = x.shape[1]
    k = (k.to(torch.int16) if fault == "k_in_16_bits" else k).long()[:, None]
    match fault:
        case "k_off_by_one":
            k = k + (k > 0)
        case "k_at_most_1024":
            k = torch.where(k < width, k.clamp(max=1024), k)
        case "k_of_zero_keeps_one":
            k = k.clamp(min=1)
    k = torch.where(k > 0, k, width).clamp(max=width)
    if fault == "exactly_k":
        return torch.arange(width) >= k
    kth = x.gather(1, k - 1)
    if fault == "minus_zero_is_below_zero":
        return (x < kth) | ((kth == 0) & ~kth.signbit() & x.signbit() & (k < width))
    return x.bfloat16() < kth.bfloat16() if fault == "k_compares_in_bfloat16" else x < kth


def _mass_before(x: Tensor, outside_k: Tensor, order: Tensor, fault: str) -> Tensor:
    weights = (x if fault == "no_maximum_subtracted" else x - x[:, :1]).exp()
    if fault != "p_before_k":
        weights = weights.masked_fill(outside_k, 0)
    counted = {
        "total_skips_the_tail": lambda: (order < x.shape[1] // 8 * 8) | (x.shape[1] < 8),
        "total_skips_tiny_terms": lambda: weights > 1e-4,
        "total_skips_token_4095": lambda: order != 4095,
    }.get(fault, lambda: torch.ones_like(outside_k))()
    probabilities = weights / (weights * counted).sum(1, keepdim=True)
    if fault == "probabilities_in_float16":
        probabilities = probabilities.half().float()
    cumulative = probabilities.cumsum(1)
    return cumulative if fault == "drops_the_token_that_reaches_p" else cumulative - probabilities


def by_sorting(fault: str, logits: Tensor, k: Tensor, p: Tensor) -> None:
    if fault == "ignores_the_row_stride":
        logits = slips.as_if_contiguous(logits)
    if fault == "settings_of_the_first_row":
        k, p = k[:1].expand_as(k), p[:1].expand_as(p)
    if fault == "nan_stops_the_batch" and logits.isnan().any():
        return
    x, order = logits.float().sort(1, descending=True)
    outside_k, p = _outside_k(x, k, fault), p[:, None]
    outside_p = _mass_before(x, outside_k, order, fault) >= (p + 1e-4 if fault == "p_with_an_epsilon" else p)
    match fault:
        case "one_token_too_many":
            outside_p = outside_p.roll(1, 1)
        case "keeps_all_ties_at_p":
            outside_p &= x < x.masked_fill(outside_p, math.inf).amin(1, keepdim=True).minimum(x[:, :1])
        case "nucleus_of_at_most_8192":
            outside_p[:, 8192:] = True
    if fault != "p_of_one_is_not_off":
        outside_p &= p < 1
    if fault != "can_keep_nothing":
        outside_p[:, 0] = False
    dropped = torch.empty_like(outside_k).scatter_(1, order, outside_k | outside_p)
    if fault == "shifts_the_kept":
        logits -= x[:, :1].to(logits.dtype)
    logits.masked_fill_(dropped, torch.finfo(logits.dtype).min if fault == "drops_to_the_lowest_number" else -math.inf)


_FAULTS = """
    k_in_16_bits k_off_by_one k_at_most_1024 k_of_zero_keeps_one exactly_k minus_zero_is_below_zero
    k_compares_in_bfloat16 no_maximum_subtracted p_before_k total_skips_the_tail total_skips_tiny_terms
    total_skips_token_4095 probabilities_in_float16 drops_the_token_that_reaches_p ignores_the_row_stride
    settings_of_the_first_row nan_stops_the_batch p_with_an_epsilon one_token_too_many keeps_all_ties_at_p
    nucleus_of_at_most_8192 p_of_one_is_not_off can_keep_nothing shifts_the_kept drops_to_the_lowest_number
"""
register(OP, by_sorting, ways="sort_softmax_cumsum", faults=_FAULTS)
right(OP, "declares_exactly_k")(declare(conventions={"top_k_ties": "exactly_k"})(partial(by_sorting, "exactly_k")))
right(OP, "declares_all_ties")(declare(conventions={"top_p_ties": "all"})(partial(by_sorting, "keeps_all_ties_at_p")))


@wrong(OP)
def sixteen_candidates_per_tile(logits: Tensor, k: Tensor, p: Tensor) -> None:
    """Right unless the top of a long row is in one place."""
    if logits.shape[1] >= 16384:
        is_small = ((k > 0) & (k <= 64))[:, None]
        for tile in logits.split(256, dim=1):
            tile.masked_fill_(is_small & (tile < tile.topk(min(16, tile.shape[1])).values[:, -1:]), -math.inf)
    by_sorting("none", logits, k, p)


@right(OP)
def sums_one_by_one_from_the_smallest(logits: Tensor, k: Tensor, p: Tensor) -> None:
    """The longest chain of float32 additions, on probabilities taken from the log-sum-exp."""
    x, order = logits.float().sort(1, descending=True)
    outside_k = _outside_k(x, k, "none")
    x = x.masked_fill(outside_k, -math.inf)
    ascending = (x - x.logsumexp(1, keepdim=True)).exp().flip(1)
    outside_p = (torch.from_numpy(np.cumsum(ascending.numpy(), 1)).flip(1) <= 1 - p[:, None]) & (p[:, None] < 1)
    outside_p[:, 0] = False
    logits.masked_fill_(torch.empty_like(outside_k).scatter_(1, order, outside_k | outside_p), -math.inf)


def by_threshold(on_values: bool, logits: Tensor, k: Tensor, p: Tensor) -> None:
    """Bisects for each threshold. On the floats' bits that is exact, and on their values it is not."""
    x = logits.float()
    magnitude = (x.view(torch.int32) & 0x7FFFFFFF).long()
    keys = x.double() if on_values else torch.where(x < 0, -magnitude, magnitude)

    def threshold(weights: Tensor, need: Tensor) -> Tensor:
        high = keys.amax(1, keepdim=True) + 1
        low = torch.where(x.isfinite(), keys, high - 1).amin(1, keepdim=True)
        for _ in range(20 if on_values else 33):
            middle = (low + high) / 2 if on_values else (low + high) // 2
            reaches = (weights * (keys >= middle)).sum(1, keepdim=True) >= need
            low, high = torch.where(reaches, middle, low), torch.where(reaches, high, middle)
        return low

    outside_k = (keys < threshold(torch.ones_like(x), k[:, None])) & (k[:, None] > 0)
    weights = (x - x.amax(1, keepdim=True)).exp().masked_fill(outside_k, 0)
    need = (p[:, None] * weights.sum(1, keepdim=True)).clamp(min=1)
    lowest = threshold(weights, need)
    tied = weights * (keys == lowest)
    before = (weights * (keys > lowest)).sum(1, keepdim=True) + tied.cumsum(1) - tied
    outside_p = (keys < lowest) | ((keys == lowest) & (before >= need))
    logits.masked_fill_(outside_k | (outside_p & (p[:, None] < 1)), -math.inf)


right(OP, "threshold_search")(partial(by_threshold, False))
wrong(OP, "threshold_search_of_20_steps")(partial(by_threshold, True))
