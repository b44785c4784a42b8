"""Anybody's function, fitted to an op by its signature."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from kernproof._backends.declaration import Declaration, declaration_of
from kernproof._errors import UsageError
from kernproof._schema import Call, Op
from kernproof._schema.op import as_returned, as_tuple

Parameter = inspect.Parameter
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Kernel:
    """Required arguments go by position, under any names. Options and buffers go to parameters of their name."""

    translate: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    """Puts the arguments as a peer's own engine holds them. It is not timed, so no declaration can set it."""

    def __init__(self, op: Op, function: Callable[..., Any], declaration: Declaration | None = None) -> None:
        if not callable(function):
            raise UsageError(f"the candidate must be a function like {expected_signature(op)}, got {function!r}")
        self.op = op
        self.function = function
        self.declaration = declaration or declaration_of(function)
        self.conventions, self.defaults = self.declaration.settings_for(op)
        parameters = _parameters(function)
        self.by_position, self.by_name = _match(op, parameters)
        named = {*self.by_position, *self.by_name}
        self.options = frozenset(named & op.defaults.keys())
        self.takes_out = bool(op.results) and ("out" in named or named >= set(op.results))
        self.needs_out = self.takes_out and not any(each.name == "out" and each.default is None for each in parameters)

    def under(self, conventions: Mapping[str, Any]) -> "Kernel":
        other = copy.copy(self)
        other.declaration = self.declaration.updated({"conventions": conventions})
        other.conventions, other.defaults = other.declaration.settings_for(self.op)
        return other

    def pack(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """What the kernel takes in place of the weights among these."""
        if not self.declaration.pack:
            return {}
        packed = self.declaration.pack({name: (self.defaults | dict(arguments))[name] for name in self.op.weights})
        if not isinstance(packed, Mapping) or packed.keys() - set(self.op.weights):
            raise TypeError(f"pack must return a dict of the weights of {self.op.name} ({', '.join(self.op.weights)})")
        return dict(packed)

    def bind(self, arguments: Mapping[str, Any], out: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """The call, ready to be made, on weights that are packed already."""
        values = self.defaults | dict(arguments)
        if self.translate:
            values = self.translate(values)
        values |= {"out": as_returned(out), **dict(zip(self.op.results, out, strict=False))}
        by_position = (values[name] for name in self.by_position)
        return partial(self.function, *by_position, **{name: values[name] for name in self.by_name})

    def refusal(self, call: Call) -> str | None:
        for name, default in self.defaults.items():
            value = getattr(call, name)
            if name not in self.options and (isinstance(value, torch.Tensor) or value != default):
                return f"it does not take {name}"
        return self.declaration.refusal(self.op, call)

    def launch(self, *values: Any) -> None:
        count = len(self.op.arguments)
        out = values[count:]
        arguments = dict(zip(self.op.arguments, values, strict=False))
        returned = self.bind(arguments | self.pack(arguments), out)()
        for buffer, result in zip(out, as_tuple(returned), strict=False):
            if result is not buffer:
                buffer.copy_(result)


def expected_signature(op: Op) -> str:
    options = [f"{name}={default!r}" for name, default in op.defaults.items()] + ["out=None"] * bool(op.results)
    returns = f" -> {', '.join(op.results)}" if op.results else ""
    return f"{op.name}({', '.join([*op.required, *(['*', *options] if options else [])])}){returns}"


def _is_operator(function: object) -> bool:
    """By name, since torch's classes for these are private."""
    return type(function).__name__.endswith(("OpOverload", "OpOverloadPacket", "CustomOpDef"))


def _parameters(function: Any) -> list[Parameter]:
    if _is_operator(function) and hasattr(function, "overloads"):
        function = getattr(function, "default" if "default" in function.overloads() else function.overloads()[0])
    schema: Any = getattr(getattr(function, "_opoverload", function), "_schema", None)
    if hasattr(schema, "arguments"):
        return [
            Parameter(
                each.name,
                Parameter.KEYWORD_ONLY if each.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=each.default_value if each.has_default_value() else Parameter.empty,
            )
            for each in schema.arguments
        ]
    if _is_operator(function):
        raise UsageError(f"torch {torch.__version__} does not show the schema of {function}; wrap it in a function")
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # a C function that does not publish its parameters gets the required arguments alone
        return [Parameter("args", Parameter.VAR_POSITIONAL)]


def _match(op: Op, parameters: Sequence[Parameter]) -> tuple[list[str], list[str]]:
    """The names of the values to pass by position, and of those to pass by name."""
    spelled = {each.name for each in parameters}
    extras = {*op.defaults, *(["out"] if op.results else []), *(op.results if spelled >= set(op.results) else [])}
    unplaced = [name for name in op.required if name not in spelled]
    by_position: list[str] = []
    by_name: list[str] = []

    def mismatch(problem: str) -> UsageError:
        found = ", ".join(each.name for each in parameters)
        return UsageError(
            f"the candidate takes ({found}), {problem}. Expected {expected_signature(op)}; options may be left out"
        )

    positional = True
    for each in parameters:
        if each.kind is Parameter.VAR_POSITIONAL:
            by_position += unplaced
            unplaced = []
        elif each.name in extras or each.name in op.required:
            is_leading = each.name in op.required or each.kind is Parameter.POSITIONAL_ONLY or bool(unplaced)
            (by_position if positional and is_leading and each.kind in _POSITIONAL else by_name).append(each.name)
            positional = positional and is_leading
        elif unplaced and each.kind in _POSITIONAL:
            by_position.append(unplaced.pop(0))
        elif each.default is Parameter.empty and each.kind is not Parameter.VAR_KEYWORD:
            raise mismatch(f"but {op.name} has no {each.name!r} to give it")
        else:
            positional = False
    if unplaced:
        raise mismatch(f"which leaves no place for {unplaced[0]!r}")
    return by_position, by_name
