"""token_logprobs in plain torch."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kernproof._backends import declare
from kernproof.conformance.mutants import right, slips
from kernproof.conformance.mutants.switches import register

OP = "token_logprobs"


def _log_softmax(logits: Tensor, fault: str) -> Tensor:
    x = logits.float()
    shifted = x - x.amax(1, keepdim=True)
    weights, width = shifted.exp(), x.shape[1]
    match fault:
        case "in_the_dtype_of_logits":
            return logits.log_softmax(1).float()
        case "no_maximum_subtracted":
            return x - x.exp().sum(1, keepdim=True).log()
        case "log_of_softmax":
            return x.softmax(1).log()
        case "minus_infinity_is_clamped":
            return x.log_softmax(1).clamp(min=torch.finfo(torch.float32).min)
        case "from_the_log_sum_exp":
            return x - x.logsumexp(1, keepdim=True)
        case "sums_one_by_one":
            return shifted - torch.from_numpy(np.cumsum(weights.numpy(), 1))[:, -1:].log()
        case "maximum_of_the_batch" if x.numel():
            shifted = x - x.max()
            weights = shifted.exp()
        case "sum_skips_the_tail_of_long_rows" if width > 8192:
            weights = weights[:, : width // 8 * 8]
        case "sum_skips_tiny_terms":
            weights = weights * (shifted > -10)
        case "exponentials_in_float16":
            weights = weights.half().float()
        case "sum_with_an_epsilon":
            weights = weights + 1e-5 / width
    return shifted - weights.sum(1, keepdim=True).log()


def _rank(x: Tensor, logprobs: Tensor, own_id: Tensor, fault: str) -> Tensor:
    own = x.gather(1, own_id)
    rank = (x >= own).sum(1)
    match fault:
        case "rank_from_zero":
            return rank - 1
        case "rank_ignores_ties":
            return (x > own).sum(1) + 1
        case "rank_by_logprobs":
            return (logprobs >= logprobs.gather(1, own_id)).sum(1)
        case "rank_in_16_bits":
            return rank & 0xFFFF
        case "rank_counts_the_padding":
            return rank + (own[:, 0] == -math.inf) * (-x.shape[1] % 16)
    return rank.int()


def _top_ids(x: Tensor, logprobs: Tensor, count: int, fault: str) -> Tensor:
    values, ids = x.topk(count)
    match fault:
        case "top_by_logprobs" | "rank_by_logprobs":
            return logprobs.topk(count).indices
        case "top_in_the_order_of_ids":
            return ids.sort(1).values
        case "top_repeats_tied_ids" if count:
            return (x[:, None] == values[:, :, None]).int().argmax(2)
        case "top_by_bfloat16":
            return x.bfloat16().topk(count).indices
        case "top_starts_from_zero":
            return ids * (values > 0)
        case "top_of_at_most_32":
            return ids * (torch.arange(count) < 32)
        case "top_ids_in_16_bits":
            return ids & 0xFFFF
    return ids.int()


def candidate(fault: str, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
    if fault == "ignores_the_row_stride":
        logits = slips.as_if_contiguous(logits)
    x, logprobs, own_id = logits.float(), _log_softmax(logits, fault), token_ids.long()[:, None]
    rank, top_ids = _rank(x, logprobs, own_id, fault), _top_ids(x, logprobs, num_top, fault)
    if fault == "normalises_its_input":
        logits.copy_(logprobs)
    return logprobs.gather(1, own_id)[:, 0], rank, logprobs.gather(1, top_ids.long()), top_ids


_FAULTS = """
    in_the_dtype_of_logits no_maximum_subtracted log_of_softmax minus_infinity_is_clamped maximum_of_the_batch
    sum_skips_the_tail_of_long_rows sum_skips_tiny_terms exponentials_in_float16 sum_with_an_epsilon rank_from_zero
    rank_ignores_ties rank_by_logprobs rank_in_16_bits rank_counts_the_padding top_in_the_order_of_ids
    top_repeats_tied_ids top_by_bfloat16 top_starts_from_zero top_of_at_most_32 top_ids_in_16_bits
    ignores_the_row_stride normalises_its_input
"""
register(OP, candidate, ways="from_the_log_sum_exp sums_one_by_one top_by_logprobs", faults=_FAULTS)
right(OP, "declares_rank_by")(declare(conventions={"rank_by": "logprobs"})(partial(candidate, "rank_by_logprobs")))
