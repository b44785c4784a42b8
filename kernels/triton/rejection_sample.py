"""rejection_sample. Many programs survey the rows that a request needs, in chunks, and then one chooses its tokens."""

from typing import Any, NamedTuple

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.launching import kernel, scratch
from kernproof.kernels.triton.logits_rows import INF, chunking, tokens_of
from kernproof.kernels.triton.sample import reached, uniforms
from kernproof.kernels.triton.strided import Matrix, Stack, Vector, at, item, matrix, stack, vector

__all__ = ["rejection_sample"]

Tensor = torch.Tensor
_TILE_ELEMENTS = 1024


class Survey(NamedTuple):
    """By request and chunk, the masses of its last place. Then, by place too, a greedy request's best tokens."""

    residuals: Any
    targets: Any
    tops: Any
    bests: Any


@triton.jit
def _probabilities(of: Stack, row: tl.tensor, place: tl.tensor, token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    offset = row * of.matrix_stride + tl.cast(place, tl.int64) * of.row_stride + token.to(tl.int64) * of.column_stride
    return tl.load(of.ptr + offset, mask=mask, other=0.0)


@triton.jit
def _draft(
    ids: Matrix, row: tl.tensor, place: tl.tensor, live: tl.tensor, drafts: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """-1 after the last, and for an id out of range, since a GPU cannot raise."""
    draft = tl.load(at(ids, row, tl.cast(place, tl.int64)), mask=live & (place < drafts), other=-1).to(tl.int64)
    return tl.where((draft >= 0) & (draft < width), draft, -1)


@triton.jit
def _last_place(
    target: Stack,
    proposed: Stack,
    ids: Matrix,
    seeds: Vector,
    steps: Vector,
    row: tl.tensor,
    live: tl.tensor,
    drafts: tl.tensor,
    width: tl.tensor,
    PLACES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first place whose draft is not accepted at random, whether it has a draft, and its number to draw with."""
    place = tl.arange(0, PLACES)[None, :]
    draft = _draft(ids, row, place, live, drafts, width)
    counter = item(steps, row, live, 0).to(tl.int64) + place
    to_draw, to_accept = uniforms(item(seeds, row, live, 0) + 0 * counter, counter)
    p, q = (
        _probabilities(target, row, place, draft, draft >= 0),
        _probabilities(proposed, row, place, draft, draft >= 0),
    )
    last = tl.min(tl.where(to_accept * q.to(tl.float64) < p.to(tl.float64), PLACES, place), 1, keep_dims=True)
    is_rejected = tl.max(tl.where(place == last, draft, -1), 1, keep_dims=True) >= 0
    return last, is_rejected, tl.sum(tl.where(place == last, to_draw, 0.0), 1, keep_dims=True)


@triton.jit
def _residual(p: tl.tensor, q: tl.tensor) -> tl.tensor:
    return tl.where(p < q, 0.0, p - q)


@kernel
def _survey_drafts(
    target: Stack,
    proposed: Stack,
    ids: Matrix,
    seeds: Vector,
    steps: Vector,
    greedy: Vector,
    survey: Survey,
    batch: tl.tensor,
    drafts: tl.tensor,
    width: tl.tensor,
    PLACES: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], tl.program_id(1)
    token, is_random = tokens_of(chunk, CHUNK), row < batch
    if greedy is not None:
        is_greedy = item(greedy, row, row < batch, 0) != 0
        is_random &= ~is_greedy
        for place in range(drafts + 1):
            own = _probabilities(target, row, place, token, is_greedy & (token < width))
            own = tl.where(own == own, own, INF)
            top, index = tl.max(own, 1, keep_dims=True), (row * (drafts + 1) + place) * CHUNKS + chunk
            tl.store(survey.tops + index, top, mask=is_greedy)
            tl.store(
                survey.bests + index, tl.min(tl.where(own == top, token, width), 1, keep_dims=True), mask=is_greedy
            )
    last, is_rejected, _ = _last_place(target, proposed, ids, seeds, steps, row, is_random, drafts, width, PLACES)
    p = _probabilities(target, row, last, token, is_random & (token < width))
    q = _probabilities(proposed, row, last, token, is_rejected & (token < width))
    tl.store(survey.residuals + row * CHUNKS + chunk, tl.sum(_residual(p, q), 1, keep_dims=True), mask=is_random)
    tl.store(survey.targets + row * CHUNKS + chunk, tl.sum(p, 1, keep_dims=True), mask=is_random)


@kernel
def _choose_tokens(
    target: Stack,
    proposed: Stack,
    ids: Matrix,
    seeds: Vector,
    steps: Vector,
    greedy: Vector,
    survey: Survey,
    batch: tl.tensor,
    drafts: tl.tensor,
    width: tl.tensor,
    tokens: Matrix,
    PLACES: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """The accepted drafts, then a draw from max(p - q, 0) or from p, and then -1."""
    row, chunks = (
        tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None],
        tl.arange(0, CHUNKS)[None, :],
    )
    is_surveyed, is_random = chunks * CHUNK < width, row < batch
    if greedy is not None:
        is_greedy = item(greedy, row, row < batch, 0) != 0
        is_random, goes_on = is_random & ~is_greedy, is_greedy
        for place in range(drafts + 1):
            index = (row * (drafts + 1) + place) * CHUNKS + chunks
            tops = tl.load(survey.tops + index, mask=goes_on & is_surveyed, other=0.0)
            bests = tl.load(survey.bests + index, mask=goes_on & is_surveyed, other=0)
            top = tl.max(tops, 1, keep_dims=True)
            best = tl.where((top > 0) & (top < INF), tl.min(tl.where(tops == top, bests, width), 1, keep_dims=True), -1)
            tl.store(at(tokens, row, tl.cast(place, tl.int64)), best.to(tl.int64), mask=is_greedy)
            goes_on = (best >= 0) & (best == _draft(ids, row, place, goes_on, drafts, width))

    last, is_rejected, share = _last_place(target, proposed, ids, seeds, steps, row, is_random, drafts, width, PLACES)
    residuals = tl.load(survey.residuals + row * CHUNKS + chunks, mask=is_random & is_surveyed, other=0.0)
    targets = tl.load(survey.targets + row * CHUNKS + chunks, mask=is_random & is_surveyed, other=0.0)
    is_rejected &= tl.sum(residuals, 1, keep_dims=True) != 0
    masses = tl.where(is_rejected, residuals, targets).to(tl.float64)
    total = tl.sum(masses, 1, keep_dims=True)
    chunk, left = reached(masses, share * total)
    token = tokens_of(chunk, CHUNK)
    p = _probabilities(target, row, last, token, is_random & (token < width))
    q = _probabilities(proposed, row, last, token, is_rejected & (token < width))
    within, _ = reached(_residual(p, q).to(tl.float64), left)
    own = tl.where((total > 0) & (total < INF), chunk * CHUNK + within, -1)

    places = tl.arange(0, PLACES)[None, :].to(tl.int64)
    chosen = tl.where(places == last, own, _draft(ids, row, places, is_random & (places < last), drafts, width))
    tl.store(at(tokens, row, places), chosen, mask=is_random & (places <= drafts))


def rejection_sample(
    target_probs: Tensor,
    draft_probs: Tensor,
    draft_ids: Tensor,
    seeds: Tensor,
    steps: Tensor,
    greedy: Tensor | None,
    tokens: Tensor,
) -> None:
    batch, places, width = target_probs.shape
    if batch == 0:
        return
    chunks, chunk = chunking(width)
    joined = min(max(_TILE_ELEMENTS // chunk, 1), chunks)
    chunks, chunk, padded_places = chunks // joined, chunk * joined, triton.next_power_of_2(places)
    block_m = min(max(_TILE_ELEMENTS // max(chunk, padded_places), 1), 128)
    masses = (scratch(seeds, (batch, chunks), torch.float32) for _ in range(2))
    bests = (
        None if greedy is None else scratch(seeds, (batch, places, chunks), each)
        for each in (torch.float32, torch.int32)
    )
    shared = (
        *(stack(target_probs), stack(draft_probs), matrix(draft_ids), vector(seeds), vector(steps), vector(greedy)),
        *(Survey(*masses, *bests), batch, places - 1, width),
    )
    constants = {"PLACES": padded_places, "CHUNKS": chunks, "CHUNK": chunk, "BLOCK_M": block_m}
    _survey_drafts[(triton.cdiv(batch, block_m), triton.cdiv(width, chunk))](*shared, **constants)
    _choose_tokens[(triton.cdiv(batch, block_m),)](*shared, matrix(tokens), **constants)
