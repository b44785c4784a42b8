"""quant_int8_asymmetric in plain torch: a right kernel made of steps, of which each mutant replaces one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernproof._backends import declare
from kernproof.conformance.mutants import right, slips, wrong

OP = "quant_int8_asymmetric"
TINY = 2.0**-126


@dataclass(frozen=True)
class Steps:
    load: Callable[[Tensor], Tensor] = lambda x: x
    range: Callable[[Tensor], Any] = lambda x: (x.amin(1, True).clamp(max=0), x.amax(1, True).clamp(min=0))
    scale: Callable[[Tensor, Tensor], Tensor] = lambda low, high: ((high.double() - low) / 255).float().clamp(min=TINY)
    zero_point: Callable[[Tensor, Tensor], Tensor] = lambda low, scale: (-128 - low / scale).round()
    divide: Callable[[Tensor, Tensor], Tensor] = lambda x, scale: x.float() / scale
    shift: Callable[[Tensor, Tensor], Tensor] = lambda quotient, zero_point: quotient.round() + zero_point
    saturate: Callable[[Tensor], Tensor] = lambda codes: codes.clamp(-128, 127)

    def __call__(self, x: Tensor, *, scale: Tensor | None = None, zero_point: Tensor | None = None) -> Any:
        x = self.load(x)
        if scale is None:
            low, high = self.range(x)
            scale = self.scale(low, high)
            zero_point = self.zero_point(low, scale).nan_to_num().clamp(-(2**30), 2**30).int()
        elif zero_point is None:
            zero_point = torch.zeros_like(scale, dtype=torch.int32)
        return self.saturate(self.shift(self.divide(x, scale), zero_point)).to(torch.int8), scale, zero_point


RIGHT = Steps()


def _constant_rows_decode_to_zero(x: Tensor) -> Any:
    is_constant = (x == x[:, :1]).all(1, keepdim=True) & (x.shape[1] > 1)
    return RIGHT.range(x * ~is_constant)


_FAULTS: dict[str, dict[str, Any]] = {
    "range_without_zero": {"range": lambda x: (x.amin(1, True), x.amax(1, True))},
    "range_without_zero_if_negative": {"range": lambda x: (x.amin(1, True).clamp(max=0), x.amax(1, True))},
    "zero_range": {"range": _constant_rows_decode_to_zero},
    "range_skips_the_tail": {"range": lambda x: RIGHT.range(x[:, : x.shape[1] // 32 * 32 or None])},
    "range_overflows": {"scale": lambda low, high: ((high.float() - low) / 255).clamp(min=TINY)},
    "range_in_the_input_dtype": {"scale": lambda low, high: RIGHT.scale(0 * low, high / 2 - low / 2) * 2},
    "divides_by_256": {"scale": lambda low, high: (RIGHT.scale(low, high) * (255 / 256)).clamp(min=TINY)},
    "zero_scale": {"scale": lambda low, high: RIGHT.scale(low, high).masked_fill(high == low, torch.nan)},
    "zero_point_truncated": {"zero_point": lambda low, scale: (-128 - low / scale).trunc()},
    "zero_point_of_uint8": {"zero_point": lambda low, scale: (-low / scale).round()},
    "zero_point_subtracted": {"shift": lambda q, zero_point: q.round() - zero_point},
    "zero_point_added_before_rounding": {"shift": lambda q, zero_point: (q + zero_point).round()},
    "saturates_before_the_zero_point": {"shift": lambda q, zero_point: q.round().clamp(-255, 127) + zero_point},
    "truncates": {"shift": lambda q, zero_point: q.trunc() + zero_point},
    "ties_away_from_zero": {"shift": lambda q, zero_point: (q.double() + q.sign() / 2).trunc() + zero_point},
    "wraps_instead_of_saturating": {"saturate": lambda codes: codes.clamp(-1e6, 1e6).int()},
    "divides_in_the_input_dtype": {"divide": lambda x, scale: (x.float() / scale).to(x.dtype).float()},
    "ignores_the_row_stride": {"load": slips.as_if_contiguous},
}
for _name, _change in _FAULTS.items():
    wrong(OP, _name)(replace(RIGHT, **_change))

right(OP, "divides")(RIGHT)
right(OP, "multiplies_by_reciprocals")(
    replace(
        RIGHT,
        scale=lambda low, high: (high.float() * (1 / 255) - low.float() * (1 / 255)).clamp(min=TINY),
        zero_point=lambda low, scale: -128 - (low * (1 / scale)).round(),
        divide=lambda x, scale: x.float() * (1 / scale),
    )
)
right(OP, "declares_that_it_adds_first")(
    declare(conventions={"zero_point_added": "before"})(
        partial(replace(RIGHT, **_FAULTS["zero_point_added_before_rounding"]))
    )
)
