"""Attention over several parts of the keys, joined."""

import math

import torch

from kernproof._schema import FLOATS, Result, Tensor, op, register


@register
@op(
    {"outputs": Tensor("S T H D", FLOATS), "lses": Tensor("S T H", (torch.float32,))},
    results=("output", "lse"),
    infer=lambda call: [Result((call.T, call.H, call.D), call.outputs.dtype), Result((call.T, call.H), torch.float32)],
)
def merge_attention(outputs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """lse[T, H] = log(sum(exp(lses[s]))) and output[T, H, D] = sum(exp(lses[s] - lse) * outputs[s]), over S parts.

    Logs are natural. A part whose log-sum-exp is -inf is empty, and its output can hold anything, NaN too. Where all
    parts are empty the results are zeros and -inf.
    """
    lse = lses.double().logsumexp(0)
    terms = (lses - lse).exp()[..., None] * outputs
    return terms.masked_fill((lses == -math.inf)[..., None], 0.0).sum(0).to(outputs.dtype), lse.float()
