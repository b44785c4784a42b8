"""`kernproof.op`, and `kernproof.tensor` for what a shape alone does not say."""

import copyreg
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch

from kernproof._backends import Declaration
from kernproof._backends.declaration import DTYPES
from kernproof._errors import UsageError
from kernproof._harness.draw import Draw
from kernproof._harness.spec import use_spec
from kernproof._plain.reference import PlainOp, blamed_on, result_shapes, shape_depends_on_values
from kernproof._plain.spec import PlainSpec
from kernproof._schema import FLOATS, INDICES, Between, Call, Convention, Flag, OneOf, Tensor
from kernproof._schema.arguments import Argument
from kernproof._schema.op import PROPERTIES_OF_RESULTS, as_tuple
from kernproof._schema.shapes import parse_axis

PRODUCTS = Convention("products", ("f32", "tf32"), "the precision in which float32 matrices are multiplied")
_FIELDS_OF_EVERY_CASE = ("dtype", "values", "then", "seed", "tensor", "row", "op", "settings", "device")
_MOST_AXES = 8


def tensor(
    shape: str,
    dtype: torch.dtype | None = None,
    *,
    index: str | None = None,
    between: tuple[float, float] | None = None,
) -> Tensor:
    """A tensor argument of `kernproof.op` that is more than floats of the case's dtype.

    dtype    its own, such as torch.float32 for a scale or torch.bool for a mask
    index    a size: it holds int64 or int32 indices from 0 up to that
    between  its least and its greatest value
    """
    if index and between:
        raise UsageError("a tensor takes `index` or `between`, not both")
    if dtype is not None and (not isinstance(dtype, torch.dtype) or dtype.is_complex or dtype == torch.float64):
        raise UsageError(f"a tensor's dtype must be a real torch dtype of up to 32 bits, or int64, got {dtype!r}")
    if between is not None and not (len(between) == 2 and between[0] <= between[1]):
        raise UsageError(f"`between` must be (least, greatest), got {between!r}")
    values = Between(0, _LastIndex(index)) if index else Between(*between) if between else None
    return Tensor(shape, (dtype,) if dtype else INDICES if index else FLOATS, values=values)


class _LastIndex:
    def __init__(self, size: str) -> None:
        self.size = size

    def __call__(self, call: Call) -> int:
        return int(getattr(call, self.size)) - 1


class _Among(OneOf):
    """Any values of an option. Cases draw from `choices`."""

    def bind(self, name: str, value: Any, call: Call) -> None:
        pass


def op(*misplaced: Any, **declared: Any) -> Callable[[Callable[..., Any]], PlainOp]:
    """Make an op of the plain torch function below. Its cases and its error bound follow from it.

    Each tensor gets a shape, such as x="M K" or gate_up="M N*2", or a `kernproof.tensor`. These are optional:

    SIZE=...     an int, a range or a list of the values that a size takes, such as K=range(16, 8193, 16)
    OPTION=[...] the values of an argument that is no tensor
    dtypes       the float dtypes of the cases: torch dtypes, or "f32", "f16" and "bf16"
    weights      the names of the tensors that stay the same from one step of a model to the next
    inputs       a function that takes drawn arguments and sizes by name, and returns a dict of those it replaces
    bound        a function that takes arguments by name, and returns the error allowed before the last rounding
    """
    if misplaced:
        raise UsageError('kernproof.op needs the shape of each tensor, as in @kernproof.op(x="M K", weight="K")')
    return partial(_declared, declared=declared)


def _declared(function: Callable[..., Any], declared: dict[str, Any]) -> PlainOp:
    name, parameters = getattr(function, "__name__", ""), inspect.signature(function).parameters
    if not inspect.isfunction(function) or not name.isidentifier():
        raise UsageError(f"kernproof.op goes above a `def`, got {function!r}")
    try:
        arguments = {key: _argument(each, declared) for key, each in parameters.items()}
        others = {key: value for key, value in declared.items() if key not in parameters}
        settings = {key: others.pop(key, None) for key in ("dtypes", "weights", "inputs", "bound")}
        sizes = _sizes(arguments, others)
        weights = (settings["weights"],) if isinstance(settings["weights"], str) else tuple(settings["weights"] or ())
        if strangers := [each for each in weights if not isinstance(arguments.get(each), Tensor)]:
            raise UsageError(f"the weight {strangers[0]} is none of its tensors")
        for key in ("inputs", "bound"):
            if settings[key] is not None and not callable(settings[key]):
                raise UsageError(f"{key} must be a function, got {settings[key]!r}")
        dtypes = Declaration().updated({"dtypes": settings["dtypes"] or list(DTYPES)}).dtypes
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    parts = (function, arguments, (), None, None, {"products": PRODUCTS}, PROPERTIES_OF_RESULTS, weights)
    made = _tried(PlainOp(*parts, declared, sizes, dtypes, settings["inputs"], settings["bound"]))
    update_wrapper(made, function, updated=())
    use_spec(made, PlainSpec)
    return made


