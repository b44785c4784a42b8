"""causal_conv1d and gated_delta_rule. A sequence whose slot is out of range is padding, since a GPU cannot raise."""

from typing import Any, NamedTuple

import torch

import triton
import triton.language as tl
from kernproof._errors import ArgumentError
from kernproof.kernels.triton.launching import kernel
from kernproof.kernels.triton.ragged import sequence_of, start_of
from kernproof.kernels.triton.strided import Matrix, Stack, Vector, at, item, load, matrix, stack, store, vector
from kernproof.reference.formulas.recurrent import NORM_EPS

__all__ = ["causal_conv1d", "gated_delta_rule"]

Tensor = torch.Tensor
_NORM_EPS = tl.constexpr(NORM_EPS)
_CONVOLVED_TOKENS, _CONVOLVED_CHANNELS, _KEPT_CHANNELS = 8, 256, 1024
_STATE_TILE, _LONGEST_KEY = 4096, 2**16


class States(NamedTuple):
    ptr: Any
    slot_stride: Any
    head_stride: Any
    row_stride: Any
    column_stride: Any


@triton.jit
def _sequence(
    b: tl.tensor, slots: Vector, starts: Vector, has_initial: Vector, tokens: tl.tensor, pool: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Its first row and its end, its slot, whether that is one, and whether it holds an earlier state."""
    slot = tl.load(slots.ptr + b * slots.stride).to(tl.int64)
    is_live = (slot >= 0) & (slot < pool)
    has_state = is_live if has_initial is None else is_live & (tl.load(has_initial.ptr + b * has_initial.stride) != 0)
    return start_of(starts, b, tokens), start_of(starts, b + 1, tokens), slot, is_live, has_state


@triton.jit
def _input(
    x: Matrix,
    states: Stack,
    row: tl.tensor,
    channel: tl.tensor,
    first: tl.tensor,
    slot: tl.tensor,
    has_state: tl.tensor,
    mask: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """A row of x or, before the sequence's `first`, of its state."""
    kept = states.ptr + slot * states.matrix_stride + channel * states.row_stride
    earlier = tl.load(
        kept + (row - first + TAPS - 1) * states.column_stride, mask=mask & has_state & (row < first), other=0.0
    )
    return tl.where(row < first, earlier.to(tl.float32), load(x, row, channel, mask & (row >= first)).to(tl.float32))


@kernel
def _convolve(
    x: Matrix,
    states: Stack,
    slots: Vector,
    starts: Vector,
    has_initial: Vector,
    tokens: tl.tensor,
    channels: tl.tensor,
    pool: tl.tensor,
    weight: Matrix,
    bias: Vector,
    y: Matrix,
    sequences: tl.tensor,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """y[t] = activation(bias + sum(weight[:, w] * x[t - (TAPS - 1) + w])). A tile may span several sequences."""
    across = tl.cdiv(channels, BLOCK_N)
    row = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channel = (tl.program_id(0) % across).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    first, end, slot, is_live, has_state = _sequence(
        sequence_of(starts, row, sequences), slots, starts, has_initial, tokens, pool
    )
    is_token = is_live & (row >= first) & (row < end) & (channel < channels)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if bias is not None:
        sums += item(bias, channel, channel < channels, 0.0).to(tl.float32)
    for tap in range(TAPS):
        own = _input(x, states, row - (TAPS - 1) + tap, channel, first, slot, has_state, is_token, TAPS)
        sums += own * load(weight, channel, tl.cast(tap, tl.int64), channel < channels).to(tl.float32)
    if SILU:
        small = tl.exp(-tl.abs(sums))
        sums = tl.where(sums < 0, sums * small, sums) / (1 + small)
    store(y, row, channel, tl.where(is_token, sums, 0.0), (row < tokens) & (channel < channels))


@kernel
def _keep_inputs(
    x: Matrix,
    states: Stack,
    slots: Vector,
    starts: Vector,
    has_initial: Vector,
    tokens: tl.tensor,
    channels: tl.tensor,
    pool: tl.tensor,
    TAPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """states[slot] = the last TAPS - 1 inputs. Oldest first, so that each is read before its place is written."""
    across = tl.cdiv(channels, BLOCK_N)
    channel = (tl.program_id(0) % across).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    first, end, slot, is_live, has_state = _sequence(
        (tl.program_id(0) // across).to(tl.int64), slots, starts, has_initial, tokens, pool
    )
    mask = is_live & (end > first) & (channel < channels)
    kept = states.ptr + slot * states.matrix_stride + channel * states.row_stride
    for tap in range(TAPS - 1):
        own = _input(x, states, end - (TAPS - 1) + tap, channel, first, slot, has_state, mask, TAPS)
        tl.debug_barrier()
        tl.store(kept + tl.cast(tap, tl.int64) * states.column_stride, own.to(states.ptr.dtype.element_ty), mask=mask)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    bias: Tensor | None,
    activation: str,
    has_initial_state: Tensor | None,
    y: Tensor,
) -> None:
    if x.numel() == 0 or len(slots) == 0:
        y.zero_()
        return
    (tokens, channels), taps = x.shape, weight.shape[1]
    batch = (matrix(x), stack(states), vector(slots), vector(query_start_loc), vector(has_initial_state))
    sizes = (tokens, channels, len(states))
    block_n = min(triton.next_power_of_2(channels), _CONVOLVED_CHANNELS)
    block_m = min(_CONVOLVED_TOKENS * _CONVOLVED_CHANNELS // block_n, 128)
    _convolve[(triton.cdiv(tokens, block_m) * triton.cdiv(channels, block_n),)](
        *batch,
        *sizes,
        matrix(weight),
        vector(bias),
        matrix(y),
        len(slots),
        TAPS=taps,
        SILU=activation == "silu",
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    if taps > 1:
        block_n = min(triton.next_power_of_2(channels), _KEPT_CHANNELS)
        _keep_inputs[(len(slots) * triton.cdiv(channels, block_n),)](*batch, *sizes, TAPS=taps, BLOCK_N=block_n)


@triton.jit
def _head(of: Stack, token: tl.tensor, head: tl.tensor, place: tl.tensor) -> tl.tensor:
    return of.ptr + token * of.matrix_stride + head * of.row_stride + place * of.column_stride


@triton.jit
def _vector(
    of: Stack, token: tl.tensor, head: tl.tensor, row: tl.tensor, rows: tl.tensor, NORMALIZE: tl.constexpr
) -> tl.tensor:
    x = tl.load(_head(of, token, head, row), mask=row < rows, other=0.0).to(tl.float32)
    return x * tl.div_rn(1.0, tl.sqrt_rn(tl.sum(x * x) + _NORM_EPS)) if NORMALIZE else x


@kernel
def _delta_rule(
    q: Stack,
    k: Stack,
    v: Stack,
    g: Matrix,
    beta: Matrix,
    states: States,
    slots: Vector,
    starts: Vector,
    has_initial: Vector,
    output: Stack,
    scale: float,
    tokens: tl.tensor,
    sequences: tl.tensor,
    pool: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    GROUP: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """S *= exp(g); S += outer(k, beta * (v - k . S)); output = scale * q . S.

    A program holds BLOCK_V columns of one head's state for all of a sequence's tokens.
    """
    across, program = tl.cdiv(columns, BLOCK_V), tl.program_id(0).to(tl.int64)
    b, head = program // across // heads, program // across % heads
    row, column = (
        tl.arange(0, BLOCK_K).to(tl.int64)[:, None],
        program % across * BLOCK_V + tl.arange(0, BLOCK_V)[None, :],
    )
    first, end, slot, is_live, has_state = _sequence(b, slots, starts, has_initial, tokens, pool)
    live_end = tl.where(is_live, tl.maximum(end, first), first)
    inside = (row < rows) & (column < columns) & (live_end > first)
    stored = (
        states.ptr
        + slot * states.slot_stride
        + head * states.head_stride
        + row * states.row_stride
        + column * states.column_stride
    )
    state = tl.load(stored, mask=inside & has_state, other=0.0).to(tl.float32)
    for token in range(first, live_end):
        key = _vector(k, token, head // GROUP, row, rows, NORMALIZE)
        query = _vector(q, token, head // GROUP, row, rows, NORMALIZE)
        value = tl.load(_head(v, token, head, column), mask=column < columns, other=0.0).to(tl.float32)
        state *= tl.exp(tl.load(at(g, token, head)))
        state += key * (
            tl.load(at(beta, token, head)).to(tl.float32) * (value - tl.sum(key * state, 0, keep_dims=True))
        )
        result = scale * tl.sum(query * state, 0, keep_dims=True)
        tl.store(_head(output, token, head, column), result.to(output.ptr.dtype.element_ty), mask=column < columns)
    tl.store(stored, state.to(states.ptr.dtype.element_ty), mask=inside)
    for token in range(live_end, tl.where(b == sequences - 1, tokens, end)):  # padding
        tl.store(_head(output, token, head, column), 0.0, mask=column < columns)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    scale: float | None,
    normalize: bool,
    has_initial_state: Tensor | None,
    output: Tensor,
) -> None:
    if q.numel() == 0 or v.numel() == 0 or len(slots) == 0:
        output.zero_()
        return
    (tokens, heads, columns), rows = v.shape, q.shape[2]
    if rows > _LONGEST_KEY:
        raise ArgumentError(f"gated_delta_rule: the Triton kernel takes keys of up to {_LONGEST_KEY:,}, got {rows:,}")
    block_k = triton.next_power_of_2(rows)
    block_v = min(triton.next_power_of_2(columns), max(_STATE_TILE // block_k, 1))
    _delta_rule[(len(slots) * heads * triton.cdiv(columns, block_v),)](
        stack(q),
        stack(k),
        stack(v),
        matrix(g),
        matrix(beta),
        States(states, *states.stride()),
        vector(slots),
        vector(query_start_loc),
        vector(has_initial_state),
        stack(output),
        scale=rows**-0.5 if scale is None else float(scale),
        tokens=tokens,
        sequences=len(slots),
        pool=len(states),
        heads=heads,
        rows=rows,
        columns=columns,
        GROUP=heads // q.shape[1],
        NORMALIZE=normalize,
        BLOCK_K=block_k,
        BLOCK_V=block_v,
    )
