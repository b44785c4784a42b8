"""Which experts a token goes to, and with what weights."""

import math

import torch

SCORING = {"softmax": lambda logits: logits.softmax(-1), "sigmoid": torch.sigmoid}


def route(
    router_logits: torch.Tensor,
    top_k: int,
    renormalize: bool,
    scoring_func: str = "softmax",
    bias: torch.Tensor | None = None,
    groups: tuple[int, int] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """(float32 weights [T, top_k], int64 experts [T, top_k]). `bias` moves the choice, but not the weights.

    With `groups` = (how many, how many to keep), only the best groups' experts compete. A group is as good as its
    best expert or, with a bias, as its best two together (DeepSeek V2 and V3).
    """
    scores = SCORING[scoring_func](router_logits.float())
    merit = scores if bias is None else scores + bias
    if groups is not None:
        grouped = merit.unflatten(-1, (groups[0], -1))
        group_merit = grouped.topk(1 if bias is None else min(2, grouped.shape[-1])).values.sum(-1)
        dropped = torch.ones_like(group_merit, dtype=torch.bool).scatter(-1, group_merit.topk(groups[1]).indices, False)
        merit = grouped.masked_fill(dropped[..., None], -math.inf).flatten(-2)
    experts = merit.topk(top_k).indices
    weights = scores.gather(-1, experts)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    return weights, experts
