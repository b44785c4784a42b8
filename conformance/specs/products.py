"""scaled_mm_int8 and scaled_mm_fp8, and what all matrix products share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernproof._harness import (
    Axis,
    Case,
    Choice,
    Draw,
    Model,
    Recipe,
    Size,
    Spec,
    Traffic,
    Workload,
    unit_roundoff,
)
from kernproof._harness.fields import Field
from kernproof._integers import ceil_div
from kernproof._schema import Call, Result
from kernproof.conformance.specs import product_values as values
from kernproof.conformance.specs.product_contract import (
    CANCELLING,
    EXACT_PATTERNS,
    Product,
    bias_of,
    check_product,
    float_product,
)
from kernproof.conformance.specs.roundings import F32, compound
from kernproof.reference.formats import FORMATS, decode, encode
from kernproof.reference.formulas.quant.products import MAX_INT8_DEPTH, dequantized_fp8, scaled_mm_fp8, scaled_mm_int8

_THINNED_TERMS = 400
FIELDS: dict[str, Field] = {
    "M": Size(65537, usual=20, interpreted=130),
    "N": Size(262144, least=1, usual=40, interpreted=260),
    "K": Size(MAX_INT8_DEPTH, least=1, usual=300, interpreted=4200),
    "bias": Choice("no", "yes", "f32", option="bias", telling=("yes", "no", "yes", "f32")),
    "spread": Choice("even", "wide", "zeros", rare=True),
}
_SCALED_FIELDS: dict[str, Field] = {
    **FIELDS,
    "out_dtype": Choice("bf16", "f32", "f16", option="out_dtype"),
    "scale_a": Choice("each", "tensor", telling=("each", "each", "each", "tensor")),
    "scale_b": Choice("each", "tensor", telling=("each", "each", "each", "tensor")),
}


def square_benchmarks(settings: str = "") -> dict[str, str]:
    return {f"{M}x4096x4096": f"M={M},N=4096,K=4096{settings}" for M in (1, 16, 512)}


def gguf_benchmarks(name: str, settings: str = "") -> dict[str, str]:
    """Llama 3 8B's up projection, as llama.cpp can run it."""
    return {
        f"{M}x14336x4096-{name}": f"M={M},N=14336,K=4096,out_dtype=f32,operands=gguf{settings}" for M in (1, 16, 512)
    }


class MatrixProduct(Spec):
    def work(self, recipe: Recipe) -> int:
        M, N, K = max(recipe.M, 1), recipe.N, recipe.K
        return (M + N) * K // 2 + M * N + M * N * K // 256

    def accept(self, given: Call, results: Sequence[Tensor], wanted: Sequence[Result]) -> Sequence[Tensor]:
        """A kernel may leave its result in float32."""
        return [results[0].to(wanted[0].dtype)] if results[0].dtype == torch.float32 else results

    def served(self, model: Model, workload: Workload) -> list[dict[str, int]]:
        return [{"M": workload.tokens, "N": N, "K": K} for N, K in model.linears]

    def axes(self, recipe: Recipe) -> dict[str, Axis]:
        activations = [name for name in self.op.tensors if name not in self.op.weights]
        return {
            "M": Axis(dict.fromkeys((*activations, "y"), 0)),
            "N": Axis(dict.fromkeys(self.op.weights, 0) | {"y": 1}, int(recipe.settings.get("group_rows", 1))),
        }

    def bias(self, recipe: Recipe, draw: Draw, dtype: torch.dtype) -> dict[str, Tensor]:
        if recipe.bias == "no":
            return {}
        pattern = "integers" if recipe.values in EXACT_PATTERNS else "normal"
        return {"bias": draw.floats((recipe.N,), torch.float32 if recipe.bias == "f32" else dtype, pattern)}


