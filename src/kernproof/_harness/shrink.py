"""Finds the smallest recipe that still fails in the same way.

Hypothesis can shrink only what it drew itself, in the process that drew it. This starts from any recipe (swept, fixed
or from a checkpoint), survives crashes, and stays within what the kernel supports.
"""

import time
from collections.abc import Callable, Iterator

from kernproof._harness.fields import Choice
from kernproof._harness.finding import Finding
from kernproof._harness.recipe import Recipe
from kernproof._harness.support import Narrower

_SECONDS = 20.0
_SECONDS_WHEN_HANGING = 8.0
_SEEDS = 3
_LARGE = 2**18
_PLAINER = {
    **dict.fromkeys(("far", "strided", "permuted", "swapped", "singleton", "sliced"), ("spaced",)),
    "fenced": ("unaligned",),
    **dict.fromkeys(("refill", "threads", "alternate", "new_thread", "matmul"), ("again",)),
    **dict.fromkeys(("grow", "weights", "row", "options"), ("again", "refill")),
}
"""Of layouts and follow-ups. A failure is only blamed on one if it does not need less."""


class Shrinker:
    def __init__(
        self,
        narrower: Narrower,
        attempt: Callable[[Recipe], Finding | None],
        recipe: Recipe,
        finding: Finding,
        seconds: float | None = None,
    ) -> None:
        self.narrower, self.spec, self._attempt = narrower, narrower.spec, attempt
        self.recipe, self.finding = recipe, finding
        self._tried = {recipe}
        self._deadline = time.monotonic() + (
            _SECONDS_WHEN_HANGING if finding.is_slow_to_repeat else seconds or _SECONDS
        )

    def run(self) -> tuple[Recipe, Finding]:
        before = None
        self._adopt(self.recipe.but(**dict.fromkeys(self.spec.layouts, "contiguous"), then="nothing"))
        for name in sorted(self.spec.sizes, key=lambda each: -self.recipe[each]) * self._is_large:
            self._shrink_size(name)  # which makes every other try cheaper
        while before != self.recipe:
            before = self.recipe
            for candidate in self._simpler_choices():
                self._adopt(candidate, seeds=1 if self._is_large else _SEEDS)
            for name in sorted(self.spec.sizes, key=lambda each: -self.recipe[each]):
                self._shrink_size(name)
        return self.recipe, self.finding

    @property
    def ran_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    @property
    def _is_large(self) -> bool:
        return self.spec.work(self.recipe) > _LARGE

    def _simpler_choices(self) -> Iterator[Recipe]:
        choices = {name: field for name, field in self.spec.all_fields.items() if isinstance(field, Choice)}
        yield self.recipe.but(**{name: choices[name].default for name in (*self.spec.layouts, "then")})
        for name, field in choices.items():
            if (name, self.recipe[name]) == ("values", "weights"):
                yield self.recipe.but(**{name: field.default}, tensor="", row=0)
            elif self.recipe[name] != field.default and not (name == "distinct" and self._is_large):
                yield self.recipe.but(**{name: field.default})
            for plainer in _PLAINER.get(self.recipe[name], ()) if name in (*self.spec.layouts, "then") else ():
                if self.recipe[name] in _PLAINER and self.recipe[name] != plainer:
                    yield self.recipe.but(**{name: plainer})

    def _shrink_size(self, name: str) -> None:
        least = max(self.spec.sizes[name].least, 1)
        if self.recipe[name] == 0:  # an empty case is only worth showing if nothing else fails
            self._adopt(self.recipe.but(**{name: 1}))
        for size in (1, 2, 3, *(2**power + step for power in range(2, 31) for step in (0, 1))):
            if size >= self.recipe[name]:
                break
            if size >= least and self._adopt(self.recipe.but(**{name: size}), seeds=_SEEDS if size <= 3 else 1):
                return
        passing = max(2 ** (self.recipe[name] - 1).bit_length() // 2, least - 1)
        while self.recipe[name] - passing > 1:
            middle = (passing + self.recipe[name]) // 2
            if not self._adopt(self.recipe.but(**{name: middle})):
                passing = middle

    def _adopt(self, wanted: Recipe, seeds: int = 1) -> bool:
        """A smaller case has other values, so a fault that needs luck gets a few tries."""
        for step in range(seeds):
            candidate, _ = self.narrower.fit(wanted.but(seed=wanted.seed + step))
            if candidate is None or candidate in self._tried or self.ran_out_of_time:
                return False
            if candidate.but(seed=0) == self.recipe.but(seed=0) or self.spec.work(candidate) > self.spec.work(
                self.recipe
            ):
                return False
            self._tried.add(candidate)
            finding = self._attempt(candidate)
            if finding and finding.kind == self.finding.kind:
                self.recipe, self.finding = candidate, finding
                return True
        return False
