"""The checker. These names are what an op's spec is written with."""

from kernproof._harness.contracts import Violation, bounded, exact, require, unit_roundoff
from kernproof._harness.draw import PATTERNS, Draw
from kernproof._harness.fields import Choice, FloatType, Size
from kernproof._harness.placement import Sparse
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import Case, Spec, Traffic

__all__ = [
    "PATTERNS",
    "Case",
    "Choice",
    "Draw",
    "FloatType",
    "Recipe",
    "Size",
    "Sparse",
    "Spec",
    "Traffic",
    "Violation",
    "bounded",
    "exact",
    "require",
    "unit_roundoff",
]
