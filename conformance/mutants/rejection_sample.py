"""rejection_sample in plain float32 torch, with a generator of its own and one fault switched on at a time."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernproof.conformance.mutants.switches import register
from kernproof.reference.formulas.logits.philox import uniforms


def _numbers(fault: str, seeds: Tensor, steps: Tensor, places: int) -> tuple[Tensor, Tensor]:
    """To draw with and to accept with, for each place."""
    place = torch.arange(places) * (fault != "one_number_for_all_places")
    place = place % 4 if fault == "numbers_repeat_after_4_places" else place
    seeds = {"seeds_in_32_bits": seeds.int().long(), "row_in_the_seed": seeds + torch.arange(len(seeds))}.get(
        fault, seeds
    )
    counters = (steps.long() * (fault != "ignores_the_step"))[:, None] + (place << 40)
    to_accept, to_draw = (each.float().clamp(max=1 - 2.0**-24) for each in uniforms(~seeds[:, None], counters))
    if fault == "numbers_in_8_bits":
        to_accept = (to_accept * 256).floor() / 256
    return to_accept if fault == "draws_with_the_acceptances_number" else to_draw, to_accept


def _drawn(fault: str, weights: Tensor, share: Tensor) -> Tensor:
    if fault == "cuts_the_tail":
        weights = weights * (weights >= weights.amax(1, keepdim=True) * 1e-3)
    if fault == "at_most_131072_tokens":
        weights = weights[:, :131072]
    if fault == "from_the_last_token":
        return weights.shape[1] - 1 - _drawn("", weights.flip(1), share)
    mass = weights.double().cumsum(1)
    mass = mass.bfloat16().double() if fault == "long_sums_in_bfloat16" and mass.shape[1] > 2048 else mass
    total = 1.0 if fault == "residual_not_normalized" else mass[:, -1:]
    return (mass <= share[:, None] * total).sum(1).clamp(max=weights.shape[1] - 1)


def _rejection(
    fault: str,
    target_probs: Tensor,
    draft_probs: Tensor,
    draft_ids: Tensor,
    seeds: Tensor,
    steps: Tensor,
    greedy: Tensor | None,
) -> Tensor:
    (batch, places, _), ids = target_probs.shape, pad(draft_ids.long(), (0, 1), value=-1)
    request, place, has_draft = torch.arange(batch), torch.arange(places), ids >= 0
    p, q = target_probs, pad(draft_probs, (0, 0, 0, 1))
    to_draw, to_accept = _numbers(fault, seeds, steps, places)
    is_greedy = request < 0 if greedy is None else greedy
    is_greedy = is_greedy & is_greedy.all() if fault == "greedy_only_if_all_are" else is_greedy

    own_p, own_q = (each.gather(2, ids.clamp(min=0)[..., None])[..., 0] for each in (p, q))
    is_accepted = to_accept * own_q < own_p if fault == "by_a_product" else to_accept < own_p / own_q
    if fault == "ignores_the_drafts_probability":
        is_accepted = to_accept < own_p
    elif fault == "epsilon_under_the_ratio":
        is_accepted = to_accept < own_p / (own_q + 1e-6)
    elif fault == "accepts_the_targets_best":
        is_accepted |= ids == p.argmax(2)
    best = (p.bfloat16() if fault == "greedy_in_bfloat16" else p).argmax(2)
    is_accepted = torch.where(is_greedy[:, None], ids == best, is_accepted) & has_draft
    last = is_accepted.cumprod(1).sum(1).clamp(max=8 if fault == "at_most_8_drafts" else places)

    is_rejected = has_draft[request, last]
    own_row = last.where(is_rejected, places - 1) if fault == "bonus_from_the_last_row" else last
    p, q = p[request, own_row], q[request, last * (fault != "residual_of_the_first_draft")]
    residual = (p - q).abs() if fault == "residual_is_the_distance" else (p - q).clamp(min=0)
    if fault == "replaces_from_the_target_without_the_draft":
        residual = p.scatter(1, ids[request, last, None].clamp(min=0), 0.0)
    elif fault == "residual_squared":
        residual = residual.square()
    weights = residual.where(is_rejected[:, None] & (residual.sum(1, keepdim=True) > 0), p)
    own = torch.where(is_greedy, best[request, last], _drawn(fault, weights, to_draw[request, last]))
    is_kept = is_accepted if fault == "keeps_drafts_after_a_rejection" else place < last[:, None]
    return ids.where(is_kept, -1).scatter(1, last[:, None], own[:, None])


register(
    "rejection_sample",
    _rejection,
    ways="by_a_ratio by_a_product from_the_last_token",
    faults="""one_number_for_all_places numbers_repeat_after_4_places seeds_in_32_bits row_in_the_seed ignores_the_step
    numbers_in_8_bits draws_with_the_acceptances_number cuts_the_tail at_most_131072_tokens residual_not_normalized
    greedy_only_if_all_are greedy_in_bfloat16 ignores_the_drafts_probability epsilon_under_the_ratio
    accepts_the_targets_best at_most_8_drafts bonus_from_the_last_row residual_of_the_first_draft
    residual_is_the_distance replaces_from_the_target_without_the_draft residual_squared
    keeps_drafts_after_a_rejection long_sums_in_bfloat16""",
)
