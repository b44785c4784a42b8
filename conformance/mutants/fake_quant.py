"""fake_quant in plain torch: a right kernel made of steps, of which each mutant replaces one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kernproof.conformance.mutants import right, slips, wrong
from kernproof.conformance.mutants.quant_blocks import E2M1_VALUES, FP8, e2m1, mx_exponents

TINY = 2.0**-126
_FP8 = {
    "e4m3fn": FP8,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2": torch.float8_e5m2,
    "mxfp8": FP8,
    "mxfp8_e5m2": torch.float8_e5m2,
}
_LARGEST = {"int8": 127.0, "int4": 7.0} | {name: torch.finfo(dtype).max for name, dtype in _FP8.items()}


@dataclass(frozen=True)
class Steps:
    load: Callable[[Tensor], Tensor] = lambda x: x
    amax: Callable[[Tensor], Tensor] = lambda x: x.abs().amax(-1, keepdim=True)
    scale: Callable[[Tensor, float], Tensor] = lambda amax, qmax: (amax.float() / qmax).clamp(min=TINY)
    include_zero: Callable[[Tensor], Tensor] = lambda end: end.clamp(min=0)
    zero_point: Callable[[Tensor], Tensor] = torch.round
    block_scale: Callable[[Tensor], Tensor] = lambda scale: scale.clamp(max=448).to(FP8).double()
    exponent: Callable[[Tensor, str, str], Tensor] = mx_exponents
    divide: Callable[[Tensor, Tensor], Tensor] = lambda x, scale: (x.float() / scale).float()
    to_integer: Callable[[Tensor], Tensor] = torch.round
    to_e2m1: Callable[[Tensor], Tensor] = e2m1
    to_fp8: Callable[[Tensor, torch.dtype], Tensor] = lambda quotient, dtype: quotient.to(dtype).float()
    saturate: Callable[[Tensor, Any, Any], Tensor] = lambda values, least, most: values.clamp(least, most)
    multiply: Callable[[Tensor, Tensor, torch.dtype], Tensor] = lambda values, scale, dtype: (values * scale).to(dtype)

    def __call__(
        self, x: Tensor, *, format: str, scale: Tensor | None, asymmetric: bool, group_size: int | None, scale_rule: str
    ) -> Tensor:
        if x.numel() == 0:
            return x.clone()
        size = 16 if format == "nvfp4" else 32 if format.startswith("mx") else group_size or x.shape[1]
        groups, shift = self.load(x).unflatten(1, (-1, size)), torch.zeros(())
        amax, largest = self.amax(groups), _LARGEST.get(format, 6.0)
        if format == "nvfp4":
            factor = (self.scale(amax.amax(), 6 * 448) if scale is None else scale).double()
            scale = self.block_scale(amax.double() / 6 / factor) * factor
        elif format.startswith("mx"):
            scale = 2.0 ** self.exponent(amax, format, scale_rule).double()
        elif asymmetric:
            below, above = (self.include_zero((side * groups).amax(-1, keepdim=True).double()) for side in (-1, 1))
            scale = self.scale((below + above) / 2, largest + 0.5)
            shift = self.zero_point(below / scale).float() - largest - 1
        else:
            scale = self.scale(amax, largest) if scale is None else scale[..., None]
        quotient = self.divide(groups, scale).masked_fill(scale == 0, 0)
        if format.startswith("int"):
            values = self.saturate(self.to_integer(quotient), -largest - 1 - shift, largest - shift)
        elif format in _FP8:
            values = self.to_fp8(self.saturate(quotient, -largest, largest), _FP8[format])
        else:
            values = E2M1_VALUES[self.to_e2m1(quotient).long() & 7].copysign(quotient)
        return self.multiply(values, scale, x.dtype).flatten(1)


RIGHT = Steps()


def _truncated(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    mask = ~0xFFFF if dtype == torch.bfloat16 else -1
    return ((values * scale).float().view(torch.int32) & mask).view(torch.float32).to(dtype)


_FAULTS: dict[str, dict[str, Any]] = {
    "ignores_the_row_stride": {"load": slips.as_if_contiguous},
    "max_without_abs": {"amax": lambda x: x.amax(-1, keepdim=True).abs()},
    "amax_of_the_whole_row": {"amax": lambda x: RIGHT.amax(x).amax(1, keepdim=True).expand(*x.shape[:2], 1)},
    "zero_scale": {"scale": lambda amax, qmax: RIGHT.scale(amax, qmax).masked_fill(amax == 0, torch.nan)},
    "scale_in_the_input_dtype": {"scale": lambda amax, qmax: (amax / qmax).float().clamp(min=TINY)},
    "epsilon_added_to_the_scale": {"scale": lambda amax, qmax: amax.float() / qmax + 1e-12},
    "range_without_zero": {"include_zero": lambda end: end},
    "zero_point_truncated": {"zero_point": torch.trunc},
    "block_scale_not_rounded": {"block_scale": lambda scale: scale.clamp(max=448)},
    "block_scale_never_subnormal": {"block_scale": lambda scale: RIGHT.block_scale(scale.clamp(min=2**-6))},
    "ignores_the_scale_rule": {"exponent": lambda amax, format, rule: mx_exponents(amax, format, "floor")},
    "divides_in_the_input_dtype": {"divide": lambda x, scale: RIGHT.divide(x, scale).to(x.dtype).float()},
    "does_not_round": {"to_integer": lambda q: q},
    "truncates": {"to_integer": torch.trunc},
    "ties_away_from_zero": {"to_integer": lambda q: (q.double() + q.sign() / 2).trunc().float()},
    "e2m1_ties_away_from_zero": {"to_e2m1": lambda q: e2m1(q, "away")},
    "fp8_rounds_twice": {"to_fp8": lambda q, dtype: q.half().to(dtype).float()},
    "does_not_saturate": {"saturate": lambda values, least, most: values},
    "narrow_range": {"saturate": lambda values, least, most: values.clamp(-most, most)},
    "multiplies_in_the_input_dtype": {"multiply": lambda values, scale, dtype: values.to(dtype) * scale.to(dtype)},
    "truncates_to_bfloat16": {"multiply": _truncated},
}
for _name, _change in _FAULTS.items():
    wrong("fake_quant", _name)(replace(RIGHT, **_change))

right("fake_quant", "divides")(RIGHT)
right("fake_quant", "by_reciprocals")(
    replace(
        RIGHT,
        scale=lambda amax, qmax: (amax.float() * (1 / qmax)).clamp(min=TINY),
        divide=lambda x, scale: (x.float() * (1 / scale)).float(),
        multiply=lambda values, scale, dtype: (values / (1 / scale)).to(dtype),
    )
)


@wrong("fake_quant")
def returns_its_input(x: Tensor) -> Tensor:
    return x.clone()


@right("fake_quant")
def int8_in_float64(x: Tensor) -> Tensor:
    scales = (x.double().abs().amax(1, keepdim=True) / 127).clamp(min=TINY)
    return ((x / scales).round() * scales).to(x.dtype)
