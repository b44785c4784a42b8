"""The other quantizers as people write them in Triton, a program to a row, with one fault switched on at a time."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from kernproof.conformance.mutants import right, wrong


@triton.jit
def _e2m1(quotient: tl.tensor, FAULT: tl.constexpr) -> tl.tensor:
    size = tl.abs(quotient)
    code = (size >= 0.75).to(tl.int32) + (size >= 1.75) + (size >= 3.5)
    if FAULT == "one_comparison_for_all_ties":
        code = code + (size >= 0.25) + (size >= 1.25) + (size >= 2.5) + (size >= 5.0)
    else:
        code = code + (size > 0.25) + (size > 1.25) + (size > 2.5) + (size > 5.0)
    return tl.where(quotient < 0, code + 8, code)


@triton.jit
def _fp4_kernel(
    x: tl.tensor,
    global_scale: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    BLOCKS: tl.constexpr,
    PAIRS: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    row = tl.program_id(0) if FAULT == "offsets_in_32_bits" else tl.program_id(0).to(tl.int64)
    block = tl.arange(0, BLOCKS)[:, None]
    pair, inside = block * PAIRS + tl.arange(0, PAIRS)[None, :], block < blocks
    low = tl.load(x + row * x_row + 2 * pair * x_column, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(x + row * x_row + (2 * pair + 1) * x_column, mask=inside, other=0.0).to(tl.float32)
    amax = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), axis=1, keep_dims=True)
    if PAIRS == 8:
        scale = tl.minimum(amax / 6.0 / tl.load(global_scale), 448.0).to(tl.float8e4nv)
        inverse = tl.where(scale.to(tl.float32) > 0, 1.0 / (scale.to(tl.float32) * tl.load(global_scale)), 0.0)
    else:
        scale = tl.maximum((amax.to(tl.int32, bitcast=True) >> 23) - 2, 0)
        inverse = ((254 - scale) << 23).to(tl.float32, bitcast=True)
    packed = _e2m1(low * inverse, FAULT) | _e2m1(high * inverse, FAULT) << 4
    tl.store(codes + row * blocks * PAIRS + pair, packed.to(tl.uint8), mask=inside)
    stored = block < BLOCKS if FAULT == "store_without_mask" else inside
    tl.store(scales + row * blocks + block, scale.to(scales.dtype.element_ty), mask=stored)


def _nvfp4(fault: str, x: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    size, dtype = (32, torch.uint8) if global_scale is None else (16, torch.float8_e4m3fn)
    blocks = x.shape[1] // size
    codes, scales = (
        x.new_empty((len(x), x.shape[1] // 2), dtype=torch.uint8),
        x.new_empty((len(x), blocks), dtype=dtype),
    )
    tile = (triton.next_power_of_2(blocks), size // 2)
    _fp4_kernel[(len(x),)](x, global_scale, codes, scales, blocks, *x.stride(), *tile, fault)
    return codes, scales


def _mxfp4(fault: str, x: Tensor) -> tuple[Tensor, Tensor]:
    return _nvfp4(fault, x, None)


@triton.jit
def _int8_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    width: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    """Asymmetric codes or, without `scales`, symmetric ones turned back into values."""
    row = tl.program_id(0) if FAULT == "offsets_in_32_bits" else tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    other = 1.0 if FAULT == "other_is_one" else 0.0
    values = tl.load(x + row * x_row + columns * x_column, mask=columns < width, other=other).to(tl.float32)
    if scales is None:
        scale = tl.maximum(tl.max(tl.abs(values), axis=0) / 127.0, 2.0**-126)
        result = libdevice.rint(values / scale) * scale
    else:
        low, high = tl.minimum(tl.min(values, axis=0), 0.0), tl.maximum(tl.max(values, axis=0), 0.0)
        scale = tl.maximum(high / 255.0 - low / 255.0, 2.0**-126)
        zero_point = libdevice.rint(-128.0 - low / scale)
        result = tl.clamp(libdevice.rint(values / scale) + zero_point, -128.0, 127.0)
        tl.store(scales + row, scale)
        tl.store(zero_points + row, zero_point.to(tl.int32))
    tl.store(out + row * width + columns, result.to(out.dtype.element_ty), mask=columns < width)


def _asymmetric(fault: str, x: Tensor) -> tuple[Tensor, ...]:
    shapes = {torch.int8: x.shape, torch.float32: (len(x), 1), torch.int32: (len(x), 1)}
    out = tuple(x.new_empty(shape, dtype=dtype) for dtype, shape in shapes.items())
    _int8_kernel[(len(x),)](x, *out, x.shape[1], *x.stride(), triton.next_power_of_2(x.shape[1]), fault)
    return out


def _fake(fault: str, x: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    _int8_kernel[(len(x),)](x, y, None, None, x.shape[1], *x.stride(), triton.next_power_of_2(x.shape[1]), fault)
    return y


@triton.jit
def _dequant_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    width: tl.tensor,
    size: tl.tensor,
    codes_row: tl.tensor,
    codes_column: tl.tensor,
    scales_row: tl.tensor,
    scales_column: tl.tensor,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    row = tl.program_id(0) if FAULT == "offsets_in_32_bits" else tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    code = tl.load(codes + row * codes_row + columns * codes_column, mask=inside)
    scale = tl.load(scales + row * scales_row + columns // size * scales_column, mask=inside)
    tl.store(values + row * width + columns, code.to(tl.float32) * scale, mask=inside)


def _dequant(fault: str, codes: Tensor, scales: Tensor) -> Tensor:
    values, (height, width) = scales.new_empty(codes.shape), codes.shape
    sizes = (width, width // scales.shape[1], *codes.stride(), *scales.expand(height, -1).stride())
    _dequant_kernel[(height,)](codes, scales, values, *sizes, triton.next_power_of_2(width), fault)
    return values


_FP4_FAULTS = ("one_comparison_for_all_ties", "store_without_mask")
for _op, _launch, _faults in (
    ("quant_nvfp4", _nvfp4, _FP4_FAULTS),
    ("quant_mx", _mxfp4, _FP4_FAULTS),
    ("quant_int8_asymmetric", _asymmetric, ("other_is_one",)),
    ("fake_quant", _fake, ("other_is_one",)),
    ("dequant", _dequant, ()),
):
    right(_op, "triton_program_per_row")(partial(_launch, "none"))
    for _fault in ("offsets_in_32_bits", *_faults):
        wrong(_op, f"triton_{_fault}")(partial(_launch, _fault))
