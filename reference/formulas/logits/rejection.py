"""Speculative decoding's verdict on draft tokens (Leviathan et al., 2023; Chen et al., 2023)."""

import torch
from torch.nn.functional import pad

from kernproof._schema import INDICES, ArgumentError, Between, Call, Result, Tensor, op, register
from kernproof.reference.formulas.logits.philox import uniforms


def _results(call: Call) -> tuple[Result]:
    if call.places != call.N + 1:
        raise ArgumentError(f"target_probs must have N + 1 = {call.N + 1} rows for each request, got {call.places}")
    if call.V == 0:
        raise ArgumentError("target_probs must have at least one token")
    return (Result((call.B, call.N + 1), torch.int64),)


@register
@op(
    {
        "target_probs": Tensor("B places V", (torch.float32,)),
        "draft_probs": Tensor("B N V", (torch.float32,)),
        "draft_ids": Tensor("B N", INDICES, values=Between(-1, lambda call: call.V - 1)),
        "seeds": Tensor("B", (torch.int64,)),
        "steps": Tensor("B", INDICES),
        "greedy": Tensor("B", (torch.bool,)),
    },
    results=("tokens",),
    infer=_results,
    properties=("deterministic", "thread_invariant", "batch_invariant"),
)
def rejection_sample(
    target_probs: torch.Tensor,
    draft_probs: torch.Tensor,
    draft_ids: torch.Tensor,
    seeds: torch.Tensor,
    steps: torch.Tensor,
    *,
    greedy: torch.Tensor | None = None,
) -> torch.Tensor:
    """tokens[B, N + 1]: the accepted drafts, one token of the target's own, and then -1.

    With p = target_probs[b, i] and q = draft_probs[b, i], the draft x = draft_ids[b, i] is accepted with probability
    min(1, p[x] / q[x]). The first that is not is replaced by a draw from max(p - q, 0), or from p if that is all zeros.
    After the last draft comes a draw from the next p. So if x was drawn from q, each token has the target's
    distribution. An id of -1 ends a request's drafts, and the rows that they then leave unused can hold anything.
    Where `greedy[b]` is true, each token is the first of the largest p, and drafts are accepted while they are that.

    Place i takes two random numbers from Philox of the seed and of steps[b] + i, where `steps` counts the request's
    tokens so far. A row to draw from that has no mass, or NaN, gives -1.
    """
    place, request = (
        torch.arange(draft_ids.shape[1] + 1, device=seeds.device),
        torch.arange(len(seeds), device=seeds.device),
    )
    ids = pad(draft_ids.long(), (0, 1), value=-1)
    p, q = target_probs, pad(draft_probs, (0, 0, 0, 1))
    to_draw, to_accept = uniforms(seeds[:, None], steps[:, None] + place)
    is_greedy = torch.zeros_like(seeds, dtype=torch.bool) if greedy is None else greedy

    own_p, own_q = (each.gather(2, ids.clamp(min=0)[..., None])[..., 0] for each in (p, q))
    is_accepted = torch.where(is_greedy[:, None], ids == p.argmax(2), to_accept * own_q < own_p) & (ids >= 0)
    last = is_accepted.cumprod(1).sum(1)

    p, q = p[request, last].double(), q[request, last]
    residual = (p - q).clamp(min=0)
    is_rejected = (ids[request, last] >= 0) & ~is_greedy & (residual.sum(1) != 0)
    mass = torch.where(is_rejected[:, None], residual, p).cumsum(1)
    drawn = (mass <= to_draw[request, last, None] * mass[:, -1:]).sum(1)
    own = torch.where(is_greedy, p.argmax(1), drawn).where((mass[:, -1] > 0) & mass[:, -1].isfinite(), -1)
    return ids.where(place < last[:, None], -1).scatter(1, last[:, None], own[:, None])
