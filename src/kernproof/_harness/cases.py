"""The list of cases for one kernel under one profile."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import islice, product

from kernproof._harness import generate
from kernproof._harness.checkpoint import Checkpoint
from kernproof._harness.draw import Draw
from kernproof._harness.fields import Choice, Value
from kernproof._harness.generate import Chooser, made_cheap
from kernproof._harness.profiles import Effort, effort_of
from kernproof._harness.recipe import Recipe
from kernproof._harness.served import WORKLOADS, deployments
from kernproof._harness.spec import Spec
from kernproof._harness.support import Narrower, Support

_FIRST_BATCH = 48
_ROOM = 16
_SWEPT_PER_LONG_CASE = 50
_SWEPT_PER_CHANGED_WEIGHT = 50


@dataclass
class CaseList:
    recipes: list[Recipe] = field(default_factory=list)
    """Those that always run."""
    large: list[Recipe] = field(default_factory=list)
    """Those that come first under the time budget."""
    long: list[Recipe] = field(default_factory=list)
    """Thin ones, with one size at an edge that makes them large."""
    left_out: Counter[str] = field(default_factory=Counter)
    """The cases that the kernel's declared support changed or removed, by reason."""
    capped: Counter[str] = field(default_factory=Counter)
    """The cases that the profile removed, by reason."""


@cache
def served_cases(spec: Spec) -> list[Mapping[str, Value]]:
    """The settings of the distinct calls that the served models make of an op."""
    pairs = product(deployments(), WORKLOADS)
    distinct = dict.fromkeys(tuple(each.items()) for pair in pairs for each in spec.served(*pair))
    allowed = {name: range(size.least, size.largest + 1) for name, size in spec.sizes.items()}
    return [dict(each) for each in distinct if all(value in allowed.get(name, [value]) for name, value in each)]


