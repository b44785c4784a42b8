"""quant_nvfp4 and quant_mx, and fake_quant in their formats."""

import math

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import (
    decode,
    decode_e4m3,
    decode_e8m0,
    encode,
    encode_e4m3,
    format_constants,
    magnitude_bits,
)
from kernproof.kernels.triton.gpus import current_gpu
from kernproof.kernels.triton.tiles import ELEMENTS_PER_PROGRAM
from kernproof.reference.formats import FloatFormat
from kernproof.reference.quant.schemes import SCHEMES

__all__ = ["quant_mx", "quant_nvfp4"]


@triton.jit
def scale_offset(
    row: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    TILED: tl.constexpr,
) -> tl.tensor:
    """Of a block's scale, in a tensor with `columns` columns."""
    if TILED:
        place = row // 128 * 128 * columns + column // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
        row, column = place // columns, place % columns
    return row * row_stride + column * column_stride


@triton.jit
def _quantize(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    height: tl.tensor,
    blocks: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    out_row: tl.tensor,
    out_column: tl.tensor,
    scale_columns: tl.tensor,
    scales_row: tl.tensor,
    scales_column: tl.tensor,
    FAKE: tl.constexpr,
    TILED: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    CARRY: tl.constexpr,
    TOP_EXPONENT: tl.constexpr,
    EXPONENT_BITS: tl.constexpr,
    MANTISSA_BITS: tl.constexpr,
    BIAS: tl.constexpr,
    NAN_CODE: tl.constexpr,
    MAX: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    row, block = index // blocks, index % blocks
    live = (row < height)[:, None]
    column = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row[:, None] * x_row + column * x_column, mask=live, other=0.0).to(tl.float32)
    amax = tl.max(magnitude_bits(values), axis=1)

    if BLOCK == 16:
        factor = tl.load(global_scale)
        boost = tl.where(factor < 2.0**-100, 2.0**30, 1.0)  # or a tiny global scale's inverses would overflow
        wanted = tl.div_rn(tl.div_rn(amax.to(tl.float32, bitcast=True) * boost, MAX), factor * boost)
        scale_code = tl.where(amax < 0x7F800000, encode_e4m3(wanted), 0x7F)
        scale = decode_e4m3(scale_code)
        inverse = tl.where(scale > 0, tl.div_rn(1.0, scale * (factor * boost)), 0.0)
        scaled = values * inverse[:, None] * boost
    else:
        factor = 1.0
        exponent = tl.maximum(((tl.minimum(amax, 0x7F800000) + CARRY) >> 23) - TOP_EXPONENT, 0)
        scale_code = tl.where(amax < 0x7F800000, exponent, 0xFF)
        scale = decode_e8m0(scale_code)
        scaled = values * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    codes = encode(scaled, EXPONENT_BITS, MANTISSA_BITS, BIAS, NAN_CODE, MAX)

    if FAKE:
        result = decode(codes, EXPONENT_BITS, MANTISSA_BITS, BIAS, NAN_CODE, MAX) * scale[:, None] * factor
    else:
        offset = scale_offset(row, block, scale_columns, scales_row, scales_column, TILED)
        tl.store(scales + offset, scale_code.to(tl.uint8), mask=row < height)
        if EXPONENT_BITS == 2:
            low, high = tl.split(tl.reshape(codes, (BLOCKS, BLOCK // 2, 2)))
            result = low | (high << 4)
            column = block[:, None] * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
        else:
            result = codes
    tl.store(out + row[:, None] * out_row + column * out_column, result.to(out.dtype.element_ty), mask=live)


def by_blocks(
    x: torch.Tensor,
    format: str,
    out: torch.Tensor,
    scales: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
    rule: str = "floor",
    layout: str = "linear",
) -> None:
    """Without `scales`, `out` gets the values that the codes stand for."""
    if x.numel() == 0:
        return
    to, block = SCHEMES[format].codes, SCHEMES[format].block
    assert block
    assert isinstance(to, FloatFormat)
    fraction, exponent = math.frexp(to.max)
    # Each MX rule adds to amax what makes its exponent go up at the right place.
    carries = {"floor": 0, "ceil": int((1 - fraction) * 2**24) - 1, "rounded": 1 << (22 - to.mantissa_bits)}
    shape = (x.shape[0], x.shape[1] // block)
    of_scales = (0, 0, 0) if scales is None else (scales.shape[1], *scales.stride())
    if scales is not None:
        out, scales = out.view(torch.uint8), scales.view(torch.uint8)
        if scales.shape != shape:
            scales.zero_()  # the tiles' padding, which at decode is most of them
    per_program = ELEMENTS_PER_PROGRAM // block
    _quantize[(triton.cdiv(math.prod(shape), per_program),)](
        *(x, out, scales, global_scale, *shape, *x.stride(), *out.stride(), *of_scales),
        FAKE=scales is None,
        TILED=layout == "tiled",
        BLOCKS=per_program,
        BLOCK=block,
        CARRY=carries[rule],
        TOP_EXPONENT=exponent - 1,
        **format_constants(to),
        num_warps=current_gpu().warps(256),
    )


def quant_nvfp4(
    x: torch.Tensor, global_scale: torch.Tensor, scale_layout: str, codes: torch.Tensor, scales: torch.Tensor
) -> None:
    by_blocks(x, "nvfp4", codes, scales, global_scale, layout=scale_layout)


def quant_mx(
    x: torch.Tensor, format: str, scale_rule: str, scale_layout: str, codes: torch.Tensor, scales: torch.Tensor
) -> None:
    by_blocks(x, format, codes, scales, rule=scale_rule, layout=scale_layout)
