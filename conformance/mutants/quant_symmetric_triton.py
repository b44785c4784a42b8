"""quant_int8 and quant_fp8 as people write them in Triton, with one fault switched on at a time."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from kernproof.conformance.mutants import right, wrong


@triton.jit
def _row_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    QMAX: tl.constexpr,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    row = tl.program_id(0) if FAULT == "offsets_in_32_bits" else tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    pointers = x + row * x_row + columns * x_column
    if FAULT == "load_without_other":
        values = tl.load(pointers, mask=inside)
    elif FAULT == "load_without_mask":
        values = tl.where(inside, tl.load(pointers), 0.0)
    else:
        values = tl.load(pointers, mask=inside, other=1.0 if FAULT == "other_is_one" else 0.0)
    values = values.to(tl.float32)
    scale = tl.maximum(tl.div_rn(tl.max(tl.abs(values), axis=0), QMAX), 1.1754943508222875e-38)
    quotient = tl.div_rn(values, scale)
    if QMAX == 127:
        quotient = libdevice.rint(quotient)
    stored = columns <= width if FAULT == "store_mask_off_by_one" else inside
    tl.store(codes + row * width + columns, quotient.to(codes.dtype.element_ty), mask=stored)
    tl.store(scales + row, scale)


def _launcher(dtype: torch.dtype, qmax: float, fault: str) -> Callable[[torch.Tensor], tuple[torch.Tensor, ...]]:
    def launch(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        codes, scales = x.new_empty(x.shape, dtype=dtype), x.new_empty((len(x), 1), dtype=torch.float32)
        block = min(triton.next_power_of_2(x.shape[1]), 16384 if fault == "block_of_at_most_16384" else 2**20)
        _row_kernel[(len(x),)](x, codes, scales, x.shape[1], *x.stride(), qmax, block, fault)
        return codes, scales

    return launch


_FAULTS = (
    "offsets_in_32_bits",
    "load_without_other",
    "load_without_mask",
    "other_is_one",
    "store_mask_off_by_one",
    "block_of_at_most_16384",
)

for _op, _dtype, _qmax in (("quant_int8", torch.int8, 127.0), ("quant_fp8", torch.float8_e4m3fn, 448.0)):
    right(_op, "triton_program_per_row")(_launcher(_dtype, _qmax, "none"))
    for _fault in _FAULTS:
        wrong(_op, f"triton_{_fault}")(_launcher(_dtype, _qmax, _fault))
