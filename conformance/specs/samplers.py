"""What the specs of sample and rejection_sample share."""

import math
from collections.abc import Callable, Sequence

import torch

from kernproof._harness import Axis, Case, Choice, Draw, Recipe, Spec
from kernproof._schema import Call, Result

COUNTERS = Choice("random", "seeds", "steps", "grid", "high_bits")
_MOST_CALLS = 4096


class Sampler(Spec):
    def settle(self, recipe: Recipe) -> Recipe:
        return recipe.but(calls=min(max(recipe.calls, 1), _MOST_CALLS))

    def axes(self, recipe: Recipe) -> dict[str, Axis]:
        """Equal rows would make equal draws, which say nothing more."""
        return {}

    def calls(self, recipe: Recipe) -> int:
        return recipe.calls - 1 + super().calls(recipe) + 3 * (recipe.then in ("again", "alone"))

    def accept(self, given: Call, results: Sequence[torch.Tensor], wanted: Sequence[Result]) -> Sequence[torch.Tensor]:
        return [each.long() if each.dtype == torch.int32 else each for each in results]


def tokens_of_all_calls(case: Case, call: Callable[..., Case], steps_per_call: int) -> torch.Tensor:
    """The case's own, and then those of later steps, so that no two calls share a random number."""
    steps = case.given.steps
    stride = int(steps.max() - steps.min()) + steps_per_call
    later = (call(steps=steps + stride * each).got.tokens for each in range(1, case.recipe.calls))
    return torch.stack([case.got.tokens, *later])


def draw_counters(recipe: Recipe, draw: Draw) -> tuple[torch.Tensor, torch.Tensor]:
    """No two rows have the same seed and step, so their draws must be independent."""
    row, side = torch.arange(recipe.B), math.isqrt(recipe.B) + 1
    seed, step = draw.pick([0, draw.integer(0, 2**31)]), draw.pick([0, draw.integer(0, 2**17)])
    return {
        "random": (draw.bits(row.shape, torch.int64), draw.integers(0, 2**17, row.shape)),
        "seeds": (seed + row, step + 0 * row),
        "steps": (seed + 0 * row, step + row),
        "grid": (seed + row // side, step + row % side),
        "high_bits": (seed + (row << 32), step + 0 * row),
    }[recipe.counters]
