"""The two ends of an op that works row by row: a result in floats, or one that is quantized."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernproof._harness import Case, Choice, Recipe, Violation, bounded, require
from kernproof._harness.fields import Field
from kernproof._schema import Result
from kernproof.conformance.specs.near import Near
from kernproof.conformance.specs.quant_contract import (
    MIDPOINT_SLACK,
    is_power_of_two,
    last_place,
    rounding_fault,
    scale_hints,
    true_scales,
)
from kernproof.conformance.specs.quant_groups import POWER_OF_TWO, SERVED_GROUPS
from kernproof.reference.formats import FORMATS, Format, IntFormat, decode, format_of, round_to
from kernproof.reference.formulas.quant.groups import Groups

QUANT_FIELDS: dict[str, Field] = {
    "format": Choice("e4m3fn", "int8", "e4m3fnuz", "e5m2", option="dtype", telling=("e4m3fn", "int8")),
    "group_size": Choice("row", 128, 32, 16, 64, 256, 1, 3, 24, 1000, option="group_size", telling=SERVED_GROUPS),
    "power_of_two": POWER_OF_TWO,
}


def quant_options(recipe: Recipe) -> dict[str, Any]:
    options = {"format": ("dtype", FORMATS[recipe.format].dtype), "power_of_two": ("power_of_two", True)}
    options["group_size"] = ("group_size", recipe.group_size)
    return dict(pair for name, pair in options.items() if recipe[name] != QUANT_FIELDS[name].default)


def with_flat_scales_raised(results: Sequence[Tensor], wanted: Sequence[Result]) -> Sequence[Tensor]:
    codes, scales = results
    return (codes, scales[:, None]) if (*scales.shape, 1) == wanted[1].shape else results


def _is_free(y: Near) -> Tensor:
    return ~(y.value + y.error).isfinite()


def check_floats(case: Case, name: str, y: Near) -> None:
    """What a NaN or inf takes part in is free, unless the kernel declares that they show."""
    got, is_free = getattr(case.got, name), _is_free(y)
    if not is_free.any():
        return bounded(name, got, *y)
    if "shows_nonfinite" in case.properties:
        shows = y.value.isfinite() | ~got.isfinite()
        require(name, "must show a NaN or inf that it was computed from", shows, got, y.value)
    return bounded(name, got, got.double().where(is_free, y.value), y.error.masked_fill(is_free, 0.0))


def check_quantized(case: Case, y: Near) -> None:
    """The rules of scales and codes, for any values within the error of y."""
    scales, to = case.got.scales.double(), format_of(case.got.codes.dtype)
    groups, codes = Groups.of(y.value.shape, case.given.group_size), decode(case.got.codes, to)
    if case.conventions["intermediates"] == "input":
        dtype = case.given.x.dtype
        y = y.rounded(dtype).exact_where(y.size == 0).free_where(y.size > torch.finfo(dtype).max)
    y = y.free_where(y.size > torch.finfo(torch.float32).max)
    is_free = groups.split(_is_free(y)).any(2)
    _check_scales(case, groups.amax((y.value.abs() - y.error).clamp(min=0)), groups.amax(y.size), to, is_free)

    if isinstance(to, IntFormat):
        to = replace(to, min=int(case.conventions["int8_min"]))
    steps = groups.spread(scales)
    low, high = ((end / steps).masked_fill_(end == 0, 0.0) for end in y.ends)
    least, most = round_to(low - MIDPOINT_SLACK * low.abs(), to), round_to(high + MIDPOINT_SLACK * high.abs(), to)
    wrong = ~((least.nan_to_num(to.min) <= codes) & (codes <= most.nan_to_num(to.max)) | groups.spread(is_free))
    if wrong.any():
        quotient = (y.value / steps).masked_fill_(y.value == 0, 0.0)
        rule = "must be y / scale, rounded to nearest and saturated, for a y within its error bound"
        cause = rounding_fault(codes[wrong], quotient[wrong], to)
        raise Violation("codes", rule, wrong, codes, round_to(quotient, to), cause=cause)
    if "shows_nonfinite" in case.properties and is_free.any():
        shows = groups.amax(y.value).isfinite() | ~scales.isfinite() | ~groups.amax(codes).isfinite()
        require("scales", "or codes must show a group's NaN or inf", shows, case.got.scales)


def _check_scales(case: Case, least_amax: Tensor, most_amax: Tensor, to: Format, is_free: Tensor) -> None:
    conventions, power_of_two, got = case.conventions, case.given.power_of_two, case.got.scales.double()
    qmax = conventions["int8_divisor"] if isinstance(to, IntFormat) else to.max
    slack = MIDPOINT_SLACK if power_of_two else 0.0  # for the division, before the rounding up
    low = true_scales(least_amax * (1 - slack), qmax, conventions, power_of_two)[0]
    high = true_scales(most_amax * (1 + slack), qmax, conventions, power_of_two)[0]
    right = (low.float() - 2 * last_place(low) <= got) & (got <= high.float() + 2 * last_place(high))
    if power_of_two:
        right &= is_power_of_two(got) | (got < torch.finfo(torch.float32).tiny)
    right = torch.where(least_amax == 0, got.isfinite() & (got >= 0), right) | is_free
    if not right.all():
        rule = f"must be max(amax / {qmax:g}, {conventions['scale_floor']:.3g}) for a y within its error bound"
        rule += ", rounded up to a power of two" if power_of_two else ""
        hints = scale_hints(got[~right][0], high[~right][0], most_amax[~right][0], qmax)
        raise Violation("scales", rule, ~right, case.got.scales, (low + high) / 2, hints=hints)
