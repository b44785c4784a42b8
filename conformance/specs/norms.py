"""rms_norm, fused_add_rms_norm and rms_norm_quant."""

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
    exact,
)
from kernproof._harness.fields import Field, Value
from kernproof._schema import Call, Result
from kernproof.conformance.specs.near import Near
from kernproof.conformance.specs.roundings import F32, TINY, compound
from kernproof.conformance.specs.row_results import (
    QUANT_FIELDS,
    check_floats,
    check_quantized,
    quant_options,
    with_flat_scales_raised,
)
from kernproof.reference.formulas.decoder.norms import fused_add_rms_norm, rms_norm, rms_norm_quant

_UNDER_THE_ROOT = 5 * F32
"""A square, the division by K as a product with a reciprocal, eps in float32, and its addition."""
_AFTER_THE_ROOT = 9 * F32
"""rsqrt to 4 ulp, and the product with x."""

_FIELDS: dict[str, Field] = {
    "M": Size(65537, usual=12, interpreted=130),
    "K": Size(131072, least=1, usual=300),
    "dtype": FloatType(),
    "values": Choice(*PATTERNS, "faint", "massive", "weights", telling=("integers", "outliers", "scaled", "massive")),
    "weight": Choice("near_one", "normal", "integers"),
    "weight.dtype": Choice("same", "f32", rare=True),
    "eps": Choice("1e-6", "1e-5", "1e-12", "0.25", "0", option="eps"),
    "weight_offset": Choice(0, 1, option="weight_offset"),
}
_SIZES = {f"{M}x4096": f"M={M},K=4096,dtype=bf16" for M in (2048, 16, 1)}


