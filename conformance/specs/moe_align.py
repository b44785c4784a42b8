"""moe_align."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernproof._harness import Case, Choice, Draw, Model, Recipe, Size, Spec, Workload, exact, require
from kernproof._harness.fields import Value
from kernproof._schema import Call, Result
from kernproof.reference.formulas.decoder.routing import MOST_EXPERTS, moe_align, most_blocks


class MoeAlign(Spec):
    """Valid. `padded_count`, and the experts of the blocks in use, are exact. An expert's blocks hold its routes in
    any order, and T * K in their other places. What lies past `padded_count` is free, and may be of any length.
    """

    op = moe_align
    fields = {
        "T": Size(65537, usual=40, interpreted=1100),
        "K": Size(16, least=1, usual=4),
        "E": Size(1024, least=1, usual=9, interpreted=65),
        "block_size": Choice(16, 1, 64, 128, 32, 8, 256, 48, 3, telling=(16, 64, 128, 32, 48)),
        "routing": Choice("even", "same", "skewed", "apart", "full", "holes", "none"),
        "index": Choice("int32", "int64"),
        "expert_map": Choice("none", "range", "strided", "shuffled", option="expert_map"),
    }
    typical = tuple(f"T={T},K=2,E={E},block_size=32" for T in (3, 256) for E in (8, 64))
    benchmarks = {
        f"{T}x128-experts": f"T={T},K=8,E=128,block_size={size}" for T, size in ((2048, 64), (16, 16), (1, 16))
    }
    batched = ()

    def served(self, model: Model, workload: Workload) -> list[dict[str, Value]]:
        return [{"T": workload.tokens, "K": model.top_k, "E": model.experts}] if model.experts else []

    def settle(self, recipe: Recipe) -> Recipe:
        return recipe.but(E=min(recipe.E, MOST_EXPERTS))

    def work(self, recipe: Recipe) -> int:
        return 4 * most_blocks(recipe.T * recipe.K, recipe.E, recipe.block_size) * recipe.block_size + recipe.E

    def accept(self, given: Call, results: Sequence[Tensor], wanted: Sequence[Result]) -> Sequence[Tensor]:
        """Libraries leave more room, or less. What is missing cannot pass for a route or an expert."""
        if any(each.ndim > 1 or each.dtype != torch.int32 for each in results) or results[2].numel() != 1:
            return results
        flat = [each.flatten() for each in results]
        return [pad(each, (0, shape[0] - len(each)), value=-2) for each, (shape, _) in zip(flat, wanted, strict=True)]

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        ids = _experts(recipe, draw).view(recipe.T, recipe.K).to(getattr(torch, recipe.index))
        arguments = {"topk_ids": ids, "num_experts": recipe.E, "block_size": recipe.block_size}
        return arguments | ({} if recipe.expert_map == "none" else {"expert_map": _expert_map(recipe, draw).int()})

    def judge(self, case: Case) -> None:
        given, got, size = case.given, case.got, case.given.block_size
        maps_last = given.expert_map is not None and case.conventions["absent_experts"] == "kept"
        expert_map = None if maps_last else given.expert_map
        routes, owners, count = moe_align.formula(given.topk_ids, given.num_experts, size, expert_map=expert_map)
        exact("padded_count", got.padded_count, count)
        routes, owners = routes[: int(count)], owners[: int(count) // size]
        exact(
            "block_experts", got.block_experts[: len(owners)], given.expert_map[owners].int() if maps_last else owners
        )

        padding, places = given.topk_ids.numel(), got.sorted_routes[: len(routes)].long()
        require("sorted_routes", f"must be a route, or {padding}", (places >= 0) & (places <= padding), places)
        experts = owners.long().repeat_interleave(size)
        order = (experts * (padding + 1) + places).argsort(stable=True)
        expected = torch.empty_like(places).scatter_(0, order, routes.long())
        require("sorted_routes", "must hold each of an expert's routes once", places == expected, places, expected)


def _experts(recipe: Recipe, draw: Draw) -> Tensor:
    """ "apart" wastes the most room, with one route past whole blocks for each expert. "full" wastes none."""
    count, experts, size = recipe.T * recipe.K, recipe.E, recipe.block_size
    any_expert, routes = draw.integers(0, experts - 1, (count,)), torch.arange(count)
    match recipe.routing:
        case "same":
            return draw.places(experts, (recipe.K,)).repeat(recipe.T)
        case "skewed":
            return any_expert.where(draw.chance(0.2, (count,)), draw.places(experts, (1,)))
        case "apart" | "full":
            in_blocks = draw.integers(0, experts - 1, (count // size + 1,))[routes // size]
            spread = torch.cat([draw.permutation(experts), in_blocks])[:count]
            return (spread if recipe.routing == "apart" else in_blocks)[draw.permutation(count)]
        case "holes":
            return any_expert.masked_fill(draw.chance(0.3, (count,)), -1)
        case "none":
            return torch.full((count,), -1)
    return any_expert


def _expert_map(recipe: Recipe, draw: Draw) -> Tensor:
    ranks = draw.pick([2, 4, 8])
    rank, experts = draw.integer(0, ranks - 1), torch.arange(recipe.E)
    is_held = (experts % ranks if recipe.expert_map == "strided" else experts * ranks // recipe.E) == rank
    local = (is_held.cumsum(0) - 1).where(is_held, -1)
    return local[draw.permutation(recipe.E)] if recipe.expert_map == "shuffled" else local
