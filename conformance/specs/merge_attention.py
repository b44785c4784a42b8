"""merge_attention."""

import math
from collections.abc import Callable
from typing import Any

import torch

from kernproof._harness import (
    Axis,
    Case,
    Choice,
    Draw,
    FloatType,
    Model,
    Recipe,
    Size,
    Spec,
    Workload,
    bounded,
    require,
)
from kernproof._harness.contracts import exact
from kernproof.conformance.specs.roundings import EXP, F32, TINY
from kernproof.reference.formulas.kv_cache.merge import merge_attention


class MergeAttention(Spec):
    """Bounded. The bound allows float32 sums in any order, one part after another or all at once, logs of base 2
    inside, and an `exp` and a `log` within 4 ulp. Where every part is empty the results are exactly zeros and -inf.

    A row with NaN in a part that is not empty may hold anything, and must not disturb the others.
    """

    op = merge_attention
    fields = {
        "S": Size(257, usual=5, interpreted=17, default=2),
        "T": Size(16385, usual=9, interpreted=33),
        "H": Size(128, least=1, usual=6),
        "D": Size(576, least=1, usual=70),
        "dtype": FloatType(),
        "values": Choice(
            "normal", "outliers", "scaled", "zeros", "tiny", "positive", "nan", telling=("normal", "positive")
        ),
        "logs": Choice(
            *("close", "spread", "equal", "huge", "sunken", "one_part"),
            telling=("close", "spread", "one_part", "huge", "sunken"),
        ),
        "empty": Choice(
            "none", "some", "first", "trailing", "rows", "all", telling=("none", "some", "first", "trailing", "rows")
        ),
        "stale": Choice("finite", "nan", "inf"),
    }
    large = tuple(
        f"{shape},dtype=bf16,{kind}"
        for shape in ("S=2,T=2100,H=16,D=128", "S=2,T=70,H=128,D=512", "S=64,T=5,H=32,D=128", "S=130,T=3,H=16,D=512")
        for kind in ("logs=one_part", "empty=rows,stale=nan", "empty=first,stale=nan,logs=sunken,then=refill")
    )
    typical = tuple(f"S=2,T=16,H=8,D=64,dtype={dtype}" for dtype in ("f32", "f16", "bf16"))
    benchmarks = {
        "2x2048x32x128": "S=2,T=2048,H=32,D=128,dtype=bf16",
        "16x16x32x128": "S=16,T=16,H=32,D=128,dtype=bf16",
    }
    batched = ()

    def served(self, model: Model, workload: Workload) -> list[dict[str, int]]:
        """A prefix with its suffix, and the splits of a long context."""
        call = {"T": workload.tokens, "H": model.heads, "D": min(model.head_size, 512)}
        return [call | {"S": parts} for parts in {2, min(max(workload.context // 256, 2), 128)}]

    def axes(self, recipe: Recipe) -> dict[str, Axis]:
        return {"T": Axis({"outputs": 1, "lses": 1, "output": 0, "lse": 0})}

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        shape = (recipe.S, recipe.T, recipe.H)
        outputs = draw.floats((*shape, recipe.D), recipe.torch_dtype(), recipe.values.replace("nan", "normal"))
        part, lses = torch.arange(recipe.S)[:, None, None], draw.normal(shape).double()
        match recipe.logs:
            case "spread":
                lses *= draw.among([5.0, 40.0], shape[1:])
            case "equal":
                lses = lses[:1].expand(shape)
            case "huge":
                lses += draw.among([100.0, 800.0, 3e4], shape[1:])
            case "sunken":  # below the finite numbers that stand in for -inf
                lses += draw.among([-120.0, -2e4, -6e4, -2e6, -2e30], shape[1:])
            case "one_part":  # so that a lost part shows among any number
                lses += 12 * (part == draw.places(recipe.S, shape[1:]))
        if recipe.values == "nan":
            outputs[draw.chance(0.1, shape), draw.integer(0, recipe.D - 1)] = math.nan
            lses = lses.masked_fill(draw.chance(0.05, shape), math.nan)
        is_empty = {
            "none": part < 0,
            "some": draw.chance(0.5, shape),
            "first": part < draw.places(recipe.S, shape[1:]),
            "trailing": part > draw.places(recipe.S, (recipe.T, 1)),
            "rows": draw.chance(0.3, (recipe.T, 1)) | draw.chance(0.2, shape),
            "all": part >= 0,
        }[recipe.empty].expand(shape)
        if recipe.stale != "finite":
            outputs[is_empty] = float(recipe.stale)
        return {"outputs": outputs, "lses": lses.masked_fill(is_empty, -math.inf).float()}

    def judge(self, case: Case) -> None:
        lses, got = case.given.lses.double(), case.got
        is_empty = lses == -math.inf
        values = case.given.outputs.double().masked_fill_(is_empty[..., None], 0.0)
        lse, parts = lses.logsumexp(0), (~is_empty).sum(0)
        weights = (lses - lse).exp().masked_fill(is_empty, 0.0)
        true = (weights[..., None] * values).sum(0)

        # A weight's exponent: log2(e), and subtracting a maximum or a running lse, which rounds for every part.
        slip = F32 * (2 * lses.abs() + (parts + 2) * lse.abs() + 4 * (lse - lses)) + parts * (2 * EXP + 2 * F32)
        slip = slip.masked_fill(is_empty, 0.0).clamp(max=300)
        moved, least_total = weights * slip.expm1(), (weights * (-slip).exp()).sum(0)
        share = (moved + (weights + moved) * (2 * parts + 6) * F32 + TINY)[..., None]
        error = ((share * values.abs()).sum(0) + moved.sum(0)[..., None] * true.abs()) / least_total[..., None]
        error = (error + parts[..., None] * TINY).where(parts[..., None] > 0, 0.0)
        lse_error = (weights * slip).sum(0).maximum(F32 * (parts + 4) * lse.abs()) + EXP * (2 + parts)

        is_free = true.isnan().any(2)
        if "shows_nonfinite" in case.properties:
            require(
                "output",
                "must show a NaN of a part that is not empty",
                ~(true.isnan() & got.output.isfinite()),
                got.output,
            )
        bounded("output", got.output, true.where(~is_free[..., None], got.output.double()), error)
        bounded("lse", got.lse, lse.where(~is_free, got.lse.double()), lse_error)

    def follow_up(self, case: Case, call: Callable[..., Case]) -> None:
        """The harness takes a row from the first axis, where this op has its parts."""
        if case.recipe.then == "alone" and "batch_invariant" in case.properties and case.recipe.T:
            alone = call(outputs=case.given.outputs[:, -1:].clone(), lses=case.given.lses[:, -1:].clone())
            for name in self.op.results:
                exact(name, getattr(alone.got, name), getattr(case.got, name)[-1:])