class _Scaled(MatrixProduct):
    typical = tuple(f"M={M},N=256,K=512" for M in (1, 33))
    benchmarks = square_benchmarks()

    def operands(self, recipe: Recipe, draw: Draw, low: float, high: float, whole: int) -> list[Tensor]:
        """a and b as float32, yet to be rounded to codes. Exact patterns keep to integers within +-`whole`."""

        def operand(rows: int, is_weight: bool) -> Tensor:
            shape = (rows, recipe.K)
            if recipe.values == "extremes":
                return values.extremes(draw, *shape, low, high)
            if recipe.values == "thinned" and is_weight:  # so few terms that even 13 bits sum them exactly
                return draw.integers(-whole, whole, shape).float() * draw.chance(_THINNED_TERMS / recipe.K, shape)
            if recipe.values in EXACT_PATTERNS:
                return draw.integers(-whole, whole, shape).float()
            if recipe.values == "weights" and is_weight:
                weights = draw.floats(shape, torch.float32, "weights")
                return weights / weights.abs().amax(dim=1, keepdim=True).clamp(min=2.0**-126) * high
            codes = draw.normal(shape).mul_(high / 3.5)
            if recipe.values == ("sparse_weights" if is_weight else "sparse_rows"):
                codes *= values.few_places(draw, *shape)
            return codes.abs_() if recipe.values == "positive" else codes

        a, b = operand(recipe.M, False), operand(recipe.N, True)
        if recipe.values in CANCELLING:
            values.cancel(draw, a, b, recipe.values)
        return [a, b]

    def rest(
        self, recipe: Recipe, draw: Draw, grids: Sequence[tuple[int, int]], highs: Sequence[float]
    ) -> dict[str, Any]:
        """The scales, which bring the results to about 1, and the options that both ops have."""
        arguments: dict[str, Any] = {}
        for name, grid, high in zip(("scale_a", "scale_b"), grids, highs, strict=True):
            shape = grid if recipe[name] == "each" else ((1, 1), (1,), ())[(recipe.N + recipe.K) % 3]
            arguments[name] = values.scales(draw, shape, recipe.values, 2 / high, recipe.spread)
        if recipe.values == "nonfinite" and recipe.scale_a == "each":
            spoiled = draw.among([math.nan, math.inf], grids[0]).float()
            arguments["scale_a"] = spoiled.where(draw.chance(0.2 / grids[0][1], grids[0]), arguments["scale_a"])
        dtype = recipe.torch_dtype("out_dtype")
        return arguments | self.bias(recipe, draw, dtype) | ({} if dtype == torch.bfloat16 else {"out_dtype": dtype})

    def from_weights(self, rows: int, columns: int, dtype: str) -> str | None:
        return f"M=5,N={rows},K={columns},values=weights" if columns <= MAX_INT8_DEPTH else None

    def traffic(self, recipe: Recipe) -> Traffic:
        M, N, K = recipe.M, recipe.N, recipe.K
        return Traffic((M + N) * K + M * N * recipe.torch_dtype("out_dtype").itemsize, 2 * M * N * K)


class ScaledMmInt8(_Scaled):
    """The integer sum is exact. Only its scaling and the bias round, in float32."""

    op = scaled_mm_int8
    fields = {
        **_SCALED_FIELDS,
        "values": Choice(*values.SHARED_PATTERNS, "weights", telling=("normal", "cancelling", "normal", "extremes")),
        "zero_points": Choice("no", "each", "tensor", option="zero_points"),
        "operands": values.OPERANDS,
    }
    fixed = (
        "M=1,N=1536,K=4096,values=extremes,then=threads",
        "M=16,N=576,K=14336,values=cancelling,bias=yes,then=alone",
        "M=300,N=1100,K=1536,zero_points=each,bias=yes,out_dtype=f32,then=threads",
        "M=9,N=9,K=65536,values=extremes,zero_points=each,out_dtype=f32",
        "M=17,N=3,K=28672,values=climbing",
        "M=0,N=64,K=64,zero_points=each,bias=yes",
    )

    benchmarks = square_benchmarks() | gguf_benchmarks("q8_0")

    def settle(self, recipe: Recipe) -> Recipe:
        return values.settle_operands(recipe.but(K=min(recipe.K, MAX_INT8_DEPTH)))

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        a, b = (each.round_().to(torch.int8) for each in self.operands(recipe, draw, -128, 127, whole=127))
        arguments = {"a": a, "b": b} | self.rest(recipe, draw, [(recipe.M, 1), (recipe.N, 1)], [127, 127])
        if recipe.operands == "gguf":
            rounded = values.as_in_gguf(a, recipe.K, arguments["scale_a"], arguments["scale_b"])
            arguments |= dict(zip(("a", "scale_a", "scale_b"), rounded, strict=True))
        if recipe.zero_points != "no":
            shape = (recipe.M, 1) if recipe.zero_points == "each" else (1, 1)
            ends = draw.among([-128, 127], shape).long()
            arguments["zero_points"] = ends.where(draw.chance(0.4, shape), draw.integers(-128, 127, shape)).int()
        return arguments

    def judge(self, case: Case) -> None:
        given = case.given
        a, b = given.a.double(), given.b.double()
        scale = given.scale_a.double() * given.scale_b.double().reshape(1, -1)
        zero_points = a.new_zeros(1, 1) if given.zero_points is None else given.zero_points.double()
        raw, shift = a @ b.T, zero_points * b.sum(dim=1)
        # The zero points' share may be taken off in floats. Each part is converted, scaled twice and added twice.
        error = compound(5 * F32) * ((raw.abs() + shift.abs()) * scale + bias_of(case).abs())
        if (accumulator := case.conventions["accumulator"]) != "int32":
            magnitude = (a.abs() + zero_points.abs()) @ b.abs().T
            rounds = (magnitude > 2**24) | (accumulator == "scaled")
            error += compound(a.shape[1] * F32) * magnitude * rounds * scale
        check_product(case, Product((raw - shift) * scale, error))


