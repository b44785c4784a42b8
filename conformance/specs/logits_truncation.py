"""top_k_top_p and min_p."""

import math
from typing import Any

import torch

from kernproof._harness import Case, Choice, Draw, Recipe, Violation, require
from kernproof.conformance.specs.logits_rows import LogitsSpec, draw_logits, logits_fields, on_full_batch, per_row
from kernproof.conformance.specs.logits_softmax import (
    EXP_ERROR,
    LOG_ERROR,
    descending,
    judged_rows,
    kept_tokens,
    softmax,
)
from kernproof.conformance.specs.roundings import F32
from kernproof.reference.formulas.logits.truncation import min_p, top_k_top_p

_USUAL_P = [0.1, 0.3, 0.5, 0.8, 0.9, 0.95, 0.99]
_EXTREME_P = [0.0, 2.0**-126, 1e-8, 1e-4, 0.999, 0.9999, 0.99999, 1 - F32]
_TOO_FEW, _TOO_MANY = "drops tokens that must stay", "keeps tokens that must go"


def _must_keep(what: str, missing: torch.Tensor, got: torch.Tensor, given: torch.Tensor) -> None:
    if missing.any():
        raise Violation("logits", f"must keep {what}", missing, got, given, cause=_TOO_FEW)


def _top_k(ordered: torch.Tensor, k: torch.Tensor, ties: str = "all") -> torch.Tensor:
    """Rows in descending order, with -inf for what top-k drops."""
    width, k = ordered.shape[1], k.long()[:, None]
    k = torch.where((k > 0) & (k < width), k, width)
    dropped = ordered < ordered.gather(1, k - 1) if ties == "all" else torch.arange(width) >= k
    return ordered.masked_fill(dropped, -math.inf)


def _mass_error(sum_error: torch.Tensor) -> torch.Tensor:
    """Two sums, the kept and the whole. Then a reciprocal, a product with it, and p * sum or 1 - p are rounded."""
    return 2 * sum_error + 4 * F32


