"""A sweep over every edge size and every choice, and the choices of a case whose sizes are given."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from kernproof._harness.draw import Draw
from kernproof._harness.fields import Choice, Size, Value
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import Spec
from kernproof._harness.support import Narrower

Item = TypeVar("Item")
MAX_SEED = 9999
_SPREAD_FROM = 2**18
_TELLING_LAYOUTS = ("spaced", "spaced", "sliced", "permuted", "fenced", "unaligned")


def swept(spec: Spec, count: int, seed: int) -> list[tuple[Recipe, str | None]]:
    """Recipes, each with the size that it is about. Every edge and choice comes once before any comes twice."""
    draw = Draw(seed)
    choices = {
        name: _cycle(draw, _weighted(field)) for name, field in spec.all_fields.items() if isinstance(field, Choice)
    }
    edges = [(name, edge) for name, size in spec.sizes.items() for edge in size.edges]
    extremes = [(name, end) for name, size in spec.sizes.items() for end in (size.least, size.largest)]
    planned = itertools.chain(extremes, _cycle(draw, edges))
    recipes = []
    for index in range(count):
        settings: dict[str, Value] = {"seed": draw.integer(0, MAX_SEED)}
        settings |= {name: next(choices[name]) for name in choices if name not in spec.layouts}
        # One odd layout at a time finds what a kernel's other checks would hide; all at once finds the rest.
        odd = draw.pick([(), (draw.pick(list(spec.layouts)),), tuple(spec.layouts)])
        settings |= {name: next(choices[name]) for name in odd}
        about = None
        if index % 8 == 7:
            settings |= {name: draw.pick(size.edges) for name, size in spec.sizes.items()}
        else:
            settings |= {name: _usual(draw, size) for name, size in spec.sizes.items()}
            if index % 8 != 3:
                about, settings[about] = next(planned)
        recipes.append((spec.plain.but(**settings), about))
    return recipes


class Chooser:
    """Gives large cases the telling values of each choice in turn."""

    def __init__(self, narrower: Narrower, draw: Draw) -> None:
        self.narrower, self.spec, self.draw = narrower, narrower.spec, draw
        self._turns: dict[str, Iterator[Value]] = {}
        for name, allowed in narrower.choices.items():
            if allowed and isinstance(field := self.spec.all_fields[name], Choice):
                self._turns[name] = _cycle(draw, [each for each in field.telling if each in allowed] or allowed)

    def value(self, name: str) -> Value:
        return next(self._turns[name])

    def seed(self) -> int:
        return self.draw.integer(0, MAX_SEED)

    def completed(self, settings: Mapping[str, Value], keeps_sizes: bool = True) -> Recipe | None:
        """With `settings`, and those other choices that leave them alone. None if the kernel supports no such case."""
        kept = [name for name in settings if keeps_sizes or name not in self.spec.sizes]
        fitted, _ = self.narrower.fit(self.spec.plain.but(seed=self.seed()).but(**settings))
        for name in (each for each in self._turns if each not in settings):
            trial = fitted and self.narrower.fit(fitted.but(**{name: self.value(name)}))[0]
            if fitted and trial and all(trial[each] == fitted[each] for each in kept):
                fitted = trial
        return fitted and self.placed(fitted)

    def placed(self, recipe: Recipe) -> Recipe:
        """Fast paths want contiguous tensors, so only one case in four has another."""
        recipe = made_cheap(self.spec, recipe)
        if self.draw.integer(0, 3):
            return recipe
        odd = recipe.but(**{self.draw.pick(list(self.spec.layouts)): self.draw.pick(_TELLING_LAYOUTS)})
        return odd if self.narrower.fit(odd)[0] == odd else recipe


def made_cheap(spec: Spec, recipe: Recipe) -> Recipe:
    return recipe.but(distinct="few") if spec.work(recipe) >= _SPREAD_FROM and spec.axes(recipe) else recipe


def _weighted(field: Choice) -> list[Value]:
    """An option is off in about half of the cases, so that each is also seen without the others."""
    others = len(field.drawn) - 1
    return [*field.drawn[1:], *[field.default] * (3 * others if field.rare else max(others, 1) if field.option else 1)]


def _usual(draw: Draw, size: Size) -> int:
    top = min(size.usual, size.largest)
    return max(size.least, draw.integer(1, draw.pick([top, top, min(top, 8)])))


def _cycle(draw: Draw, items: Sequence[Item]) -> Iterator[Item]:
    while True:
        yield from draw.shuffled(items)
