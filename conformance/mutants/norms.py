"""The norms in plain torch, with one fault switched on at a time."""

import torch
from torch import Tensor

from kernproof.conformance.mutants import slips
from kernproof.conformance.mutants.fused_quantizer import QUANTIZER_FAULTS, quantize
from kernproof.conformance.mutants.switches import register, register_conventions


def _mean_square(way: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    (rows, size), squares = x.shape, x * x
    match way:
        case "squares_in_the_dtype":
            squares = squares.to(dtype).float()
        case "mean_over_whole_tiles":
            size += -size % 16
        case "sum_skips_the_tail":
            squares = squares[:, : size // 8 * 8 or size]
        case "sum_stops_at_8192":
            squares = squares[:, :8192]
        case "few_rows_split_and_lose_an_element" if rows <= 4 and size >= 4096:
            squares = squares.index_fill(1, torch.tensor(size // 2), 0)
        case "many_rows_keep_partial_sums_in_bfloat16" if rows > 256 and size % 64 == 0:
            squares = squares.unflatten(1, (-1, 64)).sum(2).bfloat16().float()
        case "subtracts_the_mean":
            squares = (x - x.mean(1, keepdim=True)) ** 2
        case "in_float64":
            squares = squares.double()
    return (squares.sum(1, keepdim=True) / size).float()


def _norm(way: str, x: Tensor, weight: Tensor, eps: float, offset: float, measured: Tensor | None = None) -> Tensor:
    """In float32."""
    wide = x.float()
    mean = _mean_square(way, wide if measured is None else measured, x.dtype)
    inverse = (mean + (1e-6 if way == "eps_is_fixed" else eps)).rsqrt()
    match way:
        case "eps_outside_the_root":
            inverse = 1 / (mean.sqrt() + eps)
        case "eps_is_a_floor":
            inverse = mean.clamp(min=eps).rsqrt()
        case "rsqrt_to_12_bits":
            inverse = (inverse.view(torch.int32) & -(2**11)).view(torch.float32)
        case "second_pass_ignores_the_column_stride":
            wide = slips.as_if_last_stride_were_one(x).float()
        case "ignores_the_weights_stride":
            weight = slips.as_if_contiguous(weight)
        case "narrows_a_float32_weight":
            weight = weight.to(x.dtype)
        case "ignores_the_offset":
            offset = 0.0
        case "adds_the_offset_last":
            return wide * inverse * weight + wide * inverse * offset
        case "weighs_first":
            return wide * (weight.float() + offset) * inverse
    normal = (wide * inverse).to(x.dtype if way == "rounds_before_the_weight" else torch.float32)
    return normal.float() * ((weight if way == "adds_the_offset_in_the_dtype" else weight.float()) + offset).float()


def _rms_norm(
    way: str, x: Tensor, weight: Tensor, eps: float = 1e-6, weight_offset: float = 0.0, head_size: int | None = None
) -> Tensor:
    if head_size and way == "heads_ignore_the_token_stride":
        x = slips.as_if_contiguous(x)
    if head_size and way == "one_mean_for_all_heads":
        weight, head_size = weight.repeat(x.shape[1] // head_size), None
    y = _norm(way, x.reshape(-1, head_size) if head_size else x, weight, eps, weight_offset).reshape(x.shape)
    if way == "rows_on_a_grid_axis_of_65535":
        y[65535:] = 0
    return y.to(x.dtype)


def _added(way: str, x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    if way == "residual_has_the_strides_of_x":
        residual = residual.as_strided(residual.shape, x.stride())
    total, before = x.float() + residual.float(), residual.clone()
    stored = (total.view(torch.int32) & -(2**16)).view(torch.float32) if way == "truncates_the_residual" else total
    stored = stored.to(x.dtype)
    if way != "never_stores_the_residual":
        columns = 16384 if way == "stores_one_tile_of_the_residual" else None
        residual[:, :columns] = stored[:, :columns]
    if way == "long_rows_add_again_in_the_second_pass" and x.shape[1] > 8192:
        return _norm(way, stored + x, weight, eps, offset, stored.float())
    measured = {"measures_the_unrounded_sum": total, "measures_the_old_residual": before.float()}.get(way)
    return _norm(way, total if way == "takes_the_unrounded_sum" else stored, weight, eps, offset, measured)


def _fused_add(
    way: str, x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, weight_offset: float = 0.0
) -> None:
    x.copy_(_added(way, x, residual, weight, eps, weight_offset))


def _quant(
    way: str,
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    group_size: int | None = None,
    power_of_two: bool = False,
) -> tuple[Tensor, Tensor]:
    if residual is None:
        y = _norm(way, x, weight, eps, weight_offset)
    else:
        y = _added(way, x, residual, weight, eps, weight_offset)
    unweighted = _norm(way, x, torch.ones_like(weight), eps, 0.0) if way == "amax_before_the_weight" else None
    return quantize(way, y, x.dtype, dtype, group_size, power_of_two, unweighted)


_WAYS = "in_float64 adds_the_offset_last weighs_first"
_OF_ANY_NORM = """squares_in_the_dtype mean_over_whole_tiles sum_stops_at_8192 eps_outside_the_root ignores_the_offset
    few_rows_split_and_lose_an_element"""
_OF_A_SUM = "never_stores_the_residual measures_the_old_residual long_rows_add_again_in_the_second_pass"
_OF_RMS_NORM = """sum_skips_the_tail many_rows_keep_partial_sums_in_bfloat16 subtracts_the_mean eps_is_fixed
    eps_is_a_floor rsqrt_to_12_bits second_pass_ignores_the_column_stride ignores_the_weights_stride
    narrows_a_float32_weight heads_ignore_the_token_stride one_mean_for_all_heads rows_on_a_grid_axis_of_65535"""
_OF_FUSED_ADD = "residual_has_the_strides_of_x truncates_the_residual stores_one_tile_of_the_residual"

register("rms_norm", _rms_norm, ways=_WAYS, faults=f"{_OF_ANY_NORM} {_OF_RMS_NORM}")
register("fused_add_rms_norm", _fused_add, ways=_WAYS, faults=f"{_OF_ANY_NORM} {_OF_A_SUM} {_OF_FUSED_ADD}")
register(
    "rms_norm_quant", _quant, ways=_WAYS, faults=f"{_OF_ANY_NORM} {_OF_A_SUM} {QUANTIZER_FAULTS} amax_before_the_weight"
)
register_conventions(
    "rms_norm",
    _rms_norm,
    rounds_before_the_weight={"intermediates": "input"},
    adds_the_offset_in_the_dtype={"offset_weight": "weight"},
)
register_conventions(
    "fused_add_rms_norm", _fused_add, takes_the_unrounded_sum={"sum": "f32"}, measures_the_unrounded_sum={"sum": "f32"}
)
register_conventions("rms_norm_quant", _quant, rounds_before_it_quantizes={"intermediates": "input"})
