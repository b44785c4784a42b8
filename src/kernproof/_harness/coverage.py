"""Planned coverage: cases in which every two size bands meet, and each band meets each value of each option."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

from kernproof._harness.draw import Draw
from kernproof._harness.fields import Value
from kernproof._harness.generate import Chooser
from kernproof._harness.recipe import Recipe
from kernproof._harness.support import Narrower

GRID_LIMIT = 65535
"""Of a GPU grid's second and third axes, and of a 16-bit index."""
FLOAT32_LIMIT = 2**24 + 2**20
"""An index that passes through a float32 is wrong well before this."""

_LEAST_ROOM = 2**17
_TRIES = 3

Trait = tuple[str, Value | range]
"""A size with one of its bands, or a choice with one of its values."""
Pair = tuple[Trait, Trait]


class Goal(NamedTuple):
    pair: Pair
    cheapest: Recipe
    """About the least that has the pair."""


class Plan:
    """It knows only the pairs that the kernel's declared support allows."""

    def __init__(self, narrower: Narrower, seed: int) -> None:
        self.narrower, self.spec, self.seed = narrower, narrower.spec, seed
        self._sizes, self.choices = self.spec.sizes.items(), narrower.choices

    @cached_property
    def goals(self) -> list[Goal]:
        draw, bands = Draw(self.seed), [(name, band) for name, size in self._sizes for band in size.bands]
        values: list[Trait] = [(name, each) for name, allowed in self.choices.items() for each in allowed[1:]]
        homes = {trait: home for trait in (*bands, *values) if (home := self._home(trait, draw)) is not None}
        pairs = [
            *((one, other) for one, other in combinations(bands, 2) if one[0] != other[0]),
            *product(bands, values),
        ]
        goals = []
        for one, other in (pair for pair in pairs if pair[0] in homes and pair[1] in homes):
            settings = homes[one] | homes[other] | self._settings((one, other), draw)
            if recipe := self._having((one, other), self.spec.smallest.but(**settings)):
                goals.append(Goal((one, other), recipe))
        return goals

    def covering(self, goals: list[Goal], turn: int) -> Iterator[Recipe]:
        """Each case is made for one pair, and takes as many of the others along as it has room for."""
        draw = Draw(self.seed + (turn << 32) + len(goals))
        chooser, wanted = Chooser(self.narrower, draw), defaultdict[Trait, set[Trait]](set)
        for (one, other), _ in goals:
            wanted[one].add(other)
            wanted[other].add(one)
        for pair, recipe in sorted(draw.shuffled(goals), key=self._urgency):
            if pair[1] in wanted[pair[0]]:
                recipe = self._filled(pair, recipe, wanted, chooser)
                for one, other in combinations(self.traits(recipe), 2):
                    wanted[one].discard(other)
                    wanted[other].discard(one)
                yield recipe

    def past(self, limit: int) -> Iterator[Recipe]:
        """Two or three sizes that are each within a limit, while their product is not."""
        chooser = Chooser(self.narrower, Draw(self.seed))
        largest = {name: min(size.largest, limit // 2) for name, size in self._sizes if not size.option}
        few: dict[str, Value] = {name: max(self.spec.smallest[name], min(largest[name], 2)) for name in largest}
        for names in (*combinations(largest, 2), *combinations(largest, 3)):
            if math.prod(largest[name] for name in names) <= limit:
                continue
            found = []
            for _ in range(_TRIES):
                sizes, left = {}, limit + 1 + chooser.draw.integer(0, 1000)
                for done, name in enumerate(sorted(names, key=largest.__getitem__)):
                    sizes[name] = min(math.ceil(left ** (1 / (len(names) - done))), largest[name])
                    left = math.ceil(left / sizes[name])
                others = dict(few)
                for name, size in sizes.items():
                    others |= self._home((name, range(size, 2 * size)), chooser.draw) or {}
                recipe = chooser.completed(others | sizes, keeps_sizes=False)
                if recipe and math.prod(recipe[name] for name in names) > limit:
                    found.append(recipe)
            yield from sorted(found, key=self.spec.work)[:2]

    def left_out(self, ran: Iterable[Recipe]) -> dict[str, list[str]]:
        """For each band, what it has not met."""
        met = {pair for recipe in ran for pair in combinations(self.traits(recipe), 2)}
        missing = defaultdict(list)
        for (one, other), _ in sorted(self.goals, key=lambda goal: self.spec.work(goal.cheapest)):
            if (one, other) not in met:
                missing[_in_words(one)].append(_in_words(other))
        return dict(missing)

    def traits(self, recipe: Recipe) -> list[Trait]:
        bands = [(name, band) for name, size in self._sizes for band in size.bands if recipe[name] in band]
        return [*bands, *((name, recipe[name]) for name in self.choices)]

    def _urgency(self, goal: Goal) -> float:
        """Most faults that need two sizes need each to exceed something, so the highest bands come first."""
        bands = [(self.spec.sizes[name].bands, band) for name, band in goal.pair if isinstance(band, range)]
        return -math.prod((of_size.index(band) + 1) / len(of_size) for of_size, band in bands) * (len(bands) - 1)

    def _home(self, trait: Trait, draw: Draw) -> dict[str, Value] | None:
        """One more setting that it needs, if any: a head size needs a cache that allows it, and top-k its experts."""
        others: list[dict[str, Value]] = [
            {name: each} for name, allowed in self.choices.items() for each in allowed[1:]
        ]
        others += [{name: min(size.largest, most)} for most in (16, 2**20) for name, size in self._sizes]
        own = self._settings([trait], draw)
        return next(
            (each for each in [{}, *others] if self._having([trait], self.spec.smallest.but(**each | own))), None
        )

    def _settings(self, traits: Iterable[Trait], draw: Draw) -> dict[str, Value]:
        """Half of the sizes are round, as a fast path wants them, and the others ragged."""
        settings: dict[str, Value] = {}
        for name, value in traits:
            if isinstance(value, range):
                edges = [edge for edge in self.spec.sizes[name].edges if edge in value] or [value.start]
                round_ones = [edge for edge in edges if edge % min(16, max(edge, 1)) == 0]
                value = draw.pick(draw.pick([round_ones or edges, [each for each in edges if each % 2] or edges]))
            settings[name] = value
        return settings

    def _having(self, traits: Iterable[Trait], wanted: Recipe) -> Recipe | None:
        recipe, _ = self.narrower.fit(wanted)
        has_all = recipe and all(
            recipe[name] in of if isinstance(of, range) else recipe[name] == of for name, of in traits
        )
        return recipe if has_all else None

    def _filled(self, pair: Pair, recipe: Recipe, wanted: dict[Trait, set[Trait]], chooser: Chooser) -> Recipe:
        draw, kept = chooser.draw, list(pair)
        room = max(3 * self.spec.cost(recipe), _LEAST_ROOM)
        recipe = recipe.but(seed=chooser.seed())
        for name in draw.shuffled([each for each in (*self.spec.sizes, *self.choices) if each not in dict(pair)]):
            if name in self.choices:
                traits: list[Trait] = [(name, each) for each in self.choices[name]]
                spares: list[Trait] = [(name, chooser.value(name))]
            else:
                traits = [(name, band) for band in self.spec.sizes[name].bands]
                spares = [each for each in reversed(traits) if draw.integer(0, 1)][-4:]
            gains = {each: len(wanted[each].intersection(kept)) for each in draw.shuffled(traits)}
            best = sorted((each for each in gains if gains[each]), key=lambda each: -gains[each])[:_TRIES]
            for trait in (*best, *spares):
                trial = self._having([*kept, trait], recipe.but(**self._settings([trait], draw)))
                if trial and self.spec.cost(trial) <= room:
                    recipe = trial
                    kept.append(trait)
                    break
        return chooser.placed(recipe)


def _in_words(trait: Trait) -> str:
    name, value = trait
    if isinstance(value, range):
        return f"{name}={value.start}" + (f"..{value[-1]}" if len(value) > 1 else "")
    return f"{name}={value}"
