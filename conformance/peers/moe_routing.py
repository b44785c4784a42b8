"""Peers of moe_route and moe_align."""

from collections.abc import Callable
from functools import partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor

from kernproof._backends import declare
from kernproof.conformance.peers import gpu_peer, peer
from kernproof.conformance.peers.libraries import vllm_cuda, vllm_module
from kernproof.conformance.peers.on_gpu import compiled
from kernproof.reference.formulas.decoder.routing import SCORING, group_merits, most_blocks

Candidate = Callable[..., Any]


@peer("vllm-torch", "moe_route", package="vllm")
def vllm_grouped_topk() -> Candidate:
    route = unwrap(vllm_module("model_executor.layers.fused_moe.router.grouped_topk_router").grouped_topk)

    @declare(dtypes="f32", multiple_of={"E": 64})
    def run(
        logits: Tensor,
        top_k: int,
        scoring: str,
        renormalize: bool,
        bias: Tensor | None,
        num_groups: int,
        top_groups: int,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        return route(logits, logits, top_k, renormalize, num_groups, top_groups, scoring, scale, bias)

    return run


@gpu_peer("vllm-cuda", "moe_route", package="vllm")
def vllm_topk_softmax() -> Candidate:
    route = vllm_cuda("_moe_C_stable_libtorch")._moe_C.topk_softmax

    @declare(contiguous=True)
    def run(logits: Tensor, top_k: int, renormalize: bool, weights: Tensor, ids: Tensor) -> None:
        route(weights, ids, torch.empty_like(ids), logits, renormalize, None, None)

    return run


@gpu_peer("vllm-cuda", "moe_align", package="vllm")
def vllm_align() -> Candidate:
    align = vllm_cuda("_moe_C_stable_libtorch")._moe_C.moe_align_block_size

    @declare(contiguous=True, at_most={"E": 992})
    def run(topk_ids: Tensor, num_experts: int, block_size: int, expert_map: Tensor | None, out: Any) -> None:
        align(topk_ids, num_experts, block_size, *out, expert_map)

    return run


def _route(
    logits: Tensor, top_k: int, scoring: str, bias: Tensor | None, num_groups: int, top_groups: int, scale: float
) -> tuple[Tensor, Tensor]:
    scores = SCORING[scoring](logits.float())
    merits = scores if bias is None else scores + bias
    if top_groups < num_groups:
        of_groups = group_merits(merits, num_groups, bias is not None)
        is_dropped = torch.ones_like(of_groups, dtype=torch.bool).scatter(1, of_groups.topk(top_groups).indices, False)
        merits = merits.unflatten(1, (num_groups, -1)).masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    ids = merits.topk(top_k).indices
    weights = scores.gather(1, ids)
    return weights / weights.sum(1, keepdim=True) * scale, ids.int()


def _align(topk_ids: Tensor, num_experts: int, block_size: int) -> tuple[Tensor, ...]:
    """No shape depends on the routing."""
    experts, routes = topk_ids.flatten().long().sort()
    counts = experts.new_zeros(num_experts).scatter_add(0, experts, torch.ones_like(experts))
    ends = ((counts + block_size - 1) // block_size * block_size).cumsum(0)
    shifts = ends - counts.cumsum(0) - (-counts % block_size)
    room = most_blocks(len(routes), num_experts, block_size)
    places = torch.arange(room * block_size, device=routes.device)
    sorted_routes = torch.full_like(places, len(routes)).scatter(0, places[: len(routes)] + shifts[experts], routes)
    owners = torch.searchsorted(ends, places[::block_size].contiguous(), right=True)
    return sorted_routes.int(), owners.int(), ends[-1:].int()


peer("torch", "moe_route", package="torch", timed_only=True)(lambda: _route)
peer("torch", "moe_align", package="torch", timed_only=True)(lambda: _align)
peer("torch.compile", "moe_route", package="torch", timed_only=True)(partial(compiled, _route))
peer("torch.compile", "moe_align", package="torch", timed_only=True)(partial(compiled, _align))
