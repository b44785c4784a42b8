"""Narrow number formats inside kernels, by integer arithmetic: sm_80 has no e4m3 cast, and no GPU has them all."""

import triton
import triton.language as tl
from kernproof.reference.formats import Format, IntFormat


def format_constants(of: Format) -> dict[str, float]:
    """The constexpr arguments that describe a format to `encode`. An integer format has no exponent bits."""
    if isinstance(of, IntFormat):
        return {"EXPONENT_BITS": 0, "MANTISSA_BITS": 0, "BIAS": 0, "NAN_CODE": 0, "MAX": float(of.max)}
    shape = {"EXPONENT_BITS": of.exponent_bits, "MANTISSA_BITS": of.mantissa_bits, "BIAS": of.bias}
    return {**shape, "NAN_CODE": of.nan_code or 0, "MAX": of.max}


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """As integers, float32 magnitudes order with NaN on top, so a maximum of them shows it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def encode(
    x: tl.tensor,
    EXPONENT_BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    NAN_CODE: tl.constexpr,
    MAX: tl.constexpr,
) -> tl.tensor:
    """float32 to int32 codes: nearest even, saturating. NaN becomes NAN_CODE."""
    if EXPONENT_BITS == 0:
        shifted = tl.minimum(tl.maximum(x, -MAX - 1), MAX) + 12582912.0  # 1.5 * 2^23, whose last place is 1
        code = shifted.to(tl.int32, bitcast=True) - 0x4B400000
    else:
        DROPPED: tl.constexpr = 23 - MANTISSA_BITS
        SMALLEST_NORMAL: tl.constexpr = (128 - BIAS) << 23
        SIGN: tl.constexpr = 1 << (EXPONENT_BITS + MANTISSA_BITS)
        magnitude = tl.minimum(tl.abs(x), MAX)
        exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, SMALLEST_NORMAL)
        # Adding a number whose last place is the format's spacing lets the adder round, subnormals included.
        rounder = exponent + (DROPPED << 23)
        steps = (magnitude + rounder.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - rounder
        code = steps + ((exponent - SMALLEST_NORMAL) >> DROPPED)
        negative = x.to(tl.int32, bitcast=True) < 0
        if NAN_CODE == SIGN:
            negative = negative & (code != 0)
        code = tl.where(negative, code | SIGN, code)
    return tl.where(x != x, NAN_CODE, code)
