"""Tests on counts of draws, each of which fails a right kernel by chance less often than FALSE_ALARM.

For n independent draws, a share s where the mean probability is q has a chance below exp(-n * KL(s, q)) (Hoeffding,
1963, theorem 1).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kernproof._harness.contracts import measured
from kernproof.conformance.specs.logits_softmax import softmax
from kernproof.conformance.specs.roundings import F32

FALSE_ALARM = 1e-10

_BINS = 32


class Odds(NamedTuple):
    """Of the rows of a batch that draw at random, which may share a few distinct distributions."""

    distances: Tensor
    """[distinct, V]: of each logit from the best, after the temperature."""
    probabilities: Tensor
    slack: Tensor
    """[distinct, 1]: how far float32 may move the probability of any set of tokens."""
    kinds: Tensor
    """Which of them each row has."""

    @classmethod
    def of(cls, x: Tensor, kinds: Tensor) -> "Odds":
        true = softmax(x)
        return cls(true.top - x, true.probabilities, (2 * true.error + 4 * F32).clamp(max=1), kinds)

    @property
    def flips(self) -> Tensor:
        """The chance that rounding alone gives a row another token from the same random numbers."""
        return (2 * self.probabilities.minimum(self.slack).sum(1)).clamp(max=1)[self.kinds]

    @property
    def coincidences(self) -> Tensor:
        """The chance that other random numbers give a row the same token."""
        return (self.probabilities.square().sum(1) + 2 * self.slack[:, 0]).clamp(max=1)[self.kinds]


def is_too_often(happened: Tensor, chances: Tensor) -> bool:
    share, chance = happened.double().mean(), chances.mean()
    return bool(share > chance and len(happened) * _divergence(share, chance) > -math.log(FALSE_ALARM))


def misfit(odds: Odds, tokens: Tensor) -> str | None:
    """Sorts tokens [calls, rows] into bins in four ways, and tests the share in each bin, and up to it."""
    draws, (distinct, width) = tokens.numel(), odds.probabilities.shape
    ids = torch.arange(width)[None]
    binnings = {
        f"token id modulo {_BINS}": ids % _BINS,
        f"{_BINS}nd of the vocabulary": ids * _BINS // width,
        "distance from the best logit, in halves,": (2 * odds.distances).ceil_().clamp_(max=_BINS - 1).long(),
        "distance from the best logit, in twos,": (odds.distances / 2).ceil_().clamp_(max=_BINS - 1).long(),
    }
    weights = torch.bincount(odds.kinds, minlength=distinct).double()[:, None] / len(odds.kinds)
    slack, probabilities = (odds.slack * weights).sum(), (odds.probabilities * weights).flatten()
    limit = math.log(2 * 2 * len(binnings) * _BINS / FALSE_ALARM) / draws  # both sides of all these tests
    for name, bins in binnings.items():
        bins = bins.expand(distinct, width)
        each = torch.bincount(bins.flatten(), probabilities, _BINS)
        seen = torch.bincount(bins[odds.kinds, tokens].flatten(), minlength=_BINS).double()
        expected, share = torch.cat([each, each.cumsum(0)]), torch.cat([seen, seen.cumsum(0)]) / draws
        divergence = _divergence(share, share.clamp(expected - slack, expected + slack))
        if divergence.max() > limit:
            worst = int(divergence.argmax())
            where = f"{name} is {'at most ' * (worst >= _BINS)}{worst % _BINS}"
            return f"the {where} in {share[worst]:.4g} of {draws} draws, where {expected[worst]:.4g} is expected"
    if distinct == 1 and (complaint := _too_few_tokens(odds, tokens)):
        return complaint
    if distinct == 1 and 1 < width <= _BINS:  # each token has a bin. Two standard deviations make it nearly certain
        measured.note("1/bias", 1 / (math.sqrt(limit / 2) + float(slack) + 1 / math.sqrt(draws)))
    return None


def _too_few_tokens(odds: Odds, tokens: Tensor) -> str | None:
    """Coarse sums or random numbers leave most tokens no chance, and every bin its share.

    One draw changes the number of different tokens by at most one, so McDiarmid's inequality bounds it.
    """
    draws, seen = tokens.numel(), len(tokens.unique())
    expected = float(-(draws * (-odds.probabilities).log1p()).expm1().sum())
    if seen < expected - draws * float(odds.slack) - math.sqrt(draws * -math.log(FALSE_ALARM) / 2):
        return f"{draws} draws gave {seen} different tokens, where {expected:.0f} are expected"
    return None


def _divergence(share: Tensor, chance: Tensor) -> Tensor:
    q = chance.clamp(1e-300, 1 - 2.0**-53)
    return torch.xlogy(share, share / q) + torch.xlogy(1 - share, (1 - share) / (1 - q))
