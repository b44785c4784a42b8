"""quant_int8 and quant_fp8 in plain torch: a right kernel made of steps, of which each mutant replaces one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kernproof.conformance.mutants import right, slips, wrong

TINY = 2.0**-126
FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Steps:
    qmax: float
    encode: Callable[[Tensor], Tensor]
    load: Callable[[Tensor], Tensor] = lambda x: x
    amax: Callable[[Tensor], Tensor] = lambda x: x.abs().amax(-1, keepdim=True)
    scale: Callable[[Tensor, float], Tensor] = lambda amax, qmax: (amax.float() / qmax).clamp(min=TINY)
    divide: Callable[[Tensor, Tensor], Tensor] = lambda x, scale: x.float() / scale
    static: Callable[[Tensor], Tensor] = lambda scale: scale
    store: Callable[[Tensor, Tensor], Any] = lambda to, codes: to.copy_(codes)

    def __call__(self, x: Tensor, *, scale: Tensor | None = None, group_size: int | None = None, out: Any) -> None:
        groups = self.load(x).unflatten(
            1, (out[1].shape[1], -1) if len(x) else (out[1].shape[1], group_size or x.shape[1])
        )
        used = self.scale(self.amax(groups), self.qmax) if scale is None else self.static(scale)[..., None]
        self.store(out[0], self.encode(self.divide(groups, used)).flatten(1))
        out[1].copy_(used[..., 0] if scale is None else scale)


INT8 = Steps(127, lambda q: q.round().clamp(-128, 127).to(torch.int8))
E4M3 = Steps(448, lambda q: q.clamp(-448, 448).to(FP8))


def _skip_tail(to: Tensor, codes: Tensor) -> None:
    whole = to.shape[1] // 16 * 16
    to[:, :whole] = codes[:, :whole]


def _store_past_the_end(to: Tensor, codes: Tensor) -> None:
    to.copy_(codes)
    slips.past_the_end(to.view(torch.int8), -to.shape[1] % 16 if len(to) else 0).zero_()


def _store_16_bit_rows(to: Tensor, codes: Tensor) -> None:
    to[:65535] = codes[:65535]


def _load_by_32_bit_offsets(x: Tensor) -> Tensor:
    return torch.stack([slips.row_by_32_bit_offset(x, row) for row in range(len(x))]) if 0 < len(x) < 999 else x


def _amax_with_overread(x: Tensor) -> Tensor:
    return slips.widened(x[:, 0], 8).abs().amax(-1)[:, None, None] if x.shape[1] == 1 and len(x) else INT8.amax(x)


def _coarse_reciprocal(x: Tensor, scale: Tensor) -> Tensor:
    """14 bits, as rcp14 gives. Exact for a power of two."""
    return x.float() * ((1 / scale).view(torch.int32) & ~0x1FF).view(torch.float32)


def _nan_leaks(x: Tensor) -> Tensor:
    return INT8.amax(x) + 0 * x.float().nan_to_num(torch.nan, 0, 0).clamp(-1, 1).sum()


_FAULTS: dict[str, dict[str, Any]] = {
    "skips_the_tail": {"store": _skip_tail},
    "writes_past_the_end": {"store": _store_past_the_end},
    "grid_of_65535_rows": {"store": _store_16_bit_rows},
    "ignores_the_output_stride": {"store": lambda to, codes: slips.as_if_contiguous(to).copy_(codes)},
    "ignores_the_row_stride": {"load": slips.as_if_contiguous},
    "ignores_the_column_stride": {"load": slips.as_if_last_stride_were_one},
    "aligned_loads": {"load": slips.as_if_aligned},
    "offsets_in_32_bits": {"load": _load_by_32_bit_offsets},
    "loads_through_float16": {"load": lambda x: x.half() if x.dtype == torch.bfloat16 else x},
    "max_without_abs": {"amax": lambda x: x.amax(-1, keepdim=True).abs()},
    "amax_skips_the_tail": {"amax": lambda x: INT8.amax(x[..., : x.shape[-1] // 32 * 32 or None])},
    "amax_of_the_first_32768": {"amax": lambda x: INT8.amax(x[..., :32768])},
    "amax_reads_past_the_row": {"amax": _amax_with_overread},
    "nan_leaks_to_other_rows": {"amax": _nan_leaks},
    "zero_scale": {"scale": lambda amax, qmax: (amax.float() / qmax).clamp(min=TINY) * amax.float() / amax.float()},
    "scale_in_the_input_dtype": {"scale": lambda amax, qmax: (amax / qmax).float().clamp(min=TINY)},
    "epsilon_added_to_the_scale": {"scale": lambda amax, qmax: amax.float() / qmax + 1e-12},
    "divides_in_the_input_dtype": {"divide": lambda x, scale: (x.float() / scale).to(x.dtype).float()},
    "coarse_reciprocal": {"divide": _coarse_reciprocal},
    "first_static_scale_for_all": {"static": lambda scale: scale[:1, :1]},
}
_INT8_ENCODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "truncates": lambda q: q.clamp(-128, 127).to(torch.int8),
    "ties_away_from_zero": lambda q: INT8.encode((q.double() + 0.5 * q.sign()).trunc()),
    "adds_a_half_and_floors": lambda q: INT8.encode((q + 0.5).floor()),
    "wraps_instead_of_saturating": lambda q: q.round().clamp(-1e6, 1e6).int().to(torch.int8),
    "converts_before_it_clamps": lambda q: INT8.encode(q.masked_fill(q >= 2**31, -(2**31))),
    "never_reaches_minus_128": lambda q: INT8.encode(q.clamp(min=-127)),
}
_FP8_ENCODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "truncates": lambda q: E4M3.encode((q.view(torch.int32) & ~0xFFFFF).view(torch.float32)),
    "ties_away_from_zero": lambda q: E4M3.encode((q.view(torch.int32) | 1).view(torch.float32)),
    "rounds_twice_through_float16": lambda q: E4M3.encode(q.half().float()),
    "flushes_subnormal_codes": lambda q: E4M3.encode(q * (q.abs() >= 2**-6)),
    "overflows_to_nan": lambda q: E4M3.encode(q.masked_fill(q.abs() > 464, torch.nan)),
    "zero_over_zero": lambda q: E4M3.encode(q.masked_fill((q == 0).all(-1, keepdim=True), torch.nan)),
}

for _op, _steps, _encoders in (("quant_int8", INT8, _INT8_ENCODERS), ("quant_fp8", E4M3, _FP8_ENCODERS)):
    for _name, _change in (_FAULTS | {name: {"encode": encode} for name, encode in _encoders.items()}).items():
        wrong(_op, _name)(replace(_steps, **_change))
    right(_op, "divides")(_steps)
    right(_op, "multiplies_by_reciprocals")(
        replace(
            _steps,
            scale=lambda amax, qmax: (amax.float() * (1 / qmax)).clamp(min=TINY),
            divide=lambda x, scale: x.float() * (1 / scale),
        )
    )


@right("quant_int8")
def float64_with_one_for_a_zero_row(x: Tensor) -> tuple[Tensor, Tensor]:
    amax = torch.maximum(x.double().amax(1, keepdim=True), -x.double().amin(1, keepdim=True))
    scales = torch.where(amax == 0, 1.0, (amax / 127).clamp(min=TINY)).float()
    return (x.double() / scales).nan_to_num().round().to(torch.int8), scales


@right("quant_fp8")
def searches_a_table(x: Tensor) -> tuple[Tensor, Tensor]:
    table = torch.arange(127, dtype=torch.uint8).view(FP8).double()
    scales = E4M3.scale(E4M3.amax(x), 448)
    magnitudes, midpoints = (x.double() / scales).abs().contiguous(), (table[1:] + table[:-1]) / 2
    below, above = (torch.searchsorted(midpoints, magnitudes, right=side) for side in (False, True))
    return (torch.where(below % 2 == 0, below, above) + 128 * (x < 0)).to(torch.uint8).view(FP8), scales
