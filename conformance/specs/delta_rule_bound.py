"""How far a right gated delta rule can be from the true result.

A step multiplies a column of the state by exp(g) * (I - beta * k k^T). While beta * |k|^2 is at most 2, that shrinks
its length by exp(g) or more, and so it shrinks the length of any earlier error. Each token adds an error of its own.
A chunked kernel does not see the cancellation within a chunk, so that one is measured against the column's `mass`: its
length at the chunk's start, and the length of every update since, each with its decay.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kernproof.conformance.specs.roundings import EXP, F32

_BLOCK = 64
"""Tokens that are worked out at once. A mass reaches back to the start of the block before."""


class Precision(NamedTuple):
    """Of a kernel's sums and factors, beyond a float32 sum of K terms."""

    relative: float
    absolute: float


def true_and_error(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    firsts: Tensor,
    counts: Tensor,
    state: Tensor,
    precision: Precision,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output [T, G, V] and the final states [B, G, K, V], each with its error. `q` is scaled, and all are float64.

    It changes `state`, which is the initial one.
    """
    output, output_error = torch.zeros(2, *v.shape, dtype=torch.float64)
    error, mass = torch.zeros_like(state[:, :, :1]), state.norm(dim=2, keepdim=True)
    lost = torch.zeros_like(error[..., :1])  # the sum of |g| in the block before
    for done in range(0, int(counts.max()) if len(counts) else 0, _BLOCK):
        left = counts - done
        for group in filter(len, ((left == 1).nonzero()[:, 0], (left > 1).nonzero()[:, 0])):
            steps = torch.arange(min(int(left[group].max()), _BLOCK))
            is_token = steps < left[group, None]
            rows = (firsts[group, None] + done + steps).where(is_token, firsts[group, None])
            bq, bk, bv = (each[rows].transpose(1, 2) for each in (q, k, v))
            bg, bb = ((each[rows] * is_token[..., None]).transpose(1, 2)[..., None] for each in (g, beta))
            start = state[group]

            # Within a block, updates = beta * (v - k . S) are a triangular system.
            logs = bg.cumsum(2)
            since_start, between = logs.exp(), (logs - logs.mT).clamp_(max=0).exp_().tril_()
            wanted = bb * (bv - since_start * (bk @ start))
            updates = torch.linalg.solve_triangular(
                bb * between * (bk @ bk.mT), wanted, upper=False, unitriangular=True
            )
            true = since_start * (bq @ start) + (between * (bq @ bk.mT)) @ updates
            state[group] = since_start[:, :, -1:] * start + (between[:, :, -1:].mT * bk).mT @ updates

            length = bk.norm(dim=3, keepdim=True)
            written = between @ (length * updates.abs())
            masses = since_start * mass[group] + written
            terms = counts[group].clamp(max=2 * _BLOCK)[:, None, None, None] * F32
            dot = (k.shape[2] + 8) * F32 + terms + precision.relative
            # exp, and a cumulative sum of g; adding the update to the state; and the error of the update itself.
            of_decay = (2 * EXP + 8 * F32 * (lost[group] - logs)) * is_token[:, None, :, None]
            own = masses * (of_decay + terms * (bb != 0)) + bb * length * dot * (bv.abs() + length * masses)
            errors = since_start * error[group] + between @ (own + precision.absolute * (1 + masses))
            allowed = bq.norm(dim=3, keepdim=True) * (errors + dot * masses) + precision.absolute

            output[rows[is_token]], output_error[rows[is_token]] = (
                each.transpose(1, 2)[is_token] for each in (true, allowed)
            )
            mass[group] = since_start[:, :, -1:] * start.norm(dim=2, keepdim=True) + written[:, :, -1:]
            error[group], lost[group] = errors[:, :, -1:], -logs[:, :, -1:]
    return output, output_error, state, error
