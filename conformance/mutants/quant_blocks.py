"""quant_nvfp4 and quant_mx in plain torch: a right kernel made of steps, of which each mutant replaces one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernproof._backends import declare
from kernproof._integers import ceil_div
from kernproof.conformance.mutants import right, slips, wrong

FP8 = torch.float8_e4m3fn
E2M1_VALUES = torch.tensor([0.0, 0.5, 1, 1.5, 2, 3, 4, 6])
_MIDPOINTS = (E2M1_VALUES[1:] + E2M1_VALUES[:-1]) / 2
MX_CODES = {"mxfp4": (6.0, 1, None), "mxfp8": (448.0, 3, FP8), "mxfp8_e5m2": (57344.0, 2, torch.float8_e5m2)}
"""The largest value, the mantissa's bits, and torch's dtype."""


def e2m1(quotient: Tensor, ties: str = "even") -> Tensor:
    below, above = (torch.bucketize(quotient.abs().contiguous(), _MIDPOINTS, right=side) for side in (False, True))
    magnitude = {"even": torch.where(below % 2 == 0, below, above), "away": above, "down": below}[ties]
    return (magnitude + 8 * (quotient < 0)).byte()


def mx_exponents(amax: Tensor, format: str, rule: str) -> Tensor:
    largest, mantissa_bits, _ = MX_CODES[format]
    top = torch.tensor(largest).view(torch.int32)
    bits = amax.float().nan_to_num().view(torch.int32) + (1 << (22 - mantissa_bits) if rule == "rounded" else 0)
    is_above = (bits & 0x7FFFFF > top & 0x7FFFFF) & (rule == "ceil")
    return ((bits >> 23) - (top >> 23) + is_above).clamp(min=-127)


def tile_places(rows: int, columns: int) -> Tensor:
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    return (row // 128 * ceil_div(columns, 4) + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


@dataclass(frozen=True)
class Steps:
    load: Callable[[Tensor], Tensor] = lambda x: x
    amax: Callable[[Tensor], Tensor] = lambda x: x.abs().amax(-1, keepdim=True)
    scale: Callable[[Tensor, Tensor], Tensor] = lambda amax, g: (amax.float() / 6 / g).clamp(max=448)
    step: Callable[[Tensor, Tensor], Tensor] = lambda scale, g: scale.to(FP8).float() * g
    exponent: Callable[[Tensor, str, str], Tensor] = mx_exponents
    power: Callable[[Tensor], Tensor] = lambda exponent: 2.0 ** exponent.double()
    divide: Callable[[Tensor, Tensor], Tensor] = lambda x, step: torch.where(step > 0, x.float() / step, 0).float()
    encode: Callable[[Tensor], Tensor] = e2m1
    saturate: Callable[[Tensor, float], Tensor] = lambda quotient, largest: quotient.clamp(-largest, largest)
    pack: Callable[[Tensor], Tensor] = lambda codes: codes[..., 0::2] | codes[..., 1::2] << 4
    store: Callable[[Tensor, Tensor], Any] = lambda to, codes: to.copy_(codes)
    padding: Callable[[Tensor], Tensor] = torch.zeros_like
    places: Callable[[int, int], Tensor] = tile_places

    def nvfp4(self, x: Tensor, global_scale: Tensor, *, scale_layout: str, out: Any) -> None:
        blocks = self.load(x).unflatten(1, (x.shape[1] // 16, 16))
        scales = self.scale(self.amax(blocks), global_scale)
        codes = self.pack(self.encode(self.divide(blocks, self.step(scales, global_scale))))
        self._write(codes, scales.to(FP8).view(torch.uint8), scale_layout, out)

    def mx(self, x: Tensor, *, format: str, scale_rule: str, scale_layout: str, out: Any) -> None:
        blocks = self.load(x).unflatten(1, (x.shape[1] // 32, 32))
        amax, (largest, _, dtype) = self.amax(blocks), MX_CODES[format]
        exponents = self.exponent(amax, format, scale_rule)
        quotient = self.divide(blocks, self.power(exponents))
        codes = self.saturate(quotient, largest).to(dtype) if dtype else self.pack(self.encode(quotient))
        self._write(codes, (exponents + 127).masked_fill(~amax.isfinite(), 255).byte(), scale_layout, out)

    def _write(self, codes: Tensor, scales: Tensor, layout: str, out: Any) -> None:
        self.store(out[0].view(torch.uint8), codes.flatten(1).view(torch.uint8))
        to, scales = out[1].view(torch.uint8), scales[..., 0]
        if layout == "tiled":
            scales = self.padding(to).flatten().index_put((self.places(*scales.shape) % max(to.numel(), 1),), scales)
        to.copy_(scales.view(to.shape))


RIGHT = Steps()


def _skip_tail(to: Tensor, codes: Tensor) -> None:
    whole = to.shape[1] // 32 * 32
    to[:, :whole] = codes[:, :whole]


def _coarse_reciprocal(x: Tensor, step: Tensor) -> Tensor:
    return torch.where(step > 0, x.float() * ((1 / step).view(torch.int32) & ~0x1FF).view(torch.float32), 0)


def _amax_of_two_blocks(x: Tensor) -> Tensor:
    amax = RIGHT.amax(x)
    return amax.maximum(amax[:, (torch.arange(amax.shape[1]) ^ 1).clamp(max=amax.shape[1] - 1)])


def _scale_ties_away(amax: Tensor, g: Tensor) -> Tensor:
    return (RIGHT.scale(amax, g).view(torch.int32) | 1).view(torch.float32)


def _by_float32_log2(amax: Tensor, format: str, rule: str) -> Tensor:
    """Just below a power of two, log2 rounds up to it."""
    floor = amax.float().log2().floor().nan_to_num(0, 127, -200).int() - int(MX_CODES[format][0]).bit_length() + 1
    return floor.clamp(min=-127) if rule == "floor" else mx_exponents(amax, format, rule)


_FAULTS: dict[str, dict[str, Any]] = {
    "ties_away_from_zero": {"encode": lambda q: e2m1(q, "away")},
    "ties_towards_zero": {"encode": lambda q: e2m1(q, "down")},
    "truncates": {
        "encode": lambda q: e2m1(q.sign() * E2M1_VALUES[torch.bucketize(q.abs(), E2M1_VALUES[1:], right=True)])
    },
    "rounds_twice_through_float16": {"encode": lambda q: e2m1(q.half().float())},
    "flushes_subnormal_codes": {"encode": lambda q: e2m1(q * (q.abs() >= 0.75))},
    "high_nibble_first": {"pack": lambda codes: codes[..., 0::2] << 4 | codes[..., 1::2]},
    "packs_halves_of_a_block": {"pack": lambda codes: codes.chunk(2, -1)[0] | codes.chunk(2, -1)[1] << 4},
    "max_without_abs": {"amax": lambda x: x.amax(-1, keepdim=True).abs()},
    "amax_of_two_blocks": {"amax": _amax_of_two_blocks},
    "nan_leaks_along_the_row": {"amax": lambda x: RIGHT.amax(x) + 0 * RIGHT.amax(x).amax(1, keepdim=True)},
    "ignores_the_row_stride": {"load": slips.as_if_contiguous},
    "loads_through_float16": {"load": lambda x: x.half() if x.dtype == torch.bfloat16 else x},
    "skips_the_tail": {"store": _skip_tail},
    "stale_padding": {"padding": torch.clone},
    "tiles_of_plain_rows": {
        "places": lambda rows, columns: tile_places(rows, columns) - 4 * (torch.arange(rows)[:, None] % 128 // 32)
    },
    "one_row_of_tiles": {
        "places": lambda rows, columns: tile_places(min(rows, 128), columns)[torch.arange(rows) % 128]
    },
}
_NVFP4_FAULTS: dict[str, dict[str, Any]] = {
    "scale_in_the_input_dtype": {"scale": lambda amax, g: ((amax / 6).float() / g).clamp(max=448)},
    "global_scale_in_the_input_dtype": {"scale": lambda amax, g: RIGHT.scale(amax, g.to(amax.dtype).float())},
    "global_scale_inverted": {"scale": lambda amax, g: RIGHT.scale(amax, 1 / g)},
    "scale_overflows_to_nan": {
        "scale": lambda amax, g: RIGHT.scale(amax, g).masked_fill(amax.float() / 6 / g > 464, torch.nan)
    },
    "scale_never_subnormal": {"scale": lambda amax, g: RIGHT.scale(amax, g).clamp(min=2**-6)},
    "scale_ties_away_from_zero": {"scale": _scale_ties_away},
    "divides_by_the_unrounded_scale": {"step": lambda scale, g: scale * g * (scale.to(FP8).float() > 0)},
    "epsilon_in_the_divisor": {"step": lambda scale, g: RIGHT.step(scale, g) * (1 + 1e-12 / RIGHT.step(scale, g))},
    "zero_scale_with_codes": {"divide": lambda x, step: (x.float() / step).nan_to_num()},
    "coarse_reciprocal": {"divide": _coarse_reciprocal},
}
_MX_FAULTS: dict[str, dict[str, Any]] = {
    "floor_of_amax_over_the_largest_code": {
        "exponent": lambda amax, format, rule: (
            mx_exponents(amax, format, "ceil" if rule == "floor" else rule)
            - (rule == "floor") * (mx_exponents(amax, format, "ceil") > -127).int()
        )
    },
    "ignores_the_rule": {"exponent": lambda amax, format, rule: mx_exponents(amax, format, "floor")},
    "exponent_by_float32_log2": {"exponent": _by_float32_log2},
    "smallest_scale_is_twice_too_large": {"power": lambda exponent: RIGHT.power(exponent.clamp(min=-126))},
    "fp8_overflows_to_nan": {"saturate": lambda q, largest: q.masked_fill(q.abs() > largest * 1.04, torch.nan)},
}


for _op, _kernel, _faults in (("quant_nvfp4", Steps.nvfp4, _NVFP4_FAULTS), ("quant_mx", Steps.mx, _MX_FAULTS)):
    for _name, _change in (_FAULTS | _faults).items():
        wrong(_op, _name)(partial(_kernel, replace(RIGHT, **_change)))
    _hiding = partial(_kernel, replace(RIGHT, load=lambda x: x.nan_to_num(0.0, torch.inf, -torch.inf)))
    wrong(_op, "hides_nan")(declare(properties=["shows_nonfinite"])(_hiding))
    right(_op, "divides")(declare(properties=["shows_nonfinite"] * (_op == "quant_mx"))(partial(_kernel, RIGHT)))
    _swapped = partial(_kernel, replace(RIGHT, **_FAULTS["high_nibble_first"], **_FAULTS["ties_away_from_zero"]))
    _conventions = {"nibble_order": "high_first", "ties": "away"}
    _only = {"format": ["mxfp4"]} if _op == "quant_mx" else {}
    right(_op, "declares_its_conventions")(declare(conventions=_conventions, only=_only)(_swapped))

right("quant_nvfp4", "multiplies_by_reciprocals")(
    replace(
        RIGHT,
        scale=lambda amax, g: (amax.float() * (1 / 6) * (1 / g)).clamp(max=448),
        divide=lambda x, step: torch.where(step > 0, x.float() * (1 / step), 0),
    ).nvfp4
)


@right("quant_mx")
@declare(conventions={"mx_scale_rule": "ceil"})
def ceil_rule_in_float64(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.double().unflatten(1, (x.shape[1] // 32, 32))
    exponents = (RIGHT.amax(blocks) / 6).log2().ceil().nan_to_num().clamp(-127, 127)
    return RIGHT.pack(e2m1(blocks / 2**exponents)).flatten(1), (exponents[..., 0] + 127).byte()
