"""Decides whether a change is slower than its base, on a machine whose own speed drifts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

THRESHOLD = 1.3
ROUNDS = 3
_PAIRS = 10


class Round(NamedTuple):
    base: float
    change: float
    ratio: float


def measure(time_base: Callable[[], float], time_change: Callable[[], float]) -> Round:
    """Short turns, with each side first in every other pair, so that drift hits both alike."""
    pairs = [
        (time_base(), time_change()) if number % 2 else (time_change(), time_base())[::-1] for number in range(_PAIRS)
    ]
    base, change = zip(*pairs, strict=True)
    return Round(median(base), median(change), median(after / before for before, after in pairs))


@dataclass
class Evidence:
    """A difference counts only if every round shows it."""

    threshold: float
    rounds: list[Round] = field(default_factory=list)

    @property
    def direction(self) -> str:
        if all(each.ratio > self.threshold for each in self.rounds):
            return "slower"
        return "faster" if all(each.ratio < 1 / self.threshold for each in self.rounds) else ""

    @property
    def is_settled(self) -> bool:
        return len(self.rounds) >= ROUNDS or not self.direction
