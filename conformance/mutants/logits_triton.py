"""The ops on logits as people write them in Triton: a program per row, and one fault switched on at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernproof._backends import declare
from kernproof.conformance.mutants import right, wrong

_INF = tl.constexpr(float("inf"))


@triton.jit
def _online_softmax(
    logits: tl.tensor,
    token_ids: tl.tensor,
    sums: tl.tensor,
    ranks: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    row = tl.program_id(0) if FAULT == "offsets_in_32_bits" else tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    own = tl.load(logits + tl.load(token_ids + row)).to(tl.float32)
    top, total, rank = -_INF, 0.0, 0
    for start in range(0, width, BLOCK):
        token = start + tl.arange(0, BLOCK)
        x = tl.load(logits + token, mask=token < width, other=0.0 if FAULT == "other_is_zero" else -_INF).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x, 0))
        shift = new_top if FAULT == "nan_from_a_tile_of_minus_infinity" else tl.where(new_top > -_INF, new_top, 0.0)
        if FAULT != "never_rescales":
            total *= tl.exp(top - shift)
        total += tl.sum(tl.exp2((x - shift) * 1.4426950408889634), 0)
        rank += tl.sum(((x >= own) & (token < width)).to(tl.int32), 0)
        top = new_top
    tl.store(sums + row, top + tl.log(total))
    tl.store(ranks + row, rank)


def token_logprobs(fault: str, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, ...]:
    sums, ranks = logits.new_empty(len(logits), dtype=torch.float32), token_ids.new_empty(len(logits))
    _online_softmax[(len(logits),)](
        logits, token_ids.contiguous(), sums, ranks, logits.shape[1], logits.stride(0), 4096, fault
    )
    top, top_ids = logits.float().topk(num_top)
    return logits.gather(1, token_ids.long()[:, None])[:, 0] - sums, ranks, top - sums[:, None], top_ids


@triton.jit
def _nucleus(
    logits: tl.tensor,
    order: tl.tensor,
    ks: tl.tensor,
    ps: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    row, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pointers = logits + row * row_stride + tl.load(order + row * width + place, mask=place < width, other=0)
    x = tl.load(pointers, mask=place < width, other=0.0 if FAULT == "other_is_zero" else -_INF).to(tl.float32)
    k, p = tl.load(ks + row), tl.load(ps + row)
    outside_k = (x < tl.max(tl.where(place >= k - 1, x, -_INF), 0)) & (k > 0)
    weights = tl.where(outside_k, 0.0, tl.exp(x - tl.max(x, 0)))
    outside_p = (tl.cumsum(weights, 0) - weights >= p * tl.sum(weights, 0)) & (place > 0) & (p < 1)
    tl.store(pointers, -_INF, mask=(outside_k | outside_p) & (place < width))


def top_k_top_p(fault: str, logits: Tensor, k: Tensor, p: Tensor) -> None:
    order, width = logits.argsort(1, descending=True).contiguous(), logits.shape[1]
    block = min(triton.next_power_of_2(width), 131072 if fault == "block_of_at_most_131072" else 2**20)
    _nucleus[(len(logits),)](logits, order, k.contiguous(), p.contiguous(), width, logits.stride(0), block, fault)


@triton.jit
def _min_p(
    logits: tl.tensor, ps: tl.tensor, width: tl.tensor, row_stride: tl.tensor, BLOCK: tl.constexpr, FAULT: tl.constexpr
) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pointers = logits + row * row_stride + token
    x = tl.load(pointers, mask=token < width, other=0.0 if FAULT == "other_is_zero" else -_INF).to(tl.float32)
    tl.store(pointers, -_INF, mask=(token < width) & (tl.exp(x - tl.max(x, 0)) < tl.load(ps + row)))


def min_p(fault: str, logits: Tensor, p: Tensor) -> None:
    width = logits.shape[1]
    _min_p[(len(logits),)](logits, p.contiguous(), width, logits.stride(0), triton.next_power_of_2(width), fault)


@triton.jit
def _mask(
    logits: tl.tensor,
    bitmask: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    row, word, bit = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[:, None], tl.arange(0, 32)[None, :]
    words = tl.load(bitmask + row * tl.cdiv(width, 32) + word, mask=word * 32 < width, other=-1)
    token, banned = word * 32 + bit, (words >> bit & 1) == 0
    tl.store(logits + row * row_stride + token, -_INF, mask=banned if FAULT == "no_mask" else banned & (token < width))


def apply_token_bitmask(fault: str, logits: Tensor, bitmask: Tensor) -> None:
    block = triton.next_power_of_2(bitmask.shape[1])
    _mask[(len(logits),)](logits, bitmask.contiguous(), logits.shape[1], logits.stride(0), block, fault)


@triton.jit
def _ban(
    logits: tl.tensor,
    output_ids: tl.tensor,
    lengths: tl.tensor,
    words: tl.tensor,
    row_stride: tl.tensor,
    T: tl.tensor,
    W: tl.tensor,
    L: tl.tensor,
    WORDS: tl.constexpr,
    PLACES: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    row, word, place = tl.program_id(0).to(tl.int64), tl.arange(0, WORDS)[:, None], tl.arange(0, PLACES)[None, :]
    ids = tl.load(words + (row * W + word) * L + place, mask=(word < W) & (place < L), other=-1)
    last = tl.min(tl.where(ids < 0, place, L), 1)[:, None] - 1
    source = tl.load(lengths + row) - last + place
    is_read = place < last if FAULT == "reads_before_the_output" else (place < last) & (source >= 0)
    differs = (place < last) & (ids != tl.load(output_ids + row * T + source, mask=is_read, other=-1))
    tl.store(
        logits + row * row_stride + ids, -_INF, mask=(place == last) & (tl.sum(differs.to(tl.int32), 1) == 0)[:, None]
    )


def ban_bad_words(fault: str, logits: Tensor, output_ids: Tensor, lengths: Tensor, words: Tensor) -> None:
    ids = (each.contiguous() for each in (output_ids, lengths, words))
    blocks = (triton.next_power_of_2(size + 1) for size in words.shape[1:])
    _ban[(len(logits),)](logits, *ids, logits.stride(0), output_ids.shape[1], *words.shape[1:], *blocks, fault)


@triton.jit
def _penalise(
    logits: tl.tensor,
    counts: tl.tensor,
    settings: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    row, token = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    in_prompt = tl.load(counts + 2 * row * (width + 1) + 1 + token, mask=token < width, other=0)
    n = tl.load(counts + (2 * row + 1) * (width + 1) + 1 + token, mask=token < width, other=0)
    presence, frequency = tl.load(settings + 3 * row), tl.load(settings + 3 * row + 1)
    factor = tl.where(in_prompt + n > 0, tl.load(settings + 3 * row + 2), 1.0)
    pointers = logits + row * row_stride + token
    x = tl.load(pointers, mask=token < width, other=0.0).to(tl.float32)
    x = tl.where(x > 0, x / factor, x * factor)
    if FAULT == "rounds_between_the_penalties":
        x = x.to(logits.dtype.element_ty).to(tl.float32)
    tl.store(pointers, x - n * frequency - tl.where(n > 0, presence, 0.0), mask=token < width)


def apply_penalties(
    fault: str,
    logits: Tensor,
    prompt_ids: Tensor,
    output_ids: Tensor,
    presence: Tensor,
    frequency: Tensor,
    repetition: Tensor,
) -> None:
    width, settings = logits.shape[1], torch.stack([presence, frequency, repetition], 1)
    counts = logits.new_zeros(len(logits), 2, width + 1, dtype=torch.int32)
    for kind, ids in enumerate((prompt_ids, output_ids)):
        counts[:, kind].scatter_add_(1, ids.long() + 1, counts.new_ones(ids.shape))
    _penalise[(len(logits),)](logits, counts, settings, width, logits.stride(0), triton.next_power_of_2(width), fault)


@triton.jit
def _gumbel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    counters: tl.tensor,
    tokens: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    """Several rows to a program, since the distribution is judged on thousands."""
    row, token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    x = tl.load(logits + row * row_stride + token, mask=(row < batch) & (token < width), other=-_INF).to(tl.float32)
    temperature = tl.load(temperatures + row, mask=row < batch, other=0.0)
    seed, step = (
        tl.load(counters + 2 * row, mask=row < batch, other=0),
        tl.load(counters + 2 * row + 1, mask=row < batch, other=0),
    )
    counter = (step << 20) + (token % 8 if FAULT == "noise_repeats_every_8_tokens" else token)
    seed, counter = tl.broadcast(seed, counter)
    words = counter.to(tl.uint32), (counter >> 32).to(tl.uint32), tl.zeros((ROWS, BLOCK), tl.uint32)
    bits, _, _, _ = tl.philox(seed, words[0], words[1], words[2], words[2])
    noise = -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) / 8388608))
    top = tl.max(x, 1)[:, None]
    best = tl.argmax(tl.where(temperature > 0, (x - top) / temperature + noise, x), 1)[:, None]
    tl.store(tokens + row, tl.where(top > -_INF, best, -1), mask=row < batch)


def sample(fault: str, logits: Tensor, temperature: Tensor, seeds: Tensor, steps: Tensor) -> Tensor:
    tokens, block = seeds.new_empty(len(seeds)), triton.next_power_of_2(logits.shape[1])
    rows, counters = max(2048 // block, 1), torch.stack([seeds, steps.long()], 1)
    _gumbel[(triton.cdiv(len(logits), rows),)](
        logits, temperature.contiguous(), counters, tokens, *logits.shape, logits.stride(0), rows, block, fault
    )
    return tokens


_FAULTS: dict[Callable[..., Any], tuple[str, ...]] = {
    apply_penalties: ("rounds_between_the_penalties",),
    sample: ("noise_repeats_every_8_tokens",),
    token_logprobs: ("offsets_in_32_bits", "other_is_zero", "nan_from_a_tile_of_minus_infinity", "never_rescales"),
    top_k_top_p: ("other_is_zero", "block_of_at_most_131072"),
    min_p: ("other_is_zero",),
    apply_token_bitmask: ("no_mask",),
    ban_bad_words: ("reads_before_the_output",),
}
for _launch, _faults in _FAULTS.items():
    right(_launch.__name__, "triton")(declare(contiguous="rows")(partial(_launch, "none")))
    for _fault in _faults:
        wrong(_launch.__name__, f"triton_{_fault}")(declare(contiguous="rows")(partial(_launch, _fault)))
