"""fused_moe. Routes (a token and one of its experts) are sorted on the device, and a tile holds those of one expert."""

import math

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import decode_e4m3, nibbles
from kernproof.kernels.triton.gpus import current_gpu

__all__ = ["fused_moe"]

Tensor = torch.Tensor
_STEP_BYTES = 128
_CODES = {torch.int8: "int8", torch.float8_e4m3fn: "e4m3fn", torch.uint8: "int4"}


@triton.jit
def _tile(plan: tl.tensor, E: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert (E for a spare program), its routes, and which of those exist."""
    order, starts, tile_ends, experts = plan
    expert = tl.load(experts + tl.program_id(0))
    is_used = expert < E
    first_tile = tl.load(tile_ends + expert - 1, mask=is_used & (expert > 0), other=0)
    place = tl.load(starts + expert) + (tl.program_id(0) - first_tile) * ROWS + tl.arange(0, ROWS)
    live = place < tl.load(starts + expert + 1, mask=is_used, other=0)
    return expert, tl.load(order + place, mask=live, other=0)[:, None], live[:, None]


@triton.jit
def _accumulate(
    sums: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    in_n: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    group_size: tl.tensor,
    group_rows: tl.tensor,
    CODES: tl.constexpr,
    ONE_GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Adds x times the weights' rows n, from column `start` on. Codes are exact in x's dtype; scales come last."""
    k = (start + tl.arange(0, DEPTH).to(tl.int64))[:, None]
    inside = in_n & (k < depth)
    matrix = weights[0] + expert * weights[1]
    if CODES == "int4":
        pair = (start // 2 + tl.arange(0, DEPTH // 2).to(tl.int64))[None, :]
        pairs_at = matrix + tl.trans(n) * weights[2] + pair * weights[3]  # AMD's compiler cannot transpose pointers
        pairs = tl.load(pairs_at, mask=tl.trans(in_n) & (pair < depth // 2), other=0)
        values = tl.trans(nibbles(pairs)).to(tl.int32) - 8
    else:
        values = tl.load(matrix + n * weights[2] + k * weights[3], mask=inside, other=0.0)
    if CODES == "e4m3fn":
        values = decode_e4m3(values)
    if CODES == "plain":
        sums = tl.dot(x, values, sums, input_precision="ieee")
    else:
        row = scales[0] + expert * scales[1] + n // group_rows * scales[2]
        if ONE_GROUP:
            scale = tl.load(row + tl.cast(start // group_size, tl.int64) * scales[3], mask=in_n, other=0)
            sums += tl.dot(x, values.to(tl.float32).to(x.dtype), input_precision="ieee") * scale
        else:
            scale = tl.load(row + k // group_size * scales[3], mask=inside, other=0)
            sums = tl.dot(x.to(tl.float32), values.to(tl.float32) * scale, sums, input_precision="ieee")
    return sums


@triton.jit
def _gate_up(
    plan: tl.tensor,
    x: tl.tensor,
    w13: tl.tensor,
    scales: tl.tensor,
    hidden: tl.tensor,
    E: tl.tensor,
    K: tl.tensor,
    H: tl.tensor,
    width: tl.tensor,
    group_size: tl.tensor,
    group_rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    CODES: tl.constexpr,
    ONE_GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert, route, live = _tile(plan, E, ROWS)
    if expert < E:
        n = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        gate, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        in_n = n < width
        for start in range(0, H, DEPTH):
            k = (start + tl.arange(0, DEPTH).to(tl.int64))[None, :]
            rows = tl.load(x[0] + route // K * x[1] + k * x[2], mask=live & (k < H), other=0)
            gate = _accumulate(
                gate, rows, w13, scales, expert, n, in_n, start, H, group_size, group_rows, CODES, ONE_GROUP, DEPTH
            )
            up = _accumulate(
                up,
                rows,
                w13,
                scales,
                expert,
                n + width,
                in_n,
                start,
                H,
                group_size,
                group_rows,
                CODES,
                ONE_GROUP,
                DEPTH,
            )
        if ACTIVATION == "gelu":
            share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        else:
            logit = gate if ACTIVATION == "silu" else gate * (1.5957691216057308 + 0.07135481627260025 * gate * gate)
            share = 1 / (1 + tl.exp(tl.minimum(-logit, 80.0)))
        tl.store(hidden + route * width + n, (gate * share * up).to(hidden.dtype.element_ty), mask=live & in_n)


@triton.jit
def _down(
    plan: tl.tensor,
    hidden: tl.tensor,
    w2: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    E: tl.tensor,
    H: tl.tensor,
    width: tl.tensor,
    group_size: tl.tensor,
    group_rows: tl.tensor,
    CODES: tl.constexpr,
    ONE_GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert, route, live = _tile(plan, E, ROWS)
    if expert < E:
        n = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, width, DEPTH):
            k = (start + tl.arange(0, DEPTH).to(tl.int64))[None, :]
            rows = tl.load(hidden + route * width + k, mask=live & (k < width), other=0)
            sums = _accumulate(
                sums, rows, w2, scales, expert, n, n < H, start, width, group_size, group_rows, CODES, ONE_GROUP, DEPTH
            )
        tl.store(parts + route * H + n, sums, mask=live & (n < H))


@triton.jit
def _combine(
    parts: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    y: tl.tensor,
    T: tl.tensor,
    E: tl.tensor,
    K: tl.tensor,
    H: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """In a fixed order, which atomics would not have. An id out of range is masked, since a GPU cannot raise."""
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    n = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(K):
        k = tl.cast(step, tl.int64)
        expert = tl.load(ids[0] + token * ids[1] + k * ids[2], mask=token < T, other=-1)
        live = (expert >= 0) & (expert < E)
        weight = tl.load(weights[0] + token * weights[1] + k * weights[2], mask=live, other=0).to(tl.float32)
        total += weight * tl.load(parts + (token * K + k) * H + n, mask=live & (n < H), other=0)
    tl.store(y[0] + token * y[1] + n * y[2], total.to(y[0].dtype.element_ty), mask=(token < T) & (n < H))


def _strided(tensor: Tensor | None) -> tuple[object, ...] | None:
    if tensor is None:
        return None
    return (current_gpu().readable(tensor) if tensor.dtype == torch.float8_e4m3fn else tensor, *tensor.stride())


def _plan(ids: Tensor, experts: int, rows: int) -> tuple[Tensor, ...]:
    """The routes by expert, each expert's first place among them, its last tile + 1, and each tile's expert."""
    ordered, order = ids.flatten().long().sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(experts + 1, device=ids.device))
    tile_ends = ((starts.diff() + rows - 1) // rows).cumsum(0)
    most_tiles = min(experts, len(order)) + len(order) // rows
    return (
        order,
        starts,
        tile_ends,
        torch.searchsorted(tile_ends, torch.arange(most_tiles, device=ids.device), right=True),
    )


def _groups(longest: int, depth: int, scales: Tensor | None) -> dict[str, object]:
    """A step along the depth lies within one group if it can."""
    size = depth if scales is None else depth // scales.shape[2]
    step = longest if size == depth else math.gcd(size, longest)
    return {"group_size": size, "ONE_GROUP": step >= 16, "DEPTH": step if step >= 16 else 32}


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
    y: Tensor,
) -> None:
    if 0 in (y.numel(), w13.numel(), topk_ids.numel()):
        y.zero_()
        return
    (tokens, top_k), experts, size, width = topk_ids.shape, len(w13), x.shape[1], w13.shape[1] // 2
    routes = tokens * top_k
    rows = 16 if routes <= 16 * experts else 64
    plan = _plan(topk_ids, experts, rows)
    hidden, parts = x.new_empty(routes, width), x.new_empty(routes, size, dtype=torch.float32)
    common = {"group_rows": group_rows, "CODES": _CODES.get(w13.dtype, "plain"), "ROWS": rows, "COLUMNS": 64}
    by_arithmetic = w13.dtype == torch.float8_e4m3fn and current_gpu().readable(w13).dtype == torch.uint8
    longest = 16 if by_arithmetic and rows == 64 else _STEP_BYTES // x.itemsize  # such decoding takes registers
    common["num_stages"] = current_gpu().stages((rows + 2 * 64) * _STEP_BYTES)
    _gate_up[(len(plan[3]), triton.cdiv(width, 64))](
        *(plan, _strided(x), _strided(w13), _strided(w13_scale), hidden, experts, top_k, size, width),
        ACTIVATION=activation,
        **common | _groups(longest, size, w13_scale),
    )
    _down[(len(plan[3]), triton.cdiv(size, 64))](
        *(plan, hidden, _strided(w2), _strided(w2_scale), parts, experts, size, width),
        **common | _groups(longest, width, w2_scale),
    )
    _combine[(triton.cdiv(tokens, 8), triton.cdiv(size, 256))](
        *(parts, _strided(topk_weights), _strided(topk_ids), _strided(y), tokens, experts, top_k, size),
        ROWS=8,
        COLUMNS=256,
    )
