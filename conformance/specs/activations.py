"""act_and_mul and act_and_mul_quant."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernproof._harness import (
    PATTERNS,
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
    unit_roundoff,
)
from kernproof._harness.fields import Field, Value
from kernproof._schema import Call, Result
from kernproof.conformance.specs.near import Near
from kernproof.conformance.specs.roundings import F32, TINY
from kernproof.conformance.specs.row_results import (
    QUANT_FIELDS,
    check_floats,
    check_quantized,
    quant_options,
    with_flat_scales_raised,
)
from kernproof.reference.formulas.decoder.activations import (
    ACTIVATIONS,
    OAI_ALPHA,
    act_and_mul,
    act_and_mul_quant,
    gate_and_up,
    limit_of,
)

SQUASHING = 16 * F32
"""An activation is g * s(g), with s from 0 to 1. This is the absolute error of s: exp or erf, and four roundings."""
_APPROXIMATE_TANH = 2.0**-12  # halved, in (1 + tanh) / 2
_VANISHED = 2.0**-26
"""(1 + tanh) / 2 is a multiple of 2^-25. Where s underflows it must have reached zero, or the error grows with g."""

_FIELDS: dict[str, Field] = {
    "M": Size(65537, usual=12, interpreted=130),
    "N": Size(65536, least=1, usual=200),
    "dtype": FloatType(),
    "values": Choice(*PATTERNS, "wide", "saturated", "weights", telling=("wide", "wide", "outliers", "saturated")),
    "activation": Choice(*ACTIVATIONS, option="activation"),
    "limit": Choice("none", "7", "10", "0.5", option="limit"),
    "interleaved": Choice("no", "yes", option="interleaved", telling=("no", "no", "yes")),
}
_SIZES = {f"{M}x4096": f"M={M},N=4096,dtype=bf16" for M in (2048, 16, 1)}


class Gated(Spec):
    """Bounded. An activation is gate * s, where s lies from 0 to 1 and is within 2^-20, or 2^-26 once it has
    underflowed. An element is free if gate * up overflows float32.
    """

    typical = tuple(f"M={M},N={N},dtype={dtype}" for M, N in ((7, 512), (83, 13824)) for dtype in ("f16", "bf16"))
    batched = ("x",)

    def served(self, model: Model, workload: Workload) -> list[dict[str, Value]]:
        return [{"M": workload.tokens * max(model.top_k, 1), "N": model.intermediate}]

    def other_options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        others = {"limit": 1.5, "activation": "silu", "interleaved": False}
        return {name: value for name, value in others.items() if name in arguments}

    def work(self, recipe: Recipe) -> int:
        return 2 * super().work(recipe)

    def from_weights(self, rows: int, columns: int, dtype: str) -> str | None:
        return None if columns % 2 else f"M={rows},N={columns // 2},dtype={dtype},values=weights"

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        """ "wide" values pass the limits, and "saturated" ones the points where exp overflows."""
        shape, dtype = (recipe.M, 2 * recipe.N), recipe.torch_dtype()
        if recipe.values == "wide":
            x = (draw.normal(shape) * 4).to(dtype)
        elif recipe.values == "saturated":
            x = (draw.normal(shape) * draw.among([1.0, 1.0, 8.0, 64.0], shape)).to(dtype)
        else:
            x = draw.floats(shape, dtype, recipe.values)
        options = self.options(recipe, "activation") | ({"interleaved": True} if recipe.interleaved == "yes" else {})
        return {"x": x, **options} | ({} if recipe.limit == "none" else {"limit": float(recipe.limit)})


class ActAndMul(Gated):
    op = act_and_mul
    fields = _FIELDS
    benchmarks = _SIZES | {
        f"2048x4096-{name}": f"{_SIZES['2048x4096']},activation={name}" for name in ("gelu", "gelu_tanh")
    }

    def judge(self, case: Case) -> None:
        check_floats(case, "y", _gated(case))

    def traffic(self, recipe: Recipe) -> Traffic:
        return Traffic(3 * recipe.M * recipe.N * recipe.torch_dtype().itemsize)


class ActAndMulQuant(Gated):
    """Scales and codes follow their rules, for any product within that bound."""

    op = act_and_mul_quant
    fields = _FIELDS | QUANT_FIELDS
    benchmarks = _SIZES | {
        "2048x4096-int8": f"{_SIZES['2048x4096']},format=int8",
        "2048x4096-groups": f"{_SIZES['2048x4096']},group_size=128",
    }

    def settle(self, recipe: Recipe) -> Recipe:
        return recipe.rounded_up(N=recipe.group_size)

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        return super().build(recipe, draw) | quant_options(recipe)

    def accept(self, given: Call, results: Sequence[Tensor], wanted: Sequence[Result]) -> Sequence[Tensor]:
        return with_flat_scales_raised(results, wanted)

    def judge(self, case: Case) -> None:
        check_quantized(case, _gated(case))

    def traffic(self, recipe: Recipe) -> Traffic:
        return Traffic(recipe.M * recipe.N * (2 * recipe.torch_dtype().itemsize + 1))


def _gated(case: Case) -> Near:
    given, conventions = case.given, case.conventions
    between = given.x.dtype if conventions["intermediates"] == "input" else torch.float32
    gate, up = gate_and_up(given.x.double(), given.activation, given.limit, given.interleaved)
    value, size, roundoff = ACTIVATIONS[given.activation](gate), gate.abs(), unit_roundoff(between)
    squashing = SQUASHING + (_APPROXIMATE_TANH if conventions["tanh"] == "approximate" else 0.0)
    error = size * torch.where(value.abs() < size * TINY, _VANISHED, squashing) + TINY
    factor = Near(up, torch.tensor(TINY, dtype=torch.float64))
    if given.activation == "swigluoai":  # the sigmoid's argument is rounded, and so is up + 1
        share = torch.sigmoid(OAI_ALPHA * gate)
        error += size * share * (1 - share) * (2 * OAI_ALPHA * roundoff * size).clamp(max=80).expm1()
        factor = factor.rounded(between)
    limit = limit_of(given.activation, given.limit)
    if limit is not None and (slip := abs(float(torch.tensor(limit, dtype=between)) - limit)):
        error, factor = error + 2 * slip * (gate == limit), Near(up, factor.error + slip)
    active = Near(value, error + size * roundoff * torch.finfo(between).tiny).rounded(between, 2)
    y = active.times(factor).rounded(torch.float32)
    is_zero = (gate == 0) | ((up == 0) & (given.activation != "swigluoai"))
    return y.exact_where(is_zero).free_where((gate * up).abs() > torch.finfo(torch.float32).max)
