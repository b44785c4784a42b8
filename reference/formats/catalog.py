"""One record per format. A code takes one byte, in the record's `dtype`; packing is a separate step."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class IntFormat:
    """The integers from `min` to `max`, stored as value + `offset`."""

    name: str
    bits: int
    min: int
    max: int
    dtype: torch.dtype
    offset: int = 0


@dataclass(frozen=True)
class FloatFormat:
    """Sign, exponent and mantissa. Magnitudes past `max` are NaN, but for the first if there is an infinity."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    max: float
    dtype: torch.dtype
    nan_code: int | None
    has_infinity: bool = False
    signed: bool = True
    has_zero: bool = True
    """Without a zero there are no subnormals either, and exponent field 0 is an ordinary one."""

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def sign_bit(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @property
    def has_negative_zero(self) -> bool:
        return self.nan_code != self.sign_bit

    @property
    def min_exponent(self) -> int:
        """Of the smallest normal number."""
        return self.has_zero - self.bias

    @property
    def min(self) -> float:
        return -self.max if self.signed else 2.0**self.min_exponent


Format = IntFormat | FloatFormat

INT8 = IntFormat("int8", 8, -128, 127, torch.int8)
INT4 = IntFormat("int4", 4, -8, 7, torch.int8)
UINT4 = IntFormat("uint4", 4, 0, 15, torch.uint8)
UINT4B8 = IntFormat("uint4b8", 4, -8, 7, torch.uint8, offset=8)

E4M3FN = FloatFormat("e4m3fn", 4, 3, bias=7, max=448.0, dtype=torch.float8_e4m3fn, nan_code=0x7F)
E4M3FNUZ = FloatFormat("e4m3fnuz", 4, 3, bias=8, max=240.0, dtype=torch.float8_e4m3fnuz, nan_code=0x80)
E5M2 = FloatFormat("e5m2", 5, 2, bias=15, max=57344.0, dtype=torch.float8_e5m2, nan_code=0x7F, has_infinity=True)
E2M1 = FloatFormat("e2m1", 2, 1, bias=1, max=6.0, dtype=torch.uint8, nan_code=None)
E8M0 = FloatFormat(
    "e8m0", 8, 0, bias=127, max=2.0**127, dtype=torch.float8_e8m0fnu, nan_code=0xFF, signed=False, has_zero=False
)

FORMATS: dict[str, Format] = {
    each.name: each for each in (INT8, INT4, UINT4, UINT4B8, E4M3FN, E4M3FNUZ, E5M2, E2M1, E8M0)
}


def format_of(dtype: torch.dtype) -> Format:
    """The 8-bit format that `dtype` stands for."""
    for each in FORMATS.values():
        if each.dtype == dtype and each.bits == 8:
            return each
    raise ValueError(f"{dtype} is not the dtype of an 8-bit format")
