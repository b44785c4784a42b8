"""dequant."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import decode, decode_e4m3, decode_e8m0, format_constants, nibbles
from kernproof.kernels.triton.gpus import current_gpu
from kernproof.kernels.triton.quant_blocks import scale_offset
from kernproof.kernels.triton.tiles import row_tile
from kernproof.reference.formats import IntFormat
from kernproof.reference.quant.dequantize import scheme_of

__all__ = ["dequant"]


@triton.jit
def _dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scale: tl.tensor,
    values: tl.tensor,
    runs: tl.tensor,
    across: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    scale_columns: tl.tensor,
    codes_row: tl.tensor,
    codes_column: tl.tensor,
    scales_row: tl.tensor,
    scales_column: tl.tensor,
    zeros_row: tl.tensor,
    zeros_column: tl.tensor,
    values_row: tl.tensor,
    values_column: tl.tensor,
    PACKED: tl.constexpr,
    WHOLE_BYTES: tl.constexpr,
    BLOCK: tl.constexpr,
    TILED: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EXPONENT_BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    NAN_CODE: tl.constexpr,
    MAX: tl.constexpr,
) -> None:
    """A run is one row of one group. BLOCK is None where scales are float32."""
    if BLOCK is not None:
        size = BLOCK
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    row, group, live = run // across, run % across, run < runs
    band = row // rows
    offset = scale_offset(band, group, scale_columns, scales_row, scales_column, TILED)
    scale = tl.load(scales + offset, mask=live, other=0)
    if BLOCK == 16:
        scale = decode_e4m3(scale)
    elif BLOCK == 32:
        scale = decode_e8m0(scale)
    if zero_points is not None:
        shift = tl.load(zero_points + band * zeros_row + group * zeros_column, mask=live, other=0).to(tl.float32)
    else:
        shift = 8.0 if PACKED and EXPONENT_BITS == 0 else 0.0

    for start in range(0, size, COLUMNS):
        place = start + tl.arange(0, COLUMNS)[None, :]
        column, inside = group * size + place, live & (place < size)
        if not PACKED:
            code = tl.load(codes + row * codes_row + column * codes_column, mask=inside, other=0.0)
        elif WHOLE_BYTES:
            pair = start // 2 + tl.arange(0, COLUMNS // 2)[None, :]
            pairs_at = codes + row * codes_row + (group * (size // 2) + pair) * codes_column
            code = nibbles(tl.load(pairs_at, mask=live & (pair < size // 2), other=0).to(tl.uint8, bitcast=True))
        else:
            code = tl.load(codes + row * codes_row + (column >> 1) * codes_column, mask=inside, other=0).to(tl.int32)
            code = (code >> ((column & 1) * 4).to(tl.int32)) & 15
        result = (decode(code, EXPONENT_BITS, MANTISSA_BITS, BIAS, NAN_CODE, MAX) - shift) * scale
        if global_scale is not None:
            result *= tl.load(global_scale)
        tl.store(values + row * values_row + column * values_column, result.to(values.dtype.element_ty), mask=inside)


def dequant(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor | None,
    global_scale: torch.Tensor | None,
    format: str | None,
    group_rows: int,
    scale_layout: str,
    dtype: torch.dtype,
    values: torch.Tensor,
) -> None:
    if values.numel() == 0:
        return
    scheme, (height, width) = scheme_of(codes, scales), values.shape
    scales = scales.view(torch.uint8) if scheme.block else torch.atleast_2d(scales)
    size = scheme.block or width // scales.shape[1]
    runs, (per_program, columns) = height * (width // size), row_tile(size)
    _dequantize[(triton.cdiv(runs, per_program),)](
        *(codes if isinstance(scheme.codes, IntFormat) else current_gpu().readable(codes), scales, zero_points),
        *(global_scale, values, runs, width // size, size, group_rows if len(scales) > 1 else height),
        *(scales.shape[1], *codes.stride(), *scales.stride()),
        *((0, 0) if zero_points is None else torch.atleast_2d(zero_points).stride()),
        *values.stride(),
        PACKED=scheme.codes_per_byte - 1,
        WHOLE_BYTES=size % 2 == 0,
        BLOCK=scheme.block,
        TILED=scale_layout == "tiled",
        RUNS=per_program,
        COLUMNS=columns,
        **format_constants(scheme.codes),
        num_warps=current_gpu().warps(256),
    )
