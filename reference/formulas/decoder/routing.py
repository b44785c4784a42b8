"""Which experts a token goes to, and the routes in the order that a grouped product takes them."""

import math

import torch

from kernproof._schema import (
    FLOATS,
    INDICES,
    ArgumentError,
    Between,
    Call,
    Convention,
    Flag,
    Integer,
    OneOf,
    Real,
    Result,
    Tensor,
    op,
    register,
)

MOST_EXPERTS = 4096
SCORING = {"softmax": lambda logits: logits.softmax(-1), "sigmoid": torch.sigmoid}
_COUNT = Integer(min=1, max=MOST_EXPERTS)
_EXPERT = Between(-1, lambda call: call.num_experts - 1)


def _routes(call: Call) -> list[Result]:
    if call.E > MOST_EXPERTS:
        raise ArgumentError(f"logits has {call.E} experts, and the limit is {MOST_EXPERTS}")
    if call.E % call.num_groups or call.top_groups > call.num_groups:
        groups = f"top_groups={call.top_groups} of num_groups={call.num_groups}"
        raise ArgumentError(f"cannot keep {groups} equal groups of {call.E} experts")
    if call.top_k > (competing := call.E // call.num_groups * call.top_groups):
        raise ArgumentError(f"top_k is {call.top_k}, but {competing} experts compete")
    return [Result((call.T, call.top_k), torch.float32), Result((call.T, call.top_k), torch.int32)]


def group_merits(merits: torch.Tensor, num_groups: int, has_bias: bool) -> torch.Tensor:
    grouped = merits.unflatten(1, (num_groups, -1))
    return grouped.topk(min(1 + has_bias, grouped.shape[2])).values.sum(2)


def _best(merits: torch.Tensor, count: int) -> torch.Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count]


@register
@op(
    {
        "logits": Tensor("T E", FLOATS),
        "top_k": _COUNT,
        "scoring": OneOf(*SCORING),
        "renormalize": Flag(),
        "bias": Tensor("E", (torch.float32,)),
        "num_groups": _COUNT,
        "top_groups": _COUNT,
        "scale": Real(min=0.0),
    },
    results=("weights", "ids"),
    infer=_routes,
    weights=("bias",),
    conventions=(
        Convention("intermediates", ("f32", "input"), "the precision of scores, their sums and the weights"),
        Convention("sigmoid", ("exp", "tanh"), "whether it may be (1 + tanh(x / 2)) / 2, which loses small scores"),
        Convention("sum_eps", (0.0, 1e-20), "what is added to the sum that renormalizes", span=(0.0, 2.0**-13)),
    ),
)
def moe_route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: torch.Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row of logits[T, E], the float32 weights and int32 ids of the `top_k` best experts.

    An expert's score is the softmax or sigmoid of the logits, and experts rank by that plus `bias`. Only the experts of
    the best `top_groups` of `num_groups` compete. A group is as good as its best expert or, with a bias, as its best
    two together (DeepSeek V2 and V3). A weight is the score, over the sum of those chosen if `renormalize`, times
    `scale`. E is at most 4,096.
    """
    scores = SCORING[scoring](logits.double())
    merits = scores if bias is None else scores + bias
    size = logits.shape[1] // num_groups
    kept = _best(group_merits(merits, num_groups, bias is not None), top_groups).sort(1).values
    competing = (kept[:, :, None] * size + torch.arange(size, device=logits.device)).flatten(1)
    ids = competing.gather(1, _best(merits.gather(1, competing), top_k))
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(1, keepdim=True).clamp(min=math.ulp(0.0))
    return (weights * scale).float(), ids.int()


def most_blocks(routes: int, num_experts: int, block_size: int) -> int:
    """Each expert that has a route may waste all of a block but one place."""
    return (routes + torch.sym_min(routes, num_experts) * (block_size - 1)) // block_size


def _blocks(call: Call) -> list[Result]:
    blocks = most_blocks(call.T * call.K, call.num_experts, call.block_size)
    if blocks * call.block_size >= 2**31:
        raise ArgumentError(f"topk_ids has {call.T * call.K} routes, which with their padding are too many for int32")
    return [Result((size,), torch.int32) for size in (blocks * call.block_size, blocks, 1)]


@register
@op(
    {
        "topk_ids": Tensor("T K", INDICES, values=_EXPERT),
        "num_experts": _COUNT,
        "block_size": Integer(min=1, max=1024),
        "expert_map": Tensor("num_experts", INDICES, values=_EXPERT),
    },
    results=("sorted_routes", "block_experts", "padded_count"),
    infer=_blocks,
    weights=("expert_map",),
    conventions=(
        Convention(
            "absent_experts", ("dropped", "kept"), "with kept, blocks are made first and then mapped, to -1 too"
        ),
    ),
    properties=("deterministic", "thread_invariant"),
)
def moe_align(
    topk_ids: torch.Tensor, num_experts: int, block_size: int, *, expert_map: torch.Tensor | None = None
) -> tuple[torch.Tensor, ...]:
    """The routes of topk_ids[T, K], numbered t * K + k, sorted by expert, each expert's padded to whole blocks.

    Padding is T * K. `block_experts` has each block's expert, and `padded_count`[1] the places in use. The results
    are int32 and have room for any routing. `expert_map` gives each expert's number on this rank. An expert of -1,
    before or after the map, gets no place.
    """
    experts, device = topk_ids.flatten().long(), topk_ids.device
    if expert_map is not None:
        experts = torch.where(experts < 0, -1, expert_map[experts].long())
    routes = experts.argsort(stable=True)[int((experts < 0).sum()) :]
    counts = experts[routes].bincount(minlength=num_experts)
    blocks = (counts + block_size - 1) // block_size
    padding = blocks * block_size - counts
    places = torch.arange(len(routes), device=device) + (padding.cumsum(0) - padding)[experts[routes]]

    room = most_blocks(len(experts), num_experts, block_size)
    sorted_routes, block_experts = experts.new_full((room * block_size,), len(experts)), experts.new_full((room,), -1)
    sorted_routes[places] = routes
    block_experts[: int(blocks.sum())] = torch.repeat_interleave(blocks)
    return sorted_routes.int(), block_experts.int(), (blocks.sum(0, keepdim=True) * block_size).int()
