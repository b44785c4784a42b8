"""apply_token_bitmask, ban_bad_words and apply_penalties in plain torch, with one fault switched on at a time."""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from kernproof.conformance.mutants import slips
from kernproof.conformance.mutants.switches import register


def bitmask_candidate(fault: str, logits: Tensor, bitmask: Tensor) -> None:
    if fault == "ignores_the_bitmask_stride":
        bitmask = slips.as_if_contiguous(bitmask)
    if fault == "mask_of_the_first_row":
        bitmask = bitmask[:1].expand_as(bitmask)
    if fault == "writes_whole_words":
        logits = slips.widened(logits, 32)
    token = torch.arange(logits.shape[1])
    word = bitmask[:, token // 32]
    bit = word & (1 << (31 - token % 32 if fault == "highest_bit_first" else token % 32)).int()
    banned = bit <= 0 if fault == "sign_bit_is_never_set" else bit == 0
    match fault:
        case "one_means_banned":
            banned = ~banned
        case "skips_the_last_partial_word":
            banned &= token < logits.shape[1] // 32 * 32
        case "skips_words_of_zero":
            banned &= word != 0
        case "stops_at_65536":
            banned &= token < 65536
        case "unpacks_bytes":
            octets = bitmask.flatten().numpy().copy().view(np.uint8).reshape(len(bitmask), 4 * bitmask.shape[1])
            banned = torch.from_numpy(np.unpackbits(octets, axis=1, bitorder="little")[:, : len(token)] == 0)
    if fault == "adds_minus_infinity":
        logits += torch.where(banned, -math.inf, -0.0)
    else:
        logits.masked_fill_(banned, -6e4 if fault == "bans_with_a_finite_number" else -math.inf)


def _is_completed(word: list[int], output: list[int], length: int, fault: str) -> bool:
    prefix = word[:-1]
    match fault:
        case "ignores_the_lengths":
            length = len(output)
        case "one_token_words_never_match" if not prefix:
            return False
        case "needs_one_more_token" if length <= len(prefix):
            return False
        case "compares_one_token":
            prefix = prefix[-1:]
        case "compares_eight_tokens":
            prefix = prefix[-8:]
        case "short_output_matches":
            return all(a == b for a, b in zip(reversed(prefix), reversed(output[:length]), strict=False))
        case "compares_backwards":
            return prefix[::-1] == output[max(length - len(prefix), 0) : length][::-1]
        case "matches_the_start":
            return prefix == output[:length][: len(prefix)]
    return length >= len(prefix) and output[length - len(prefix) : length] == prefix


def bad_words_candidate(fault: str, logits: Tensor, output_ids: Tensor, lengths: Tensor, words: Tensor) -> None:
    for row, (output, length) in enumerate(zip(output_ids.tolist(), lengths.tolist(), strict=True)):
        for padded in words[0 if fault == "words_of_the_first_row" else row].tolist():
            word = padded[: [*padded, -1].index(-1)]
            if fault == "token_zero_ends_a_word" and 0 in word:
                word = word[: word.index(0)]
            if not word and fault == "padding_bans_the_last_token":
                word = [-1]
            if word and _is_completed(word, output, length, fault):
                banned = word[0] if fault == "bans_the_first_token" else word[-1]
                logits[row, banned] = logits[row, banned] - math.inf if fault == "adds_minus_infinity" else -math.inf
                if fault == "stops_at_the_first_match":
                    break


def _penalised(x: Tensor, n: Tensor, presence: Tensor, frequency: Tensor, repetition: Tensor, fault: str) -> Tensor:
    def scaled(y: Tensor) -> Tensor:
        if fault == "multiplies_by_the_reciprocal":
            return y * torch.where(y > 0, 1 / repetition, repetition)
        return (
            y / repetition if fault == "divides_negative_logits" else torch.where(y > 0, y / repetition, y * repetition)
        )

    match fault:
        case "repetition_comes_last":
            return scaled(x - n * frequency - (n > 0) * presence)
        case "repetition_per_occurrence":
            return torch.where(n > 1, scaled(scaled(x)), scaled(x)) - n * frequency - (n > 0) * presence
        case "presence_for_the_prompt":
            return scaled(x) - n * frequency - presence
        case "swaps_presence_and_frequency":
            presence, frequency = frequency, presence
        case "counts_in_16_bits":
            n = n % 65536
        case "counts_saturate_at_255":
            n = n.clamp(max=255)
        case "subtracts_once":
            return scaled(x) - (n * frequency + (n > 0) * presence)
    return scaled(x) - n * frequency - (n > 0) * presence


def penalties_candidate(
    fault: str,
    logits: Tensor,
    prompt_ids: Tensor,
    output_ids: Tensor,
    presence: Tensor,
    frequency: Tensor,
    repetition: Tensor,
) -> None:
    settings = torch.stack([presence, frequency, repetition], 1)
    is_on = (settings != torch.tensor([0, 0, 1])).any(1)
    for place, row in enumerate(is_on.nonzero()[:, 0].tolist()):
        prompt, output = prompt_ids[row].tolist(), output_ids[row].tolist()
        if fault == "padding_is_token_zero":
            output = [max(token, 0) for token in output]
        if fault == "stops_at_the_first_padding":
            output = output[: [*output, -1].index(-1)]
        counts = Counter(output + prompt if fault == "frequency_counts_the_prompt" else output)
        tokens = sorted({*counts, *([] if fault == "ignores_the_prompt" else prompt)} - {-1})
        x = logits[row, tokens] if fault == "in_the_dtype_of_logits" else logits[row, tokens].float()
        n = torch.tensor([counts[token] for token in tokens], dtype=x.dtype)
        own = settings[place if fault == "rows_without_a_penalty_shift_the_rest" else row]
        logits[row, tokens] = _penalised(x, n, own[0], own[1], own[2], fault).to(logits.dtype)


register(
    "apply_token_bitmask",
    bitmask_candidate,
    ways="gathers_words unpacks_bytes",
    faults="""
        ignores_the_bitmask_stride mask_of_the_first_row writes_whole_words highest_bit_first sign_bit_is_never_set
        one_means_banned skips_the_last_partial_word skips_words_of_zero stops_at_65536 adds_minus_infinity
        bans_with_a_finite_number
    """,
)
register(
    "ban_bad_words",
    bad_words_candidate,
    ways="compares_slices compares_backwards",
    faults="""
        ignores_the_lengths one_token_words_never_match needs_one_more_token compares_one_token compares_eight_tokens
        short_output_matches matches_the_start words_of_the_first_row token_zero_ends_a_word padding_bans_the_last_token
        bans_the_first_token adds_minus_infinity stops_at_the_first_match
    """,
)
register(
    "apply_penalties",
    penalties_candidate,
    ways="counts_in_a_dict multiplies_by_the_reciprocal subtracts_once",
    faults="""
        divides_negative_logits repetition_comes_last repetition_per_occurrence presence_for_the_prompt
        swaps_presence_and_frequency counts_in_16_bits counts_saturate_at_255 padding_is_token_zero
        stops_at_the_first_padding frequency_counts_the_prompt ignores_the_prompt in_the_dtype_of_logits
        rows_without_a_penalty_shift_the_rest
    """,
)