class Norm(Spec):
    """Bounded. Squares are summed in float32 in any order, and whole numbers exactly. A row is free if that sum
    overflows, or if its mean plus eps is below 2^-124. A residual is exact.
    """

    benchmarks = _SIZES
    typical = tuple(f"M={M},K={K},dtype={dtype}" for M, K in ((7, 768), (83, 4096)) for dtype in ("f16", "bf16"))

    def served(self, model: Model, workload: Workload) -> list[dict[str, Value]]:
        """Also the norms of DeepSeek's latent query and key."""
        return [{"M": workload.tokens, "K": K} for K in (model.hidden, *[1536, 512] * (model.head_size == 576))]

    def other_options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in (("eps", 0.125), ("weight_offset", 0.0)) if name in arguments}

    def from_weights(self, rows: int, columns: int, dtype: str) -> str | None:
        return f"M={rows},K={columns},dtype={dtype},values=weights"

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        size = recipe.K if recipe.settings.get("head_size", "row") == "row" else recipe.head_size
        x = _activations(recipe, draw, (recipe.M * recipe.K // size, size)).view(recipe.M, recipe.K)
        options = {name: float(value) for name, value in self.options(recipe, "eps", "weight_offset").items()}
        return {"x": x, "weight": _weight(recipe, draw, size), **options}

    def traffic(self, recipe: Recipe) -> Traffic:
        return Traffic(2 * recipe.M * recipe.K * recipe.torch_dtype().itemsize)


class RmsNorm(Norm):
    op = rms_norm
    fields = _FIELDS | {
        "head_size": Choice("row", 128, 64, 256, 80, 1, 3, option="head_size", telling=("row", "row", 128, 256))
    }
    benchmarks = _SIZES | {"2048x32x128": "M=2048,K=4096,head_size=128,dtype=bf16"}

    def served(self, model: Model, workload: Workload) -> list[dict[str, Value]]:
        """Also on each head of the query and the key, which are slices of their product."""
        heads: dict[str, Value] = {"M": workload.tokens, "head_size": model.head_size, "x.layout": "spaced"}
        counts = (model.heads, model.kv_heads) if model.head_size in (64, 80, 128, 256) else ()
        return [*super().served(model, workload), *(heads | {"K": count * model.head_size} for count in counts)]

    def settle(self, recipe: Recipe) -> Recipe:
        return recipe.but(head_size="row") if recipe.values == "weights" else recipe.rounded_up(K=recipe.head_size)

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        return super().build(recipe, draw) | self.options(recipe, "head_size")

    def judge(self, case: Case) -> None:
        x, size = case.given.x, len(case.given.weight)
        y = _norm(case, x.double().view(x.numel() // max(size, 1), size))
        check_floats(case, "y", Near(*(each.view(x.shape) for each in y)))


class FusedAddRmsNorm(Norm):
    op = fused_add_rms_norm
    fields = _FIELDS | {"residual": Choice("alike", "larger", "opposite")}

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        arguments = super().build(recipe, draw)
        return arguments | {"residual": _residual(recipe, draw, arguments["x"])}

    def judge(self, case: Case) -> None:
        check_floats(case, "x", _norm_of_sum(case))

    def traffic(self, recipe: Recipe) -> Traffic:
        return Traffic(2 * super().traffic(recipe).bytes)


class RmsNormQuant(Norm):
    """Scales and codes follow their rules, for any norm within that bound."""

    op = rms_norm_quant
    fields = _FIELDS | QUANT_FIELDS | {"residual": Choice("none", "alike", "larger", "opposite", option="residual")}
    batched = ("x", "residual")
    benchmarks = _SIZES | {
        "2048x4096-int8": f"{_SIZES['2048x4096']},format=int8",
        "2048x4096-groups": f"{_SIZES['2048x4096']},group_size=128",
    }

    def settle(self, recipe: Recipe) -> Recipe:
        return recipe.rounded_up(K=recipe.group_size)

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        arguments = super().build(recipe, draw) | quant_options(recipe)
        return arguments | ({} if recipe.residual == "none" else {"residual": _residual(recipe, draw, arguments["x"])})

    def accept(self, given: Call, results: Sequence[Tensor], wanted: Sequence[Result]) -> Sequence[Tensor]:
        return with_flat_scales_raised(results, wanted)

    def judge(self, case: Case) -> None:
        check_quantized(case, _norm(case, case.given.x.double()) if case.given.residual is None else _norm_of_sum(case))

    def traffic(self, recipe: Recipe) -> Traffic:
        passes = 1 if recipe.residual == "none" else 3
        return Traffic(recipe.M * recipe.K * (passes * recipe.torch_dtype().itemsize + 1))


def _activations(recipe: Recipe, draw: Draw, shape: tuple[int, int]) -> Tensor:
    """ "faint" rows have a mean square near eps. "massive" ones have a square beyond float16, as real models do."""
    if recipe.values == "faint":
        return (draw.normal(shape) * draw.powers_of_two(-13, -7, (shape[0], 1))).to(recipe.torch_dtype())
    if recipe.values == "massive":
        x = draw.floats(shape, recipe.torch_dtype())
        return x.scatter(1, draw.places(shape[1], (shape[0], 2)), (draw.normal((shape[0], 2)) * 4096).to(x.dtype))
    return draw.floats(shape, recipe.torch_dtype(), recipe.values)


def _weight(recipe: Recipe, draw: Draw, size: int) -> Tensor:
    dtype = recipe.torch_dtype() if recipe["weight.dtype"] == "same" else torch.float32
    if recipe.weight == "near_one":
        return (draw.normal((size,)) / 8 + (1 - recipe.weight_offset)).to(dtype)
    return draw.floats((size,), dtype, recipe.weight)


def _residual(recipe: Recipe, draw: Draw, x: Tensor) -> Tensor:
    """ "opposite" leaves little or nothing of the sum."""
    if recipe.residual == "opposite":
        return -x.where(draw.chance(0.7, x.shape) | draw.chance(0.3, (len(x), 1)), x * 0.875)
    other = _activations(recipe, draw, (recipe.M, recipe.K))
    return other * 4 if recipe.residual == "larger" else other


def _norm_of_sum(case: Case) -> Near:
    """Once the residual has been found right."""
    x, before, got = case.given.x, case.given.residual, case.got.residual
    total = x.double() + before.double()
    stored = before + x
    if case.conventions["subnormals"] == "flush":
        stored = got.where((got == 0) & (total.abs() < TINY), stored)
    exact("residual", got, stored)
    return _norm(case, stored.double(), (total - stored).abs() if case.conventions["sum"] == "f32" else None)


def _norm(case: Case, x: Tensor, moved: Tensor | None = None) -> Near:
    """Of rows in float64. Each use of an element may see it `moved` by so much."""
    given, conventions, size = case.given, case.conventions, x.shape[1]
    squares = x.square().sum(1, keepdim=True)
    under = squares / size + given.eps
    is_exact = (squares <= 2**24) & (x == x.round()).all(1, keepdim=True)
    terms = x.count_nonzero(dim=1)[:, None].masked_fill(is_exact, 0)
    drift = compound(terms * F32 + _UNDER_THE_ROOT) + 2 * TINY / under
    lost: Tensor | float = TINY
    if moved is not None:
        drift += (moved * (2 * x.abs() + moved)).sum(1, keepdim=True) / size / under + compound(size * F32) * (
            is_exact & moved.any(1, keepdim=True)
        )
        lost = moved + TINY
    inverse = under.rsqrt()
    relative = (1 - drift).rsqrt() * (1 + compound(_AFTER_THE_ROOT)) - 1
    normal = Near(x * inverse, (x.abs() * relative + lost * (1 + relative)) * inverse + TINY)
    if conventions["intermediates"] == "input":
        normal = normal.rounded(given.x.dtype)

    # The offset may also be applied as y * weight + y * offset, and the weight before the division.
    weight = given.weight.double()
    factor = Near(weight + given.weight_offset, 2 * F32 * (weight.abs() + abs(given.weight_offset)))
    if conventions["offset_weight"] == "weight" and given.weight_offset:
        factor = factor.rounded(given.weight.dtype)
    y = normal.times(factor)
    y = Near(y.value, y.error + 2 * F32 * y.size + TINY * (1 + inverse))
    is_zero = (x == 0) if moved is None else (x == 0) & (moved == 0)
    is_free = (squares * (1 + drift) >= torch.finfo(torch.float32).max) | (under < 4 * TINY)
    return y.exact_where(is_zero | (factor.size == 0)).free_where(is_free)
