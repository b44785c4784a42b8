"""Public kernels that judge draft tokens. They take their random numbers from the caller, which here is Philox."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernproof.conformance.peers.public import Function, public
from kernproof.reference.formulas.logits.philox import uniform


def _uniform(seeds: Tensor, steps: Tensor, count: int, stream: int) -> Tensor:
    """float64 [B, count]."""
    place = torch.arange(count, device=seeds.device)
    return uniform(seeds[:, None] + 0 * place, steps.long()[:, None] + ((3 * place + stream) << 40))


@public("drafts", "rejection_sample", "vllm.v1.sample.rejection_sampler:rejection_sample", contiguous=True)
def flattened(
    run: Function,
    target_probs: Tensor,
    draft_probs: Tensor,
    draft_ids: Tensor,
    seeds: Tensor,
    steps: Tensor,
    greedy: Tensor | None,
) -> Tensor:
    """The three kernels that `run` launches. The token after all drafts is its caller's to draw."""
    kernels: Any = sys.modules[run.__module__]
    (batch, drafts, width), is_draft = draft_probs.shape, draft_ids >= 0
    is_greedy, counts = torch.zeros_like(seeds, dtype=torch.bool) if greedy is None else greedy, is_draft.sum(1)
    last = target_probs[torch.arange(batch, device="cuda"), counts]
    mass = last.double().cumsum(1)
    bonus = torch.where(is_greedy, last.argmax(1), (mass <= _uniform(seeds, steps, 1, 0) * mass[:, -1:]).sum(1)).int()
    ends, ids, p, q = (
        counts.cumsum(0).int(),
        draft_ids[is_draft].int(),
        target_probs[:, :-1][is_draft],
        draft_probs[is_draft],
    )
    tokens, recovered = torch.full((batch, drafts + 1), -1, dtype=torch.int32, device="cuda"), torch.empty_like(ids)
    noise, coins = (-1 / _uniform(seeds, steps, width, 1).log()).float(), _uniform(seeds, steps, drafts, 2)[is_draft]
    kernels._rejection_greedy_sample(tokens, ends, ids, p.argmax(1), bonus, is_greedy, drafts, None, None)
    kernels._sample_recovered_tokens(recovered, ends, ids, q, p, noise, max_spec_len=drafts)
    kernels._rejection_random_sample(tokens, ends, ids, q, p, bonus, recovered, coins, is_greedy, drafts, None)
    return tokens


@public(
    "drafts",
    "rejection_sample",
    "sglang.kernels.ops.speculative.reject_sampling:chain_speculative_sampling_triton",
    contiguous=True,
    only={"lengths": ["full"]},
)
def chained(
    run: Function, target_probs: Tensor, draft_probs: Tensor, draft_ids: Tensor, seeds: Tensor, steps: Tensor
) -> Tensor:
    batch, places, _ = target_probs.shape
    tokens, accepted = torch.full((2, batch, places), -1, dtype=torch.int32, device="cuda")
    chain = (pad(draft_ids.long(), (1, 0)), torch.arange(batch * places, device="cuda").view(batch, places), None, None)
    coins, last = (
        (_uniform(seeds, steps, count, stream) * 2**24).floor().float() / 2**24
        for stream, count in enumerate((places, 1))
    )
    run(
        tokens,
        accepted,
        torch.empty_like(seeds, dtype=torch.int32),
        *chain,
        coins,
        last[:, 0],
        target_probs,
        draft_probs,
        1.0,
        1.0,
        True,
    )
    return tokens
