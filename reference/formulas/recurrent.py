"""Layers that carry a state of fixed size from token to token, in a slot of a pool."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch.nn.functional import silu

from kernproof._schema import (
    FLOATS,
    INDICES,
    ArgumentError,
    Between,
    Call,
    Convention,
    Flag,
    OneOf,
    Real,
    Result,
    Tensor,
    op,
    register,
)
from kernproof._schema.arguments import Argument
from kernproof.reference.formulas.ragged import check_bounds, checked_starts

NORM_EPS = 1e-6

_BATCH: dict[str, Argument] = {
    "slots": Tensor("B", INDICES, values=Between(-1, lambda call: call.pool - 1)),
    "query_start_loc": Tensor("bounds", INDICES),
    "has_initial_state": Tensor("B", (torch.bool,)),
}
_PROPERTIES = ("deterministic", "thread_invariant", "batch_invariant")


def _like(name: str, shape: str, *, mutated: bool = False) -> Tensor:
    """In the dtype of that argument, or in float32."""
    return Tensor(shape, lambda call: tuple(dict.fromkeys((getattr(call, name).dtype, torch.float32))), mutated=mutated)


def sequences(
    states: torch.Tensor, slots: torch.Tensor, query_start_loc: torch.Tensor, has_initial_state: torch.Tensor | None
) -> Iterator[tuple[slice, int, torch.Tensor]]:
    """The rows, the slot and the float64 initial state of each that has tokens and a slot."""
    for b, (slot, (start, end)) in enumerate(zip(slots.tolist(), pairwise(query_start_loc.tolist()), strict=True)):
        if slot >= 0 and end > start:
            state = states[slot].double()
            yield (
                slice(start, end),
                slot,
                state if has_initial_state is None or has_initial_state[b] else torch.zeros_like(state),
            )


def _check_batch(call: Call) -> None:
    rows = pairwise(checked_starts(call))
    used = [slot for slot, (start, end) in zip(call.slots.tolist(), rows, strict=True) if slot >= 0 and end > start]
    if len(set(used)) < len(used):
        raise ArgumentError(f"slots gives {Counter(used).most_common(1)[0][0]} to more than one sequence")


def _convolved(call: Call) -> tuple[Result]:
    check_bounds(call)
    if call.kept != call.W - 1:
        raise ArgumentError(f"states must keep W - 1 inputs of a channel, where weight has W={call.W}, got {call.kept}")
    return (Result((call.T, call.C), call.x.dtype),)


@register
@op(
    {
        "x": Tensor("T C", FLOATS),
        "weight": _like("x", "C W"),
        "states": _like("x", "pool C kept", mutated=True),
        **_BATCH,
        "bias": _like("x", "C"),
        "activation": OneOf("none", "silu"),
    },
    results=("y",),
    infer=_convolved,
    check_values=_check_batch,
    weights=("weight", "bias"),
    conventions=(
        Convention("products", ("f32", "input"), "the dtype to which each product of an input and a weight rounds"),
        Convention("preactivation", ("f32", "input"), "the dtype in which the sum meets the activation"),
    ),
    properties=_PROPERTIES,
)
def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    states: torch.Tensor,
    slots: torch.Tensor,
    query_start_loc: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str = "none",
    has_initial_state: torch.Tensor | None = None,
) -> torch.Tensor:
    """y[t, c] = activation(bias[c] + sum(weight[c, w] * x[t - (W - 1) + w, c])), within each sequence.

    Sequence b is the rows from `query_start_loc[b]` up to `query_start_loc[b + 1]`. The W - 1 inputs before them are
    `states[slots[b]]`, oldest first, or zeros where `has_initial_state[b]` is false. Afterwards that slot holds the
    last W - 1 inputs. A sequence without rows changes nothing. Those whose slot is -1, and the rows after
    `query_start_loc[B]`, pad the batch: their results are zeros here, and a check leaves them free.
    """
    y = torch.zeros_like(x)
    for rows, slot, state in sequences(states, slots, query_start_loc, has_initial_state):
        inputs = torch.cat([state, x[rows].T.double()], 1)
        sums = (inputs.unfold(1, weight.shape[1], 1) * weight[:, None]).sum(2).T + (0 if bias is None else bias)
        y[rows] = silu(sums) if activation == "silu" else sums
        states[slot] = inputs[:, rows.stop - rows.start :]
    return y


def _recalled(call: Call) -> tuple[Result]:
    check_bounds(call)
    if call.G % call.H if call.H else call.G:
        raise ArgumentError(f"the {call.G} heads of v cannot share the {call.H} heads of q and k evenly")
    return (Result((call.T, call.G, call.V), call.q.dtype),)


def as_heads(x: torch.Tensor, heads: int, normalize: bool) -> torch.Tensor:
    """Queries or keys [T, H, K] in float64, for each of the values' heads."""
    x = x.double()
    if normalize:
        x = x / (x.square().sum(2, keepdim=True) + NORM_EPS).sqrt()
    return x.repeat_interleave(heads // max(x.shape[1], 1), 1)


@register
@op(
    {
        "q": Tensor("T H K", FLOATS),
        "k": Tensor("T H K", lambda call: (call.q.dtype,)),
        "v": Tensor("T G V", lambda call: (call.q.dtype,)),
        "g": Tensor("T G", (torch.float32,)),
        "beta": _like("q", "T G"),
        "states": _like("q", "pool G K V", mutated=True),
        **_BATCH,
        "scale": Real(),
        "normalize": Flag(),
    },
    results=("output",),
    infer=_recalled,
    check_values=_check_batch,
    conventions=(
        Convention("intermediates", ("f32", "input"), "the precision of a chunk's factors; for float32 input, tf32"),
    ),
    properties=_PROPERTIES,
)
def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    states: torch.Tensor,
    slots: torch.Tensor,
    query_start_loc: torch.Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
    has_initial_state: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token and head: S *= exp(g); S += outer(k, beta * (v - k . S)); output = scale * q . S.

    S is [K, V], and `scale` is K^-0.5 by default. Head j of `v` uses head j // (G / H) of `q` and `k`. With
    `normalize`, each of those is first divided by sqrt(its sum of squares + 1e-6). S starts as `states[slots[b]]`, or
    as zeros where `has_initial_state[b]` is false, and is rounded into that slot after the last token. Sequences and
    padding are as for `causal_conv1d`.
    """
    output, scale = torch.zeros_like(v), max(q.shape[2], 1) ** -0.5 if scale is None else scale
    q, k = as_heads(q, v.shape[1], normalize), as_heads(k, v.shape[1], normalize)
    decay, values = g.double().exp()[..., None, None], v.double()
    for rows, slot, state in sequences(states, slots, query_start_loc, has_initial_state):
        for t in range(rows.start, rows.stop):
            state = state * decay[t]
            update = beta[t, :, None, None] * (values[t, :, None] - k[t, :, None] @ state)
            state = state.addcmul_(k[t, :, :, None], update)
            output[t] = scale * (q[t, :, None] @ state)[:, 0]
        states[slot] = state
    return output
