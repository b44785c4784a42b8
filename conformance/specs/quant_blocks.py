"""quant_nvfp4 and quant_mx."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernproof._harness import PATTERNS, Case, Choice, Draw, FloatType, Recipe, Size, Spec, Traffic, Violation, require
from kernproof._harness.fields import Field
from kernproof._schema import Call, Result
from kernproof.conformance.specs.quant_contract import (
    MIDPOINT_SLACK,
    as_seen,
    check_codes,
    is_power_of_two,
    rounding_fault,
)
from kernproof.conformance.specs.quant_values import mx_input, nvfp4_input
from kernproof.reference.formats import E2M1, E4M3FN, E8M0, FloatFormat, decode, round_to
from kernproof.reference.formulas.quant.blocks import SCALE_RULES, mx_scales, quant_mx, quant_nvfp4
from kernproof.reference.formulas.quant.nibbles import unpack_nibbles
from kernproof.reference.formulas.quant.schemes import MX_SCHEMES, SCHEMES, Scheme
from kernproof.reference.formulas.quant.tiles import SCALE_LAYOUTS, tile_scales, untile_scales

BLOCK_VALUES = Choice(
    *PATTERNS, "ties", "near_ties", "scale_edges", "spread", "weights", telling=("spread", "outliers", "ties")
)
GLOBAL_FITS = Choice("fitting", "one", "power_of_two", "small", "large", telling=("fitting", "power_of_two"))

_FIELDS: dict[str, Field] = {
    "M": Size(65537, interpreted=260, usual=12),
    "K": Size(131072, least=1, usual=600),
    "dtype": FloatType(),
    "values": BLOCK_VALUES,
    "scale_layout": Choice(*SCALE_LAYOUTS, option="scale_layout"),
}


def low_nibble_first(packed: torch.Tensor, conventions: Mapping[str, Any]) -> torch.Tensor:
    return packed if conventions["nibble_order"] == "low_first" else packed >> 4 | packed << 4


def possible_nvfp4_scales(
    amax: torch.Tensor, global_scale: torch.Tensor, conventions: Mapping[str, Any], error: float = 0.0
) -> list[torch.Tensor]:
    """The least and the greatest, under a global scale that may be off by `error` (relative)."""
    true = (amax / E2M1.max / global_scale).clamp(min=conventions["block_scale_floor"])
    # A tie has five bits, so under a power of two it survives a rounded 1/6. The numbers beside it need not.
    is_exact = (true.bfloat16() == true) & is_power_of_two(global_scale) & (error == 0)
    slack = ~is_exact * (MIDPOINT_SLACK + error)
    return [round_to(true + side * slack * true, E4M3FN) for side in (-1, 1)]


class Blocks(Spec):
    """The rules of scales and codes, under the kernel's own block scales."""

    fixed: Sequence[str] = (
        "M=1024,K=4096,dtype=bf16",
        "M=16,K=14336,dtype=f16,values=outliers,x.layout=spaced,then=threads",
        "M=300,K=2880,dtype=bf16,values=spread,scale_layout=tiled,then=threads",
        "M=129,K=7168,dtype=f32,values=ties",
    )
    typical = tuple(
        f"M={M},K={K},dtype={dtype}" for M, K in ((1, 1024), (32, 4096)) for dtype in ("f32", "f16", "bf16")
    )
    benchmarks = {"2048x4096": "M=2048,K=4096,dtype=bf16", "16x4096": "M=16,K=4096,dtype=bf16"}

    def scheme(self, recipe: Recipe) -> Scheme:
        raise NotImplementedError

    def check_scales(self, case: Case, scales: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
        """Judge the blocks of finite values that are not all zero. Returns what a code of 1 stands for in each."""
        raise NotImplementedError

    def settle(self, recipe: Recipe) -> Recipe:
        return recipe.rounded_up(K=self.scheme(recipe).block or 1)

    def accept(self, given: Call, results: Sequence[torch.Tensor], wanted: Sequence[Result]) -> Sequence[torch.Tensor]:
        """Codes may be torch's pairs of e2m1, e8m0 scales may be uint8, and tiles may come in any shape."""
        codes, scales = results
        if codes.dtype == torch.float4_e2m1fn_x2:
            codes = codes.view(torch.uint8)
        if scales.dtype == torch.uint8 and wanted[1].dtype == E8M0.dtype:
            scales = scales.view(E8M0.dtype)
        if given.scale_layout == "tiled" and scales.numel() == torch.Size(wanted[1].shape).numel():
            scales = scales.reshape(wanted[1].shape)
        return codes, scales

    def judge(self, case: Case) -> None:
        scheme, (height, width) = self.scheme(case.recipe), case.given.x.shape
        assert scheme.block
        assert scheme.scales
        x = as_seen(case.given.x, case.conventions).unflatten(1, (width // scheme.block, scheme.block))
        amax = x.abs().amax(2)
        stored, codes = case.got.scales, case.got.codes
        if case.given.scale_layout == "tiled":
            stored = _without_padding(stored, height, width // scheme.block)
        scales = decode(stored, scheme.scales).double()
        is_plain = scales.isfinite() & (scales >= 0)
        require("scales", "must be finite and not negative for a block of zeros", is_plain | (amax != 0), scales)
        steps = self.check_scales(case, scales, amax)

        if scheme.codes_per_byte == 2:
            codes = unpack_nibbles(low_nibble_first(codes, case.conventions))
        quotient = torch.where(steps[..., None] == 0, 0.0, x / steps[..., None]).flatten(1)
        exact_ties, free = (
            each.repeat_interleave(scheme.block, 1) for each in (is_power_of_two(steps), ~amax.isfinite())
        )
        values = decode(codes, scheme.codes)
        ties = case.conventions["ties"]
        check_codes("codes", values, quotient, scheme.codes, exact_ties=exact_ties, free=free, ties=ties)

        if "shows_nonfinite" in case.properties:
            shows = ~scales.isfinite() | ~values.view(x.shape).isfinite().all(2)
            require("scales", "or codes must show a block's NaN or inf", amax.isfinite() | shows, scales)

    def work(self, recipe: Recipe) -> int:
        return super().work(recipe) + 2 * recipe.K * (recipe.scale_layout == "tiled")

    def rows_are_independent(self, recipe: Recipe) -> bool:
        return recipe.scale_layout == "linear"

    def traffic(self, recipe: Recipe) -> Traffic:
        scheme, count = self.scheme(recipe), recipe.M * recipe.K
        return Traffic(
            count * recipe.torch_dtype().itemsize + count // scheme.codes_per_byte + count // (scheme.block or 1)
        )


def _without_padding(tiled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    is_scale = tile_scales(torch.ones((rows, columns), dtype=torch.bool))
    as_bytes = tiled.view(torch.uint8)
    require("scales", "must be 0 in the tiles' padding", is_scale | (as_bytes == 0), as_bytes)
    return untile_scales(tiled, rows, columns)


class QuantNvfp4(Blocks):
    """A block's scale is itself a code, of amax / 6 over the global scale. A zero scale has zero codes."""

    op = quant_nvfp4
    fields = {**_FIELDS, "global_scale": GLOBAL_FITS}

    def scheme(self, recipe: Recipe) -> Scheme:
        return SCHEMES["nvfp4"]

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        x, scale = nvfp4_input(draw, (recipe.M, recipe.K), recipe.torch_dtype(), recipe.values, recipe.global_scale)
        return {"x": x, "global_scale": scale, **self.options(recipe, "scale_layout")}

    def check_scales(self, case: Case, scales: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
        global_scale = case.given.global_scale.double()
        least, most = possible_nvfp4_scales(amax, global_scale, case.conventions)
        wrong = (scales != least) & (scales != most) & amax.isfinite() & (amax != 0)
        if wrong.any():
            cause = rounding_fault(scales[wrong], (amax / E2M1.max / global_scale)[wrong], E4M3FN)
            if (scales == round_to(amax / E2M1.max * global_scale, E4M3FN))[wrong].all() and cause is None:
                cause = "multiplies by global_scale, as vLLM and compressed-tensors do with its reciprocal"
            rule = "must be amax / 6 / global_scale, rounded to the nearest e4m3 and saturated"
            raise Violation("scales", rule, wrong, scales, least, cause=cause)
        return scales * global_scale


class QuantMx(Blocks):
    """A block's scale is exact under its rule."""

    op = quant_mx
    fields = {
        **_FIELDS,
        "format": Choice(*MX_SCHEMES, option="format"),
        "scale_rule": Choice(*SCALE_RULES, option="scale_rule"),
    }
    fixed = (*Blocks.fixed, "M=256,K=4096,dtype=bf16,values=scale_edges,format=mxfp8,scale_rule=ceil")
    benchmarks = {**Blocks.benchmarks, "2048x4096-fp8": "M=2048,K=4096,dtype=bf16,format=mxfp8"}

    def scheme(self, recipe: Recipe) -> Scheme:
        return SCHEMES[recipe.format]

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        x = mx_input(draw, (recipe.M, recipe.K), recipe.torch_dtype(), recipe.values, self.scheme(recipe).codes)
        return {"x": x, **self.options(recipe, "format", "scale_rule", "scale_layout")}

    def check_scales(self, case: Case, scales: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
        to, rule = self.scheme(case.recipe).codes, case.given.scale_rule
        assert isinstance(to, FloatFormat)
        wanted = decode(mx_scales(amax, to, rule), E8M0)
        right = (scales == wanted) | (amax == 0) | ~amax.isfinite()
        require("scales", f"must be the power of two that the {rule} rule gives", right, scales, wanted)
        return scales
