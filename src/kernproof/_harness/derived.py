"""What an op's schema already says about its cases. These are the defaults of `Spec`."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from kernproof._backends.declaration import DTYPES
from kernproof._errors import UsageError
from kernproof._harness.draw import PATTERNS, TELLING_PATTERNS, Draw
from kernproof._harness.fields import Choice, Field, FloatType, Size
from kernproof._harness.recipe import Recipe
from kernproof._schema import FLOATS, Between, Call, Flag, Integer, OneOf, Op, Real, Tensor, dtype_name
from kernproof._schema.shapes import parse_axis

_BATCH = Size(65537, usual=12, interpreted=130)
_WIDTH = Size(131072, least=1, usual=100)
_NUMBERS = {Integer: (1, 0, 2, 3, 8, 64), Real: (1.0, 0.5, 3.0, -1.0, 1e-3)}
_SHORT_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def batch_axis(op: Op) -> str | None:
    """The first axis of the first tensor that is no weight."""
    first = next((kind.shape for name, kind in op.tensors.items() if name not in op.weights), None)
    return first.split()[0] if isinstance(first, str) and first else None


def batched(op: Op) -> tuple[str, ...]:
    """The tensors that start with that axis. There are none if any other is written to."""
    names = [
        name
        for name, kind in op.tensors.items()
        if isinstance(kind.shape, str) and any(each.split()[:1] == [batch_axis(op)] for each in kind.shape.split("|"))
    ]
    return tuple(names) if "batch_invariant" in op.properties and set(names) >= set(op.mutated) else ()


def fields(op: Op) -> dict[str, Field]:
    """A size for each name in a shape, and a choice for each dtype, each scalar and each optional tensor."""
    sizes = [base for base, _, _ in _named_axes(op) if not base.isdigit() and base not in op.arguments]
    # An index that is not one of the batch's rows may point at them, and then needs one.
    needs_a_row = any(kind.values for name, kind in op.tensors.items() if name not in batched(op))
    batch = replace(_BATCH, least=int(needs_a_row))
    found: dict[str, Field] = {name: batch if name == batch_axis(op) else _WIDTH for name in sizes}
    for name, kind in op.arguments.items():
        option = name if name in op.defaults else None
        if not isinstance(kind, Tensor):
            found[name] = Choice(*_settings(op, name), option=option)
            continue
        if option:
            found[name] = Choice("none", "given", option=option)
        if kind.dtypes == FLOATS:
            found[_dtype_field(op, name)] = FloatType()
        elif not callable(kind.dtypes) and len(kind.dtypes) > 1:
            found[_dtype_field(op, name)] = Choice(*map(_word, kind.dtypes))
    return found | {"values": Choice(*PATTERNS, "weights", telling=TELLING_PATTERNS)}


def settle(op: Op, recipe: Recipe) -> Recipe:
    """Rounds each size up to a multiple of all that it is divided by."""
    call, multiples = _scalars(op, recipe), dict[str, int]()
    for base, operator, by in _named_axes(op):
        if operator == "/" and base not in op.arguments:
            multiples[base] = math.lcm(multiples.get(base, 1), _number(by, call) or 1)
    return recipe.rounded_up(**multiples)


def build(op: Op, recipe: Recipe, draw: Draw | None) -> dict[str, Any]:
    """Without `draw` the tensors are on the meta device."""
    call = _scalars(op, recipe)
    wanted = [name for name in op.tensors if name in op.required or recipe[name] == "given"]
    vars(call).update({name: ... if name in wanted else None for name in op.tensors})  # a shape may ask which are given
    for name in wanted:
        kind = op.tensors[name]
        pattern = (kind.shape(call) if callable(kind.shape) else kind.shape).split("|")
        shape = [_length(axis, call) for axis in pattern[recipe.seed % len(pattern)].split()]
        dtypes = kind.dtypes(call) if callable(kind.dtypes) else kind.dtypes
        word = recipe.settings.get(_dtype_field(op, name))
        dtype = next((each for each in dtypes if _word(each) == word), dtypes[recipe.seed % len(dtypes)])
        if draw is None:
            setattr(call, name, torch.empty(shape, dtype=dtype, device="meta"))
        else:
            setattr(call, name, _contents(op, name, call, shape, dtype, recipe.values, draw))
    given = {name: getattr(call, name) for name in op.arguments}
    return {name: value for name, value in given.items() if name in op.required or value is not op.defaults[name]}


def _contents(
    op: Op, name: str, call: Call, shape: list[int], dtype: torch.dtype, pattern: str, draw: Draw
) -> torch.Tensor:
    allowed = op.tensors[name].values
    if op.check_values or not isinstance(allowed, Between | None):
        raise UsageError(f"the schema of {op.name} checks values in a way that cannot be drawn; its spec needs `build`")
    if dtype == torch.bool:
        return draw.chance(0.5, shape)
    if dtype.is_floating_point:
        values = draw.floats(shape or [1], dtype, pattern).view(shape)
        if allowed is None:
            return values
        low, high = allowed.limits(call)
        is_inside = (values.double() >= low) & (values.double() <= high)
        ends = torch.tensor([low, high], dtype=torch.float64).nan_to_num().clamp(*_range(dtype)).to(dtype)
        return values.where(is_inside, draw.among(ends[(ends.double() >= low) & (ends.double() <= high)], shape))
    if allowed is None:
        return draw.bits(shape, dtype)
    low, high = allowed.limits(call)
    low, high = int(max(low, _range(dtype)[0], -(2**61))), int(min(high, _range(dtype)[1], 2**61))
    return (low + draw.places(high - low + 1, shape)).to(dtype)


def _range(dtype: torch.dtype) -> tuple[float, float]:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min, limits.max


def _settings(op: Op, name: str) -> dict[str, Any]:
    """The values that a scalar takes, by their words in a recipe. An option's default comes first."""
    kind, values = op.arguments[name], [op.defaults[name]] if name in op.defaults else []
    if isinstance(kind, Integer | Real):
        values += [each for each in _NUMBERS[type(kind)] if kind.min <= each <= kind.max] or [kind.min, kind.max]
    else:
        assert isinstance(kind, OneOf | Flag)
        values += kind.choices if isinstance(kind, OneOf) else (False, True)
    return {_word(each): each for each in dict.fromkeys(values)}


