"""fused_moe. A route is a token and one of its experts, and a tile holds routes of one expert."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.activations import activated
from kernproof.kernels.triton.formats import encoding
from kernproof.kernels.triton.launching import kernel, scratch
from kernproof.kernels.triton.multiply import Operand, Scaling, multiply, own_tile, plan_loop
from kernproof.kernels.triton.quant_groups import quant_int8
from kernproof.kernels.triton.routes import Routes, plan_routes, routes_of
from kernproof.kernels.triton.runs import columns_from, own_runs, tile_runs
from kernproof.kernels.triton.strided import Matrix, Stack, Vector, at, load, matrix, stack, store, vector
from kernproof.reference.formats import E2M1, E4M3FN, FORMATS, INT8, UINT4, Format, format_of

__all__ = ["fused_moe"]

Tensor = torch.Tensor
_FORMATS: dict[torch.dtype, Format] = {torch.int8: INT8, torch.float8_e4m3fn: E4M3FN, torch.uint8: UINT4}
_COMBINED_AT_ONCE = 1024


@kernel
def _experts(
    x: Matrix,
    x_scales: Matrix,
    weights: Stack,
    scales: Stack,
    global_scales: Vector,
    out: Matrix,
    routes: Routes,
    E: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    routes_per_row: tl.tensor,
    group_size: tl.tensor,
    group_rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    FORMAT: tl.constexpr,
    X_FORMAT: tl.constexpr,
    SCALE_FORMAT: tl.constexpr,
    LOOP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out[route] = weights[expert] @ x[route // routes_per_row], or with an ACTIVATION, activation(gate) * up.

    Gate and up then share a tile in alternating sets of 8 rows, which puts each pair in one thread.
    """
    WIDTH: tl.constexpr = BLOCK_N if ACTIVATION is None else BLOCK_N // 2
    tile_m, tile_n = own_tile(routes.tiles, tl.cdiv(N, WIDTH))
    expert, route, live = routes_of(routes, tile_m, BLOCK_M)
    if expert < E:
        first, lane = tile_n.to(tl.int64) * WIDTH, tl.arange(0, BLOCK_N)[:, None]
        n = first + (lane if ACTIVATION is None else lane // 16 * 8 + lane % 8)
        row = n if ACTIVATION is None else n + (lane // 8 % 2).to(tl.int64) * N
        own = Matrix(weights.ptr + expert * weights.matrix_stride, weights.row_stride, weights.column_stride)
        left = Operand(own, row, n < N, None, 0)
        right = Operand(x, (route.to(tl.int32) // routes_per_row).to(tl.int64)[None, :], live[None, :], None, 0)
        if scales is None:
            sums = multiply(left, right, None, 0, K, LOOP, FORMAT, None)
        else:
            own_scales = Matrix(scales.ptr + expert * scales.matrix_stride, scales.row_stride, scales.column_stride)
            scaling = Scaling(group_size, group_rows, own_scales, None, x_scales)
            sums = multiply(left, right, scaling, 0, K, LOOP, FORMAT, X_FORMAT, SCALE_FORMAT)
        if global_scales is not None:
            sums *= tl.load(global_scales.ptr + expert * global_scales.stride)
        if ACTIVATION is not None:
            gate, up = tl.split(tl.permute(tl.reshape(sums, (BLOCK_N // 16, 2, 8, BLOCK_M)), (0, 2, 3, 1)))
            sums = tl.reshape(activated(gate, ACTIVATION) * up, (WIDTH, BLOCK_M))
        column = first + tl.arange(0, WIDTH)[:, None]
        store(out, route[None, :], column, sums, live[None, :] & (column < N))


@kernel
def _combine(
    parts: Matrix,
    weights: Matrix,
    ids: Matrix,
    y: Matrix,
    T: tl.tensor,
    E: tl.tensor,
    H: tl.tensor,
    top_k: tl.tensor,
    RUNS: tl.constexpr,
    ACROSS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """In a fixed order, which atomics would not have. An id out of range is masked, since a GPU cannot raise."""
    token, piece, exists = own_runs(T, tl.cdiv(H, COLUMNS), RUNS, ACROSS)
    n = columns_from(piece * COLUMNS, COLUMNS)
    total = tl.zeros((RUNS, COLUMNS), tl.float32)
    for step in tl.range(top_k, loop_unroll_factor=2):
        k = tl.cast(step, tl.int64)
        expert = tl.load(at(ids, token, k), mask=exists, other=-1)
        live = (expert >= 0) & (expert < E)
        weight = load(weights, token, k, live).to(tl.float32)
        total += weight * load(parts, token * top_k + k, n, live & (n < H)).to(tl.float32)
    store(y, token, n, total, exists & (n < H))


def _quantized(x: Tensor, to: Format, groups: int) -> tuple[Tensor, Tensor]:
    codes, scales = scratch(x, x.shape, to.dtype), scratch(x, (len(x), groups), torch.float32)
    quant_int8(x, None, x.shape[1] // groups, 1, False, False, codes, scales)
    return codes.view(torch.uint8), scales


def fused_moe(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
    w13_scale: Tensor | None,
    w2_scale: Tensor | None,
    group_rows: int,
    w13_global_scale: Tensor | None,
    w2_global_scale: Tensor | None,
    input_format: str | None,
    group_inputs: bool,
    x_scale: Tensor | None,
    out_dtype: torch.dtype | None,
    y: Tensor,
) -> None:
    if 0 in (y.numel(), w13.numel(), topk_ids.numel()):
        y.zero_()
        return
    (tokens, top_k), experts, size, width = topk_ids.shape, len(w13), x.shape[1], w13.shape[1] // 2
    count, codes = tokens * top_k, _FORMATS.get(w13.dtype)
    inputs = FORMATS[input_format] if input_format else None
    scale_codes = None if w13_scale is None or w13_scale.dtype == torch.float32 else format_of(w13_scale.dtype)
    codes = E2M1 if scale_codes else codes
    hidden = scratch(x, (count, width), y.dtype)
    parts = scratch(x, (count, size), torch.float32 if y.dtype == torch.float16 else y.dtype)  # for its range
    plans: dict[int, Routes] = {}
    for source, weights, scales, global_scales, out, gate in (
        (x, w13, w13_scale, w13_global_scale, hidden, activation),
        (hidden, w2, w2_scale, w2_global_scale, parts, None),
    ):
        N, K = out.shape[1], source.shape[1]
        group_size = None if scales is None else K // scales.shape[2]
        rows, row_scales, dtype = source, None, torch.float16 if inputs else y.dtype
        if source is x and x_scale is not None:
            rows, row_scales = x.view(torch.uint8), x_scale
        elif inputs and scales is not None:
            rows, row_scales = _quantized(source, inputs, scales.shape[2] if group_inputs else 1)
        tiles, loop = plan_loop("quantized experts" if codes else "experts", count / experts, K, group_size, dtype)
        if tiles.m not in plans:
            plans[tiles.m] = plan_routes(topk_ids.flatten(), experts, tiles.m)
        _experts[(plans[tiles.m].tiles * triton.cdiv(N, tiles.n // 2 if gate else tiles.n),)](
            matrix(rows),
            matrix(row_scales),
            stack(weights.view(torch.uint8) if codes else weights),
            stack(scales.view(torch.uint8) if scales is not None and scale_codes else scales),
            vector(global_scales),
            matrix(out),
            plans[tiles.m],
            experts,
            N,
            K,
            routes_per_row=count // len(source),
            group_size=group_size,
            group_rows=group_rows,
            ACTIVATION=gate,
            FORMAT=codes and encoding(codes),
            X_FORMAT=inputs and encoding(inputs),
            SCALE_FORMAT=scale_codes and encoding(scale_codes),
            LOOP=loop,
            BLOCK_M=tiles.m,
            BLOCK_N=tiles.n,
            **tiles.options,
        )
    piece = min(size, _COMBINED_AT_ONCE)
    grid, tile = tile_runs("copy", tokens, triton.cdiv(size, piece), piece)
    _combine[grid](
        matrix(parts), matrix(topk_weights), matrix(topk_ids), matrix(y), tokens, experts, size, top_k, **tile
    )
