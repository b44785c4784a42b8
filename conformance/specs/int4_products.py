"""mm_w4a16 and mm_w4a8."""

import math
from typing import Any

import torch
from torch import Tensor

from kernproof._harness import Case, Choice, Draw, FloatType, Recipe, Traffic, unit_roundoff
from kernproof._integers import round_up
from kernproof.conformance.specs import product_values as values
from kernproof.conformance.specs.product_contract import (
    CANCELLING,
    EXACT_PATTERNS,
    QUANTUM,
    Product,
    bias_of,
    check_product,
    float_product,
)
from kernproof.conformance.specs.products import FIELDS, MatrixProduct, gguf_benchmarks, square_benchmarks
from kernproof.conformance.specs.roundings import F32, TF32, compound
from kernproof.reference.formulas.quant.nibbles import pack_nibbles, unpack_nibbles
from kernproof.reference.formulas.quant.products import dequantized_int4, mm_w4a8, mm_w4a16

_SUMS_AT_ONCE = 2**21
_UNDERFLOW = 2.0**-149


class _Int4Product(MatrixProduct):
    def settle(self, recipe: Recipe) -> Recipe:
        return recipe.rounded_up(K=2 if recipe.group_size == "row" else math.lcm(2, recipe.group_size))

    def from_weights(self, rows: int, columns: int, dtype: str) -> str | None:
        size = next((size for size in (128, 64, 32) if columns % size == 0), "row")
        of_x = f",dtype={dtype}" if "dtype" in self.fields else ""
        return f"M=5,N={rows},K={round_up(columns, 2)}{of_x},values=weights,group_size={size}"


def _groups(recipe: Recipe) -> int:
    return 1 if recipe.group_size == "row" else recipe.K // recipe.group_size


class _Weights:
    """Drawn in steps, between which the activations are: released replay lines fix that order."""

    def __init__(self, recipe: Recipe, draw: Draw, is_narrow: bool) -> None:
        self.recipe, self.draw, grid = recipe, draw, (recipe.N, _groups(recipe))
        spread = "even" if is_narrow and recipe.spread == "wide" else recipe.spread
        self.scales = values.scales(draw, grid, recipe.values, 0.1, spread)
        if recipe.scale_signs == "mixed":
            self.scales *= draw.signs((recipe.N, 1) if recipe.values in CANCELLING else grid)
        self.zero_points = draw.bits(grid, torch.uint8) & 15 if recipe.zero_points != "no" else torch.full(grid, 8)

    def random_codes(self) -> Tensor:
        return self.draw.bits((self.recipe.N, self.recipe.K), torch.uint8) & 15

    def in_pattern(self, codes: Tensor, x: Tensor, reach: int) -> Tensor:
        """Some patterns change x, the scales or the zero points too. Codes that cancel are within +-`reach`."""
        recipe, draw, (N, K), size = self.recipe, self.draw, codes.shape, self.recipe.K // _groups(self.recipe)
        zeros = self.zero_points.to(torch.uint8).repeat_interleave(size, dim=1)
        match recipe.values:
            case "extremes":
                return values.extremes(draw, N, K, 0, 15).to(torch.uint8)
            case "positive":
                return codes.maximum(zeros)
            case "sparse_rows":
                x *= values.few_places(draw, len(x), K)
            case "sparse_weights":
                return codes.where(values.few_places(draw, N, K), zeros)
            case "cancelling" | "climbing":
                self.zero_points, steps = self.zero_points.clamp(3, 12), draw.integers(-reach, reach, (N, K))
                values.cancel(draw, x, steps, recipe.values)
                return (steps + self.zero_points.repeat_interleave(size, dim=1)).to(torch.uint8)
            case "weights":
                weights = draw.floats((N, K), torch.float32, "weights").view(*self.scales.shape, size)
                self.scales = (weights.abs().amax(dim=2) / 7).clamp(min=2.0**-14)
                return ((weights / self.scales[:, :, None]).round() + 8).to(torch.uint8).view(N, K)
        return codes

    def arguments(self, codes: Tensor, scale_dtype: torch.dtype) -> dict[str, Tensor]:
        arguments = {"weight": pack_nibbles(codes), "scales": self.scales.to(scale_dtype)}
        if self.recipe.zero_points != "no":
            arguments["zero_points"] = self.zero_points.to(getattr(torch, self.recipe.zero_points))
        return arguments


