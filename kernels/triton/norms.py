"""rms_norm, fused_add_rms_norm and rms_norm_quant."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import encoding
from kernproof.kernels.triton.fused_quantizer import quantize_runs
from kernproof.kernels.triton.launching import kernel
from kernproof.kernels.triton.runs import columns_from, own_runs, tile_runs
from kernproof.kernels.triton.strided import Matrix, load, matrix, store
from kernproof.reference.formats import format_of
from kernproof.reference.formulas.quant.symmetric import SMALLEST_SCALE

__all__ = ["fused_add_rms_norm", "rms_norm", "rms_norm_quant"]

Tensor = torch.Tensor
_MOST_IN_REGISTERS = 16384


@triton.jit
def _summed(x: Matrix, residual: Matrix, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """x, or residual += x as it is stored."""
    values = load(x, row, column, mask).to(tl.float32)
    if residual is not None:
        total = (values + load(residual, row, column, mask).to(tl.float32)).to(residual.ptr.dtype.element_ty)
        store(residual, row, column, total, mask)
        values = total.to(tl.float32)
    return values


@triton.jit
def _measured(
    x: Matrix,
    residual: Matrix,
    row: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    size: tl.tensor,
    eps: tl.tensor,
    LONG: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The first tile of each run, and 1 / sqrt(mean(run^2) + eps)."""
    lane = columns_from(0, COLUMNS)
    values = _summed(x, residual, row, first + lane, live & (lane < size))
    squares = values * values
    if LONG:
        for start in range(COLUMNS, size, COLUMNS):
            more = _summed(x, residual, row, first + start + lane, live & (start + lane < size))
            squares += more * more
    return values, tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / size + eps)


@triton.jit
def _factors(weight: Matrix, offset: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load(weight, 0, column, mask).to(tl.float32) + offset


@kernel
def _rms_norm(
    x: Matrix,
    residual: Matrix,
    weight: Matrix,
    y: Matrix,
    M: tl.tensor,
    heads: tl.tensor,
    size: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    LONG: tl.constexpr,
    RUNS: tl.constexpr,
    ACROSS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """y = x / sqrt(mean(x^2) + eps) * (weight + offset). A run stays in registers, unless it is LONG."""
    row, head, live = own_runs(M, heads, RUNS, ACROSS)
    first, lane = head * size, columns_from(0, COLUMNS)
    values, inverse = _measured(x, residual, row, first, live, size, eps, LONG, COLUMNS)
    store(y, row, first + lane, values * inverse * _factors(weight, offset, lane, lane < size), live & (lane < size))
    if LONG:
        tl.debug_barrier()  # another thread may have stored the residual
        for start in range(COLUMNS, size, COLUMNS):
            column = start + lane
            more = load(x if residual is None else residual, row, first + column, live & (column < size))
            more = more.to(tl.float32) * inverse * _factors(weight, offset, column, column < size)
            store(y, row, first + column, more, live & (column < size))


@triton.jit
def _normalized(
    source: tl.tuple,
    row: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    live: tl.tensor,
    _: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    x, weight, offset, inverse = source
    lane = columns_from(0, COLUMNS)
    column, mask = first + lane, live & (lane < count)
    values = load(x, row, column, mask).to(tl.float32) * inverse * _factors(weight, offset, column, mask)
    return tl.where(mask, values, 0.0)


@kernel
def _rms_norm_quant(
    x: Matrix,
    residual: Matrix,
    weight: Matrix,
    codes: Matrix,
    scales: Matrix,
    K: tl.tensor,
    size: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    FORMAT: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    LONG: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program measures its row, and then reads it from the cache again, GROUPS groups at a time."""
    row = tl.full((1, 1), tl.program_id(0), tl.int64)
    _, inverse = _measured(x, residual, row, 0, row >= 0, K, eps, True, GROUPS * COLUMNS)
    if residual is not None:
        tl.debug_barrier()  # another thread may have stored it
    source = (x if residual is None else residual, weight, offset, inverse)
    for first in range(0, K // size, GROUPS):
        group = first + tl.arange(0, GROUPS).to(tl.int64)[:, None]
        live = group < K // size
        quantize_runs(
            _normalized, source, None, codes, scales, row, group, live, size, FORMAT, POWER_OF_TWO, LONG, COLUMNS
        )


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, y: Tensor, eps: float, offset: float) -> None:
    if x.numel():
        size, heads = len(weight), x.shape[1] // len(weight)
        grid, tile = tile_runs("norm", len(x), heads, size, _MOST_IN_REGISTERS)
        tensors = map(matrix, (x, residual, weight, y))
        _rms_norm[grid](*tensors, len(x), heads, size, float(eps), float(offset), LONG=size > tile["COLUMNS"], **tile)


def rms_norm(x: Tensor, weight: Tensor, eps: float, weight_offset: float, head_size: int | None, y: Tensor) -> None:
    _norm(x, None, weight, y, eps, weight_offset)


def fused_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, weight_offset: float) -> None:
    _norm(x, residual, weight, x, eps, weight_offset)


def rms_norm_quant(
    x: Tensor,
    weight: Tensor,
    eps: float,
    weight_offset: float,
    residual: Tensor | None,
    dtype: torch.dtype,
    group_size: int | None,
    power_of_two: bool,
    codes: Tensor,
    scales: Tensor,
) -> None:
    if x.numel() == 0:
        scales.fill_(SMALLEST_SCALE)
        return
    size = group_size or x.shape[1]
    _, tile = tile_runs("norm", 1, scales.shape[1], size, _MOST_IN_REGISTERS)
    del tile["RUNS"]
    _rms_norm_quant[(len(x),)](
        *map(matrix, (x, residual, weight, codes.view(torch.uint8), scales)),
        x.shape[1],
        size,
        float(eps),
        float(weight_offset),
        FORMAT=encoding(format_of(dtype)),
        POWER_OF_TWO=power_of_two,
        LONG=size > tile["COLUMNS"],
        GROUPS=tile.pop("ACROSS"),
        **tile,
    )
