"""Round real numbers to the values of a format."""

import torch

from kernproof.reference.formats.catalog import FloatFormat, Format

_FLOAT64_EXPONENT = 0x7FF << 52


def round_to(values: torch.Tensor, to: Format) -> torch.Tensor:
    """The nearest values of the format, in float64. Ties go to an even multiple of the spacing.

    It saturates: whatever lies beyond the range, infinity included, becomes the nearer end. NaN stays NaN.
    """
    clamped = values.double().clamp(to.min, to.max)
    if not isinstance(to, FloatFormat):
        return clamped.round()
    spacing = binade(clamped, to) * 2.0**-to.mantissa_bits
    rounded = (clamped / spacing).round() * spacing
    return rounded if to.has_negative_zero else rounded + 0.0


def binade(values: torch.Tensor, of: FloatFormat) -> torch.Tensor:
    """The power of two at or below each float64 magnitude. Subnormals count with the smallest normal number."""
    return (values.view(torch.int64) & _FLOAT64_EXPONENT).view(torch.float64).clamp(min=2.0**of.min_exponent)
