"""The list of cases for one kernel under one profile."""

from collections import Counter
from dataclasses import dataclass, field

from kernproof._harness import generate
from kernproof._harness.checkpoint import Checkpoint
from kernproof._harness.profiles import Effort, effort_of
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import Spec
from kernproof._harness.support import Narrower, Support


@dataclass
class CaseList:
    recipes: list[Recipe] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    """The cases that the kernel's declared support changed or removed, by reason."""
    capped: Counter[str] = field(default_factory=Counter)
    """The cases that the profile removed or made smaller, by reason."""


def list_cases(spec: Spec, support: Support, profile: str, seed: int, weights: Checkpoint | None = None) -> CaseList:
    """Smallest first, so that a plain fault is found in a plain case."""
    effort, narrower, cases = effort_of(profile, support.how), Narrower(spec, support), CaseList()
    caps = {name: size.interpreted for name, size in spec.sizes.items() if size.interpreted and support.how != "native"}

    def add(recipe: Recipe) -> None:
        fitted, reasons = narrower.fit(recipe)
        cases.left_out.update(reasons)
        if fitted is not None:
            cases.recipes.append(fitted)

    drawn = [(recipe, None) for recipe in generate.drawn(spec, effort.drawn, seed)]
    for recipe, about in generate.swept(spec, effort.swept, seed) + drawn:
        smaller = _within(
            spec, recipe.but(**{name: min(recipe[name], cap) for name, cap in caps.items()}), about, effort
        )
        if about and smaller[about] < recipe[about]:
            cases.capped["the largest sizes"] += 1
        add(smaller)
    for recipe in map(spec.parse, spec.fixed):
        if spec.work(recipe) > effort.most_work or any(recipe[name] > cap for name, cap in caps.items()):
            cases.capped["fixed cases at model sizes"] += 1
        else:
            add(recipe)
    # Empty tensors wait until the ordinary small cases have passed.
    cases.recipes.sort(
        key=lambda each: (
            spec.work(each) + 4096 * any(each[name] == 0 < size.default for name, size in spec.sizes.items())
        )
    )

    if weights and spec.from_weights(1, 1, "f32") is not None:
        slabs = list(weights.slabs(effort.weight_work, min(caps.values(), default=None)))
        kept = slabs[:: -(-len(slabs) // (effort.weight_slabs or len(slabs)))]
        if len(kept) < len(slabs):
            cases.capped[f"slabs of the checkpoint (of {len(slabs)})"] += len(slabs) - len(kept)
        for slab in kept:
            settings = spec.from_weights(slab.rows, slab.columns, slab.dtype)
            add(spec.parse(settings or "").but(tensor=slab.tensor, row=slab.row))
    cases.recipes = list(dict.fromkeys(cases.recipes))
    return cases


def _within(spec: Spec, recipe: Recipe, about: str | None, effort: Effort) -> Recipe:
    """Halve the largest size until the case is cheap enough, sparing the one that it is about as long as possible."""
    others = [name for name in spec.sizes if name != about]
    for names, floor, cap in (
        (others, 3, effort.usual_work),
        (others, 1, effort.most_work),
        (list(spec.sizes), 1, effort.most_work),
    ):
        while spec.work(spec.settle(recipe)) > cap:
            reducible = [name for name in names if recipe[name] > max(floor, spec.sizes[name].least)]
            if not reducible:
                break
            name = max(reducible, key=lambda each: recipe[each] / spec.sizes[each].usual)
            recipe = recipe.but(**{name: max((recipe[name] + 1) // 2, spec.sizes[name].least)})
    return recipe