class MmW4A16(_Int4Product):
    """Bounded: a float32 sum in any order, a float32 rounding for each scale, and one rounding to the result. Cases
    also have rows with few non-zero terms, and sums that are exact in any order, which must be met exactly.
    """

    op = mm_w4a16
    batched = ("x",)
    fields = {
        **FIELDS,
        "dtype": FloatType(),
        "values": Choice(
            *values.SHARED_PATTERNS, "outliers", "scaled", "tiny", "weights", telling=(*values.TELLING, "scaled")
        ),
        "group_size": Choice(128, "row", 32, 64, 256, 16, 96, 3, telling=(128, 128, 64, 32, "row")),
        "scale_dtype": Choice("same", "f32", "f16", "bf16", rare=True),
        "scale_signs": Choice("positive", "mixed", rare=True),
        "zero_points": Choice("no", "uint8", "int32", option="zero_points"),
    }
    fixed = (
        "M=1,N=1536,K=4096,dtype=f32,values=integers,zero_points=uint8,then=threads",
        "M=3,N=576,K=14336,dtype=f16,values=cancelling,group_size=64",
        "M=17,N=3,K=65536,dtype=bf16,values=climbing",
        "M=16,N=192,K=576,dtype=bf16,group_size=row,bias=yes",
        "M=23,N=70,K=4224,dtype=f32,values=integers,group_size=96,zero_points=int32,then=threads",  # tiles split groups
        "M=33,N=32,K=128,dtype=bf16,values=tiny",  # a bfloat16 dot product instruction reads subnormals as zero
        "M=300,N=1100,K=1536,dtype=bf16,values=integers,group_size=32,zero_points=uint8,bias=yes,then=threads",
    )
    typical = tuple(f"M={M},N=256,K=512,dtype={dtype}" for M in (1, 33) for dtype in ("f16", "bf16"))
    benchmarks = square_benchmarks(",dtype=bf16")

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        pattern, dtype = recipe.values, recipe.torch_dtype()
        scale_dtype = dtype if recipe.scale_dtype == "same" else recipe.torch_dtype("scale_dtype")
        # Wide scales would leave float16, and beside tiny or huge inputs they would leave float32.
        weights = _Weights(
            recipe, draw, is_narrow=torch.float16 in (dtype, scale_dtype) or pattern in ("scaled", "tiny")
        )
        own = pattern in ("positive", "integers", "nonfinite", "outliers", "scaled", "tiny")
        x = draw.floats(
            (recipe.M, recipe.K), dtype, pattern if own else "integers" if pattern in CANCELLING else "normal"
        )
        codes = weights.in_pattern(weights.random_codes(), x, reach=3)
        return {"x": x} | weights.arguments(codes, scale_dtype) | self.bias(recipe, draw, dtype)

    def judge(self, case: Case) -> None:
        given, conventions = case.given, case.conventions
        weight = dequantized_int4(given.weight, given.scales, given.zero_points)
        sizes, roundings = None, 3 * F32  # the scale, the product and the bias
        if conventions["zero_point"] == "factored":
            # Whether codes are counted from 0 or from 8, a code and its zero point come to at most 30 steps.
            sizes = 30 * given.scales.double().abs().repeat_interleave(weight.shape[1] // given.scales.shape[1], dim=1)
            roundings += 2 * F32
        if conventions["dequantized"] == "input":
            roundings += (1 + (given.scales.dtype != given.x.dtype)) * unit_roundoff(given.x.dtype)
        lost = 0.0  # of a subnormal x
        if conventions["products"] == "tf32" and given.x.dtype == torch.float32:
            roundings, lost = roundings + 2 * TF32, 2.0**-136  # both operands may be truncated
        if conventions["subnormals"] == "flush":
            lost = 2.0**-126
        true, error = float_product(case, given.x.double(), weight, roundings=roundings, sizes=sizes)
        check_product(case, Product(true, error + lost * (weight.abs() + 2).sum(dim=1) if lost else error))

    def traffic(self, recipe: Recipe) -> Traffic:
        M, N, K, itemsize = recipe.M, recipe.N, recipe.K, recipe.torch_dtype().itemsize
        return Traffic(N * K // 2 + (N * _groups(recipe) + M * K + M * N) * itemsize, 2 * M * N * K)


class MmW4A8(_Int4Product):
    """Each group's integer sum is exact. It is converted and scaled twice in float32, and the groups are then summed in
    float32 in any order, with one rounding to the result. Sums that are exact in any order must be met exactly.
    """

    op = mm_w4a8
    batched = ("a", "scale_a")
    fields = {
        **FIELDS,
        "values": Choice(*values.SHARED_PATTERNS, "weights", telling=("normal", "cancelling", "normal", "integers")),
        "group_size": Choice(32, 128, "row", 64, 256, 16, 96, 3, telling=(32, 128, 64, "row")),
        "scale_a": Choice("groups", "rows", "tensor", telling=("groups", "rows")),
        "scale_dtype": Choice("f32", "f16", "bf16"),
        "scale_signs": Choice("positive", "mixed", rare=True),
        "zero_points": Choice("no", "uint8", "int32", option="zero_points"),
        "out_dtype": Choice("bf16", "f32", "f16", option="out_dtype"),
        "operands": values.OPERANDS,
    }
    fixed = (
        "M=1,N=1536,K=4096,values=extremes,scale_dtype=f16,out_dtype=f32,then=threads",
        "M=3,N=576,K=14336,values=cancelling,group_size=64,zero_points=uint8,then=alone",
        "M=17,N=3,K=65536,values=climbing,group_size=row,out_dtype=f32",
        "M=9,N=47,K=65536,values=extremes,group_size=row,zero_points=int32,out_dtype=f32",
        "M=23,N=79,K=4224,values=integers,group_size=96,scale_a=rows,zero_points=int32,out_dtype=f32,then=threads",
        "M=300,N=1100,K=1536,values=integers,group_size=128,scale_dtype=bf16,bias=yes,out_dtype=f32,then=threads",
        "M=20,N=68,K=2,group_size=row,zero_points=uint8,seed=8922",  # a sum that cancels must give exactly 0
        "M=0,N=64,K=64,zero_points=uint8,bias=yes",
    )
    typical = tuple(f"M={M},N=256,K=512" for M in (1, 33))
    benchmarks = square_benchmarks(",group_size=128,scale_dtype=bf16") | gguf_benchmarks("q4_0", ",scale_dtype=f16")

    def settle(self, recipe: Recipe) -> Recipe:
        return values.settle_operands(super().settle(recipe))

    def work(self, recipe: Recipe) -> int:
        return super().work(recipe) + recipe.M * recipe.N * _groups(recipe) // 16

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        M, N, K, pattern, groups = recipe.M, recipe.N, recipe.K, recipe.values, _groups(recipe)
        scale_dtype = recipe.torch_dtype("scale_dtype")
        weights = _Weights(recipe, draw, is_narrow=scale_dtype == torch.float16)
        a, codes = draw.normal((M, K)).mul_(127 / 3.5).round_(), weights.random_codes()
        a = (
            values.extremes(draw, M, K, -128, 127)
            if pattern == "extremes"
            else a.abs_()
            if pattern == "positive"
            else a
        )
        codes = weights.in_pattern(codes, a, reach=7 if recipe.zero_points == "no" else 3)
        shape = {"groups": (M, groups), "rows": (M, 1), "tensor": ((1, 1), (1,), ())[(N + K) % 3]}[recipe.scale_a]
        scale_a = values.scales(draw, shape, pattern, 2 / 127, recipe.spread)
        if pattern == "nonfinite" and recipe.scale_a != "tensor":
            spoiled = draw.among([math.nan, math.inf], shape).float()
            scale_a = spoiled.where(draw.chance(0.2 / scale_a.shape[1], shape), scale_a)
        a = a.to(torch.int8)
        if recipe.operands == "gguf":
            a, scale_a, weights.scales = values.as_in_gguf(a, K // groups, scale_a, weights.scales)
        arguments = {"a": a, "scale_a": scale_a} | weights.arguments(codes, scale_dtype)
        dtype = recipe.torch_dtype("out_dtype")
        return arguments | self.bias(recipe, draw, dtype) | ({} if dtype == torch.bfloat16 else {"out_dtype": dtype})

    def judge(self, case: Case) -> None:
        given, conventions = case.given, case.conventions
        (N, groups), (M, K) = given.scales.shape, given.a.shape
        size = K // groups
        # Where float32 holds every sum, it is as exact and twice as fast.
        exact = torch.float32 if size * 128 * 15 <= 2**24 else torch.float64
        a = given.a.view(M, groups, size).transpose(0, 1).to(exact)
        scale_a = torch.atleast_2d(given.scale_a).expand(M, groups).T.double()
        true, magnitude = torch.empty(2, M, N, dtype=torch.float64)
        step = max(_SUMS_AT_ONCE // (groups * max(M, size)), 1)
        for columns in (slice(first, first + step) for first in range(0, N, step)):
            steps = unpack_nibbles(given.weight[columns]).view(-1, groups, size).to(exact)
            steps -= 8 if given.zero_points is None else given.zero_points[columns, :, None]
            steps, scales = steps.permute(1, 2, 0), given.scales[columns].T.double()
            terms = (a @ steps).double().mul_(scales[:, None]).mul_(scale_a[:, :, None])
            true[:, columns] = terms.sum(dim=0)
            if (sizes := _larger_terms(steps, conventions)) is not None:
                terms = (a.abs() @ sizes).double().mul_(scales[:, None]).mul_(scale_a[:, :, None])
            magnitude[:, columns] = terms.abs_().sum(dim=0)
        magnitude += bias_of(case).abs()
        additions = K if conventions["accumulator"] == "f32" else groups
        additions *= 2 if conventions["zero_point"] == "factored" else 1
        # Besides the additions a term is converted and scaled twice, and the bias is one more.
        error = compound((additions + 3) * F32) * magnitude + additions * _UNDERFLOW
        if case.recipe["values"] in EXACT_PATTERNS:
            error.masked_fill_(magnitude < QUANTUM / F32, 0.0)
        check_product(case, Product(true, error))

    def traffic(self, recipe: Recipe) -> Traffic:
        M, N, K, groups = recipe.M, recipe.N, recipe.K, _groups(recipe)
        scales = N * groups * recipe.torch_dtype("scale_dtype").itemsize
        return Traffic(N * K // 2 + scales + M * K + M * N * recipe.torch_dtype("out_dtype").itemsize, 2 * M * N * K)


def _larger_terms(steps: Tensor, conventions: Any) -> Tensor | None:
    """What stands for |code - zero point| in a kernel whose float32 sums have other terms than the groups' own."""
    if conventions["zero_point"] == "factored":
        return torch.full_like(steps, 30.0)  # whether codes are counted from 0 or from 8
    return steps.abs() if conventions["accumulator"] == "f32" else None
