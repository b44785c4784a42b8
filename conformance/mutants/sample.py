"""sample and min_p in plain torch, with one fault switched on at a time."""

import math

import numpy as np
import torch
from torch import Tensor

from kernproof.conformance.mutants import slips
from kernproof.conformance.mutants.switches import register
from kernproof.reference.formulas.logits.philox import uniform


def _random(seeds: Tensor, steps: Tensor, fault: str) -> Tensor:
    match fault:
        case "ignores_the_step":
            steps = steps * 0
        case "ignores_the_seed":
            seeds = seeds * 0
        case "seeds_in_32_bits":
            seeds = seeds & 0xFFFFFFFF
        case "adds_the_step_to_the_seed":
            seeds, steps = seeds + steps, steps * 0
        case "counts_by_row":
            steps = steps + (torch.arange(len(steps)) << 32)
        case "depends_on_the_batch_size":
            steps = steps + (len(steps) << 32)
        case "numbers_the_distinct_seeds":
            return torch.rand(len(seeds), dtype=torch.float64)[
                torch.stack([seeds, steps]).unique(dim=1, return_inverse=True)[1]
            ]
        case "first_share_is_off_by_0_003":
            return (uniform(seeds, steps) - 0.003).clamp(min=0)
        case "global_generator":
            return torch.rand(len(seeds), dtype=torch.float64)
    return uniform(seeds, steps)


def _by_races(x: Tensor, seeds: Tensor, steps: Tensor, fault: str) -> Tensor:
    """The Gumbel trick, with a generator of NumPy's for each row."""
    noise = torch.empty(x.shape)
    for row, (seed, step) in enumerate(zip(seeds.tolist(), steps.tolist(), strict=True)):
        generator = np.random.Generator(np.random.Philox(key=seed % 2**64 + (step << 64)))
        if fault == "gumbel_of_24_bits":  # which is infinite once in 2^24
            noise[row] = (1 - torch.from_numpy(generator.random(x.shape[1], np.float32))).log().abs()
        else:
            noise[row] = torch.from_numpy(generator.standard_exponential(x.shape[1]))
    if fault == "gumbel_that_revives_banned_tokens":
        return (x.exp() / noise.masked_fill(noise < 2.0**-24, 0.0)).nan_to_num(math.inf, 3e38).argmax(1)
    return (x + noise.log() if fault == "gumbel_of_the_wrong_sign" else x - noise.log()).argmax(1)


def sample_candidate(fault: str, logits: Tensor, temperature: Tensor, seeds: Tensor, steps: Tensor) -> Tensor:
    x, steps = logits.float(), steps.long()
    top, divisor = x.amax(1, keepdim=True), temperature.masked_fill(temperature == 0, 1)[:, None]
    divisor = {"ignores_the_temperature": divisor.sign(), "temperature_a_fifth_too_high": 1.2 * divisor}.get(
        fault, divisor
    )
    scaled = (x if fault == "no_maximum_subtracted" else x - top) / divisor
    if fault == "only_the_top_256" and x.shape[1] > 256:
        scaled = scaled.masked_fill(scaled < scaled.topk(256).values[:, -1:], -math.inf)
    if fault == "dropped_tokens_keep_some_mass":
        scaled = scaled.clamp(min=-12)
    if fault == "drops_tokens_below_1e_6":
        scaled = scaled.masked_fill(scaled.softmax(1) < 1e-6, -math.inf)
    if fault.startswith("gumbel"):
        drawn = _by_races(scaled, seeds, steps, fault)
    else:
        mass = scaled.exp().cumsum(1)
        if fault == "sums_in_the_dtype_of_logits":
            mass = (mass / mass[:, -1:]).to(logits.dtype).float()
        if fault == "sums_in_float16":
            mass = (mass / mass[:, -1:]).half().float()
        drawn = (mass <= _random(seeds, steps, fault)[:, None] * mass[:, -1:]).sum(1)
        drawn = (drawn + (fault == "off_by_one")).clamp(max=x.shape[1] - 1)
    best = (x.bfloat16() if fault == "greedy_in_bfloat16" else x).argmax(1)
    if fault == "greedy_takes_the_last_best":
        best = x.shape[1] - 1 - x.flip(1).argmax(1)
    tokens = torch.where(temperature == 0, best, drawn)
    return tokens.masked_fill(~top[:, 0].isfinite(), 0 if fault == "token_zero_when_nothing_is_left" else -1)


def min_p_candidate(fault: str, logits: Tensor, p: Tensor) -> None:
    if fault == "ignores_the_row_stride":
        logits = slips.as_if_contiguous(logits)
    x, p = logits.float(), (p[:1].expand_as(p) if fault == "p_of_the_first_row" else p)[:, None]
    seen = x[:, : max(x.shape[1] // 8 * 8, 1)] if fault == "maximum_skips_the_tail" else x
    top = seen.amax(1, keepdim=True)
    lowest = (top.clamp(min=0) if fault == "maximum_starts_at_zero" else top) + p.log()
    probabilities = (logits if fault == "softmax_in_the_dtype_of_logits" else x).softmax(1)
    by_probability = probabilities < p * probabilities.amax(1, keepdim=True)
    dropped = {
        "compares_probabilities": by_probability,
        "softmax_in_the_dtype_of_logits": by_probability,
        "p_is_absolute": probabilities < p,
        "drops_what_equals_the_threshold": x <= lowest,
        "logarithm_to_base_two": x < top + p.log2(),
        "logarithm_with_an_epsilon": x < top + (p + 1e-10).log(),
        "no_maximum_subtracted": x.exp() < p * top.exp(),
    }.get(fault, x < lowest)
    logits.masked_fill_(dropped, -6e4 if fault == "drops_to_a_finite_number" else -math.inf)


register(
    "sample",
    sample_candidate,
    ways="inverts_in_float32 greedy_takes_the_last_best gumbel",
    faults="""
        ignores_the_step ignores_the_seed seeds_in_32_bits adds_the_step_to_the_seed counts_by_row global_generator
        gumbel_of_the_wrong_sign ignores_the_temperature temperature_a_fifth_too_high no_maximum_subtracted
        only_the_top_256 dropped_tokens_keep_some_mass off_by_one greedy_in_bfloat16 token_zero_when_nothing_is_left
        depends_on_the_batch_size numbers_the_distinct_seeds first_share_is_off_by_0_003 drops_tokens_below_1e_6
        gumbel_of_24_bits gumbel_that_revives_banned_tokens sums_in_the_dtype_of_logits sums_in_float16
    """,
)
register(
    "min_p",
    min_p_candidate,
    ways="compares_logits compares_probabilities",
    faults="""
        ignores_the_row_stride p_of_the_first_row maximum_skips_the_tail maximum_starts_at_zero p_is_absolute
        softmax_in_the_dtype_of_logits drops_what_equals_the_threshold logarithm_to_base_two logarithm_with_an_epsilon
        no_maximum_subtracted drops_to_a_finite_number
    """,
)
