"""moe_route and moe_align."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.launching import kernel
from kernproof.kernels.triton.routes import Routes, plan_routes
from kernproof.kernels.triton.runs import columns_from, own_runs, tile_runs
from kernproof.kernels.triton.strided import Matrix, Vector, at, item, load, matrix, store
from kernproof.reference.formulas.decoder.routing import MOST_EXPERTS

__all__ = ["moe_align", "moe_route"]

Tensor = torch.Tensor
_OUT = tl.constexpr(-(2**31) + 1)


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _keys_of(merits: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, above _OUT and with NaN on top."""
    return tl.where(merits == merits, _flipped(merits.to(tl.int32, bitcast=True)), 0x7FC00000)


@triton.jit
def _best(keys: tl.tensor, place: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest key, and the first place that has it."""
    top = tl.max(keys, 1, keep_dims=True)
    return top, tl.min(tl.where(keys == top, place, keys.shape[1]), 1, keep_dims=True)


@triton.jit
def _in_best_groups(
    keys: tl.tensor, expert: tl.tensor, size: tl.tensor, groups: tl.tensor, kept: tl.tensor, BOTH: tl.constexpr
) -> tl.tensor:
    """Each expert first gets its group's key: that of the best expert or, with BOTH, of the best two together."""
    group, group_keys = expert // size, tl.full(keys.shape, _OUT, tl.int32)
    for own in range(groups):
        top, where = _best(tl.where(group == own, keys, _OUT), expert)
        if BOTH:
            second = tl.max(tl.where((group == own) & (expert != where), keys, _OUT), 1, keep_dims=True)
            top = _keys_of(_flipped(top).to(tl.float32, bitcast=True) + _flipped(second).to(tl.float32, bitcast=True))
        group_keys = tl.where(group == own, top, group_keys)
    for _ in range(kept):
        group_keys = tl.where(group == _best(group_keys, expert)[1] // size, _OUT, group_keys)
    return tl.where(group_keys == _OUT, keys, _OUT)


@kernel
def _route(
    logits: Matrix,
    bias: Matrix,
    weights: Matrix,
    ids: Matrix,
    T: tl.tensor,
    E: tl.tensor,
    top_k: tl.tensor,
    groups: tl.tensor,
    kept: tl.tensor,
    scale: tl.tensor,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPED: tl.constexpr,
    BOTH: tl.constexpr,
    SLOTS: tl.constexpr,
    RUNS: tl.constexpr,
    ACROSS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A token's experts stay in registers, and the best is taken out top_k times."""
    token, _, live = own_runs(T, 1, RUNS, ACROSS)
    expert, slot = tl.arange(0, COLUMNS)[None, :], tl.arange(0, SLOTS)[None, :]
    values = load(logits, token, expert.to(tl.int64), live & (expert < E)).to(tl.float32)
    values = tl.where(expert < E, values, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(values - tl.max(values, 1, keep_dims=True))
        scores *= tl.div_rn(1.0, tl.sum(scores, 1, keep_dims=True))
    else:
        small = tl.exp(-tl.abs(values))
        scores = tl.where(values < 0, small, 1.0) / (1 + small)
    merits = scores if bias is None else scores + load(bias, 0, expert.to(tl.int64), expert < E)
    keys = tl.where(expert < E, _keys_of(merits), _OUT)
    if GROUPED:
        keys = _in_best_groups(keys, expert, E // groups, groups, kept, BOTH)

    chosen, shares = tl.zeros((RUNS, SLOTS), tl.int32), tl.zeros((RUNS, SLOTS), tl.float32)
    for k in range(top_k):
        best = _best(keys, expert)[1]
        keys = tl.where(expert == best, _OUT, keys)
        chosen = tl.where(slot == k, best, chosen)
        shares = tl.where(slot == k, tl.sum(tl.where(expert == best, scores, 0.0), 1, keep_dims=True), shares)
    if RENORMALIZE:
        total = tl.sum(shares, 1, keep_dims=True)
        shares = tl.div_rn(shares, tl.where(total == 0, 1.0, total))
    store(weights, token, slot.to(tl.int64), shares * scale, live & (slot < top_k))
    store(ids, token, slot.to(tl.int64), chosen, live & (slot < top_k))


@kernel
def _lay_out_blocks(
    routes: Routes,
    sorted_routes: Matrix,
    block_experts: Matrix,
    padded_count: tl.tensor,
    blocks: tl.tensor,
    block_size: tl.tensor,
    count: tl.tensor,
    E: tl.tensor,
    RUNS: tl.constexpr,
    ACROSS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A block is a tile of the plan. The tiles of no expert come last, so the count ends where they begin."""
    block, _, live = own_runs(blocks, 1, RUNS, ACROSS)
    lane, experts = columns_from(0, COLUMNS), Vector(routes.experts, 1)
    expert = item(experts, block, live, E)
    is_used = expert < E
    place = tl.load(routes.begins + block, mask=is_used, other=0) + lane
    has_route = (place < tl.load(routes.ends + block, mask=is_used, other=0)) & (lane < block_size)
    own = tl.load(routes.order + place, mask=has_route, other=count)
    tl.store(at(sorted_routes, 0, block * block_size + lane), own, mask=live & (lane < block_size))
    store(block_experts, 0, block, tl.where(is_used, expert, -1), live)
    is_last = is_used & (item(experts, block + 1, block + 1 < blocks, E) == E)
    end = tl.where(is_used, (block + 1) * block_size, 0).to(tl.int32)
    tl.store(padded_count + 0 * block, end, mask=is_last | ((block == 0) & ~is_used))


def moe_route(
    logits: Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Tensor | None,
    num_groups: int,
    top_groups: int,
    scale: float,
    weights: Tensor,
    ids: Tensor,
) -> None:
    tokens, experts = logits.shape
    if tokens:
        grid, tile = tile_runs("route", tokens, 1, experts, MOST_EXPERTS)
        _route[grid](
            *map(matrix, (logits, bias, weights, ids)),
            tokens,
            experts,
            top_k,
            num_groups,
            top_groups,
            float(scale),
            SOFTMAX=scoring == "softmax",
            RENORMALIZE=renormalize,
            GROUPED=top_groups < num_groups,
            BOTH=bias is not None and experts > num_groups,
            SLOTS=triton.next_power_of_2(top_k),
            **tile,
        )


def moe_align(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    expert_map: Tensor | None,
    sorted_routes: Tensor,
    block_experts: Tensor,
    padded_count: Tensor,
) -> None:
    if topk_ids.numel() == 0:
        padded_count.zero_()
        return
    routes = plan_routes(topk_ids.flatten(), num_experts, block_size, expert_map)
    grid, tile = tile_runs("copy", len(block_experts), 1, block_size)
    results = matrix(sorted_routes), matrix(block_experts), padded_count
    _lay_out_blocks[grid](routes, *results, len(block_experts), block_size, topk_ids.numel(), num_experts, **tile)
