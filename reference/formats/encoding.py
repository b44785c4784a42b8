"""Turn real numbers into codes."""

import torch

from kernproof.reference.formats.catalog import Format, IntFormat
from kernproof.reference.formats.rounding import binade, round_to


def encode(values: torch.Tensor, to: Format) -> torch.Tensor:
    """The code of `round_to(values, to)`, one per element, in the format's dtype.

    It saturates, infinity included. NaN becomes the format's NaN or, where it has none, the code of zero.
    """
    rounded = round_to(values, to)
    is_nan = rounded.isnan()
    rounded = rounded.masked_fill(is_nan, 0.0)
    if isinstance(to, IntFormat):
        return (rounded + to.offset).to(to.dtype)

    power = binade(rounded, to)
    exponent = (power.view(torch.int64) >> 52) - 1023
    significand = (rounded.abs() / power * 2**to.mantissa_bits).long()
    # A normal significand's leading one carries into the exponent field.
    codes = ((exponent + to.bias - 1) << to.mantissa_bits) + significand
    codes += to.sign_bit * rounded.signbit()
    return codes.masked_fill(is_nan, to.nan_code or 0).to(torch.uint8).view(to.dtype)
