"""The gated activations in plain torch, with one fault switched on at a time."""

import torch
from torch import Tensor

from kernproof.conformance.mutants import slips
from kernproof.conformance.mutants.fused_quantizer import QUANTIZER_FAULTS, quantize
from kernproof.conformance.mutants.switches import register, register_conventions


def _share(way: str, gate: Tensor, activation: str) -> Tensor:
    if activation == "gelu" and way != "gelu_is_always_approximate":
        return torch.erfc(-gate * 0.5**0.5) / 2 if way == "by_tanh_and_erfc" else (1 + torch.erf(gate * 0.5**0.5)) / 2
    cubic = 0.0447 if way == "a_short_coefficient" else 0.044715
    logit = {"silu": gate, "swigluoai": 1.702 * gate}.get(activation, 1.5957691216 * (gate + cubic * gate**3))
    match way:
        case "exp_overflows":
            return logit.exp() / (1 + logit.exp())
        case "tanh_stops_short_of_minus_one":
            return (1 + torch.tanh(logit / 2).clamp(min=2.0**-23 - 1)) / 2
        case "by_tanh_and_erfc":
            return (1 + torch.tanh(logit / 2)) / 2
        case "takes_the_tanh_instruction":
            return (1 + torch.tanh(logit / 2).half().float()) / 2
        case "many_rows_take_a_table" if len(gate) > 1024:
            return logit.half().float().sigmoid()
    return 1 / (1 + torch.exp2(-1.4426950409 * logit)) if way == "by_exp2" else logit.sigmoid()


def _gated(way: str, x: Tensor, activation: str, limit: float | None, interleaved: bool) -> Tensor:
    """In float32."""
    width = x.shape[1] // 2
    wide = (slips.as_if_contiguous(x) if way == "ignores_the_row_stride" else x).float()
    is_interleaved = interleaved and way != "is_never_interleaved"
    gate, up = (wide[:, 0::2], wide[:, 1::2]) if is_interleaved else (wide[:, :width], wide[:, width:])
    if way == "gate_and_up_swapped":
        gate, up = up, gate
    if way == "up_starts_on_a_whole_vector" and not interleaved and width > 8:
        up = wide[:, width // 8 * 8 :][:, :width]
    if activation == "swigluoai":
        limit = 7.0 if limit is None or way == "the_limit_is_always_7" else limit
    elif way == "limit_only_for_swigluoai" or (way == "fast_path_has_no_limit" and width % 128 == 0):
        limit = None
    if activation == "swigluoai" and way == "adds_one_before_the_clamp":
        up = up + 1
    if limit is not None:
        gate = gate.clamp(-limit if way == "clamps_the_gate_from_below" else None, limit)
        up = up.clamp(None if way == "clamps_up_only_from_above" else -limit, limit)
    if activation == "swigluoai" and way != "adds_one_before_the_clamp":
        up = up + 1
    share = _share(way, gate, activation)
    y = gate * up * share if way == "multiplies_first" else gate * share * up
    if way == "rounds_the_activation":
        y = (gate * share.to(x.dtype)).to(x.dtype) * up.to(x.dtype).float()
    if way == "stops_at_16384_columns":
        y[:, 16384:] = 0
    return y


def _act_and_mul(
    way: str, x: Tensor, activation: str = "silu", limit: float | None = None, interleaved: bool = False
) -> Tensor:
    return _gated(way, x, activation, limit, interleaved).to(x.dtype)


def _quant(
    way: str,
    x: Tensor,
    activation: str = "silu",
    limit: float | None = None,
    interleaved: bool = False,
    dtype: torch.dtype = torch.float8_e4m3fn,
    group_size: int | None = None,
    power_of_two: bool = False,
) -> tuple[Tensor, Tensor]:
    return quantize(way, _gated(way, x, activation, limit, interleaved), x.dtype, dtype, group_size, power_of_two)


_WAYS = "by_tanh_and_erfc by_exp2 multiplies_first"
_OF_BOTH = "gelu_is_always_approximate limit_only_for_swigluoai fast_path_has_no_limit stops_at_16384_columns"
_UNFUSED = """a_short_coefficient exp_overflows tanh_stops_short_of_minus_one many_rows_take_a_table
    ignores_the_row_stride is_never_interleaved gate_and_up_swapped up_starts_on_a_whole_vector the_limit_is_always_7
    adds_one_before_the_clamp clamps_the_gate_from_below clamps_up_only_from_above"""

register("act_and_mul", _act_and_mul, ways=_WAYS, faults=f"{_OF_BOTH} {_UNFUSED}")
register("act_and_mul_quant", _quant, ways=_WAYS, faults=f"{_OF_BOTH} {QUANTIZER_FAULTS}")
register_conventions(
    "act_and_mul",
    _act_and_mul,
    rounds_the_activation={"intermediates": "input"},
    takes_the_tanh_instruction={"tanh": "approximate"},
)
register_conventions("act_and_mul_quant", _quant, rounds_before_it_quantizes={"intermediates": "input"})
