"""Cases on both sides of each threshold at which a Triton launcher changes what it launches."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from kernproof._harness.coverage import Plan
from kernproof._harness.draw import Draw
from kernproof._harness.generate import Chooser, made_cheap
from kernproof._harness.recipe import Recipe
from kernproof._harness.runner import Runner

Launches = dict[str, Any]
"""What a call launches: each kernel's constants and the axes of its grid, by name."""

_DRY_WORK = 2**22
_BETWEEN_POWERS = tuple(eighths << shift for shift in range(7) for eighths in range(9, 16))
"""From 9 to 960. A table of tuned configs may hold one for a range with the same config on both sides."""


def thresholds(runner: Runner, plan: Plan) -> Iterator[Recipe]:
    """Runs a Triton launcher without its kernels along each size. Yields the ends of each distinct specialisation."""
    spec, seen = plan.spec, set()
    for index, base in enumerate(_bases(plan)):
        found: list[Recipe] = []
        for name in spec.sizes:
            for launches, ends in _Walk(runner, plan, base, name).ends(() if index else _BETWEEN_POWERS).items():
                is_ragged = base.seed % 2
                found += [] if (name, launches, is_ragged) in seen else ends
                seen.add((name, launches, is_ragged))
        yield from sorted(dict.fromkeys(found), key=spec.work)


def _bases(plan: Plan) -> Iterator[Recipe]:
    """Ragged and round sizes, small and then as large as a layer with few tokens. Ragged ones get an odd seed."""
    spec, chooser = plan.spec, Chooser(plan.narrower, Draw(plan.seed))
    names = [name for name, size in spec.sizes.items() if not size.option]
    for work, is_ragged in ((0, True), (_DRY_WORK // 4, False), (0, False), (_DRY_WORK // 4, True), (0, True)):
        sizes = {name: 2 ** (max(spec.sizes[name].usual, 2).bit_length() - 1) for name in names}
        for name in names[1:] * 16:
            larger = sizes | {name: min(2 * sizes[name], spec.sizes[name].largest)}
            sizes = larger if spec.work(spec.settle(spec.plain.but(**larger))) <= work else sizes
        sizes = {name: max(min(size + is_ragged, spec.sizes[name].largest), 1) for name, size in sizes.items()}
        seed = chooser.seed() // 2 * 2 + is_ragged
        if base := chooser.completed({**sizes, "then": "nothing", "seed": seed}, keeps_sizes=False):
            yield base.but(**dict.fromkeys(spec.layouts, "contiguous"), distinct="all")


class _Walk:
    def __init__(self, runner: Runner, plan: Plan, base: Recipe, name: str) -> None:
        self.runner, self.plan, self.base, self.name = runner, plan, base, name
        self.found: dict[int, tuple[Recipe, Launches]] = {}
        self.mirrored: set[str] = set()

    def ends(self, further: tuple[int, ...]) -> dict[tuple[Any, ...], list[Recipe]]:
        size = self.plan.spec.sizes[self.name]
        for step in (2**power + extra for power in range(size.largest.bit_length()) for extra in (0, 1)):
            if size.least <= step <= size.largest and self._visit(step) is None:
                break
        # A constant that is the size itself would make every size a specialisation.
        values = defaultdict(set)
        for name, value in (pair for _, launches in self.found.values() for pair in launches.items()):
            values[name].add(value)
        self.mirrored = {name for name, each in values.items() if len(each) > max(0.7 * len(self.found), 3)}
        for step in [each for each in further if size.least <= each < max(self.found, default=0)]:
            self._visit(step)
        for below, above in pairwise(sorted(self.found)):
            if self._kind(above) not in map(self._kind, (each for each in list(self.found) if each <= below)):
                self._bisect(below, above)
        kinds = defaultdict(list)
        for each in sorted(self.found):
            kinds[self._kind(each)].append(self.found[each][0])
        return {kind: [recipes[0], recipes[-1]] for kind, recipes in kinds.items() if len(kinds) > 1}

    def _kind(self, size: int) -> tuple[Any, ...]:
        return tuple(pair for pair in self.found[size][1].items() if pair[0] not in self.mirrored)

    def _bisect(self, below: int, above: int) -> None:
        while (middle := self._visit((below + above) // 2)) is not None and below < middle < above:
            below, above = (below, middle) if self._kind(middle) == self._kind(above) else (middle, above)

    def _visit(self, size: int) -> int | None:
        """The size that the kernel's support makes of it, or None if that case is too large."""
        spec = self.plan.spec
        recipe, _ = self.plan.narrower.fit(self.base.but(**{self.name: size}))
        if recipe is None or spec.work(recipe) > 4 * _DRY_WORK:
            return None
        if recipe[self.name] not in self.found:
            recipe = made_cheap(spec, recipe)
            self.found[recipe[self.name]] = recipe, self.runner.launches(recipe)
        return int(recipe[self.name])
