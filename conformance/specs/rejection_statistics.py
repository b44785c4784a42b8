"""Tests on the acceptances and draws of many requests, each of which has its own odds.

Which places a request reaches depends on its earlier draws. So counts are tested by Chernoff's bound at fixed tilts,
which also holds for a martingale: exp(tilt * seen - n * log(1 + chance * (e^tilt - 1))) has a mean of at most 1.
"""

import math

import torch
from torch import Tensor

from kernproof.conformance.specs.sample_statistics import FALSE_ALARM

_TILTS = 2.0 ** (torch.arange(-20, 9, dtype=torch.float64) / 2)[:, None]
_BINS = 64
_TAILS = [2.0**-power for power in range(4, 20, 2)]
_EDGES = torch.tensor(
    sorted({*_TAILS, *(i / 16 for i in range(17)), *(1 - each for each in _TAILS)}), dtype=torch.float64
)
_LIMIT = math.log(2 * len(_TILTS) * 10**5 / FALSE_ALARM)
"""For up to 10^5 counts in one case."""


def unlikely(seen: Tensor, trials: Tensor, expected: Tensor, slack: Tensor) -> int | None:
    """Which of some counts is too far from `expected`, give or take `slack`, if any is."""
    high, low = ((expected + sign * slack).div(trials.clamp(min=1)).clamp(0, 1) for sign in (1, -1))
    too_many = _TILTS * seen - trials * (high * _TILTS.expm1()).log1p()
    too_few = -_TILTS * seen - trials * (low * (-_TILTS).expm1()).log1p()
    surprise = too_many.maximum(too_few).amax(0)
    return int(surprise.argmax()) if len(seen) and surprise.max() > _LIMIT else None


def acceptance_misfit(accepted: Tensor, chances: Tensor, places: Tensor, slack: float) -> str | None:
    """Of drafts that were reached: all together, by place, and by their chance."""
    groups = {"": places * 0, " at place {}": places, " with a chance in eighth {}": (8 * chances).long()}
    groups[" with a chance near 2^-{}"] = (-chances.log2()).clamp(max=30).long()
    for name, group in groups.items():
        seen, trials, expected = (torch.bincount(group, each) for each in (accepted.double(), chances * 0 + 1, chances))
        if (worst := unlikely(seen, trials, expected, trials * slack)) is not None:
            counted = f"{seen[worst]:.0f} of {trials[worst]:.0f} drafts{name.format(worst)}"
            return f"{counted} are accepted, where {expected[worst]:.4g} are expected"
    return None


def draw_misfit(
    probabilities: Tensor, kinds: Tensor, tokens: Tensor, slacks: Tensor, groups: dict[str, Tensor]
) -> str | None:
    """Each token was to be drawn from `probabilities[kinds]`, which may be off by `slacks[kinds]` in any set of tokens.

    In any order of the tokens, a draw's cumulative probability is uniform, whatever its distribution.
    """
    width = probabilities.shape[1]
    ids = torch.arange(width).expand_as(probabilities)
    orders = {
        "by id": ids * _BINS // width,
        f"by id modulo {_BINS}": ids % _BINS,
        "by probability": (2 * (probabilities.amax(1, keepdim=True) / probabilities).log())
        .clamp_(max=_BINS - 1)
        .long(),
    }
    for order, bins in orders.items():
        masses = torch.zeros(len(bins), _BINS, dtype=torch.float64).scatter_add_(1, bins, probabilities)
        own = bins[kinds, tokens]
        for name, is_member in groups.items():
            cells, counts = (kinds * _BINS + own)[is_member].unique(return_counts=True)
            mass, end = masses.flatten()[cells], masses.cumsum(1).flatten()[cells]
            # A draw is spread evenly over its bin. That is the mean of a random place there, and varies less.
            below = counts.double() @ ((_EDGES - (end - mass)[:, None]) / mass.clamp(min=1e-300)[:, None]).clamp_(0, 1)
            seen, shares = torch.cat([below, below.diff()]), torch.cat([_EDGES, _EDGES.diff()])
            trials, slack = counts.sum().double(), 2 * (counts * slacks[cells // _BINS]).sum()
            if (worst := unlikely(seen, trials, trials * shares, slack)) is not None:
                low, high = (0.0, _EDGES[worst]) if worst < len(_EDGES) else _EDGES[worst - len(_EDGES) :][:2]
                return (
                    f"with the tokens in order {order}, {seen[worst]:.0f} of {trials:.0f} {name} lie from {low:.6g} "
                    f"to {high:.6g} of the mass, where {trials * shares[worst]:.4g} are expected"
                )
    return _too_few_tokens(probabilities, kinds, tokens, slacks)


def _too_few_tokens(probabilities: Tensor, kinds: Tensor, tokens: Tensor, slacks: Tensor) -> str | None:
    """Coarse sums or random numbers leave most tokens no chance, and every bin its share. By McDiarmid's inequality."""
    draws, seen = torch.bincount(kinds), len((kinds * probabilities.shape[1] + tokens).unique())
    expected = float(-(draws[:, None] * (-probabilities).log1p()).expm1().sum())
    if seen < expected - float((draws * slacks).sum()) - math.sqrt(len(tokens) * _LIMIT / 2):
        return f"{len(tokens)} draws gave {seen} different tokens, where {expected:.0f} are expected"
    return None
