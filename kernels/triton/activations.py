"""act_and_mul and act_and_mul_quant."""

from typing import NamedTuple

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import encoding
from kernproof.kernels.triton.fused_quantizer import quantize_runs
from kernproof.kernels.triton.launching import kernel
from kernproof.kernels.triton.runs import columns_from, own_runs, tile_runs
from kernproof.kernels.triton.strided import Matrix, load, matrix, store
from kernproof.reference.formats import format_of
from kernproof.reference.formulas.decoder.activations import limit_of
from kernproof.reference.formulas.quant.symmetric import SMALLEST_SCALE

__all__ = ["act_and_mul", "act_and_mul_quant"]

Tensor = torch.Tensor
_PIECE = 1024
_MOST_IN_REGISTERS = 16384


class Gating(NamedTuple):
    """A kernel's constant."""

    activation: str
    limit: float | None
    interleaved: bool


@triton.jit
def activated(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:
        if ACTIVATION == "gelu_tanh":
            logit = gate * (1.5957691216057308 + 0.07135481627260025 * gate * gate)
        else:
            logit = gate * 1.702 if ACTIVATION == "swigluoai" else gate
        share = tl.where(logit < -80.0, 0.0, 1 / (1 + tl.exp(tl.minimum(-logit, 80.0))))
    return gate * share


@triton.jit
def _gated(
    source: tl.tuple,
    row: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    live: tl.tensor,
    GATING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """activation(gate) * up. Comparisons clamp, since a minimum would swallow NaN."""
    x, N = source
    if GATING.interleaved:
        # One load of both, which vectorises.
        lane = columns_from(0, 2 * COLUMNS)
        both = load(x, row, 2 * first + lane, live & (lane < 2 * count)).to(tl.float32)
        gate, up = tl.split(tl.reshape(both, (both.shape[0], COLUMNS, 2)))
    else:
        lane = columns_from(0, COLUMNS)
        column, mask = first + lane, live & (lane < count)
        gate, up = load(x, row, column, mask).to(tl.float32), load(x, row, N + column, mask).to(tl.float32)
    if GATING.limit is not None:
        gate = tl.where(gate > GATING.limit, GATING.limit, gate)
        up = tl.where(up > GATING.limit, GATING.limit, tl.where(up < -GATING.limit, -GATING.limit, up))
    return activated(gate, GATING.activation) * (up + 1 if GATING.activation == "swigluoai" else up)


@kernel
def _act_and_mul(
    x: Matrix,
    y: Matrix,
    M: tl.tensor,
    N: tl.tensor,
    GATING: tl.constexpr,
    RUNS: tl.constexpr,
    ACROSS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, piece, live = own_runs(M, tl.cdiv(N, COLUMNS), RUNS, ACROSS)
    first = piece * COLUMNS
    column = columns_from(first, COLUMNS)
    store(y, row, column, _gated((x, N), row, first, N - first, live, GATING, COLUMNS), live & (column < N))


@kernel
def _act_and_mul_quant(
    x: Matrix,
    codes: Matrix,
    scales: Matrix,
    M: tl.tensor,
    N: tl.tensor,
    size: tl.tensor,
    GATING: tl.constexpr,
    FORMAT: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    LONG: tl.constexpr,
    RUNS: tl.constexpr,
    ACROSS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, group, live = own_runs(M, N // size, RUNS, ACROSS)
    quantize_runs(_gated, (x, N), GATING, codes, scales, row, group, live, size, FORMAT, POWER_OF_TWO, LONG, COLUMNS)


def _gating(activation: str, limit: float | None, interleaved: bool) -> Gating:
    limit = limit_of(activation, limit)
    return Gating(activation, None if limit is None else float(limit), interleaved)


def act_and_mul(x: Tensor, activation: str, limit: float | None, interleaved: bool, y: Tensor) -> None:
    if y.numel():
        piece = min(y.shape[1], _PIECE)
        grid, tile = tile_runs("activation", len(y), triton.cdiv(y.shape[1], piece), piece)
        _act_and_mul[grid](matrix(x), matrix(y), *y.shape, GATING=_gating(activation, limit, interleaved), **tile)


def act_and_mul_quant(
    x: Tensor,
    activation: str,
    limit: float | None,
    interleaved: bool,
    dtype: torch.dtype,
    group_size: int | None,
    power_of_two: bool,
    codes: Tensor,
    scales: Tensor,
) -> None:
    if codes.numel() == 0:
        scales.fill_(SMALLEST_SCALE)
        return
    size = group_size or codes.shape[1]
    grid, tile = tile_runs(
        "activation", len(x), scales.shape[1], size, _MOST_IN_REGISTERS if size <= _MOST_IN_REGISTERS else 0
    )
    _act_and_mul_quant[grid](
        matrix(x),
        matrix(codes.view(torch.uint8)),
        matrix(scales),
        *codes.shape,
        size,
        GATING=_gating(activation, limit, interleaved),
        FORMAT=encoding(format_of(dtype)),
        POWER_OF_TWO=power_of_two,
        LONG=size > tile["COLUMNS"],
        **tile,
    )
