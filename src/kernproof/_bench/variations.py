"""Other forms of a benchmark case, on which a kernel that was tuned for one form may fall behind."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from kernproof._harness.fields import FloatType
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import Spec
from kernproof._schema.registry import unknown

_ROW_COUNTS = ("M", "T", "B", "N")


def _in_dtype(dtype: str, spec: Spec, recipe: Recipe) -> Recipe:
    field = spec.fields.get("dtype")
    return recipe.but(dtype=dtype) if isinstance(field, FloatType) and dtype in field.values else recipe


def _sliced(spec: Spec, recipe: Recipe) -> Recipe:
    return recipe.but(**{f"{spec.op.required[0]}.layout": "sliced"})


def _with_rows(change: Callable[[int], int], spec: Spec, recipe: Recipe) -> Recipe:
    rows = next((name for name in spec.sizes if name in _ROW_COUNTS), None) or next(iter(spec.sizes))
    return recipe.but(**{rows: change(recipe[rows])})


VARIATIONS: dict[str, Callable[[Spec, Recipe], Recipe]] = {
    "plain": lambda spec, recipe: recipe,
    **{dtype: partial(_in_dtype, dtype) for dtype in ("bf16", "f16", "f32")},
    "sliced": _sliced,
    "one-row": partial(_with_rows, lambda rows: 1),
    "10x": partial(_with_rows, lambda rows: 10 * rows),
}


def varied(spec: Spec, cases: Mapping[str, Recipe], kinds: Sequence[str]) -> dict[str, Recipe]:
    """Each case in each form, as NAME/KIND. A form that changes nothing, or repeats another, is left out."""
    for kind in kinds:
        if kind not in VARIATIONS:
            raise unknown("variation", kind, VARIATIONS)
    names: dict[Recipe, str] = {}
    for name, recipe in cases.items():
        for kind in kinds:
            changed = spec.parse(spec.line(VARIATIONS[kind](spec, recipe)).partition(":")[2])
            if kind == "plain" or changed not in cases.values():
                names.setdefault(changed, name if kind == "plain" else f"{name}/{kind}")
    return {name: recipe for recipe, name in names.items()}
