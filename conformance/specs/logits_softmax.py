"""A softmax in float64, and how far one in float32 can be from it."""

import math
from typing import NamedTuple

import numpy as np
import torch

from kernproof._harness import require
from kernproof._harness.contracts import as_bits
from kernproof.conformance.specs.roundings import F32

EXP_ERROR = 4 * F32
LOG_ERROR = 8 * F32
"""Both relative and absolute: a GPU's fast logarithm is within 2^-21 near 1."""


class Softmax(NamedTuple):
    top: torch.Tensor
    """[B, 1]: the largest logit."""
    log_sum: torch.Tensor
    """[B, 1]: the logarithm of the sum of exp(x - top)."""
    probabilities: torch.Tensor
    error: torch.Tensor
    """[B, 1]: of any sum of a row's exponentials, as a share of the sum of all."""


def softmax(x: torch.Tensor, depth: float | str = "any") -> Softmax:
    """For float64 rows with a finite maximum. The rounding points, all in float32:

    - exp(x - top) rounds the difference, its product with log2(e) and that constant, and exp has its own error.
      Scaling x and top before subtracting them, or subtracting the log-sum-exp, rounds at the size of top as well.
    - An addition loses at most F32 of the total, and at most the smaller of its terms. So in any order the additions
      lose min(F32, probability) per token, which is nothing for -inf. A declared depth caps that at depth * F32.
    - A running or merged maximum rescales the sum, by an exp and a product, once per doubling of the row's length.
    """
    top = x.amax(1, keepdim=True)
    distance = (top - x).clamp_(max=700.0)
    weights = (-distance).exp_().masked_fill_(distance == 700.0, 0.0)
    total = weights.sum(1, keepdim=True)
    probabilities = weights.div_(total)
    mean_distance = distance.mul_(probabilities).sum(1, keepdim=True)
    additions = probabilities.clamp(max=F32).sum(1, keepdim=True)
    rescalings = (additions / F32).clamp(max=x.shape[1].bit_length())
    if isinstance(depth, float):
        additions = additions.clamp(max=depth * F32)
    exponentials = EXP_ERROR + F32 * (3 * (mean_distance + total.log()) + 2 * top.abs())
    error = exponentials + additions * (1 + 2 * x.shape[1] * F32) + rescalings * (EXP_ERROR + F32)
    return Softmax(top, total.log(), probabilities, error)


def descending(logits: torch.Tensor) -> torch.Tensor:
    """Each row's values as float64. NumPy sorts ten times as fast as torch."""
    return torch.from_numpy(np.sort(-logits.float().numpy(), axis=1)).double().neg_()


def judged_rows(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Which rows [B, 1] have a softmax, and the logits with zeros in the others."""
    live = logits.amax(1, keepdim=True).isfinite()
    return live, logits if live.all() else logits.masked_fill(~live, 0.0)


def kept_tokens(given: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """Holds an op that only drops tokens to just that. Rows with NaN or +inf are free."""
    free = ~(given.amax(1, keepdim=True) < math.inf)
    dropped = got == -math.inf
    require(
        "logits", "must keep its bits or become -inf", (as_bits(got) == as_bits(given)) | dropped | free, got, given
    )
    return ~dropped
