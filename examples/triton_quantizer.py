"""kernproof check --op quant_int8 --impl examples/triton_quantizer.py:quantize

`first_draft` passes a test with randn and allclose. Check it to see what a failure looks like.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _first_draft(x, codes, scales, width, row_stride, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + columns, mask=columns < width).to(tl.float32)
    scale = tl.max(tl.abs(values)) / 127
    tl.store(codes + row * width + columns, (values / scale).to(tl.int8), mask=columns < width)
    tl.store(scales + row, scale)


@triton.jit
def _mended(x, codes, scales, width, row_stride, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + columns, mask=columns < width, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.div_rn(tl.max(tl.abs(values)), 127.0), 1.1754943508222875e-38)
    rounded = libdevice.rint(tl.div_rn(values, scale))
    tl.store(codes + row * width + columns, rounded.to(tl.int8), mask=columns < width)
    tl.store(scales + row, scale)


def _launch(kernel, x):
    rows, width = x.shape
    x = x if x.stride(1) == 1 else x.contiguous()
    codes, scales = x.new_empty((rows, width), dtype=torch.int8), x.new_empty((rows, 1), dtype=torch.float32)
    kernel[(rows,)](x, codes, scales, width, x.stride(0), BLOCK=triton.next_power_of_2(width))
    return codes, scales


def first_draft(x):
    return _launch(_first_draft, x)


def quantize(x):
    return _launch(_mended, x)
