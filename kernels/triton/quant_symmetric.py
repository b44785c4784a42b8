"""quant_int8 and quant_fp8."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import encode, format_constants, magnitude_bits
from kernproof.kernels.triton.gpus import current_gpu
from kernproof.kernels.triton.tiles import row_tile
from kernproof.reference.formats import format_of
from kernproof.reference.quant.symmetric import SMALLEST_SCALE

__all__ = ["quant_fp8", "quant_int8"]


@triton.jit
def dynamic_scale(amax: tl.tensor, MAX: tl.constexpr, POWER_OF_TWO: tl.constexpr) -> tl.tensor:
    bits = tl.maximum(magnitude_bits(tl.div_rn(amax, MAX)), 1 << 23)
    if POWER_OF_TWO:
        bits = tl.where(bits < 0x7F800000, (bits + 0x7FFFFF) & 0x7F800000, bits)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _quantize(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    given: tl.tensor,
    runs: tl.tensor,
    groups: tl.tensor,
    group_size: tl.tensor,
    group_rows: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    codes_row: tl.tensor,
    codes_column: tl.tensor,
    scales_row: tl.tensor,
    scales_column: tl.tensor,
    given_row: tl.tensor,
    given_column: tl.tensor,
    STEP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EXPONENT_BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    NAN_CODE: tl.constexpr,
    MAX: tl.constexpr,
) -> None:
    """A run is one row of one group.

    STEP is "static" (`given` holds scales) or "fused" (a group is one run). Groups of several rows take two
    launches: "measure" gathers their amax in `given`, and "apply" reads it.
    """
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)
    live = run < runs
    row, group = run // groups, run % groups
    given += row // group_rows * given_row + group * given_column
    x += (row * x_row + group * group_size * x_column)[:, None]
    codes += (row * codes_row + group * group_size * codes_column)[:, None]
    lanes = tl.arange(0, COLUMNS).to(tl.int64)[None, :]

    if STEP == "fused" or STEP == "measure":
        top = tl.zeros((RUNS, COLUMNS), tl.int32)
        for start in range(0, group_size, COLUMNS):
            column = start + lanes
            values = tl.load(x + column * x_column, mask=live[:, None] & (column < group_size), other=0.0)
            top = tl.maximum(top, magnitude_bits(values.to(tl.float32)))
        amax = tl.max(top, axis=1)
    elif STEP == "apply":
        amax = tl.load(given, mask=live, other=0)

    if STEP == "measure":
        tl.atomic_max(given, amax, mask=live, sem="relaxed")
    else:
        if STEP == "static":
            scale = tl.load(given, mask=live, other=1.0)
        else:
            scale = dynamic_scale(amax.to(tl.float32, bitcast=True), MAX, POWER_OF_TWO)
        is_first = live & (row % group_rows == 0)
        tl.store(scales + row // group_rows * scales_row + group * scales_column, scale, mask=is_first)
        inverse = tl.div_rn(1.0, scale)[:, None]
        for start in range(0, group_size, COLUMNS):
            column = start + lanes
            inside = live[:, None] & (column < group_size)
            values = tl.load(x + column * x_column, mask=inside, other=0.0).to(tl.float32)
            scaled = values * inverse
            if EXPONENT_BITS > 0:
                scaled += values * 0.0  # an infinite input must show as NaN, not saturate
            code = encode(scaled, EXPONENT_BITS, MANTISSA_BITS, BIAS, NAN_CODE, MAX)
            tl.store(codes + column * codes_column, code.to(tl.int8), mask=inside)


def quant_int8(
    x: torch.Tensor,
    scale: torch.Tensor | None,
    group_size: int | None,
    group_rows: int,
    per_tensor: bool,
    power_of_two: bool,
    codes: torch.Tensor,
    scales: torch.Tensor,
) -> None:
    if x.numel() == 0:
        scales[...] = SMALLEST_SCALE if scale is None else scale
        return
    size = group_size or x.shape[1]
    rows = x.shape[0] if per_tensor else group_rows
    runs = x.shape[0] * scales.shape[1]
    runs_per_program, columns = row_tile(size)
    if scale is not None:
        steps, given = ["static"], scale.expand(scales.shape)
    elif rows == 1:
        steps, given = ["fused"], scales
    else:
        steps, given = ["measure", "apply"], torch.zeros(scales.shape, dtype=torch.int32, device=x.device)
    for step in steps:
        _quantize[(triton.cdiv(runs, runs_per_program),)](
            *(x, codes.view(torch.int8), scales, given, runs, scales.shape[1], size, rows),
            *(*x.stride(), *codes.stride(), *scales.stride(), *given.stride()),
            STEP=step,
            POWER_OF_TWO=power_of_two,
            RUNS=runs_per_program,
            COLUMNS=columns,
            **format_constants(format_of(codes.dtype)),
            num_warps=current_gpu().warps(256),
        )


def quant_fp8(
    x: torch.Tensor,
    scale: torch.Tensor | None,
    group_size: int | None,
    group_rows: int,
    per_tensor: bool,
    power_of_two: bool,
    dtype: torch.dtype,
    codes: torch.Tensor,
    scales: torch.Tensor,
) -> None:
    # The format is read from the codes' dtype.
    quant_int8(x, scale, group_size, group_rows, per_tensor, power_of_two, codes, scales)
