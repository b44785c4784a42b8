"""moe_route."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernproof._harness import (
    Case,
    Choice,
    Draw,
    FloatType,
    Model,
    Recipe,
    Size,
    Spec,
    Traffic,
    Workload,
    bounded,
    require,
    unit_roundoff,
)
from kernproof._harness.fields import Value
from kernproof._integers import round_up
from kernproof._schema import FLOATS, Call, Result
from kernproof.conformance.specs.roundings import EXP, F32, compound, underflow
from kernproof.reference.formulas.decoder.routing import SCORING, group_merits, moe_route

Range = tuple[Tensor, Tensor]

_GROUPS = {"none": (1, 1), "4of8": (4, 8), "3of8": (3, 8), "1of2": (1, 2), "2of3": (2, 3), "4of4": (4, 4)}
_GROUPS |= {"5of32": (5, 32)}
_PATTERNS = ("normal", "wide", "integers", "close", "constant", "zeros", "shifted", "outliers", "masked", "nonfinite")
_QWEN = "E=128,K=8,dtype=bf16"
_DEEPSEEK = "E=256,K=8,dtype=f32,scoring=sigmoid,bias=small,groups=4of8,scale=2.5"


class MoeRoute(Spec):
    """Valid. A row's ids are distinct experts, in any order, even where its logits are NaN. They are the best for
    some scores within their error bound, in the best groups for those, so a near-tie may go either way. Weights are
    bounded, given the ids.
    """

    op = moe_route
    fields = {
        "T": Size(65537, usual=12, interpreted=130),
        "E": Size(1024, least=1, usual=70),
        "K": Size(32, least=1, usual=8),
        "dtype": FloatType(),
        "values": Choice(*_PATTERNS, telling=("normal", "wide", "normal", "integers", "close", "nonfinite")),
        "scoring": Choice(*SCORING, option="scoring"),
        "renormalize": Choice("yes", "no", option="renormalize"),
        "bias": Choice("none", "small", "negative", "large", "integers", option="bias"),
        "groups": Choice(*_GROUPS, option="num_groups", telling=("none", "none", "4of8", "3of8")),
        "scale": Choice("1", "2.5", "16", option="scale"),
    }
    typical = tuple(f"T={T},E={E},K=2,dtype=bf16" for T in (1, 33) for E in (8, 64))
    benchmarks = {f"{T}x128": f"T={T},{_QWEN}" for T in (2048, 16, 1)} | {
        f"{T}x256-groups": f"T={T},{_DEEPSEEK}" for T in (2048, 16)
    }
    batched = ("logits",)

    def served(self, model: Model, workload: Workload) -> list[dict[str, Value]]:
        sizes: dict[str, Value] = {"T": workload.tokens, "E": model.experts, "K": model.top_k}
        grouped = [sizes | {"scoring": "sigmoid", "bias": "small", "groups": "4of8"}] * (model.experts == 256)
        return [sizes, *grouped] if model.experts else []

    def other_options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        others = {"renormalize": True, "scale": 1.5, "scoring": "softmax"}
        return {name: value for name, value in others.items() if name in arguments}

    def settle(self, recipe: Recipe) -> Recipe:
        kept, count = _GROUPS[recipe.groups]
        experts = round_up(recipe.E, count)
        return recipe.but(E=min(experts, 4096 // count * count), K=min(recipe.K, min(experts, 4096) // count * kept))

    def work(self, recipe: Recipe) -> int:
        return 2 * recipe.T * (recipe.E + recipe.K)

    def traffic(self, recipe: Recipe) -> Traffic:
        return Traffic(recipe.T * (recipe.E * recipe.torch_dtype().itemsize + 8 * recipe.K))

    def accept(self, given: Call, results: Sequence[Tensor], wanted: Sequence[Result]) -> Sequence[Tensor]:
        """Ids may be int64, and weights of the logits' dtype."""
        weights, ids = results
        ids = ids.clamp(-1, 2**31 - 1).int() if ids.dtype == torch.int64 else ids
        return weights.float() if weights.dtype in FLOATS else weights, ids

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        arguments = {"logits": _logits(recipe, draw).to(recipe.torch_dtype()), "top_k": recipe.K}
        arguments |= self.options(recipe, "scoring") | ({"renormalize": False} if recipe.renormalize == "no" else {})
        if recipe.bias != "none":
            arguments["bias"] = _bias(recipe, draw)
        if recipe.groups != "none":
            arguments["top_groups"], arguments["num_groups"] = _GROUPS[recipe.groups]
        return arguments | ({} if recipe.scale == "1" else {"scale": float(recipe.scale)})

    def judge(self, case: Case) -> None:
        given, (weights, ids) = case.given, (case.got.weights, case.got.ids.long())
        require(
            "ids", f"must be from 0 to {given.logits.shape[1] - 1}", (ids >= 0) & (ids < given.logits.shape[1]), ids
        )
        counts = torch.zeros(given.logits.shape, dtype=torch.int64).scatter_add_(1, ids, torch.ones_like(ids))
        require("ids", "must not name an expert twice", counts.gather(1, ids) == 1, ids)

        true = SCORING[given.scoring](given.logits.double())
        has_nan = true.isnan().any(1, keepdim=True)
        is_free = has_nan | (given.logits == math.inf).any(1, keepdim=True)
        shares, scores = _scores(case, true)
        merits = shares if given.bias is None else _rounded(case, *(each + given.bias for each in scores))
        _check_choice(given, ids, counts > 0, merits, is_free)
        if "shows_nonfinite" in case.properties:
            shows = ~has_nan | ~weights.isfinite().all(1, keepdim=True)
            require("weights", "must show a NaN among the scores", shows.expand_as(weights), weights)
        low, high = _weights(case, ids, shares, scores)
        bounded("weights", weights, weights.double().where(is_free, (low + high) / 2), (high - low) / 2 * ~is_free)