class ScaledMmFp8(_Scaled):
    """Bounded: a float32 sum in any order, a float32 rounding for each scale, and one rounding to the result. Cases
    also have rows with few non-zero terms, and sums that are exact in any order, which must be met exactly. Some
    are exact at any K in fp22's 13 bits too.
    """

    op = scaled_mm_fp8
    batched = ("a", "scale_a")
    fields = {
        **_SCALED_FIELDS,
        "values": Choice(
            *values.SHARED_PATTERNS, "codes", "subnormal", "thinned", "weights", telling=("thinned", *values.TELLING)
        ),
        "format_a": Choice("e4m3fn", "e4m3fnuz", "e5m2", rare=True),
        "format_b": Choice("same", "e4m3fn", "e4m3fnuz", "e5m2", rare=True),
        "group_size": Choice(
            "row", 128, 32, 64, 256, 16, 3, 1000, option="group_size", telling=("row", "row", 128, 128, 32)
        ),
        "group_rows": Choice(1, 128, 64, 5, option="group_rows", telling=(1, 1, 128, 128, 64)),
        "accumulator": Choice("f32", "fp22", option="accumulator", rare=True, telling=("f32", "f32", "fp22")),
    }
    fixed = (
        "M=1,N=1536,K=4096,values=integers,out_dtype=f32,then=threads",
        "M=3,N=576,K=7168,values=integers,group_size=128,group_rows=128,out_dtype=f32",
        "M=17,N=3,K=65536,values=climbing",
        "M=9,N=130,K=8320,values=thinned,group_size=128,out_dtype=f32",
        "M=16,N=576,K=7168,values=cancelling,group_size=128,group_rows=128,bias=yes",
        "M=300,N=1100,K=1536,values=integers,group_size=128,group_rows=128,out_dtype=f32,then=threads",
    )
    benchmarks = square_benchmarks() | {"16x4096x4096-blocks": "M=16,N=4096,K=4096,group_size=128,group_rows=128"}

    def settle(self, recipe: Recipe) -> Recipe:
        return recipe.rounded_up(K=recipe.group_size)

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        formats = FORMATS[recipe.format_a], FORMATS[recipe.format_a if recipe.format_b == "same" else recipe.format_b]
        stretch = recipe.values not in EXACT_PATTERNS
        codes = {}
        for name, to, operand in zip("ab", formats, self.operands(recipe, draw, -1, 1, whole=3), strict=True):
            if recipe.values in ("codes", "subnormal"):
                # Either operand's smallest codes meet the other's in some cases, and its largest in others.
                keep = 0x87 if recipe.values == "subnormal" and draw.integer(0, 2) else 0xFF
                raw = draw.bits(operand.shape, torch.uint8) & keep
                raw *= decode(raw, to).isfinite()
            else:
                slabs = (operand * to.max if stretch else operand).flatten().split(2**16)
                raw = torch.cat([encode(slab, to).view(torch.uint8) for slab in slabs]).view(operand.shape)
            if recipe.values == "nonfinite":
                special = (~decode(torch.arange(256).to(torch.uint8), to).isfinite()).nonzero()[:, 0].to(torch.uint8)
                spoiled = raw.scatter(1, draw.places(recipe.K, (len(raw), 1)), draw.among(special, (len(raw), 1)))
                raw = spoiled.where(draw.chance(0.2, (len(raw), 1)), raw)
            codes[name] = raw.view(to.dtype)
        options = self.options(recipe, "group_size", "group_rows", "accumulator")
        columns = recipe.K // options.get("group_size", recipe.K)
        grids = [(recipe.M, columns), (ceil_div(recipe.N, recipe.group_rows), columns)]
        return codes | self.rest(recipe, draw, grids, [each.max for each in formats]) | options

    def judge(self, case: Case) -> None:
        given, conventions = case.given, case.conventions
        x = dequantized_fp8(given.a, given.scale_a, given.group_size, 1)
        weight = dequantized_fp8(given.b, given.scale_b, given.group_size, given.group_rows)
        # Two scales, the product and the bias. In bfloat16 a scale is rounded, and so is what it gives.
        roundings = 4 * F32 + (4 * unit_roundoff(torch.bfloat16) if conventions["dequantized"] == "bf16" else 0)
        accumulator = 2.0**-13 if "fp22" in (given.accumulator, conventions["accumulator"]) else F32  # fp22 truncates
        check_product(case, float_product(case, x, weight, roundings=roundings, accumulator=accumulator))
