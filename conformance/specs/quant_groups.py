"""Cases for the ops that give a float32 scale to each group of a matrix."""

from typing import Any

import torch

from kernproof._harness import PATTERNS, TELLING_PATTERNS, Choice, Draw, FloatType, Recipe, Size
from kernproof._harness.fields import Field
from kernproof.conformance.specs.quant_values import around_zero_points, at_scale_edges, on_boundaries
from kernproof.reference.formats import Format, IntFormat
from kernproof.reference.formulas.quant.groups import Groups

SERVED_GROUPS = ("row", "row", "row", 128, 128, 64, 32)
GROUP_FIELDS: dict[str, Field] = {
    "M": Size(65537, interpreted=130, usual=12),
    "K": Size(131072, least=1, usual=300),
    "dtype": FloatType(),
    "values": Choice(*PATTERNS, "ties", "near_ties", "weights", telling=(*TELLING_PATTERNS, "ties")),
    "scale": Choice("dynamic", "tensor", "row", "group", option="scale", telling=("tensor", "row", *["dynamic"] * 4)),
    "group_size": Choice("row", 128, 32, 16, 64, 256, 1, 3, 24, 1000, option="group_size", telling=SERVED_GROUPS),
    "group_rows": Choice(1, 128, 2, 5, option="group_rows", telling=(1, 1, 1, 1, 128)),
    "per_tensor": Choice("no", "yes", option="per_tensor", telling=("no", "no", "yes")),
}
POWER_OF_TWO = Choice("no", "yes", option="power_of_two", rare=True)
ZERO_POINT = Choice("none", "static", option="zero_point")


def settle_groups(recipe: Recipe) -> Recipe:
    if recipe.group_size != "row" or recipe.group_rows != 1:
        recipe = recipe.but(per_tensor="no")
    return recipe.rounded_up(K=recipe.group_size)


def symmetric_arguments(recipe: Recipe, draw: Draw, to: Format) -> dict[str, Any]:
    options, groups, runs = _grouping(recipe)
    if recipe.power_of_two == "yes":
        options["power_of_two"] = True
    if recipe.values == "near_ties" and recipe.power_of_two == "yes":
        x = at_scale_edges(draw, runs, recipe.torch_dtype(), to)
    elif recipe.values in ("ties", "near_ties"):
        x = on_boundaries(draw, runs, recipe.torch_dtype(), to, exact=recipe.values == "ties")[0]
    else:
        x = _floats(recipe, draw, runs)
    x = x.view(recipe.M, recipe.K)
    if recipe.scale != "dynamic":
        options["scale"] = static_scale(recipe, draw, groups.amax(x.double().nan_to_num(0, 0, 0)) / to.max)
    return {"x": x, **options}


def asymmetric_arguments(recipe: Recipe, draw: Draw, to: IntFormat) -> dict[str, Any]:
    options, groups, runs = _grouping(recipe)
    if recipe.values in ("ties", "near_ties"):
        x = around_zero_points(draw, runs, recipe.torch_dtype(), to, exact=recipe.values == "ties")
    else:
        x = _floats(recipe, draw, runs)
    x = x.view(recipe.M, recipe.K)
    if recipe.scale != "dynamic":
        low, high = groups.range(x.double().nan_to_num(0, 0, 0))
        options["scale"] = static_scale(recipe, draw, (high - low) / (to.max - to.min))
    if recipe.zero_point == "static":
        shape = options["scale"].shape
        options["zero_point"] = draw.integers(to.min - 8, to.max + 8, shape).clamp(to.min, to.max).int()
    return {"x": x, **options}


def _grouping(recipe: Recipe) -> tuple[dict[str, Any], Groups, tuple[int, int]]:
    """The options that are not at their defaults, the groups, and the shape with one row of one group to a row."""
    options = {
        "group_size": recipe.group_size,
        "group_rows": recipe.group_rows,
        "per_tensor": recipe.per_tensor == "yes",
    }
    options = {name: value for name, value in options.items() if recipe[name] != GROUP_FIELDS[name].default}
    size = options.get("group_size", recipe.K)
    groups = Groups.of(
        torch.Size((recipe.M, recipe.K)), options.get("group_size"), recipe.group_rows, recipe.per_tensor == "yes"
    )
    return options, groups, (recipe.M * recipe.K // size, size)


def _floats(recipe: Recipe, draw: Draw, runs: tuple[int, int]) -> torch.Tensor:
    shape = (recipe.M, recipe.K) if recipe.values == "weights" else runs
    return draw.floats(shape, recipe.torch_dtype(), recipe.values)


def static_scale(recipe: Recipe, draw: Draw, fitting: torch.Tensor) -> torch.Tensor:
    """Around the scale that fits, and at times so small that x / scale is past every integer type."""
    if recipe.scale != "group":
        fitting = fitting[:, :1] if recipe.scale == "row" else fitting[:1, :1] if fitting.numel() else torch.ones(1, 1)
    factors = (
        [1.0, 1.0, 0.5, 2.0] if recipe.values in ("ties", "near_ties") else [1.0, 0.9, 0.3, 1.7, 2.0**-9, 2.0**-30]
    )
    scale = torch.where(fitting > 0, fitting, 1.0) * draw.among(factors, fitting.shape)
    return scale.clamp(2.0**-126, 2.0**126).float()