def _logits(recipe: Recipe, draw: Draw) -> Tensor:
    """ "close" ones differ by less than a 16-bit score can show, and "shifted" ones overflow or underflow exp."""
    shape, per_row = (recipe.T, recipe.E), (recipe.T, 1)
    match recipe.values:
        case "wide":
            return draw.normal(shape) * 6
        case "close":
            return draw.normal(shape) * draw.powers_of_two(-14, -6, per_row)
        case "shifted":
            return draw.normal(shape) + draw.among([-200.0, -60.0, -12.0, 12.0, 100.0, -20000.0], per_row)
        case "masked":  # at times fewer than K are left
            is_masked = draw.uniform(shape) < draw.among([0.2, 0.95], per_row)
            return draw.normal(shape).masked_fill(
                is_masked.scatter(1, draw.places(recipe.E, per_row), False), -math.inf
            )
        case "nonfinite":  # as the padding of a captured batch can be
            spoiled = draw.among([math.nan, math.nan, math.inf, -math.inf], per_row)
            return spoiled.where(draw.chance(0.4, per_row), draw.floats(shape, torch.float32, "nonfinite"))
    return draw.floats(shape, recipe.torch_dtype(), recipe.values)


def _bias(recipe: Recipe, draw: Draw) -> Tensor:
    if recipe.bias == "integers":
        return draw.integers(-1, 1, (recipe.E,)).float() / 4
    spread = 1 / 8 if recipe.scoring == "sigmoid" else 1 / recipe.E
    return draw.normal((recipe.E,)) * spread + {"small": 0.0, "negative": -2.0, "large": 6.0}[recipe.bias]


def _between(case: Case) -> torch.dtype:
    return case.given.logits.dtype if case.conventions["intermediates"] == "input" else torch.float32