@lru_cache(maxsize=16)  # most kernels of one op declare the same
def list_cases(spec: Spec, support: Support, profile: str, seed: int, weights: Checkpoint | None = None) -> CaseList:
    effort, narrower, cases = effort_of(profile, support.how), Narrower(spec, support), CaseList()
    is_interpreted = support.how == "interpreted"
    caps, chooser = _caps(spec, is_interpreted), Chooser(narrower, Draw(seed))

    def fitted(recipes: Iterable[Recipe]) -> list[Recipe]:
        fits = [narrower.fit(recipe) for recipe in recipes]
        cases.left_out.update(reason for _, reasons in fits for reason in reasons)
        return [recipe for recipe, _ in fits if recipe is not None]

    def add(recipes: Iterable[Recipe]) -> None:
        """Smallest first, so that a plain fault is found in a plain case. Empty tensors wait a little."""
        cases.recipes += sorted(fitted(recipes), key=lambda each: spec.work(each) + 4096 * bool(spec.empty_sizes(each)))

    def is_small(recipe: Recipe, most_work: int = effort.small_work) -> bool:
        return spec.work(recipe) <= most_work and all(recipe[name] <= cap for name, cap in caps.items())

    small, long = _swept(spec, effort, seed, is_interpreted)
    fixed = list(map(spec.parse, spec.fixed))
    served = chooser.draw.shuffled(served_cases(spec))
    cheap = (each for each in served if is_small(spec.plain.but(**each), 16 * effort.usual_work))
    # The first batch has each size's extremes, so most faults show early however large a case they need.
    add(small[:_FIRST_BATCH])
    add([*small[_FIRST_BATCH:], *filter(is_small, fixed)])
    add(each for each in map(chooser.completed, islice(cheap, effort.served)) if each and is_small(each))

    timed = [_under_other_values(chooser, spec.parse(line)) for line in spec.benchmarks.values()]
    if "weights" in getattr(spec.all_fields["then"], "values", ()):
        add(
            each.but(then="weights")
            for each in _with_most_options(spec, small)[: effort.swept // _SWEPT_PER_CHANGED_WEIGHT]
        )
        timed += [each.but(then="weights") for each in sorted(timed, key=spec.cost)[:1]]
    others = [each for each in fixed if not is_small(each)]
    cases.long = [made_cheap(spec, each) for each in fitted(long) if spec.work(each) <= effort.most_work]
    large = fitted([*timed, *others, *map(spec.parse, spec.large)])
    cases.large = sorted((made_cheap(spec, each) for each in dict.fromkeys(large)), key=spec.cost)

    if weights and spec.from_weights(1, 1, "f32") is not None:
        slabs = list(weights.slabs(effort.weight_work, min(caps.values(), default=None)))
        kept = slabs[:: math.ceil(len(slabs) / (effort.weight_slabs or len(slabs)))]
        cases.capped += Counter({"slabs of the checkpoint": len(slabs) - len(kept)})
        add(
            spec.parse(spec.from_weights(slab.rows, slab.columns, slab.dtype) or "").but(
                tensor=slab.tensor, row=slab.row
            )
            for slab in kept
        )
    cases.recipes = list(dict.fromkeys(cases.recipes))
    return cases


def _caps(spec: Spec, is_interpreted: bool) -> dict[str, int]:
    return {name: size.interpreted for name, size in spec.sizes.items() if size.interpreted and is_interpreted}


def _with_most_options(spec: Spec, recipes: Iterable[Recipe]) -> list[Recipe]:
    """Of those that have a follow-up and several rows in each tensor. A bias or a zero point is a weight too."""
    options = {name: field for name, field in spec.fields.items() if field.option}
    sizes = [name for name in spec.sizes if name not in options]
    fitting = [each for each in recipes if each.then != "nothing" and all(each[name] > 1 for name in sizes)]
    return sorted(fitting, key=lambda each: sum(each[name] == field.default for name, field in options.items()))


def _under_other_values(chooser: Chooser, recipe: Recipe) -> Recipe:
    """A kernel may skip work at just the shape that is timed, where the benchmark's own values hide that."""
    values = chooser.spec.fields.get("values")
    others = [each for each in values.telling if each != recipe.values] if isinstance(values, Choice) else []
    return recipe.but(seed=chooser.seed(), values=others[0]) if others else recipe.but(seed=chooser.seed())


@cache
def _swept(spec: Spec, effort: Effort, seed: int, is_interpreted: bool) -> tuple[list[Recipe], list[Recipe]]:
    """The small cases, and those in which the size that they are about makes them large. Its largest comes first."""
    wanted = generate.swept(spec, effort.swept, seed)
    thin = [(spec.settle(within(spec, recipe, about, effort)), about) for recipe, about in wanted]
    made = list(_interpretable(spec, wanted, effort)) if is_interpreted else [recipe for recipe, _ in thin]
    size_of = spec.work if is_interpreted else spec.cost  # a Triton kernel has no loops in Python
    made = [each.but(then="nothing") if size_of(spec.settle(each)) > 8 * effort.usual_work else each for each in made]
    small = [each for each in made if size_of(spec.settle(each)) <= effort.small_work]
    long = [
        (recipe.but(then="nothing") if is_interpreted else recipe, recipe[about] / spec.sizes[about].largest)
        for (recipe, about), instead in zip(thin, made, strict=True)
        if about and (instead[about] < recipe[about] or size_of(spec.settle(instead)) > effort.small_work)
    ]
    return small, [recipe for recipe, _ in sorted(long, key=lambda each: -each[1])]


def _interpretable(spec: Spec, wanted: list[tuple[Recipe, str | None]], effort: Effort) -> Iterator[Recipe]:
    """A long case takes the interpreter seconds, so each size gets only a few, of which its largest comes first."""
    caps, allowance = _caps(spec, is_interpreted=True), max(effort.swept // _SWEPT_PER_LONG_CASE, 1)
    long_cases: Counter[str | None] = Counter()
    for recipe, about in wanted:
        capped = recipe.but(**{name: min(recipe[name], cap) for name, cap in caps.items()})
        capped = within(spec, capped, about, effort)
        is_long = spec.work(capped) > 2 * effort.usual_work or any(
            capped[name] > cap // 2 + 1 for name, cap in caps.items()
        )
        long_cases[about] += is_long
        if is_long and long_cases[about] > allowance:
            folded = {name: recipe[name] % (cap // 2) + 1 for name, cap in caps.items() if recipe[name] > cap // 2 > 0}
            capped = within(
                spec,
                recipe.but(**{name: max(size, spec.sizes[name].least) for name, size in folded.items()}),
                None,
                effort,
            )
        elif is_long:
            capped = capped.but(then="nothing")
        yield capped.but(then="nothing") if capped.then == "threads" else capped  # it has only one


def within(spec: Spec, recipe: Recipe, about: str | None, effort: Effort) -> Recipe:
    """Makes the case thin. The size that it is about stays as it is."""

    def work(of: Recipe) -> int:
        return spec.work(spec.settle(of))

    def halved(recipe: Recipe, names: Iterable[str], floor: int, cap: int) -> Recipe:
        while work(recipe) > cap:
            reducible = [name for name in names if recipe[name] > max(floor, spec.sizes[name].least)]
            if not reducible:
                break
            name = max(reducible, key=lambda each: recipe[each] / spec.sizes[each].usual)
            recipe = recipe.but(**{name: max((recipe[name] + 1) // 2, spec.sizes[name].least)})
        return recipe

    others, roomy = [name for name in spec.sizes if name != about], _ROOM * effort.usual_work
    recipe = halved(recipe, others, 3, effort.usual_work)
    for name, choice in spec.fields.items():
        # A group size, say, that rounds another size up.
        if isinstance(choice, Choice) and work(recipe) > max(roomy, 2 * work(recipe.but(**{name: choice.default}))):
            recipe = recipe.but(**{name: choice.default})
    return halved(recipe, others, 1, roomy)