class TopKTopP(LogitsSpec):
    """Top-k is exact. Top-p is valid: kept logits keep their bits, and no dropped logit exceeds a kept one. The kept
    mass is at least p - e, and without its smallest token it is below p + e. Which of several tied tokens stay is
    free.

    With u = 2^-24, e is twice the error of a float32 sum of exponentials, plus 4u. In that error each token's addition
    costs u or its own probability, whichever is less, so every order of summation passes. For a row of ten tokens e is
    about 7e-6, and for a flat row of 128,256 it is 0.015. Cases put p just outside e of a boundary, and have rows that
    are -inf but for a few tokens at tile edges.
    """

    op = top_k_top_p
    fields = {
        **logits_fields(),
        "k": Choice("mixed", "off", "small", "any", "near_V", 50, telling=("mixed", "mixed", "off", "small", "any")),
        "p": Choice(
            "mixed", "off", "usual", "boundary", "extreme", "0.9", telling=("mixed", "mixed", "off", "boundary")
        ),
        "index": Choice("int64", "int32"),
    }
    fixed = (
        "B=8,V=128256,dtype=f32,k=50,p=0.9,then=threads",
        "B=13,V=151937,dtype=bf16,values=mixed",
        "B=13,V=50257,dtype=f16,values=mixed,k=50,p=off,logits.layout=sliced",
        "B=13,V=65539,dtype=f32,values=mixed,k=off,p=boundary",
        # One row each, which is what an interpreted kernel has time for.
        "B=1,V=262208,dtype=f32,values=flat,k=off,p=0.9",
        "B=1,V=131073,dtype=f32,k=near_V,p=off",
        "B=1,V=50257,dtype=f32,values=long_tail,k=off,p=0.9",
        "B=1,V=32003,dtype=f32,values=clustered,k=50,p=off",
        "B=2,V=32771,dtype=f32,values=ends,k=off,p=boundary",
        "B=3,V=32003,dtype=f32,values=tile_edges,k=off,p=boundary",
        "B=1,V=32003,dtype=bf16,values=constant,k=50,p=0.9",
    )
    benchmarks = {
        "32x128256": on_full_batch("k=50,p=0.9"),
        "32x128256-top-p": on_full_batch("k=off,p=0.9"),
        "32x128256-flat": on_full_batch("values=flat,k=near_V,p=0.9"),
        "32x128256-equal": on_full_batch("values=constant,k=50,p=0.9"),
    }

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        logits, k = draw_logits(recipe, draw), _draw_k(recipe, draw)
        return {
            "logits": logits,
            "k": k.to(getattr(torch, recipe.index)),
            "p": _draw_p(recipe, draw, logits, k).float(),
        }

    def judge(self, case: Case) -> None:
        given, got, conventions = case.given, case.got.logits, case.conventions
        kept = kept_tokens(given.logits, got)
        live, x = judged_rows(given.logits)
        below_best = x < x.amax(1, keepdim=True)
        _must_keep("a token in every row", ~kept.any(1, keepdim=True) & ~below_best & live, got, x)
        lowest_kept = x.masked_fill(~kept, math.inf).amin(1, keepdim=True)
        _must_keep("every token above a kept one", ~kept & (x > lowest_kept) & live, got, x)

        # The kept tokens are now known to be the first `count` in descending order.
        count, p = kept.sum(1, keepdim=True).clamp(min=1), given.p.double()[:, None]
        ordered = _top_k(descending(x), given.k, conventions["top_k_ties"])
        in_top_k = (ordered > -math.inf).sum(1, keepdim=True)

        def hold(right: torch.Tensor, rule: str, tokens: torch.Tensor, shown: torch.Tensor) -> None:
            if (wrong := live & ~right).any():
                row = int(wrong.nonzero()[0, 0])
                found = f"with k={int(given.k[row])} and p={float(p[row]):.9g} it keeps {int(count[row])}"
                message = f"{rule.format(f'{float(shown[row]):.9g}')} ({found})"
                raise Violation("logits", message, wrong & tokens, got, cause=_TOO_MANY if tokens is last else _TOO_FEW)

        last = kept & (x == lowest_kept)
        following = ~kept & (x == x.masked_fill(kept, -math.inf).amax(1, keepdim=True))
        hold(count <= in_top_k, "must drop what is outside the top k, which has {} tokens", last, in_top_k)
        hold((count == in_top_k) | (p < 1), "must keep all of the top k, which has {} tokens", following, in_top_k)
        if not (p < 1).any():
            return
        true = softmax(ordered, conventions["sum_depth"])
        error, cumulative = _mass_error(true.error), true.probabilities.cumsum(1)
        mass = cumulative.gather(1, count - 1)
        hold((mass >= p - error) | (p >= 1), "must keep a mass of p, not {}", following, mass)
        needed = count - 1
        if conventions["top_p_ties"] == "all":
            tied_or_above = (ordered >= lowest_kept).sum(1, keepdim=True)
            hold(count == tied_or_above, "must keep all tokens tied with the last, {} in all", following, tied_or_above)
            needed = (ordered > lowest_kept).sum(1, keepdim=True)
        without = cumulative.gather(1, (needed - 1).clamp(min=0))
        is_fewest = (without < p + error) | (needed == 0) | (p >= 1)
        hold(is_fewest, "must keep the fewest tokens that reach p, and {} is reached before the last", last, without)


def _draw_k(recipe: Recipe, draw: Draw) -> torch.Tensor:
    rows, width = (recipe.B,), recipe.V
    kinds = {
        "off": draw.among(torch.tensor([0, 0, -1, -7, width, width + 1, 2 * width + 3, 2**31 - 1]), rows),
        "small": draw.among(torch.tensor([1, 1, 2, 3, 5, 8, 20, 40, 50, 64, 65, 100]), rows),
        "any": draw.places(width, rows) + 1,
        "near_V": (width - draw.integers(1, 3, rows)).clamp(min=1),
    }
    return per_row(draw, *kinds.values()) if recipe.k == "mixed" else kinds.get(recipe.k, torch.full(rows, 50))


