"""sample. Any generator passes, if its tokens have the right distribution and depend only on their own row."""

import math
from collections.abc import Callable
from typing import Any

import torch

from kernproof._harness import Case, Choice, Draw, Recipe, Size, Violation, require
from kernproof._harness.fields import Label
from kernproof.conformance.specs.logits_rows import (
    ONE_ROW,
    VALUES,
    LogitsSpec,
    draw_logits,
    logits_fields,
    on_full_batch,
    per_row,
)
from kernproof.conformance.specs.logits_softmax import judged_rows
from kernproof.conformance.specs.roundings import F32
from kernproof.conformance.specs.sample_statistics import Odds, is_too_often, misfit
from kernproof.conformance.specs.samplers import COUNTERS, Sampler, draw_counters, tokens_of_all_calls
from kernproof.reference.formulas.logits.sampling import sample

_IMPOSSIBLE = 50.0
"""Tokens this far below the best have a total probability under 1e-15, in any vocabulary."""

_MANY = "dtype=f32,rows=same,temperature=usual"
_AT_ONE = "dtype=f32,rows=same,temperature=one"
_IN_16_BITS = "rows=same,temperature=one"


class Sample(Sampler, LogitsSpec):
    """Valid, by distribution. Any generator passes if equal rows get equal tokens, no token is a dropped one,
    temperature 0 takes a largest logit, and a row of only -inf gets -1.

    A row's token must not change with the call or the batch, except as often as rounding explains, and must change
    with its seed and its step.

    Draws are counted in bins of token id and of probability, and tested by Hoeffding's bound; so is the number of
    different tokens, by McDiarmid's. A right kernel fails a
    test by chance less than once in 10^10, so a full check less than once in a million. The largest cases make four
    million draws from a few tokens, and a thousand from a real vocabulary. A pass states the smallest bias that it
    would have seen.
    """

    op = sample
    fields = {
        **logits_fields(*VALUES, "thin_tail", "unlikely", "aliased"),
        "B": Size(1025, usual=8),
        "rows": Choice("different", "same"),
        "temperature": Choice("mixed", "greedy", "one", "usual", "extreme", telling=("mixed", "one", "usual")),
        "counters": COUNTERS,
        "index": Choice("int64", "int32"),
        "calls": Label(1),
    }
    fixed = (
        "B=8,V=128256,dtype=f32,then=threads",
        "B=1,V=262208,dtype=bf16,values=sparse,temperature=one",
        f"B=2000,V=5,values=ties,counters=grid,{_MANY}",
        f"B=2000,V=13,counters=steps,{_MANY}",
        f"B=16384,V=4,values=flat,counters=grid,{_MANY}",
        f"B=16384,V=11,values=ties,counters=seeds,{_MANY}",
        "B=16384,V=37,dtype=bf16,temperature=usual",
        f"B=256,V=8209,values=long_tail,{_MANY}",
        f"B=48,V=70001,values=flat,{_MANY}",
        *(f"B=1024,V=4099,values=flat,dtype={dtype},{_IN_16_BITS}" for dtype in ("bf16", "f16")),
        *(f"B=70,V=24,values=flat,then={then},{_MANY}" for then in ("again", "alone")),
    )
    large = (
        f"B=48,V=70001,values=aliased,calls=3,{_AT_ONE}",
        f"B=96,V=70001,values=aliased,calls=6,{_AT_ONE}",
        f"B=40,V=50257,values=long_tail,calls=2,{_AT_ONE}",
        f"B=16384,V=5,values=flat,calls=256,{_MANY}",
        f"B=16384,V=16,counters=grid,calls=192,{_MANY}",
        f"B=64,V=128256,values=thin_tail,calls=8,{_AT_ONE}",
        f"B=64,V=128256,values=unlikely,calls=16,{_AT_ONE}",
        f"B=64,V=32000,values=sparse,calls=24,{_AT_ONE}",
        *(
            f"{case},dtype={dtype},{_IN_16_BITS}"
            for case in ("B=512,V=8209,values=flat,calls=8", "B=64,V=32000,values=thin_tail,calls=8")
            for dtype in ("bf16", "f16")
        ),
    )
    benchmarks = {
        "32x128256": on_full_batch("temperature=usual"),
        "32x128256-greedy": on_full_batch("temperature=greedy"),
    }

    def work(self, recipe: Recipe) -> int:
        return max(recipe.B, 1) * min(recipe.V + 112, ONE_ROW)

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        rows = (1 if recipe.rows == "same" else recipe.B,)
        kinds = {
            "greedy": torch.zeros(rows, dtype=torch.float64),
            "one": torch.ones(rows, dtype=torch.float64),
            "usual": draw.among([0.3, 0.6, 0.8, 1.5, 2.0], rows),
            "extreme": draw.among([1e-4, 0.01, 100.0], rows),
        }
        temperature = per_row(draw, *kinds.values()) if recipe.temperature == "mixed" else kinds[recipe.temperature]
        seeds, steps = draw_counters(recipe, draw)
        source = _originals(recipe.B)
        return {
            "logits": draw_logits(recipe, draw, rows[0])[source % max(rows[0], 1)],
            "temperature": temperature.float()[source % max(rows[0], 1)],
            "seeds": seeds[source],
            "steps": steps[source].to(getattr(torch, recipe.index)),
        }

    def judge(self, case: Case) -> None:
        _judge_draws(case, case.got.tokens[None])

    def follow_up(self, case: Case, call: Callable[..., Case]) -> None:
        given, tokens, recipe = case.given, case.got.tokens, case.recipe
        if recipe.calls > 1 and recipe.B:
            _judge_draws(case, tokens_of_all_calls(case, call, 1))
        if recipe.then not in ("again", "alone") or not (drawn := _drawn(case))[0].numel():
            return
        rows, odds = drawn

        def require_same(places: list[torch.Tensor], when: str) -> None:
            picked = [{name: getattr(given, name)[rows[each]] for name in self.op.tensors} for each in places]
            again, which = torch.cat([call(**each).got.tokens for each in picked]), torch.cat(places)
            if is_too_often(differs := again != tokens[rows[which]], odds.flips[which]):
                rule = f"must depend only on a row's logits, temperature, seed and step, but change {when}"
                raise Violation("tokens", rule, differs, again, tokens[rows[which]])

        backwards = torch.arange(len(rows)).flip(0)
        if recipe.then == "alone":
            require_same(list(backwards[:6].split(1)), "when it is alone")
            for count in {min(len(rows), 16), (len(rows) + 1) // 2}:
                require_same([backwards[:count]], f"in a batch of {count}")
            return
        require_same([backwards.flip(0)], "on a second call")
        for name, bits in (("seeds", 0x2AAA_AAAA), ("seeds", 1 << 47), ("steps", 0x2AAA_AAAA), ("steps", 1 << 16)):
            others = call(**{name: getattr(given, name) ^ bits}).got.tokens
            if is_too_often(same := (others == tokens)[rows], odds.coincidences):
                raise Violation("tokens", f"must be drawn anew under other {name}", same, others[rows])


def _distributions(case: Case) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The distinct rows of logits over their temperatures, which of them each row is, and which rows have a softmax."""
    logits, temperature = case.given.logits, case.given.temperature
    if case.recipe.rows == "same":
        logits, temperature = logits[:1], temperature[:1]
    live, logits = judged_rows(logits)
    kinds = torch.arange(len(case.given.logits)) % max(len(logits), 1)
    return logits.double() / temperature.masked_fill(temperature == 0, 1)[:, None], kinds, live[kinds, 0]


def _drawn(case: Case) -> tuple[torch.Tensor, Odds]:
    """The rows that draw at random, each with its own seed and step."""
    x, kinds, live = _distributions(case)
    rows = (live & (case.given.temperature != 0) & (_originals(len(kinds)) == torch.arange(len(kinds)))).nonzero()[:, 0]
    used, kinds = kinds[rows].unique(return_inverse=True)
    return rows, Odds.of(x[used], kinds)


def _judge_draws(case: Case, tokens: torch.Tensor) -> None:
    """Of several calls, one in each row of `tokens`."""
    given, (x, kinds, live) = case.given, _distributions(case)

    def hold(rule: str, right: torch.Tensor, expected: torch.Tensor | None = None) -> None:
        require("tokens", rule, right.squeeze(0), tokens.squeeze(0), None if expected is None else expected.squeeze(0))

    refused = ~live if "shows_nonfinite" in case.properties else given.logits.amax(1) == -math.inf
    hold("must be -1 for a row with no token to choose", ~refused | (tokens == -1))
    hold("must be in the vocabulary", ((tokens >= 0) & (tokens < x.shape[1])) | ~live)
    top = x.amax(1)[kinds]
    gap = top - x[kinds, tokens.masked_fill(~live, 0)]
    hold("must never be a dropped token", (gap < math.inf) | ~live)
    hold("must have the largest logit at temperature 0", (gap == 0) | (given.temperature != 0) | ~live)
    hold("must not be all but impossible", (gap < _IMPOSSIBLE + 4 * F32 * top.abs()) | ~live)
    copies = tokens[:, _originals(len(kinds))]
    hold(
        "must be the same for two rows with the same logits, temperature, seed and step",
        (tokens == copies) | ~live,
        copies,
    )
    rows, odds = _drawn(case)
    if len(rows) and (complaint := misfit(odds, tokens[:, rows])):
        is_drawn = torch.zeros_like(live).index_fill_(0, rows, True)
        raise Violation("tokens", f"must follow the distribution, but {complaint}", is_drawn, tokens[0])


def _originals(rows: int) -> torch.Tensor:
    """The last rows of a batch are copies of the first."""
    return torch.arange(rows) % max(rows - min(rows // 3, 8), 1)
