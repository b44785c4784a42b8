"""quant_int8_asymmetric and fake_quant."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import decode, encode, format_constants, magnitude_bits
from kernproof.kernels.triton.gpus import current_gpu
from kernproof.kernels.triton.quant_blocks import by_blocks
from kernproof.kernels.triton.quant_symmetric import dynamic_scale
from kernproof.kernels.triton.tiles import row_tile
from kernproof.reference.formats import E2M1, E4M3FN, INT8, Format
from kernproof.reference.quant.fake import SHIFTED
from kernproof.reference.quant.groups import Groups
from kernproof.reference.quant.schemes import SCHEMES
from kernproof.reference.quant.symmetric import SMALLEST_SCALE

__all__ = ["fake_quant", "quant_int8_asymmetric"]


@triton.jit
def _locate(runs: tl.tensor, across: tl.tensor, RUNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A run is one row of one group. Gives this program's rows and groups, and which of them exist."""
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)
    return run // across, run % across, run < runs


@triton.jit
def _measure(
    x: tl.tensor, live: tl.tensor, size: tl.tensor, x_column: tl.tensor, RUNS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bits of each run's largest magnitude below zero and above it."""
    below = tl.zeros((RUNS, COLUMNS), tl.int32)
    above = tl.zeros((RUNS, COLUMNS), tl.int32)
    for start in range(0, size, COLUMNS):
        column = start + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
        values = tl.load(x + column * x_column, mask=live[:, None] & (column < size), other=0.0).to(tl.float32)
        bits = values.to(tl.int32, bitcast=True)
        below = tl.maximum(below, tl.where(bits < 0, magnitude_bits(values), 0))
        above = tl.maximum(above, bits)
    return tl.max(below, axis=1), tl.max(above, axis=1)


@triton.jit
def _gather_ranges(
    x: tl.tensor,
    ranges: tl.tensor,
    runs: tl.tensor,
    across: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, group, live = _locate(runs, across, RUNS)
    below, above = _measure(x + (row * x_row + group * size * x_column)[:, None], live, size, x_column, RUNS, COLUMNS)
    ranges += (row // rows * across + group) * 2
    tl.atomic_max(ranges, below, mask=live, sem="relaxed")
    tl.atomic_max(ranges + 1, above, mask=live, sem="relaxed")


@triton.jit
def _nearest(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """The nearest whole number within the bounds, and 0 for NaN."""
    clamped = tl.minimum(tl.maximum(tl.where(value == value, value, 0.0), least), most)
    return ((clamped + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000).to(tl.float32)  # 1.5 * 2^23


@triton.jit
def _quantize(
    x: tl.tensor,
    out: tl.tensor,
    ranges: tl.tensor,
    runs: tl.tensor,
    across: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    out_row: tl.tensor,
    out_column: tl.tensor,
    scale_in: tl.tensor,
    scale_in_row: tl.tensor,
    scale_in_column: tl.tensor,
    zero_in: tl.tensor,
    zero_in_row: tl.tensor,
    zero_in_column: tl.tensor,
    scale_out: tl.tensor,
    scale_out_row: tl.tensor,
    scale_out_column: tl.tensor,
    zero_out: tl.tensor,
    zero_out_row: tl.tensor,
    zero_out_column: tl.tensor,
    ASYMMETRIC: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MIN: tl.constexpr,
    EXPONENT_BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    NAN_CODE: tl.constexpr,
    MAX: tl.constexpr,
) -> None:
    """Scales come from `scale_in`, from `ranges` or from the run itself. Without `scale_out`, `out` gets values."""
    row, group, live = _locate(runs, across, RUNS)
    band = row // rows
    x += (row * x_row + group * size * x_column)[:, None]
    out += (row * out_row + group * size * out_column)[:, None]

    zero_point = tl.zeros((RUNS,), tl.float32)
    if scale_in is not None:
        scale = tl.load(scale_in + band * scale_in_row + group * scale_in_column, mask=live, other=1.0)
        if zero_in is not None:
            zero_point += tl.load(zero_in + band * zero_in_row + group * zero_in_column, mask=live, other=0)
    else:
        if ranges is not None:
            below = tl.load(ranges + (band * across + group) * 2, mask=live, other=0)
            above = tl.load(ranges + (band * across + group) * 2 + 1, mask=live, other=0)
        else:
            below, above = _measure(x, live, size, x_column, RUNS, COLUMNS)
        if ASYMMETRIC:
            depth = below.to(tl.float32, bitcast=True)
            half_range = 0.5 * depth + 0.5 * above.to(tl.float32, bitcast=True)  # halving first keeps the sum finite
            scale = dynamic_scale(half_range, (MAX - MIN) / 2, False)
            zero_point += MIN + _nearest(tl.div_rn(depth, scale), 0.0, MAX - MIN)
        else:
            scale = dynamic_scale(tl.maximum(below, above).to(tl.float32, bitcast=True), MAX, POWER_OF_TWO)
    if scale_out is not None:
        is_first = live & (row % rows == 0)
        tl.store(scale_out + band * scale_out_row + group * scale_out_column, scale, mask=is_first)
        tl.store(zero_out + band * zero_out_row + group * zero_out_column, zero_point.to(tl.int32), mask=is_first)

    inverse, shift = tl.div_rn(1.0, scale)[:, None], zero_point[:, None]
    for start in range(0, size, COLUMNS):
        column = start + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
        inside = live[:, None] & (column < size)
        values = tl.load(x + column * x_column, mask=inside, other=0.0).to(tl.float32)
        if EXPONENT_BITS == 0:
            steps = _nearest(values * inverse, MIN - shift, MAX - shift)
        else:
            codes = encode(values * inverse, EXPONENT_BITS, MANTISSA_BITS, BIAS, NAN_CODE, MAX)
            steps = decode(codes, EXPONENT_BITS, MANTISSA_BITS, BIAS, NAN_CODE, MAX)
        # values * 0 shows NaN and inf.
        result = steps + shift if scale_out is not None else steps * scale[:, None] + values * 0.0
        tl.store(out + column * out_column, result.to(out.dtype.element_ty), mask=inside)


def _tiling(x: torch.Tensor, groups: Groups) -> tuple[tuple[int], tuple[int, ...], dict[str, int]]:
    """The grid, the sizes and the constants that both kernels take."""
    runs, (per_program, columns) = x.shape[0] * groups.shape[1], row_tile(groups.columns)
    sizes = (runs, groups.shape[1], groups.columns, groups.rows, *x.stride())
    constants = {"RUNS": per_program, "COLUMNS": columns, "num_warps": current_gpu().warps(256)}
    return (triton.cdiv(runs, per_program),), sizes, constants


def _ranges(x: torch.Tensor, groups: Groups) -> torch.Tensor:
    grid, sizes, constants = _tiling(x, groups)
    ranges = torch.zeros((*groups.shape, 2), dtype=torch.int32, device=x.device)
    _gather_ranges[grid](x, ranges, *sizes, **constants)
    return ranges


def _by_groups(
    x: torch.Tensor,
    out: torch.Tensor,
    to: Format,
    groups: Groups,
    per_group: tuple[torch.Tensor | None, ...],
    asymmetric: bool,
    power_of_two: bool = False,
) -> None:
    """`per_group` is the static scale and zero point, then the buffers for both."""
    grid, sizes, constants = _tiling(x, groups)
    ranges = _ranges(x, groups) if per_group[0] is None and groups.rows > 1 else None
    strided = [(None, 0, 0) if each is None else (each, *each.expand(groups.shape).stride()) for each in per_group]
    _quantize[grid](
        *(x, out, ranges, *sizes, *out.stride(), *(value for each in strided for value in each)),
        ASYMMETRIC=asymmetric,
        POWER_OF_TWO=power_of_two,
        MIN=float(to.min),
        **format_constants(to),
        **constants,
    )


def quant_int8_asymmetric(
    x: torch.Tensor,
    scale: torch.Tensor | None,
    zero_point: torch.Tensor | None,
    group_size: int | None,
    group_rows: int,
    per_tensor: bool,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor,
) -> None:
    if x.numel() == 0:
        scales[...] = SMALLEST_SCALE if scale is None else scale
        zero_points[...] = INT8.min if scale is None else 0 if zero_point is None else zero_point
        return
    groups = Groups.of(x.shape, group_size, group_rows, per_tensor)
    _by_groups(x, codes, INT8, groups, (scale, zero_point, scales, zero_points), asymmetric=True)


def fake_quant(
    x: torch.Tensor,
    format: str,
    scale: torch.Tensor | None,
    zero_point: torch.Tensor | None,
    asymmetric: bool,
    group_size: int | None,
    group_rows: int,
    per_tensor: bool,
    power_of_two: bool,
    scale_rule: str,
    y: torch.Tensor,
) -> None:
    if x.numel() == 0:
        return
    if format == "nvfp4" and scale is None:
        amax = _ranges(x, Groups.of(x.shape, None, per_tensor=True)).amax().view(torch.float32)
        scale = (amax / (E2M1.max * E4M3FN.max)).clamp(min=SMALLEST_SCALE)
    if SCHEMES[format].block:
        by_blocks(x, format, y, global_scale=scale, rule=scale_rule)
    else:
        to = SHIFTED[format] if asymmetric or zero_point is not None else SCHEMES[format].codes
        groups = Groups.of(x.shape, group_size, group_rows, per_tensor)
        _by_groups(x, y, to, groups, (scale, zero_point, None, None), asymmetric, power_of_two)