def _scalars(op: Op, recipe: Recipe) -> Call:
    """The sizes, and the arguments that are no tensors."""
    scalars = {name: _settings(op, name)[recipe[name]] for name in op.arguments if name not in op.tensors}
    return Call(**{**recipe.settings, **scalars})


def _word(value: Any) -> str:
    return _SHORT_NAMES.get(value) or re.sub(r"[^\w.+-]+", "_", dtype_name(value).lower())


def _dtype_field(op: Op, name: str) -> str:
    first_float = next((each for each, kind in op.tensors.items() if kind.dtypes == FLOATS), None)
    return "dtype" if name == first_float and "dtype" not in op.arguments else f"{name}.dtype"


def _named_axes(op: Op) -> Iterator[tuple[str, str | None, str | None]]:
    for kind in op.tensors.values():
        yield from map(parse_axis, kind.shape.replace("|", " ").split() if isinstance(kind.shape, str) else ())


def _number(word: str | None, call: Call) -> int:
    if word is None or word.isdigit():
        return int(word or 1)
    if not hasattr(call, word):
        raise UsageError(f"the size {word} is in no plain shape of the schema, so the spec needs it among its `fields`")
    return getattr(call, word)


def _length(axis: str, call: Call) -> int:
    base, operator, by = parse_axis(axis)
    return _number(base, call) // _number(by, call) if operator == "/" else _number(base, call) * _number(by, call)
