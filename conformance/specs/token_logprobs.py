"""token_logprobs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kernproof._harness import Case, Choice, Draw, Recipe, Size, bounded, require
from kernproof._schema import Call, Result
from kernproof.conformance.specs.logits_rows import (
    VALUES,
    LogitsSpec,
    draw_logits,
    logits_fields,
    on_full_batch,
    per_row,
)
from kernproof.conformance.specs.logits_softmax import LOG_ERROR, Softmax, descending, judged_rows, softmax
from kernproof.conformance.specs.roundings import F32
from kernproof.reference.formulas.logits.logprobs import token_logprobs
from kernproof.reference.formulas.logits.rows import FLOAT32_MAX


class TokenLogprobs(LogitsSpec):
    """Logprobs are bounded and the rank is exact. Top ids are distinct and descending; tokens whose float32 logprobs
    can be equal may swap. The bound lets a float32 sum lose the tokens below 2^-24 that it adds after the best one, but
    not all of them wherever the best one stands.
    """

    op = token_logprobs
    fields = {
        **logits_fields(*VALUES, "faint"),
        "num_top": Size(1025, usual=8, interpreted=65, works_at_zero=True),
        "tokens": Choice("mixed", "anywhere", "edges", "best", "worst"),
        "index": Choice("int64", "int32"),
    }
    fixed = (
        "B=8,V=128256,dtype=f32,num_top=5,then=threads",
        "B=13,V=151937,dtype=bf16,values=mixed,num_top=20,logits.layout=sliced",
        "B=2,V=2053,dtype=f32,values=ties,num_top=1025",
        "B=4,V=8209,dtype=f32,values=faint,num_top=1",
        # Few rows, which is what an interpreted kernel has time for.
        "B=1,V=262208,dtype=f32,values=long_tail,num_top=2,tokens=worst",
        "B=1,V=131073,dtype=bf16,values=ramp,num_top=2,tokens=edges",
        "B=3,V=32003,dtype=f32,values=sparse,num_top=5",
        "B=2,V=32771,dtype=f32,values=ends,num_top=2",
        "B=1,V=65539,dtype=f32,values=tile_edges,num_top=2",
        "B=2,V=16411,dtype=f32,values=clustered,num_top=20",
        "B=2,V=67,dtype=f32,values=masked,num_top=65",
    )
    typical = tuple(f"{case},num_top=5" for case in LogitsSpec.typical)
    benchmarks = {"32x128256": on_full_batch("num_top=5,tokens=anywhere")}

    def settle(self, recipe: Recipe) -> Recipe:
        return recipe.but(V=max(recipe.V, recipe.num_top))

    def work(self, recipe: Recipe) -> int:
        """Many kernels go over the row once per top token."""
        return super().work(recipe) * (1 + recipe.num_top // 8)

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        logits = draw_logits(recipe, draw)
        kinds = {
            "anywhere": draw.integers(0, recipe.V - 1, (recipe.B,)),
            "edges": draw.places(recipe.V, (recipe.B,)),
            "best": logits.argmax(1),
            "worst": logits.argmin(1),
        }
        tokens = per_row(draw, *kinds.values()) if recipe.tokens == "mixed" else kinds[recipe.tokens]
        return {"logits": logits, "token_ids": tokens.to(getattr(torch, recipe.index)), "num_top": recipe.num_top}

    def accept(self, given: Call, results: Sequence[torch.Tensor], wanted: Sequence[Result]) -> Sequence[torch.Tensor]:
        """Ranks and ids may have any integer dtype."""
        return [each if each.is_floating_point() or each.dtype == torch.bool else each.long() for each in results]

    def judge(self, case: Case) -> None:
        got, own_id = case.got, case.given.token_ids.long()[:, None]
        live, logits = judged_rows(case.given.logits)
        x = logits.double()
        true, own = softmax(x, case.conventions["sum_depth"]), x.gather(1, own_id)

        def check_logprobs(name: str, found: torch.Tensor, of: torch.Tensor) -> None:
            logprobs = (of - true.top - true.log_sum).masked_fill(~live, math.nan)
            error = true.error + LOG_ERROR * (1 + true.log_sum) + _own_rounding(of, true)
            shown = found.view(of.shape)
            if "shows_nonfinite" not in case.properties:
                shown = shown.masked_fill(~live, math.nan)
            bounded(name, shown.view(found.shape), logprobs.view(found.shape), error.view(found.shape))

        check_logprobs("logprob", got.logprob, own)
        if case.recipe.values == "faint":
            _require_faint_tokens(got.logprob, own, true)
        rank = most = (x >= own).sum(1)
        if case.conventions["rank_by"] == "logprobs":
            most = (_as_float32_sees(x, true) >= _as_float32_sees(own - _merged_within(own, true), true)).sum(1)
        is_right = ((rank <= got.rank) & (got.rank <= most)) | ~live[:, 0]
        require("rank", "must count the tokens whose logit is at least the token's own", is_right, got.rank, rank)

        ids = got.top_ids
        require("top_ids", "must be in the vocabulary", ((ids >= 0) & (ids < x.shape[1])) | ~live, ids)
        in_order, places = ids.sort(dim=1, stable=True)
        repeats = torch.zeros_like(ids, dtype=torch.bool).scatter(1, places[:, 1:], in_order.diff(dim=1) == 0)
        require("top_ids", "must not name a token twice", ~repeats | ~live, ids)
        # Choosing by rounded logprobs is as good as choosing by logits.
        chosen, best = x.gather(1, ids.masked_fill(~live, 0)), descending(logits)[:, : ids.shape[1]]
        distance = (_as_float32_sees(chosen, true) - _as_float32_sees(best, true)).abs()
        is_top = (distance <= _merged_within(best, true)) | ~live
        require("top_ids", "must be the most probable tokens, in descending order", is_top, ids)
        check_logprobs("top_logprobs", got.top_logprobs, chosen)


def _require_faint_tokens(logprob: torch.Tensor, own: torch.Tensor, true: Softmax) -> None:
    """A float32 sum loses the faint tokens that come after the best one. In no order do they all, wherever that is."""
    if true.probabilities.shape[1] >= 4096 and len(true.probabilities.argmax(1).unique()) >= 4:
        counted = ((own - true.top)[:, 0] - logprob) / true.log_sum[:, 0]
        rule = "must count tokens below 2^-24 in its sum, at least those that come before the best one"
        require("logprob", rule, (counted > 0.2).any().expand(len(own)), logprob, (own - true.top - true.log_sum)[:, 0])


def _own_rounding(x: torch.Tensor, true: Softmax) -> torch.Tensor:
    """A logprob is (x - top) - log_sum, or x - (top + log_sum). This is the inner rounding of either."""
    return F32 * ((true.top - x).nan_to_num(posinf=0.0) + (true.top + true.log_sum).abs())


def _merged_within(x: torch.Tensor, true: Softmax) -> torch.Tensor:
    """Logits this close to x can have the same float32 logprob: two roundings each, of at most its size."""
    return 4 * F32 * ((true.top - x).nan_to_num(posinf=0.0) + true.log_sum)


def _as_float32_sees(x: torch.Tensor, true: Softmax) -> torch.Tensor:
    """x - top, with all that overflows alike."""
    return (x - true.top).clamp(min=-FLOAT32_MAX)
