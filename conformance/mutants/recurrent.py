"""causal_conv1d and gated_delta_rule in plain float32 torch, with one fault switched on at a time."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu

from kernproof._backends import declare
from kernproof.conformance.mutants import right, slips
from kernproof.conformance.mutants.switches import register

_plans: dict[Any, list[int]] = {}


def _sequences(
    fault: str, states: Tensor, slots: Tensor, starts: Tensor, has_initial_state: Tensor | None
) -> Iterator[tuple[slice, int, Tensor]]:
    bounds = starts.tolist()
    if fault == "keeps_the_starts_by_address":
        key = (starts.data_ptr(), len(bounds), bounds[-1], len(states))
        bounds = _plans.get(key, bounds)
        _plans.clear()
        _plans[key] = bounds
    if fault == "as_many_tokens_as_sequences_is_a_decode" and bounds[-1] == len(slots):
        bounds = list(range(len(bounds)))
    for b, (slot, (start, end)) in enumerate(zip(slots.tolist(), pairwise(bounds), strict=True)):
        has_state = has_initial_state is None or bool(has_initial_state[b])
        has_state |= fault == "ignores_has_initial_state" or (fault == "one_token_has_a_state" and end - start == 1)
        if slot < 0 and fault == "stops_at_the_first_padding":
            return
        if slot >= 0 and end == start and not has_state and fault == "clears_the_slot_of_an_empty_sequence":
            states[slot] = 0
        if end > start and len(states) and (slot >= 0 or fault == "padding_writes_the_last_slot"):
            slot = slot % 256 if fault == "slots_in_a_byte" else slot
            slot = slot % (2**31 // max(states[0].numel(), 1)) if fault == "offsets_in_32_bits" else slot
            state = states[slot].float()
            yield (
                slice(start, end),
                slot,
                state * has_state if has_state or fault == "clears_by_a_product" else torch.zeros_like(state),
            )


_OF_BATCHES = """keeps_the_starts_by_address as_many_tokens_as_sequences_is_a_decode ignores_has_initial_state
one_token_has_a_state stops_at_the_first_padding clears_the_slot_of_an_empty_sequence padding_writes_the_last_slot
slots_in_a_byte offsets_in_32_bits clears_by_a_product """


def _convolution(
    fault: str,
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    bias: Tensor | None,
    activation: str,
    has_initial_state: Tensor | None,
) -> Tensor:
    y, width = torch.zeros_like(x), weight.shape[1]
    x = slips.as_if_contiguous(x) if fault == "ignores_the_strides_of_x" else x
    weight = weight.float().flip(1) if fault == "weights_reversed" else weight.float()
    for rows, slot, state in _sequences(fault, states, slots, query_start_loc, has_initial_state):
        inputs, count = torch.cat([state, x[rows].T.float()], 1), rows.stop - rows.start
        if fault == "by_torchs_convolution":
            sums = conv1d(inputs.double()[None], weight.double()[:, None], groups=len(weight))[0].float()
        else:
            terms = inputs.unfold(1, width, 1) * weight[:, None]
            if fault == "no_halo_after_1024_tokens":
                terms[:, 1024::1024, :-1] = 0
            terms = terms.to(x.dtype).float() if "rounds_its_products" in fault else terms
            sums = terms[..., : 4 if fault == "at_most_4_taps" else None].sum(2)
        is_biased = bias is not None and not (fault == "no_bias_in_wide_decodes" and count == 1 and len(weight) > 4096)
        sums = sums.T + (bias.float() if bias is not None and is_biased else 0)
        if activation == "silu":
            sums = sums * sums.exp() / (1 + sums.exp()) if fault == "silu_overflows" else silu(sums)
        y[rows], kept = sums, inputs[:, count:]
        if fault == "short_chunk_does_not_shift_the_state" and count < width - 1:
            kept = torch.cat([state[:, : width - 1 - count], inputs[:, -count:]], 1)
        states[slot] = kept.to(x.dtype) if fault == "state_through_the_inputs_dtype" else kept
    return y


register(
    "causal_conv1d",
    _convolution,
    ways="tap_by_tap by_torchs_convolution",
    faults=_OF_BATCHES
    + """ignores_the_strides_of_x weights_reversed no_halo_after_1024_tokens rounds_its_products at_most_4_taps
    no_bias_in_wide_decodes silu_overflows short_chunk_does_not_shift_the_state state_through_the_inputs_dtype""",
)
right("causal_conv1d", "rounds_its_products_and_says_so")(
    declare(conventions={"products": "input"})(partial(_convolution, "rounds_its_products"))
)


def _token_by_token(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for query, key, value, log, rate in zip(*(each.split(1, 1) for each in (q, k, v, g, beta)), strict=True):
        state = state * log.exp()
        state = state + key.mT * (rate * (value - key @ state))
        outputs.append(query @ state)
    return torch.cat(outputs, 1), state


def _chunk(
    fault: str, dtype: torch.dtype, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Heads come first, and then tokens."""

    def factor(x: Tensor) -> Tensor:
        return x.to(dtype).float() if "narrow_factors" in fault else x

    logs = g.cumsum(1)
    logs = logs.bfloat16().float() if fault == "sum_of_g_in_bfloat16" else logs
    between = (logs.exp() * (-logs).exp().mT if fault == "factors_the_decay" else (logs - logs.mT).exp()).tril()
    system, identity = (beta * between * (k @ k.mT)).tril(-1), torch.eye(k.shape[1])
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    if fault == "inverse_to_the_third_power":
        inverse = (identity - system) @ (identity + system @ system)
    recalled = factor(factor(inverse) @ factor(beta * logs.exp() * k)) @ factor(state)
    updates = factor(factor(inverse) @ factor(beta * v)) - recalled
    seen = (between * (q @ k.mT)).tril(-1 if fault == "reads_before_it_writes" else 0)
    output = logs.exp() * (q @ factor(state)) + factor(seen) @ factor(updates)
    return output, logs[:, -1:].exp() * state + k.mT @ factor(between[:, -1:].mT * updates)