def _argument(parameter: inspect.Parameter, declared: Mapping[str, Any]) -> Argument:
    name, given, default = parameter.name, declared.get(parameter.name), parameter.default
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise UsageError(f"{parameter} must be an ordinary parameter")
    if name in ("out", "validate", "torch", "device") or name.startswith(("_", "result")):
        raise UsageError(f"kernproof needs the name {name} for itself, so the parameter must have another")
    is_field = default is not parameter.empty or not isinstance(given, str | Tensor)
    if is_field and name in _FIELDS_OF_EVERY_CASE:
        raise UsageError(f"every case has a field called {name}, so the parameter must have another name")
    if isinstance(given, str | Tensor):
        if default is not parameter.empty and default is not None:
            raise UsageError(f"the tensor {name} can only have None as its default")
        return given if isinstance(given, Tensor) else Tensor(given, FLOATS)
    if given is None and default is parameter.empty:
        raise UsageError(f'{name} needs a shape, as in {name}="M K", or its values, as in {name}=[1, 2]')
    if given is not None and not (isinstance(given, list | tuple | range) and len(given)):
        raise UsageError(f"{name} must be a shape or a list of values, got {given!r}")
    if given is None and isinstance(default, bool):
        return Flag()
    # Half of a float is as valid as the whole, and shows whether a kernel reads it.
    choices: Any = [default, default / 2] if given is None and isinstance(default, float) else given or [default]
    try:
        return _Among(*dict.fromkeys(choices))
    except TypeError:
        raise UsageError(f"the values of {name} must be hashable, such as numbers, strings or tuples") from None


def _sizes(arguments: Mapping[str, Argument], given: Mapping[str, Any]) -> dict[str, Sequence[int]]:
    tensors = {name: kind for name, kind in arguments.items() if isinstance(kind, Tensor)}
    if not tensors:
        raise UsageError("it needs at least one tensor")
    axes = [parse_axis(axis) for kind in tensors.values() for axis in str(kind.shape).replace("|", " ").split()]
    names = dict.fromkeys(base for base, _, _ in axes if not base.isdigit() and base not in arguments)
    for base, _, by in axes:
        if base in tensors or (base in names and base in _FIELDS_OF_EVERY_CASE):
            raise UsageError(f"a size cannot be called {base}")
        if found := re.fullmatch(r"(\d+)(\D\w*)", base):
            raise UsageError(f"write the axis {base} as {found[2]}*{found[1]}")
        if by and not by.isdigit() and by not in names and by not in arguments:
            raise UsageError(f"{by} is in a shape, but is neither an axis nor an argument")
    for name, kind in tensors.items():
        last = getattr(kind.values, "high", None)
        if isinstance(last, _LastIndex) and last.size not in names:
            raise UsageError(f"{name} indexes {last.size}, which is in no shape")
    if len(names) > _MOST_AXES:
        raise UsageError(f"it has {len(names)} sizes, and the limit is {_MOST_AXES}")
    if strangers := [name for name in given if name not in names]:
        raise UsageError(f"{strangers[0]} is neither a parameter nor a size. It has: {', '.join([*arguments, *names])}")
    return {name: _allowed(name, values) for name, values in given.items()}


def _allowed(name: str, given: Any) -> Sequence[int]:
    if isinstance(given, range) and given.step > 0 and given and given[0] >= 0:
        return given
    values = [given] if isinstance(given, int) else given if isinstance(given, list) else []
    if not values or not all(type(each) is int and each >= 0 for each in values):
        raise UsageError(f"{name} must be a size, a rising range of sizes or a list of them, got {given!r}")
    return sorted(set(values))


def _tried(draft: PlainOp) -> PlainOp:
    """One call with every optional tensor shows how many results there are, and what is changed in place."""
    spec = PlainSpec(draft)
    optional = {name: "given" for name in draft.tensors if name in draft.defaults}
    with torch.inference_mode(False):
        arguments = spec.build(spec.small.but(**optional), Draw(0))
        versions = {name: arguments[name]._version for name in draft.tensors}
        with blamed_on("reference", draft.name, arguments):
            results = as_tuple(draft.formula(**arguments))
    mutated = [name for name, version in versions.items() if arguments[name]._version != version]
    if not all(isinstance(each, torch.Tensor) for each in results) or not (results or mutated):
        raise UsageError(f"the reference of {draft.name} must return tensors, or change an argument in place")
    kinds = {name: replace(draft.tensors[name], mutated=True) for name in mutated}
    names = ("result",) if len(results) == 1 else tuple(f"result{index}" for index in range(len(results)))
    infer = partial(result_shapes, draft.formula, tuple(draft.arguments))
    if [each.shape for each in infer(Call(**draft.defaults | arguments))] != [each.shape for each in results]:
        raise shape_depends_on_values(draft.name)
    return replace(draft, arguments={**draft.arguments, **kinds}, results=names, infer=infer)


def _restored(function: Any, file: str, declared: dict[str, Any]) -> PlainOp:
    """cloudpickle drops the name of a function's file, which messages need."""
    function.__code__ = function.__code__.replace(co_filename=file)
    return _declared(function, declared)


copyreg.pickle(PlainOp, lambda made: (_restored, (made.formula, made.formula.__code__.co_filename, made.declared)))
