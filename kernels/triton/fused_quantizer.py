"""The end of a kernel that is fused with a quantizer."""

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import encode, magnitude_bits
from kernproof.kernels.triton.quant_groups import dynamic_scale
from kernproof.kernels.triton.runs import columns_from
from kernproof.kernels.triton.strided import Matrix, store


@triton.jit
def quantize_runs(
    VALUES: tl.constexpr,
    source: tl.tuple,
    SETTING: tl.constexpr,
    codes: Matrix,
    scales: Matrix,
    row: tl.tensor,
    group: tl.tensor,
    live: tl.tensor,
    size: tl.tensor,
    FORMAT: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    LONG: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """VALUES(source, row, first, count, live, SETTING, COLUMNS) gives a tile of float32, with zeros past `count`.

    A LONG run is more than one tile, and all but its first are computed twice.
    """
    first, lane = group * size, columns_from(0, COLUMNS)
    values = VALUES(source, row, first, size, live, SETTING, COLUMNS)
    amax = tl.max(magnitude_bits(values), 1, keep_dims=True)
    if LONG:
        for start in range(COLUMNS, size, COLUMNS):
            more = VALUES(source, row, first + start, size - start, live, SETTING, COLUMNS)
            amax = tl.maximum(amax, tl.max(magnitude_bits(more), 1, keep_dims=True))
    scale = dynamic_scale(amax.to(tl.float32, bitcast=True), FORMAT.max, POWER_OF_TWO)
    inverse = tl.div_rn(1.0, scale)
    store(scales, row, group, scale, live)
    store(codes, row, first + lane, encode(values * inverse, FORMAT), live & (lane < size))
    if LONG:
        for start in range(COLUMNS, size, COLUMNS):
            inside = live & (start + lane < size)
            more = VALUES(source, row, first + start, size - start, live, SETTING, COLUMNS)
            store(codes, row, first + start + lane, encode(more * inverse, FORMAT), inside)
