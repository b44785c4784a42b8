"""The contract of scales and codes, which every quantizer shares."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from kernproof._harness import Violation
from kernproof.reference.formats import FloatFormat, Format, round_to
from kernproof.reference.formats.rounding import binade
from kernproof.reference.formulas.quant.symmetric import SMALLEST_SCALE, up_to_power_of_two

MIDPOINT_SLACK = 2.0**-21
"""Within this of a midpoint (relative) either neighbour passes, so x / s and x * (1 / s) are both right."""


def as_seen(x: torch.Tensor, conventions: Mapping[str, Any]) -> torch.Tensor:
    """The input in float64."""
    wide = x.double()
    return wide * (wide.abs() >= SMALLEST_SCALE) if conventions.get("subnormals") == "flush" else wide


def is_power_of_two(values: torch.Tensor) -> torch.Tensor:
    return torch.frexp(values.double()).mantissa == 0.5


def last_place(values: torch.Tensor) -> torch.Tensor:
    """One ulp of float32."""
    return 2.0 ** (torch.frexp(values.clamp(min=SMALLEST_SCALE)).exponent - 24).double()


def true_scales(
    amax: torch.Tensor, qmax: float, conventions: Mapping[str, Any], power_of_two: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Symmetric dynamic scales in float64, and where a kernel must hit them exactly."""
    true = amax.clamp(min=conventions["amax_floor"]) / qmax
    wanted = true.clamp(min=conventions["scale_floor"])
    if power_of_two:
        return up_to_power_of_two(wanted), wanted >= SMALLEST_SCALE
    return wanted, is_power_of_two(true) & (true == wanted) & (true >= SMALLEST_SCALE)


def check_dynamic_scales(
    scales: torch.Tensor, amax: torch.Tensor, qmax: float, conventions: Mapping[str, Any], power_of_two: bool = False
) -> torch.Tensor:
    """Groups with NaN or inf are free. Returns the groups whose scale is exact, so that their ties are too."""
    wanted, is_exact = true_scales(amax, qmax, conventions, power_of_two)
    got = scales.double()
    right = torch.where(is_exact, got == wanted, (got - wanted.float().double()).abs() <= 2 * last_place(wanted))
    right = torch.where(amax == 0, got.isfinite() & (got >= 0), right) | ~amax.isfinite()
    if not right.all():
        rule = f"must be max(amax / {qmax:g}, {conventions['scale_floor']:.3g})"
        rule += ", rounded up to a power of two" if power_of_two else " within 2 ulp"
        rule = "must be finite and not negative for a group of zeros" if amax[~right][0] == 0 else rule
        hints = scale_hints(got[~right][0], wanted[~right][0], amax[~right][0], qmax)
        raise Violation("scales", rule, ~right, scales, wanted, hints=hints)
    return is_exact


def scale_hints(got: torch.Tensor, wanted: torch.Tensor, amax: torch.Tensor, qmax: float) -> dict[str, list[float]]:
    """The floors that would explain one wrong scale."""
    if not (got > wanted and amax < 2.0**-7):
        return {}
    return {"scale_floor": [_tidy(float(got))], "amax_floor": [float(f"{float(got) * qmax:.6g}")]}


def check_codes(
    name: str,
    got: torch.Tensor,
    quotient: torch.Tensor,
    to: Format,
    *,
    exact_ties: torch.Tensor,
    free: torch.Tensor,
    ties: str = "even",
) -> None:
    """`got` are the codes' values, and `quotient` is x over the kernel's own scale, in float64."""
    nearest = round_to(quotient * (1 + 2.0**-40) if ties == "away" else quotient, to)
    suspect = (got != nearest) & ~free
    if not suspect.any():
        return
    value, near = got[suspect], quotient[suspect]
    is_neighbour = (value == round_to(near * (1 - MIDPOINT_SLACK), to)) | (
        value == round_to(near * (1 + MIDPOINT_SLACK), to)
    )
    wrong = suspect.clone()
    wrong[suspect] = ~is_neighbour | exact_ties.broadcast_to(suspect.shape)[suspect]
    if wrong.any():
        rule = f"must be x / scale, rounded to nearest (ties {ties}) and saturated"
        raise Violation(name, rule, wrong, got, nearest, cause=rounding_fault(got[wrong], quotient[wrong], to))


def possible_values(
    quotient: torch.Tensor,
    to: Format,
    slack: torch.Tensor,
    conventions: Mapping[str, Any],
    zero_points: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """The least and the greatest code - zero point that a quotient may get, if it is off by `slack` (relative)."""
    away = 1 + 2.0**-40 if conventions["ties"] == "away" else 1.0
    ends = [quotient - side * slack * quotient.abs() for side in (1, -1)]
    if zero_points is None:
        return [round_to(end * away, to) for end in ends]
    if conventions["zero_point_added"] == "after":
        return [((end * away).round() + zero_points).clamp(to.min, to.max) - zero_points for end in ends]
    low, high = (end + zero_points for end in ends)  # a kernel may round this sum to float32
    return [round_to(end * away, to) - zero_points for end in (low.minimum(low.float()), high.maximum(high.float()))]


def rounding_fault(got: torch.Tensor, quotient: torch.Tensor, to: Format) -> str | None:
    if ((quotient > to.max) | (quotient < to.min)).all():
        return "does not saturate at the ends of the range"
    spacing = binade(quotient, to) * 2.0**-to.mantissa_bits if isinstance(to, FloatFormat) else 1.0
    distance = (got - quotient).abs() / spacing
    if isinstance(to, FloatFormat) and (got == 0).all() and (quotient.abs() < 2.0**to.min_exponent).all():
        return "flushes the format's subnormal codes to zero"
    if not (distance <= 1).all():
        return None
    if (distance == 0.5).all():
        return "breaks ties away from zero" if (got.abs() > quotient.abs()).all() else "does not break ties to even"
    if (got.abs() < quotient.abs()).all() and (len(got) < 8 or distance.max() > 0.75):
        return "truncates towards zero instead of rounding to nearest"
    if (got < quotient).all() and distance.max() > 0.75:
        return "rounds down instead of to nearest"
    return "loses precision before it rounds, as with an approximate reciprocal or a 16-bit intermediate"


def _tidy(value: float) -> float:
    """The shortest decimal with this float32 value."""
    return float(str(np.float32(value)))