def _draw_p(recipe: Recipe, draw: Draw, logits: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    rows = (recipe.B,)
    kinds = {
        "off": draw.among([1.0, 1.0, 1.0, 1 + 2 * F32, 2.0], rows),
        "usual": draw.among(_USUAL_P, rows),
        "extreme": draw.among(_EXTREME_P, rows),
        "0.9": torch.full(rows, 0.9, dtype=torch.float64),
    }
    if recipe.p in kinds:
        return kinds[recipe.p]
    # Just clear of the error on either side of a token's cumulative mass, where the least bias changes the answer.
    true = softmax(_top_k(descending(judged_rows(logits)[1]), k))
    cumulative = true.probabilities.cumsum(1)
    token = torch.searchsorted(cumulative, draw.uniform((recipe.B, 1))).clamp(max=recipe.V - 1)
    near = cumulative.gather(1, token) + draw.among([-1.5, 1.5, -4.0, 4.0], (recipe.B, 1)) * _mass_error(true.error)
    boundary = ((near[:, 0] * 2**22).round() / 2**22).clamp(2**-22, 1 - 2**-22)  # coarse, so all machines agree
    return (
        boundary if recipe.p == "boundary" else per_row(draw, boundary, kinds["off"], kinds["usual"], kinds["extreme"])
    )


class MinP(LogitsSpec):
    """Valid: a token within rounding of the threshold may stay or go. The most probable always stays."""

    op = min_p
    fields = {**logits_fields(), "p": Choice("mixed", "usual", "boundary", "extreme", "0.05")}
    fixed = ("B=8,V=128256,dtype=f32,then=threads", "B=1,V=262208,dtype=bf16,values=sparse,p=boundary")
    benchmarks = {"32x128256": on_full_batch("p=0.05")}

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        logits, rows = draw_logits(recipe, draw), (recipe.B,)
        x = judged_rows(logits)[1]
        top = x.amax(1).double()
        gap = (x.gather(1, draw.places(recipe.V, (recipe.B, 1)))[:, 0] - top).clamp(min=-40)
        kinds = {
            "usual": draw.among([0.01, 0.05, 0.1, 0.2, 0.5], rows),
            "boundary": (gap + 2 * draw.signs(rows) * _log_ratio_error(top, gap)).clamp(-40, 0).exp(),
            "extreme": draw.among([0.0, 0.0, 1e-20, 1e-8, 1 - F32, 1.0], rows),
        }
        p = per_row(draw, *kinds.values()) if recipe.p == "mixed" else kinds.get(recipe.p, torch.full(rows, 0.05))
        return {"logits": logits, "p": p.float()}

    def judge(self, case: Case) -> None:
        got = case.got.logits
        kept = kept_tokens(case.given.logits, got)
        live, x = judged_rows(case.given.logits)
        top, log_p = x.amax(1, keepdim=True).double(), case.given.p.double().log()[:, None]
        gap, error = x - top, _log_ratio_error(top, log_p.nan_to_num(neginf=0.0))
        may_go = ((gap < log_p + error) & (gap < 0)) | (x == -math.inf)
        _must_keep("a token that is p times as probable as the best", ~kept & ~may_go & live, got, x)
        require(
            "logits",
            "must drop a token less than p times as probable as the best",
            ~kept | (gap >= log_p - error) | ~live,
            got,
        )


def _log_ratio_error(top: torch.Tensor, log_p: torch.Tensor) -> torch.Tensor:
    """Of comparing x with top + log(p), or exp(x - top) / sum with p / sum."""
    return (LOG_ERROR + 3 * F32) * (1 + log_p.abs()) + EXP_ERROR + 2 * F32 * top.abs()
