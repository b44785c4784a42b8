"""dequant in plain torch: a right kernel made of steps, of which each mutant replaces one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kernproof.conformance.mutants import right, slips, wrong
from kernproof.conformance.mutants.quant_blocks import E2M1_VALUES, FP8, tile_places

_E2M1 = torch.cat([E2M1_VALUES, -E2M1_VALUES])
_BLOCKS = {FP8: 16, torch.float8_e8m0fnu: 32}


@dataclass(frozen=True)
class Steps:
    load: Callable[[Tensor], Tensor] = lambda codes: codes
    nibbles: Callable[[Tensor], list[Tensor]] = lambda packed: [packed & 15, packed >> 4]
    e2m1: Callable[[Tensor], Tensor] = lambda codes: _E2M1[codes.long()]
    widen: Callable[[Tensor], Tensor] = lambda codes: codes.float()
    widen_scales: Callable[[Tensor], Tensor] = lambda scales: scales.float()
    places: Callable[[int, int], Tensor] = tile_places
    band: Callable[[Tensor, int], Tensor] = lambda row, group_rows: row // group_rows
    int4_zero: int = 8
    product: Callable[..., Tensor] = lambda code, zero, scale, factor, dtype: (code - zero) * scale * factor
    narrow: Callable[[Tensor, torch.dtype], Tensor] = lambda values, dtype: values.to(dtype)

    def __call__(
        self,
        codes: Tensor,
        scales: Tensor,
        *,
        zero_points: Tensor | None,
        global_scale: Tensor | None,
        format: str | None,
        group_rows: int,
        scale_layout: str,
        dtype: torch.dtype,
    ) -> Tensor:
        codes, block = self.load(codes), _BLOCKS.get(scales.dtype)
        if codes.dtype == torch.uint8:
            codes = torch.stack(self.nibbles(codes), -1).flatten(1)
        values = self.e2m1(codes) if block and codes.dtype == torch.uint8 else self.widen(codes)
        (height, width), scales = values.shape, self.widen_scales(scales)
        if block and scale_layout == "tiled":
            scales = scales.flatten()[self.places(height, width // block)]

        def spread(per_group: Tensor) -> Tensor:
            bands = self.band(torch.arange(height), group_rows).clamp(max=len(per_group) - 1)
            return per_group[bands].repeat_interleave(width // per_group.shape[1], 1)

        zero = self.int4_zero * (format == "int4") if zero_points is None else spread(zero_points)
        factor = 1 if global_scale is None else global_scale
        return self.narrow(self.product(values, zero, spread(scales), factor, dtype), dtype)


RIGHT = Steps()


def _only(dtype: torch.dtype, widen: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda codes: widen(codes) if codes.dtype == dtype else codes.float()


def _by_shifting(scales: Tensor) -> Tensor:
    """Right but for the codes 0 and 255."""
    return (scales.view(torch.uint8).int() << 23).view(torch.float32)


def _truncated(values: Tensor, dtype: torch.dtype) -> Tensor:
    return ((values.view(torch.int32) >> 16 << 16).view(torch.float32) if dtype == torch.bfloat16 else values).to(dtype)


_FAULTS: dict[str, dict[str, Any]] = {
    "high_nibble_first": {"nibbles": lambda packed: [packed >> 4, packed & 15]},
    "e2m1_without_its_subnormal": {"e2m1": lambda codes: RIGHT.e2m1(codes) * (codes & 7 != 1)},
    "int4_zero_point_of_7": {"int4_zero": 7},
    "int8_read_as_unsigned": {"widen": _only(torch.int8, lambda codes: codes.view(torch.uint8).float())},
    "never_reaches_minus_128": {"widen": _only(torch.int8, lambda codes: codes.float().clamp(min=-127))},
    "e5m2_read_as_e4m3": {"widen": _only(torch.float8_e5m2, lambda codes: codes.view(FP8).float())},
    "fnuz_read_as_fn": {"widen": _only(torch.float8_e4m3fnuz, lambda codes: codes.view(FP8).float())},
    "nan_code_read_as_480": {"widen": _only(FP8, lambda codes: codes.float().nan_to_num(480))},
    "flushes_subnormal_codes": {"widen": _only(FP8, lambda codes: codes.float() * ~(codes.float().abs() < 2**-6))},
    "e8m0_by_shifting": {"widen_scales": _only(torch.float8_e8m0fnu, _by_shifting)},
    "hides_a_nan_scale": {"widen_scales": lambda scales: scales.float().nan_to_num(0)},
    "tiles_read_as_rows": {"places": lambda rows, columns: torch.arange(rows * columns).view(rows, columns)},
    "ignores_group_rows": {"band": lambda row, group_rows: row},
    "zero_point_added": {"product": lambda code, zero, scale, factor, dtype: (code + zero) * scale * factor},
    "divides_by_the_global_scale": {"product": lambda code, zero, scale, factor, dtype: (code - zero) * scale / factor},
    "scale_in_the_output_dtype": {
        "product": lambda code, zero, scale, factor, dtype: (code - zero) * (scale * factor).to(dtype)
    },
    "truncates_to_bfloat16": {"narrow": _truncated},
    "ignores_the_row_stride": {"load": slips.as_if_contiguous},
}
for _name, _change in _FAULTS.items():
    wrong("dequant", _name)(replace(RIGHT, **_change))

right("dequant", "by_torchs_casts")(RIGHT)
right("dequant", "folds_its_scales_and_zero_point")(
    replace(RIGHT, product=lambda code, zero, scale, factor, dtype: code * (scale * factor) - zero * scale.nan_to_num())
)


@right("dequant")
def int8_in_float64(codes: Tensor, scales: Tensor) -> Tensor:
    groups = codes.unflatten(1, (scales.shape[1], codes.shape[1] // scales.shape[1]))
    return (groups * scales.double()[..., None]).flatten(1).float()