def _rounded(case: Case, low: Tensor, high: Tensor) -> Range:
    roundoff, lost = unit_roundoff(_between(case)), underflow(_between(case))
    return low - roundoff * low.abs() - lost, high + roundoff * high.abs() + lost


def _scores(case: Case, true: Tensor) -> tuple[Range, Range]:
    """Without the error that a row's scores share, which changes neither their order nor their ratios, and with it."""
    logits = case.given.logits.double()
    if case.given.scoring == "sigmoid":
        drift = (EXP + 2 * F32 * logits.abs().nan_to_num(posinf=0.0)) * (1 - true) + 4 * F32
    else:  # the difference may be taken before or after the product with log2(e)
        top = logits.amax(1, keepdim=True)
        drift = (EXP + F32 * (3 * (top - logits) + logits.abs() + top.abs() + 1)).nan_to_num(posinf=0.0)
    error = true * drift.clamp(max=80).expm1()
    if case.given.scoring == "sigmoid" and case.conventions["sigmoid"] == "tanh":
        error += EXP
    low, high = _rounded(case, true - error, true + error)
    low = low.clamp(min=0)
    if case.given.scoring == "sigmoid":
        return (low, high), (low, high)
    shared = error.sum(1, keepdim=True) + compound((logits.shape[1] + 2) * F32)
    return (low, high), (low * (1 - shared).clamp(min=0), high / (1 - shared).clamp(min=F32))


def _check_choice(given: Call, ids: Tensor, is_chosen: Tensor, merits: Range, is_free: Tensor) -> None:
    low, high = merits
    by_group = (given.num_groups, -1)
    weakest = high.gather(1, ids).amin(1, keepdim=True)
    # A group with a clearly better expert that was passed over cannot have been kept.
    best_left = low.masked_fill(is_chosen, -math.inf).unflatten(1, by_group).amax(2)
    is_used, is_barred = is_chosen.unflatten(1, by_group).any(2), best_left > weakest
    competes = is_used | (given.top_groups == given.num_groups)
    rival = best_left.masked_fill(~competes, -math.inf).amax(1, keepdim=True)
    require("ids", "must be the experts of highest merit", (high.gather(1, ids) >= rival) | is_free, ids)
    if given.top_groups == given.num_groups:
        return

    low, high = (group_merits(each, given.num_groups, given.bias is not None) for each in merits)
    if given.bias is not None:  # the sum of two is rounded, no more coarsely than they were
        slack = (merits[1] - merits[0]).unflatten(1, by_group).amax(2)
        low, high = low - slack, high + slack
    # The highest line that the kept groups can all reach. All others must be able to stay below it.
    last_kept = high.masked_fill(is_barred, -math.inf).topk(given.top_groups).values[:, -1:]
    line = last_kept.minimum(high.masked_fill(~is_used, math.inf).amin(1, keepdim=True))
    is_kept = is_used | (low > line)
    right = (is_kept.sum(1, keepdim=True) <= given.top_groups) & ~(is_kept & is_barred).any(1, keepdim=True)
    rule = f"must be the best experts of the best {given.top_groups} groups"
    require("ids", rule, (right | is_free).expand_as(ids), ids)


def _weights(case: Case, ids: Tensor, shares: Range, scores: Range) -> Range:
    given = case.given
    low, high = (each.gather(1, ids) for each in (shares if given.renormalize else scores))
    if given.renormalize:
        eps, summing = case.conventions["sum_eps"], compound((given.top_k + 2) * F32 + unit_roundoff(_between(case)))
        others_low, others_high = ((each.sum(1, keepdim=True) - each).clamp(min=0) for each in (low, high))
        low, high = (
            (low / (low + others_high + eps)).nan_to_num() * (1 - summing),
            high / (high + others_low) * (1 + summing),
        )
        low, high = _rounded(case, low, high)
    return (low, high) if given.scale == 1 else _rounded(case, *_rounded(case, low * given.scale, high * given.scale))
