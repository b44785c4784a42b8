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


@triton.jit
def decode(
    code: tl.tensor,
    EXPONENT_BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    NAN_CODE: tl.constexpr,
    MAX: tl.constexpr,
) -> tl.tensor:
    """Codes to float32, exactly. A float format ignores the bits above a code; an integer is its own value."""
    if EXPONENT_BITS == 0 or code.dtype.is_fp8():
        value = code.to(tl.float32)
    else:
        SIGN: tl.constexpr = 1 << (EXPONENT_BITS + MANTISSA_BITS)
        code = code.to(tl.int32) & (2 * SIGN - 1)
        field = code & (SIGN - 1)
        normal = ((field << (23 - MANTISSA_BITS)) + ((127 - BIAS) << 23)).to(tl.float32, bitcast=True)
        # Read as a normal number, a subnormal code comes out too large, and no other does.
        bits = tl.minimum(normal, 2.0 * normal - 2.0 ** (1 - BIAS)).to(tl.int32, bitcast=True)
        if EXPONENT_BITS == 5:
            bits = tl.where(field >= 0x7C, bits | 0x7F800000, bits)
        elif NAN_CODE != 0:
            bits = tl.where((code if NAN_CODE == SIGN else field) == NAN_CODE, 0x7FC00000, bits)
        value = (bits | ((code & SIGN) << (31 - EXPONENT_BITS - MANTISSA_BITS))).to(tl.float32, bitcast=True)
    return value


@triton.jit
def nibbles(pairs: tl.tensor) -> tl.tensor:
    """Bytes to twice as many codes along the last axis, low half first. Unlike a load per code, this vectorises."""
    return tl.interleave(pairs & 15, pairs >> 4)


@triton.jit
def encode_e2m1(x: tl.tensor) -> tl.tensor:
    return encode(x, 2, 1, 1, 0, 6.0)


@triton.jit
def decode_e2m1(code: tl.tensor) -> tl.tensor:
    return decode(code, 2, 1, 1, 0, 6.0)


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    return encode(x, 4, 3, 7, 0x7F, 448.0)


@triton.jit
def decode_e4m3(code: tl.tensor) -> tl.tensor:
    return decode(code, 4, 3, 7, 0x7F, 448.0)


@triton.jit
def decode_e8m0(code: tl.tensor) -> tl.tensor:
    code = code.to(tl.int32) & 0xFF
    return tl.where(code == 0xFF, 0x7FC00000, tl.maximum(code << 23, 1 << 22)).to(tl.float32, bitcast=True)
