"""dequant."""

from typing import Any

import torch

from kernproof._harness import Case, Choice, Draw, Recipe, Size, Spec, Traffic, bounded, unit_roundoff
from kernproof._integers import ceil_div
from kernproof.conformance.specs.quant_blocks import low_nibble_first
from kernproof.conformance.specs.quant_groups import SERVED_GROUPS
from kernproof.conformance.specs.quant_values import GLOBAL_SCALES
from kernproof.reference.formats import E4M3FN, E8M0, FloatFormat, Format, IntFormat, decode
from kernproof.reference.formulas.quant.dequantize import dequant, exact_values
from kernproof.reference.formulas.quant.fake import SHIFTED
from kernproof.reference.formulas.quant.schemes import SCHEMES
from kernproof.reference.formulas.quant.tiles import SCALE_LAYOUTS, tile_scales


class Dequant(Spec):
    """Bounded: each float32 product may round once. The sign of a zero is free.

    A candidate that does not name `format` is checked as int8. One for a single other format names it, and declares
    `only={"format": ["nvfp4"]}`.
    """

    op = dequant
    fields = {
        "M": Size(65537, interpreted=260, usual=12),
        "K": Size(131072, least=1, usual=300),
        "dtype": Choice("f32", "f16", "bf16", option="dtype"),
        "format": Choice(*SCHEMES, option="format"),
        "values": Choice("normal", "extremes", "nonfinite", telling=("normal",)),
        "group_size": Choice("row", "tensor", 128, 32, 16, 64, 1, 3, 24, 1000, telling=SERVED_GROUPS),
        "group_rows": Choice(1, 128, 2, 5, option="group_rows", telling=(1, 1, 1, 1, 128)),
        "zero_points": Choice("none", "given", option="zero_points"),
        "scale_layout": Choice(*SCALE_LAYOUTS, option="scale_layout"),
    }
    fixed = (
        "M=512,K=4096",
        "M=300,K=7168,dtype=bf16,format=e4m3fn,group_size=128,group_rows=128,then=threads",
        "M=128,K=14336,dtype=f16,format=int4,group_size=128,zero_points=given",
        "M=300,K=2880,dtype=bf16,format=nvfp4,scale_layout=tiled,then=threads",
        "M=200,K=2880,dtype=bf16,format=mxfp4",
    )
    typical = tuple(f"M={M},K={K}" for M, K in ((1, 1024), (32, 4096)))
    benchmarks = {
        "2048x4096": "M=2048,K=4096,dtype=bf16",
        "2048x4096-int4": "M=2048,K=4096,dtype=bf16,format=int4,group_size=128,zero_points=given",
        "2048x4096-fp8": "M=2048,K=4096,dtype=bf16,format=e4m3fn",
        "2048x4096-nvfp4": "M=2048,K=4096,dtype=bf16,format=nvfp4",
        "2048x4096-mxfp4": "M=2048,K=4096,dtype=bf16,format=mxfp4",
    }
    batched, batch_size = ("codes", "scales", "zero_points"), "M"

    def settle(self, recipe: Recipe) -> Recipe:
        scheme = SCHEMES[recipe.format]
        if not isinstance(scheme.codes, IntFormat):
            recipe = recipe.but(zero_points="none")
        if scheme.block:
            return recipe.but(group_size="row", group_rows=1).rounded_up(K=scheme.block)
        size = recipe.group_size if isinstance(recipe.group_size, int) else 1
        recipe = recipe.but(scale_layout="linear", group_rows=1 if recipe.group_size == "tensor" else recipe.group_rows)
        return recipe.rounded_up(K=size * (scheme.codes_per_byte if size % 2 else 1))

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        scheme = SCHEMES[recipe.format]
        codes = _codes(draw, (recipe.M, recipe.K // scheme.codes_per_byte), scheme.codes, recipe.values == "nonfinite")
        arguments: dict[str, Any] = {"codes": codes, "scales": _scales(recipe, draw)}
        if recipe.zero_points == "given":
            of = SHIFTED[recipe.format]
            arguments["zero_points"] = draw.integers(of.min, of.max, arguments["scales"].shape).int()
        if recipe.format == "nvfp4":
            scale = _positive(draw, (), recipe.values == "extremes")
            arguments["global_scale"] = scale.clamp(*GLOBAL_SCALES)
        for name in ("dtype", "format", "group_rows", "scale_layout"):
            if recipe[name] != self.fields[name].default:
                arguments[name] = recipe.torch_dtype() if name == "dtype" else recipe[name]
        return arguments

    def judge(self, case: Case) -> None:
        """Rounding points, in float32: the product, that of NVFP4's two scales, and zero point * scale."""
        given, codes = case.given, case.given.codes
        if codes.dtype == torch.uint8:
            codes = low_nibble_first(codes, case.conventions)
        rest = (given.global_scale, given.group_rows, given.scale_layout)
        true = exact_values(codes, given.scales, given.zero_points, *rest)
        terms = true.abs()
        roundings = (given.dtype != torch.float32) + (given.global_scale is not None)
        if given.zero_points is not None or case.recipe.format == "int4":  # whose zero point is 8 unless given
            terms += 2 * exact_values(torch.zeros_like(codes), given.scales, given.zero_points, *rest).abs()
            roundings += 1
        bounded("values", case.got.values, true, roundings * unit_roundoff(torch.float32) * terms)

    def rows_are_independent(self, recipe: Recipe) -> bool:
        return recipe.group_rows == 1 and recipe.scale_layout == "linear"

    def traffic(self, recipe: Recipe) -> Traffic:
        count = recipe.M * recipe.K
        return Traffic(count * recipe.torch_dtype().itemsize + count // SCHEMES[recipe.format].codes_per_byte)


def _codes(draw: Draw, shape: tuple[int, int], of: Format, nonfinite: bool) -> torch.Tensor:
    codes = draw.bits(shape, torch.uint8)
    if isinstance(of, FloatFormat) and of.bits == 8 and not nonfinite:
        codes = codes * decode(codes, of).isfinite()
    return codes.view(of.dtype)


def _positive(draw: Draw, shape: tuple[int, ...], extremes: bool) -> torch.Tensor:
    """Up to where an int8 code or zero point times it is still finite."""
    return ((1 + draw.uniform(shape)) * draw.powers_of_two(*((-126, 118) if extremes else (-12, 0)), shape)).float()


def _scales(recipe: Recipe, draw: Draw) -> torch.Tensor:
    scheme, extremes = SCHEMES[recipe.format], recipe.values == "extremes"
    if not scheme.block:
        across = recipe.K // recipe.group_size if isinstance(recipe.group_size, int) else 1
        shape = (1, 1) if recipe.group_size == "tensor" else (ceil_div(recipe.M, recipe.group_rows), across)
        scales = _positive(draw, shape, extremes)
        return scales.masked_fill(draw.chance(0.1 * (recipe.values == "nonfinite"), shape), torch.nan)
    shape = (recipe.M, recipe.K // scheme.block)
    if scheme.scales == E4M3FN:
        codes = draw.integers(0, 126, shape)
    else:
        codes = draw.integers(-20, 274, shape).clamp(0, 254) if extremes else draw.integers(112, 130, shape)
    nan_code = (scheme.scales or E8M0).nan_code or 0
    codes = codes.masked_fill(draw.chance(0.1 * (recipe.values == "nonfinite"), shape), nan_code)
    scales = codes.byte().view(scheme.scales_dtype)
    return tile_scales(scales) if recipe.scale_layout == "tiled" else scales
