"""Turn codes into real numbers."""

import math
from functools import cache

import torch

from kernproof.reference.formats.catalog import FloatFormat, Format, IntFormat


def decode(codes: torch.Tensor, of: Format) -> torch.Tensor:
    """The exact value of each one-byte code, in float32. A 4-bit format reads the low nibble."""
    if codes.itemsize != 1:
        raise ValueError(f"codes must take one byte each, got {codes.dtype}")
    table = torch.tensor(_values(of), dtype=torch.float32, device=codes.device)
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


@cache
def _values(of: Format) -> list[float]:
    codes = [byte % 2**of.bits for byte in range(256)]
    if isinstance(of, IntFormat):
        return [(code - of.offset - of.min) % 2**of.bits + of.min for code in codes]
    return [_float_value(code, of) for code in codes]


def _float_value(code: int, of: FloatFormat) -> float:
    if code == of.nan_code:
        return math.nan
    negative, magnitude = divmod(code, of.sign_bit)
    field, mantissa = divmod(magnitude, 2**of.mantissa_bits)
    leading_one = field > 0 or not of.has_zero
    value = (leading_one + mantissa / 2**of.mantissa_bits) * 2.0 ** max(field - of.bias, of.min_exponent)
    if value > of.max:
        value = math.inf if of.has_infinity and mantissa == 0 else math.nan
    return -value if negative else value
