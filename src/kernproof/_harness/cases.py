"""The list of cases for one kernel under one profile."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache

from kernproof._harness import generate
from kernproof._harness.checkpoint import Checkpoint
from kernproof._harness.fields import Choice
from kernproof._harness.profiles import Effort, effort_of
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import Spec
from kernproof._harness.support import Narrower, Support

_FIRST_BATCH = 48
_ROOM = 16
_SWEPT_PER_LONG_CASE = 50


@dataclass
class CaseList:
    recipes: list[Recipe] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    """The cases that the kernel's declared support changed or removed, by reason."""
    capped: Counter[str] = field(default_factory=Counter)
    """The cases that the profile removed or made smaller, by reason."""


@lru_cache(maxsize=16)  # most kernels of one op declare the same
def list_cases(spec: Spec, support: Support, profile: str, seed: int, weights: Checkpoint | None = None) -> CaseList:
    effort, narrower, cases = effort_of(profile, support.how), Narrower(spec, support), CaseList()
    is_interpreted = support.how == "interpreted"
    caps = _caps(spec, is_interpreted)

    def add(recipes: Iterable[Recipe]) -> None:
        """Smallest first, so that a plain fault is found in a plain case. Empty tensors wait a little."""
        fits = [narrower.fit(recipe) for recipe in recipes]
        cases.left_out.update(reason for _, reasons in fits for reason in reasons)
        fitted = [recipe for recipe, _ in fits if recipe is not None]
        cases.recipes += sorted(fitted, key=lambda each: spec.work(each) + 4096 * bool(spec.empty_sizes(each)))

    generated, made_smaller = _generated(spec, effort, seed, is_interpreted)
    fixed = [
        recipe
        for recipe in map(spec.parse, spec.fixed)
        if spec.work(recipe) <= effort.most_work and all(recipe[name] <= cap for name, cap in caps.items())
    ]
    # The first batch has each size's extremes, so most faults show early however large a case they need.
    add(generated[:_FIRST_BATCH])
    add([*generated[_FIRST_BATCH:], *fixed])
    cases.capped += Counter(
        {"the largest sizes": made_smaller, "fixed cases at model sizes": len(spec.fixed) - len(fixed)}
    )

    if weights and spec.from_weights(1, 1, "f32") is not None:
        slabs = list(weights.slabs(effort.weight_work, min(caps.values(), default=None)))
        kept = slabs[:: -(-len(slabs) // (effort.weight_slabs or len(slabs)))]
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


@cache
def _generated(spec: Spec, effort: Effort, seed: int, is_interpreted: bool) -> tuple[list[Recipe], int]:
    """The recipes, and how many of them did not reach the size that they are about."""
    drawn = [(recipe, None) for recipe in generate.drawn(spec, effort.drawn, seed)]
    wanted = generate.swept(spec, effort.swept, seed) + drawn
    if is_interpreted:
        recipes = list(_interpretable(spec, wanted, effort))
    else:
        recipes = [within(spec, recipe, about, effort) for recipe, about in wanted]
    pairs = zip(recipes, wanted, strict=True)
    return recipes, sum(about is not None and recipe[about] < original[about] for recipe, (original, about) in pairs)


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
    """Make the case cheap enough, sparing the size that it is about for as long as possible."""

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
    return halved(halved(recipe, others, 1, roomy), list(spec.sizes), 1, effort.most_work)
