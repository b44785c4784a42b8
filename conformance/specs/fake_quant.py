"""fake_quant. It returns no scales, so a group passes if it is right under any scale that a quantizer may choose."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kernproof._harness import Case, Choice, Draw, Recipe, Spec, Traffic, Violation, require
from kernproof._schema import Call
from kernproof.conformance.specs.quant_asymmetric import RANGE_ULPS, possible_zero_points, true_range_scales
from kernproof.conformance.specs.quant_blocks import BLOCK_VALUES, GLOBAL_FITS, possible_nvfp4_scales
from kernproof.conformance.specs.quant_contract import (
    MIDPOINT_SLACK,
    as_seen,
    is_power_of_two,
    possible_values,
    true_scales,
)
from kernproof.conformance.specs.quant_groups import (
    GROUP_FIELDS,
    POWER_OF_TWO,
    ZERO_POINT,
    asymmetric_arguments,
    settle_groups,
    symmetric_arguments,
)
from kernproof.conformance.specs.quant_values import mx_input, nvfp4_input
from kernproof.conformance.specs.roundings import F32
from kernproof.reference.formats import E2M1, E4M3FN, E8M0, INT8, FloatFormat, Format, decode
from kernproof.reference.formulas.quant.blocks import SCALE_RULES, mx_scales
from kernproof.reference.formulas.quant.fake import SHIFTED, fake_quant
from kernproof.reference.formulas.quant.groups import Groups
from kernproof.reference.formulas.quant.schemes import MX_SCHEMES, SCHEMES
from kernproof.reference.formulas.quant.symmetric import SMALLEST_SCALE

_SCALE_ERROR = 5 * F32
"""2 ulp from the rounded quotient, which is itself off by u."""
_PRODUCT_ERROR = 3 * F32
"""code * scale, or code over a rounded reciprocal, where the scale may be a rounded product of two."""


class Grid(NamedTuple):
    """The values that a group may be rounded to: (code - zero point) * step, the step off by `error` (relative)."""

    steps: torch.Tensor
    error: torch.Tensor
    zero_points: torch.Tensor | None = None


class FakeQuant(Spec):
    """Valid: a group passes if it is right under some scale and zero point that the rules of scales and codes allow.

    A candidate that does not name `format` is checked as int8.
    """

    op = fake_quant
    fields = {
        **GROUP_FIELDS,
        "values": BLOCK_VALUES,
        "format": Choice(*SCHEMES, option="format"),
        "asymmetric": Choice("no", "yes", option="asymmetric"),
        "zero_point": ZERO_POINT,
        "power_of_two": POWER_OF_TWO,
        "global_scale": GLOBAL_FITS,
        "scale_rule": Choice(*SCALE_RULES, option="scale_rule"),
    }
    fixed = (
        "M=512,K=4096,dtype=bf16",
        "M=300,K=1536,dtype=bf16,values=outliers,format=e4m3fn,group_size=128,group_rows=128,then=threads",
        "M=277,K=1531,dtype=f32,values=outliers,per_tensor=yes,then=threads",
        "M=32,K=14336,dtype=f16,format=int4,group_size=128,asymmetric=yes",
        "M=128,K=2880,dtype=bf16,values=spread,format=nvfp4,then=threads",
        "M=64,K=2880,dtype=bf16,values=scale_edges,format=mxfp4",
    )
    typical = tuple(
        f"M={M},K={K},dtype={dtype}" for M, K in ((1, 1024), (32, 4096)) for dtype in ("f32", "f16", "bf16")
    )
    benchmarks = {
        "2048x4096": "M=2048,K=4096,dtype=bf16",
        "2048x4096-int4": "M=2048,K=4096,dtype=bf16,format=int4,group_size=128",
        "2048x4096-fp8": "M=2048,K=4096,dtype=bf16,format=e4m3fn,scale=tensor",
        "2048x4096-nvfp4": "M=2048,K=4096,dtype=bf16,format=nvfp4",
        "2048x4096-mxfp4": "M=2048,K=4096,dtype=bf16,format=mxfp4",
        "16x4096": "M=16,K=4096,dtype=bf16",
    }
    batched = ("x", "scale", "zero_point")

    def settle(self, recipe: Recipe) -> Recipe:
        block, is_mx = SCHEMES[recipe.format].block, recipe.format in MX_SCHEMES
        if block:
            scale = "dynamic" if is_mx or recipe.scale == "dynamic" else "tensor"
            recipe = recipe.but(scale=scale, group_size="row", group_rows=1, per_tensor="no", power_of_two="no")
        else:
            recipe = recipe.but(values={"scale_edges": "near_ties", "spread": "ties"}.get(recipe.values, recipe.values))
        is_static, can_shift = recipe.scale != "dynamic", recipe.format in SHIFTED
        for name, applies in (
            ("asymmetric", can_shift and not is_static),
            ("zero_point", can_shift and is_static),
            ("power_of_two", not is_static and not (can_shift and recipe.asymmetric == "yes")),
            ("global_scale", recipe.format == "nvfp4" and is_static),
            ("scale_rule", is_mx),
        ):
            recipe = recipe if applies else recipe.but(**{name: self.fields[name].default})
        return recipe.rounded_up(K=block) if block else settle_groups(recipe)

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        options = self.options(recipe, "format", "scale_rule")
        shape, dtype, to = (recipe.M, recipe.K), recipe.torch_dtype(), SCHEMES[recipe.format].codes
        if recipe.format == "nvfp4":
            x, scale = nvfp4_input(draw, shape, dtype, recipe.values, recipe.global_scale)
            return {"x": x, **options, **({} if recipe.scale == "dynamic" else {"scale": scale})}
        if recipe.format in MX_SCHEMES:
            return {"x": mx_input(draw, shape, dtype, recipe.values, to), **options}
        if recipe.asymmetric == "yes":
            options["asymmetric"] = True
        if recipe.asymmetric == "yes" or recipe.zero_point == "static":
            return asymmetric_arguments(recipe, draw, SHIFTED[recipe.format]) | options
        return symmetric_arguments(recipe, draw, to) | options

    def judge(self, case: Case) -> None:
        given, conventions, y = case.given, case.conventions, case.got.y
        if y.numel() == 0:
            return
        scheme, to = SCHEMES[given.format], _codes_of(given, conventions)
        groups = Groups.of(y.shape, scheme.block or given.group_size, given.group_rows, given.per_tensor)
        x, got = groups.split(as_seen(given.x, conventions)), groups.split(y)
        is_finite = x.abs().amax(2).isfinite()
        if "shows_nonfinite" in case.properties and not is_finite.all():
            shows = groups.spread(is_finite | ~got.isfinite().all(2))
            require("y", "must show a group's NaN or inf", shows | given.x.isfinite(), y)

        if given.scale is not None and not scheme.block:  # then each element stands alone
            x, got, is_finite = x.where(x.isfinite(), 0.0), got.where(x.isfinite(), 0.0), torch.ones_like(is_finite)
        pending = is_finite & is_finite.all() if given.format == "nvfp4" and given.scale is None else is_finite
        verdicts = []
        for grid in _grids(given, x, to, conventions):
            of_pending = Grid(*(None if each is None else each.expand(groups.shape)[pending, None] for each in grid))  # type: ignore[arg-type]
            right, expected = _on_grid(x[pending], got[pending], of_pending, to, conventions)
            verdicts.append((pending, right, expected))
            pending = pending.masked_scatter(pending, ~right.all(1))
            if not pending.any():
                return
        judged, right, expected = verdicts[0]
        wrong = torch.zeros_like(x, dtype=torch.bool).masked_scatter(judged[..., None], ~right) & pending[..., None]
        expected = torch.zeros_like(x).masked_scatter(judged[..., None], expected)
        rule = f"must be x rounded to the nearest {given.format} value under its group's scale"
        raise Violation("y", rule, groups.join(wrong), y, groups.join(expected))

    def work(self, recipe: Recipe) -> int:
        return 2 * super().work(recipe)

    def rows_are_independent(self, recipe: Recipe) -> bool:
        shares_a_global_scale = recipe.format == "nvfp4" and recipe.scale == "dynamic"
        return recipe.per_tensor == "no" and recipe.group_rows == 1 and not shares_a_global_scale

    def traffic(self, recipe: Recipe) -> Traffic:
        return Traffic(2 * recipe.M * recipe.K * recipe.torch_dtype().itemsize)


def _codes_of(given: Call, conventions: Mapping[str, Any]) -> Format:
    if given.asymmetric or given.zero_point is not None:
        return SHIFTED[given.format]
    return replace(INT8, min=int(conventions["int8_min"])) if given.format == "int8" else SCHEMES[given.format].codes


def _grids(given: Call, x: torch.Tensor, to: Format, conventions: Mapping[str, Any]) -> list[Grid]:
    """Two, where a block scale or a zero point may be either neighbour of a midpoint."""
    amax, no_error = x.abs().amax(2), x.new_zeros(())
    if given.format == "nvfp4":
        error = _SCALE_ERROR if given.scale is None else 0.0
        fitting = (amax.amax() / (E2M1.max * E4M3FN.max)).clamp(min=SMALLEST_SCALE)
        global_scale = fitting if given.scale is None else given.scale.double()
        scales = possible_nvfp4_scales(amax, global_scale, conventions, error)
        return [Grid(each * global_scale, no_error + error) for each in scales]
    if given.format in MX_SCHEMES:
        assert isinstance(to, FloatFormat)
        return [Grid(decode(mx_scales(amax, to, given.scale_rule), E8M0).double(), no_error)]
    if given.scale is not None:
        return [Grid(given.scale.double(), no_error, given.zero_point)]
    if given.asymmetric:
        low, high, to = x.amin(2).clamp(max=0), x.amax(2).clamp(min=0), SHIFTED[given.format]
        steps, error = true_range_scales(low, high, to, conventions), (2 * RANGE_ULPS + 1) * F32
        zero_points = possible_zero_points(low, steps, to, MIDPOINT_SLACK + error)
        return [Grid(steps, no_error + error, each) for each in zero_points]
    divisor = conventions["int8_divisor"] if given.format == "int8" else to.max
    steps, is_exact = true_scales(amax, divisor, conventions, given.power_of_two)
    return [Grid(steps, ~is_exact * _SCALE_ERROR)]


def _on_grid(
    x: torch.Tensor, got: torch.Tensor, grid: Grid, to: Format, conventions: Mapping[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """For a group to a row: which elements are right, and a value that each may have."""
    is_inexact = ~is_power_of_two(grid.steps) | (grid.error > 0)
    quotient = torch.where(grid.steps == 0, 0.0, x / grid.steps)
    slack = is_inexact * (MIDPOINT_SLACK + grid.error)
    least, most = (each * grid.steps for each in possible_values(quotient, to, slack, conventions, grid.zero_points))
    right = got == least.to(got.dtype)
    doubtful = ~right
    if doubtful.any():
        error = (is_inexact * (_PRODUCT_ERROR + grid.error)).expand_as(x)[doubtful]
        value = got[doubtful]
        right[doubtful] = _within(value, least[doubtful], error) | _within(value, most[doubtful], error)
    return right, least


def _within(got: torch.Tensor, true: torch.Tensor, error: torch.Tensor) -> torch.Tensor:
    slack = error * true.abs()
    return ((true - slack).to(got.dtype) <= got) & (got <= (true + slack).to(got.dtype))
