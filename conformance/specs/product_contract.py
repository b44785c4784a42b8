"""The bound on a matrix product, from its rounding points."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernproof._harness import Case, bounded, require, unit_roundoff
from kernproof.conformance.specs.roundings import F32, compound

_UNDERFLOW = 2.0**-145
"""Half of float32's last place, and what is lost there may yet be multiplied by a 4-bit code."""

QUANTUM = 2.0**-4
CANCELLING = ("cancelling", "climbing")
EXACT_PATTERNS = ("integers", "thinned", *CANCELLING)
"""Their terms and bias are multiples of QUANTUM, so short of 2^24 quanta they sum exactly in any order."""


class Product(NamedTuple):
    """In float64, without the bias. `error` covers all that a kernel does before the last rounding."""

    true: Tensor
    error: Tensor


def bias_of(case: Case) -> Tensor:
    return torch.zeros((), dtype=torch.float64) if case.given.bias is None else case.given.bias.double()


def lost_of_subnormals(factors: Tensor, conventions: Mapping[str, Any]) -> Tensor | None:
    """How far the conventions may move each factor below 2^-126. None if they move none."""
    if conventions["subnormals"] == "keep" and conventions["products"] != "tf32":
        return None
    lost = factors.abs().where(factors.abs() < 2.0**-126, 0.0)
    return lost if conventions["subnormals"] == "flush" else lost.clamp(max=2.0**-136)


def float_product(
    case: Case, x: Tensor, weight: Tensor, *, roundings: float, accumulator: float = F32, sizes: Tensor | None = None
) -> Product:
    """x @ weight.T, summed in any order, with the bias as one more term.

    `roundings` is the sum of the unit roundoffs that a term meets outside the sum. `sizes` stands for |weight| in a
    kernel that sums larger terms than the true ones.
    """
    true = x @ weight.T
    sizes = weight.abs() if sizes is None else sizes
    magnitude = x.abs() @ sizes.T + bias_of(case).abs()
    terms = torch.minimum(x.count_nonzero(dim=1)[:, None], sizes.count_nonzero(dim=1)).double()
    error = compound(terms * accumulator + roundings) * magnitude + terms * _UNDERFLOW
    if case.recipe["values"] in EXACT_PATTERNS:
        error.masked_fill_(magnitude < QUANTUM / accumulator, 0.0)
    return Product(true, error)


def check_product(case: Case, product: Product) -> None:
    """What a NaN or inf takes part in is free, unless the kernel declares that they show."""
    y, true, error = case.got.y, product.true + bias_of(case), product.error
    if "shows_nonfinite" in case.properties:
        require("y", "must show a NaN or inf that it was computed from", true.isfinite() | ~y.isfinite(), y, true)
    if case.conventions["bias"] == "separate" and case.given.bias is not None:
        limits, before = torch.finfo(y.dtype), product.true.abs() + error
        error = error + unit_roundoff(y.dtype) * (before + bias_of(case).abs() + 2 * limits.tiny)
        true = true.masked_fill(before > limits.max, torch.nan)  # the product alone may overflow
    bounded("y", y, true.where(true.isfinite(), y.double()), error)
