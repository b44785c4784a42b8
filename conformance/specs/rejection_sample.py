"""rejection_sample. Any generator passes, if acceptances and draws have the right odds and are their request's own."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from kernproof._harness import Case, Choice, Draw, Model, Recipe, Size, Traffic, Violation, Workload, require
from kernproof._harness.fields import Label
from kernproof._integers import ceil_div
from kernproof.conformance.specs.rejection_statistics import acceptance_misfit, draw_misfit
from kernproof.conformance.specs.roundings import F32
from kernproof.conformance.specs.sample_statistics import is_too_often
from kernproof.conformance.specs.samplers import COUNTERS, Sampler, draw_counters, tokens_of_all_calls
from kernproof.reference.formulas.logits.rejection import rejection_sample

_RATIO = 64 * F32
"""Of a probability that has been through a log and a softmax again, or of a uniform number with 24 bits."""
_IMPOSSIBLE = 1e-22
_FEWEST_DRAWS = 12


class RejectionSample(Sampler):
    """Valid, by distribution. A request's tokens are some of its drafts, one more token, and then -1. No draft is
    accepted that the target rules out, and none rejected that it likes at least as much as the draft did. A replacement
    is a token that the target likes more. A greedy request takes a largest probability at each place.

    Given the drafts, acceptances are counted by place and by chance, and draws by their cumulative probability in three
    orders. Together these give the output the target's distribution, whatever the draft's is, at the usual rule's rate
    of acceptance. A right kernel fails a case by chance less than once in 10^10.

    A request's tokens must not change with the call or the batch, except as often as rounding explains. Requests with
    other seeds, or with steps that are more than N apart, are independent.
    """

    op = rejection_sample
    fields = {
        "B": Size(1025, usual=40),
        "N": Size(33, usual=5),
        "V": Size(262208, least=1, usual=40),
        "values": Choice(
            "normal",
            "peaked",
            "sparse",
            "flat",
            "thin_tail",
            "unlikely",
            "certain",
            telling=("certain", "sparse", "peaked", "normal", "thin_tail"),
        ),
        "draft": Choice(
            "near",
            "other",
            "same",
            "one_hot",
            "disjoint",
            "truncated",
            "overconfident",
            telling=("near", "near", "other", "one_hot", "truncated"),
        ),
        "ids": Choice("drawn", "best", "anywhere", telling=("drawn", "drawn", "best")),
        "lengths": Choice("full", "ragged"),
        "stale": Choice("finite", "nan"),
        "greedy": Choice("default", "some", "all", "none", option="greedy", telling=("default", "some", "some", "all")),
        "counters": COUNTERS,
        "index": Choice("int64", "int32"),
        "calls": Label(1),
    }
    fixed = (
        "B=3,N=2,V=128256,values=sparse,greedy=some,then=threads",
        *(f"B=3,N=1,V={width},values=certain,draft=disjoint" for width in (50257, 151936, 201088)),
        *(
            f"B=4000,N=3,V=7,draft={draft},counters={counters}"
            for draft, counters in zip(("near", "other", "one_hot", "truncated", "near"), COUNTERS.values, strict=True)
        ),
        *(f"B=600,N=1,V=9,draft=other,counters={counters}" for counters in COUNTERS.values[1:]),
        "B=4000,N=4,V=13,lengths=ragged,greedy=some,stale=nan",
        *(f"B=200,N=2,V=24,then={then}" for then in ("again", "alone")),
    )
    large = (
        "B=16384,N=3,V=5,calls=24",
        "B=16384,N=1,V=4,draft=overconfident,calls=24",
        "B=400,N=1,V=4099,draft=other,calls=12",
        *(f"B=150,N=1,V=33000,values=sparse,draft=other,counters={each}" for each in ("seeds", "steps", "high_bits")),
        "B=8192,N=2,V=40,draft=one_hot,counters=grid,calls=8",
        *(f"B=2000,N={drafts},V=6,ids=best,lengths=ragged,greedy=some,calls=8" for drafts in (6, 9, 17, 33)),
        *(f"B=300,N=2,V={width},values=peaked,calls=6" for width in (1100, 4200)),
        *(
            f"B=64,N=1,V=33000,values={values},draft={draft},calls=8"
            for values in ("sparse", "thin_tail")
            for draft in ("other", "one_hot")
        ),
        *(
            f"B=24,N=1,V=151936,values={values},draft=other,calls=16"
            for values in ("sparse", "normal", "thin_tail", "unlikely")
        ),
        *(
            f"B=16,N=3,V=128256,values={values},ids=best,greedy=some,lengths=ragged,stale=nan"
            for values in ("sparse", "normal")
        ),
        *(f"B=70,N=1,V=33000,values=sparse,then={then}" for then in ("again", "alone", "refill")),
    )
    typical = ("B=8,N=3,V=100",)
    benchmarks = {
        "16x3x128256": "B=16,N=3,V=128256,values=peaked",
        "16x3x128256-greedy": "B=16,N=3,V=128256,values=peaked,ids=best,greedy=all",
    }
    batched = ("target_probs", "draft_probs", "draft_ids", "greedy", "seeds", "steps")

    def served(self, model: Model, workload: Workload) -> list[dict[str, int]]:
        drafts = workload.queries - 1
        return [{"B": workload.sequences, "N": drafts, "V": model.vocabulary}] if 0 < drafts < 8 else []

    def work(self, recipe: Recipe) -> int:
        return (recipe.N + 1) * (recipe.B * (recipe.V // 2 + 16) + _kinds(recipe) * recipe.V)

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        kind, each, index = torch.arange(recipe.B) % _kinds(recipe), (recipe.B, recipe.N), getattr(torch, recipe.index)
        p, q = _distributions(recipe, draw)
        points = (draw.uniform((ceil_div(recipe.B, len(q)), len(q), recipe.N)) + 2.0**-25).permute(1, 2, 0).contiguous()
        mass = q.double().cumsum(2)
        ids = torch.searchsorted(mass, points * mass[..., -1:]).permute(2, 0, 1).flatten(0, 1)[: recipe.B]
        if recipe.ids != "drawn":  # any token that the draft could have drawn
            others = p[kind, :-1].argmax(2) if recipe.ids == "best" else draw.places(recipe.V, each)
            is_possible = q[kind[:, None], torch.arange(recipe.N), others] > 0
            ids = others.where(is_possible & draw.chance(1 - 1 / (recipe.N + 2), each), ids)
        p, q = p[kind], q[kind]
        if recipe.lengths == "ragged":
            is_unused = torch.arange(recipe.N) >= draw.integers(0, recipe.N + 1, (recipe.B, 1))
            ids = ids.masked_fill(is_unused, -1)
            if recipe.stale == "nan":
                p[:, 1:][is_unused], q[is_unused] = math.nan, math.nan
        seeds, steps = draw_counters(recipe, draw)
        arguments = {"target_probs": p, "draft_probs": q, "draft_ids": ids.to(index), "seeds": seeds}
        arguments["steps"] = (steps * (recipe.N + 1)).to(index)
        share = {"some": 0.4, "all": 1.0, "none": 0.0}.get(recipe.greedy)
        return arguments if share is None else arguments | {"greedy": draw.chance(share, (recipe.B,))}

    def judge(self, case: Case) -> None:
        _judge_calls(case, case.got.tokens[None])

    def follow_up(self, case: Case, call: Callable[..., Case]) -> None:
        given, tokens, recipe = case.given, case.got.tokens, case.recipe
        if recipe.calls > 1 and recipe.B:
            _judge_calls(case, tokens_of_all_calls(case, call, recipe.N + 1))
        if recipe.then not in ("again", "alone") or not recipe.B:
            return
        # Rounding may move each edge between two tokens by a float32 sum of them all.
        support = (given.target_probs > 0).sum(2).amax(1).double()
        flips = (4 * support * (support * F32 + _RATIO) + 2 * recipe.N * _RATIO).clamp(max=1)
        backwards = torch.arange(recipe.B).flip(0)
        batches = {"on a second call": [backwards.flip(0)], "in another order": [backwards]}
        if recipe.then == "alone":
            batches = {
                "when it is alone": list(backwards[:6].split(1)),
                "in a smaller batch": [backwards[: (recipe.B + 1) // 2]],
            }
        for when, places in batches.items():
            tensors = {name: each for name in self.batched if (each := getattr(given, name)) is not None}
            again = torch.cat(
                [call(**{name: each[rows] for name, each in tensors.items()}).got.tokens for rows in places]
            )
            differs = again != tokens[which := torch.cat(places)]
            if is_too_often(differs.any(1), flips[which]):
                rule = f"must depend only on a request's own rows, seed and step, but change {when}"
                raise Violation("tokens", rule, differs, again, tokens[which])

    def traffic(self, recipe: Recipe) -> Traffic:
        """A random request reads the rows of its last token, and a greedy one the target's row of each token."""
        arguments = self.build(recipe, Draw(recipe.seed))
        counts = (self.op(**arguments) >= 0).sum(1)
        is_rejected = counts <= (arguments["draft_ids"] >= 0).sum(1)
        rows = counts.where(arguments.get("greedy", counts < 0), 1 + is_rejected)
        return Traffic(4 * int(rows.sum()) * recipe.V)


