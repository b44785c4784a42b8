"""The cause of a failure. Each that is named has been confirmed by experiments on the kernel."""

import math
import time
from collections.abc import Iterator, Sequence

from kernproof._harness.fields import Choice, Value
from kernproof._harness.finding import OR_NAN, Finding
from kernproof._harness.generate import made_cheap
from kernproof._harness.layouts import LAYOUTS
from kernproof._harness.recipe import Recipe
from kernproof._harness.runner import Runner
from kernproof._harness.spec import FOLLOW_UPS, Spec
from kernproof._harness.support import Narrower
from kernproof._integers import round_up

_WIDTHS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_SECONDS = 8.0
_LEAST_ROOM = 2**17
_ENOUGH_ELEMENTS = 8
_ENOUGH_CASES = 3


def needs_of(narrower: Narrower, recipe: Recipe) -> dict[str, Value]:
    """The choices that are not the plainest, and the sizes that are zero. What shrinking has left of them matters."""
    needs: dict[str, Value] = {}
    for name, field in narrower.spec.all_fields.items():
        simplest = narrower.allowed[name][0] if name in narrower.allowed else [field.default]
        if isinstance(field, Choice) and recipe[name] != field.default and field.default in simplest:
            needs[name] = recipe[name]
    needs.pop("distinct", None)  # it only makes a case cheaper
    return needs | dict.fromkeys(narrower.spec.empty_sizes(recipe), 0)


def ordinary_sizes(spec: Spec, recipe: Recipe) -> dict[str, int]:
    """A shrunk case has so few elements that it may pass by luck."""
    sizes = ((name, size) for name, size in spec.sizes.items() if not size.option and recipe[name])
    return {name: max(recipe[name], min(size.usual, 61)) for name, size in sizes}