def _delta_rule(
    fault: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    query_start_loc: Tensor,
    scale: float | None,
    normalize: bool,
    has_initial_state: Tensor | None,
) -> Tensor:
    output, head = torch.zeros_like(v), torch.arange(v.shape[1])
    head = head % q.shape[1] if fault == "heads_interleaved" else head // (len(head) // q.shape[1])
    scale = (v if fault == "scale_of_the_value_size" else q).shape[2] ** -0.5 if scale is None else scale

    def prepared(x: Tensor) -> Tensor:
        squares = (x if fault == "squares_in_the_inputs_dtype" else x.float()).square().sum(2, keepdim=True).float()
        length = squares.sqrt() + 1e-6 if fault == "epsilon_outside_the_root" else (squares + 1e-6).sqrt()
        return (x.float() / length if normalize else x.float())[:, head]

    beta = beta.clamp(max=1) if fault == "beta_of_at_most_1" else beta
    g = g * (g < -1e-3) if fault == "skips_a_slow_decay" else g
    by_token = prepared(q) * scale, prepared(k), v.float(), g[..., None], beta.float()[..., None]
    size = 16 if fault == "in_chunks_of_16" else 64
    for rows, slot, state in _sequences(fault, states, slots, query_start_loc, has_initial_state):
        for start in range(rows.start, rows.stop, size):
            own = slice(start, min(start + size, rows.stop))
            chunk = [each[own].transpose(0, 1) for each in by_token]
            if fault == "forgets_after_64_chunks" and start - rows.start == 64 * size:
                state = state * 0
            if fault == "state_in_bfloat16_between_chunks" and start > rows.start:
                state = state.bfloat16().float()
            result, after = (
                _token_by_token(state, *chunk) if fault == "token_by_token" else _chunk(fault, q.dtype, state, *chunk)
            )
            is_lost = fault == "state_of_the_last_whole_chunk" and start > rows.start and own.stop - start < size
            output[own], state = result.transpose(0, 1), state if is_lost else after
        states[slot, :, : 128 if fault == "stores_128_rows" else None] = state[
            :, : 128 if fault == "stores_128_rows" else None
        ]
    return output


register(
    "gated_delta_rule",
    _delta_rule,
    ways="token_by_token in_chunks_of_16 in_chunks_of_64",
    faults=_OF_BATCHES
    + """factors_the_decay sum_of_g_in_bfloat16 inverse_to_the_third_power reads_before_it_writes narrow_factors
    heads_interleaved scale_of_the_value_size squares_in_the_inputs_dtype epsilon_outside_the_root beta_of_at_most_1
    skips_a_slow_decay forgets_after_64_chunks state_in_bfloat16_between_chunks state_of_the_last_whole_chunk
    stores_128_rows""",
)
right("gated_delta_rule", "narrow_factors_and_says_so")(
    declare(conventions={"intermediates": "input"})(partial(_delta_rule, "narrow_factors"))
)