def _kinds(recipe: Recipe) -> int:
    """Request b has the distributions b % this, so that few need judging."""
    return max(min(recipe.B, 7 if recipe.V <= 4096 else 3), 1)


def _weights(recipe: Recipe, draw: Draw, values: str) -> torch.Tensor:
    rows = (_kinds(recipe), recipe.N + 1)
    shape = (*rows, recipe.V)
    if values == "flat":
        return torch.ones(shape, dtype=torch.float64)
    if values == "certain":  # so that one draw shows a lost part of the vocabulary
        return torch.zeros(shape, dtype=torch.float64).scatter_(2, draw.places(recipe.V, (*rows, 1)), 1.0)
    weights = draw.uniform(shape).add_(2.0**-4)
    if values == "normal":  # with a slope, so that a draw from the wrong part of a long row shows
        return weights * weights * (1 + 3 * (torch.arange(recipe.V) * draw.integers(1, 4, (*rows, 1)) // recipe.V % 2))
    rest = {"peaked": 0.5 / recipe.V, "thin_tail": 4 / recipe.V, "sparse": 0.0, "unlikely": 2.0**-90}[values]
    return (weights * rest).scatter_(2, draw.places(recipe.V, (*rows, 6)).sort().values, 1.0) * (weights + 0.5)


def _distributions(recipe: Recipe, draw: Draw) -> tuple[torch.Tensor, torch.Tensor]:
    """The target's [kinds, N + 1, V] and the draft's [kinds, N, V]."""

    def normalized(weights: torch.Tensor) -> torch.Tensor:
        total = (weights * 2.0**32).round_().sum(2, keepdim=True) * 2.0**-32  # exact, on any processor
        return (weights / total).float()

    weights = _weights(recipe, draw, recipe.values)
    own, place = weights[:, :-1], torch.arange(recipe.V)
    near = own * (1 + draw.uniform(own.shape) * (3 if recipe.N < 6 else 0.6))
    match recipe.draft:
        case "same":
            near = own
        case "other":
            near = _weights(recipe, draw, "normal" if recipe.values == "flat" else recipe.values)[:, :-1] + own / 4
        case "one_hot":  # as from a draft that looks up n-grams
            near = (place == near.argmax(2, keepdim=True)).double()
        case "truncated":
            near = near * (near >= near.amax(2, keepdim=True) / 2)
        case "disjoint" | "overconfident":  # the target gives the drafts no chance, or one in thousands
            is_drafts = (place % 2 != own.argmax(2, keepdim=True) % 2) | (recipe.V == 1)
            near = (near + 2.0**-10) * is_drafts
            left = draw.powers_of_two(-16, -9, (*own.shape[:2], 1)) * (recipe.draft == "overconfident")
            own *= torch.where(is_drafts & (recipe.V > 1), left, 1.0)
    return normalized(weights), normalized(near)


def _judge_calls(case: Case, tokens: torch.Tensor) -> None:
    """`tokens` is [calls, B, N + 1]."""
    given, (calls, batch, places) = case.given, tokens.shape
    p, q, width = given.target_probs, given.draft_probs, given.target_probs.shape[2]
    if not batch:
        return

    def hold(rule: str, right: torch.Tensor) -> None:
        require("tokens", rule, right.expand_as(tokens).squeeze(0), tokens.squeeze(0))

    place, request, ids = (
        torch.arange(places),
        torch.arange(batch)[:, None],
        pad(given.draft_ids.long(), (0, 1), value=-1),
    )
    hold("must be in the vocabulary, or -1", (tokens >= -1) & (tokens < width))
    last = ((tokens == ids) & (ids >= 0)).cumprod(2).sum(2, keepdim=True)
    hold("must have one token after the accepted drafts", (place != last) | (tokens >= 0))
    hold("must be -1 after the first token that is no draft", (place <= last) | (tokens == -1))

    def of_draft(chosen: torch.Tensor) -> torch.Tensor:
        if places == 1:
            return torch.zeros(chosen.shape, dtype=torch.float64)
        return q[request, place.clamp(max=places - 2), chosen.clamp(min=0)].double().where(ids >= 0, 0.0)

    is_greedy = (torch.zeros(batch, dtype=torch.bool) if given.greedy is None else given.greedy)[:, None]
    chosen_p = p[request, place, tokens.clamp(min=0)].double()
    if is_greedy.any():
        hold(
            "must have the largest probability in a greedy request",
            ~is_greedy | (place > last) | (chosen_p == p.amax(2)),
        )
    hold("must never be a token that the target rules out", (place > last) | (chosen_p > 0))
    chances = (p[request, place, ids.clamp(min=0)] / of_draft(ids)).clamp(max=1)
    is_tried = ~is_greedy & (ids >= 0) & (place <= last)
    hold("must accept a draft that the target likes at least as much", ~is_tried | (place < last) | (chances < 1))

    # The distinct distributions that a last token came from, each as one request has it.
    call, row = (~is_greedy.T).expand(calls, batch).nonzero().T
    at = last[call, row, 0]
    is_rejected, drawn = ids[row, at] >= 0, tokens[call, row, at]
    distinct, kinds = ((row % _kinds(case.recipe) * places + at) * 2 + is_rejected).unique(return_inverse=True)
    one = torch.zeros_like(distinct).scatter_(0, kinds, torch.arange(len(kinds)))
    target = p[row[one], at[one]].double()
    weights, rejections = target.clone(), one[is_rejected[one]]
    weights[is_rejected[one]] -= q[row[rejections], at[rejections]]
    totals = weights.clamp_(min=0).sum(1, keepdim=True)
    # Where rounding is all that is left of the target, any of its tokens will do.
    slacks = (_RATIO / totals[:, 0] + 2 * F32 * weights.count_nonzero(1)).clamp(max=1)
    is_possible = torch.ones_like(tokens, dtype=torch.bool)
    own_p, own_q = chosen_p[call, row, at], of_draft(tokens)[call, row, at]
    is_possible[call, row, at] = (own_p * (1 + _RATIO) - own_q > _IMPOSSIBLE * totals[kinds, 0]) | (slacks[kinds] == 1)
    hold("must end in a token that has a share of what the draft left of the target", is_possible)

    complaint = acceptance_misfit(
        (place < last)[is_tried], chances.expand_as(tokens)[is_tried], place.expand_as(tokens)[is_tried], _RATIO
    )
    if not complaint and len(drawn) >= _FEWEST_DRAWS:
        groups = {"last tokens": at >= 0, "replacements": is_rejected, "tokens after all drafts": ~is_rejected}
        groups |= {
            "replacements of a later draft": is_rejected & (at > 0),
            "last tokens of a short request": ids[row, -2 % places] < 0,
        }
        complaint = draw_misfit((weights + 1e-300) / (totals + 1e-300 * width), kinds, drawn, slacks, groups)
    if complaint:
        raise Violation(
            "tokens",
            f"must follow the target's distribution, but {complaint}",
            ~is_greedy & (tokens[0] >= 0),
            tokens[0],
        )