class Experiments:
    """Around the smallest failing case. One that there is no time or room for confirms nothing."""

    def __init__(self, runner: Runner, narrower: Narrower, recipe: Recipe, finding: Finding) -> None:
        self.runner, self.narrower, self.spec = runner, narrower, narrower.spec
        self.recipe, self.finding = recipe, finding
        self._deadline = time.monotonic() + _SECONDS
        self._room = max(4 * self.spec.work(recipe), _LEAST_ROOM)
        self._outcomes: dict[Recipe, Finding | None] = {recipe: finding}
        self._ordinary = ordinary_sizes(self.spec, recipe)

    def causes(self, first: Finding) -> list[str]:
        """`first` is how the failure looked before it was shrunk."""
        finding = self.finding
        if finding.is_slow_to_repeat or finding.kind in ("result", "float mode", "race"):
            return [*finding.causes, *self._from_needs()]
        if finding.seen.tf32 and self.runner.attempt(self.recipe, without_tf32=True) is None:
            product = f"the float32 tl.dot at {finding.seen.tf32} multiplies in tf32, as it does by default"
            return [f'{product}; this case passes with input_precision="ieee"']
        return [*self._from_symptoms(first), *self._from_fillers(), *self._from_needs(), *self._from_sizes()]

    def picture(self) -> tuple[Recipe, Finding] | None:
        """The same failure at ordinary sizes, where its error map shows a pattern."""
        larger, _ = self.narrower.fit(self.recipe.but(**self._ordinary))
        found = self._outcomes.get(larger) if larger and larger != self.recipe else None
        return (larger, found) if larger and found and found.error_map else None

    def _run(self, seeds: int = 2, /, **changes: Value) -> list[Finding | None]:
        """Empty unless the case can be made and tried with these changes."""
        trial, _ = self.narrower.fit(self.recipe.but(**changes))
        is_exact = changes.keys() >= self._ordinary.keys() or all(
            trial and trial[name] == to for name, to in changes.items()
        )
        if trial is None or not is_exact or self.spec.work(trial) > self._room:
            return []
        outcomes = []
        for each in (trial.but(seed=trial.seed + step) for step in range(seeds)):
            if each not in self._outcomes:
                if (left := self._deadline - time.monotonic()) < 0:
                    return []
                self._outcomes[each] = self.runner.attempt(made_cheap(self.spec, each), timeout=2.0, seconds=left)
            outcomes.append(self._outcomes[each])
        return outcomes if all(each is None or each.is_verdict for each in outcomes) else []

    def _passes(self, **changes: Value) -> bool:
        outcomes = self._run(**changes)
        return bool(outcomes) and not any(outcomes)

    def _fails(self, **changes: Value) -> Finding | None:
        return next(filter(None, self._run(1, **changes) or ()), None) or next(filter(None, self._run(**changes)), None)

    def _from_symptoms(self, first: Finding) -> Sequence[str]:
        """What the wrong values look like counts only if other inputs give the same look, in enough elements."""
        if self.finding.kind not in ("contract", "property"):
            return self.finding.causes
        others = [first, *self._run(4), *self._run(3, **self._ordinary)]
        alike = [each for each in others if each and each.what.split()[0] == self.finding.what.split()[0]]
        telling = [each for each in alike if each.wrong >= _ENOUGH_ELEMENTS]
        witnesses = telling or (alike if len(alike) >= _ENOUGH_CASES else [])
        looks = {tuple(each.causes) for each in witnesses}
        looks = {look for look in looks if not any(each.endswith(OR_NAN) for each in look)} or looks
        return looks.pop() if len(looks) == 1 else []

    def _from_needs(self) -> Iterator[str]:
        spec, options = self.spec, []
        for name, value in needs_of(self.narrower, self.recipe).items():
            plain: dict[str, Value] = {name: spec.all_fields[name].default}
            if name == "then":  # the kernel must not remember the experiments so far
                self.runner.worker.stop()
            has_same_values = name == "then" or name in spec.layouts
            if self.recipe.tensor or self._run(1 if has_same_values else 2, **plain) not in ([None], [None, None]):
                continue
            if name in spec.layouts:
                yield LAYOUTS.get(str(value), "mishandles {name}=None").format(name=spec.layouts[name])
            elif name == "then":
                yield FOLLOW_UPS[str(value)]
            elif name in spec.sizes:
                yield f"mishandles an empty tensor ({name}=0)"
            elif not self._fails(**self._ordinary, **plain):  # or the small case had passed by luck
                options.append(f"{name}={value}")
        if options:
            yield f"the failure needs {', '.join(options)}"

    def _from_fillers(self) -> Iterator[str]:
        runner, recipe, filled = self.runner, self.recipe, self.finding.seen.filled
        for site, has_other in filled.items() if self.spec.work(recipe) <= _LEAST_ROOM else ():
            for filler in (0.0, -math.inf, math.inf):
                if time.monotonic() < self._deadline and runner.attempt(recipe, refill=(site, filler)) is None:
                    found = "its `other`" if has_other else "its filler, which is undefined without `other`,"
                    cure = f"this case passes with other={filler:g}"
                    yield f"the masked load at {site} lets {found} reach the result; {cure}"
                    return
        bare = [site for site, has_other in filled.items() if not has_other]
        if len(bare) > 1 and runner.attempt(recipe, refill=("", 0.0)) is None:
            yield f"the masked loads at {', '.join(bare)} have no `other`, and their filler reaches the result"

    def _from_sizes(self) -> Iterator[str]:
        names = [name for name in self.spec.sizes if self.recipe[name]]
        limits = list(dict.fromkeys(filter(None, map(self._limit, names))))
        if limits:
            yield f"has a hidden limit: it fails once {' and '.join(limits)}"
        yield from filter(None, map(self._tail, names))

    def _tail(self, name: str) -> str | None:
        size = self.recipe[name]
        for width in (each for each in _WIDTHS if each <= self.spec.sizes[name].largest and size % each):
            above = round_up(size, width)
            if not all(self._passes(**{name: above + width * extra}) for extra in (0, 1, 2)):
                continue
            ragged = [above + width + width // 2, above + 3 * width + size % width]
            findings = [self._fails(**{name: each}) for each in ragged]
            if not (found := findings[0]) or not findings[1] or self._fails(**self._ordinary | {name: above}):
                return None
            is_in_tail = found.shape[-1:] == ragged[:1] and found.first_column >= above + width
            tail = f": only the last {name} % {width} columns are wrong" if is_in_tail else ""
            return f"mishandles the tail when {name} is not a multiple of {width}{tail}"
        return None

    def _limit(self, name: str) -> str | None:
        size = self.recipe[name]
        step = next((each for each in (1, *_WIDTHS) if each < size and self._run(1, **{name: size - each})), 0)
        if size <= 8 or not step or not self._passes(**{name: size - step}) or not self._fails(**{name: 2 * size}):
            return None
        below, above = self._run(4, **{name: size - step}), self._run(3, **{name: size + step})
        if not below or any(below) or not above or not all(above):  # a fault that needs luck has no sharp limit
            return None
        for other in (each for each in self.spec.sizes if each != name and self.recipe[each]):
            doubled = {other: 2 * self.recipe[other]}
            if self._fails(**doubled, **{name: size - step}):  # so the limit is not this size's alone
                half = (size - 1) // 2 // step * step
                is_product = self._passes(**doubled, **{name: half}) and self._fails(**doubled, **{name: half + step})
                both = " * ".join(each for each in self.spec.sizes if each in (name, other))
                return f"{both} reaches about {size * self.recipe[other]}" if is_product else None
        return f"{name} exceeds {size - step}"
