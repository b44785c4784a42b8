"""An op's signature, and the check of one call against it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from kernproof._errors import ArgumentError
from kernproof._schema.arguments import Argument, Call, Result, Tensor, dtype_name, require_dense
from kernproof._schema.conventions import Convention

Launch = Callable[..., object]
"""A kernel as the dispatcher calls it: every argument in order, then one buffer per result. All are valid."""

PROPERTIES_OF_RESULTS = ("deterministic", "thread_invariant", "batch_invariant", "shows_nonfinite")
PROPERTIES = (*PROPERTIES_OF_RESULTS, "graph_safe")


@dataclass(eq=False, repr=False)
class Op:
    """A formula and its schema. Calling it validates the arguments and runs the formula."""

    formula: Callable[..., Any]
    arguments: Mapping[str, Argument]
    """In the order of the formula's parameters."""
    results: tuple[str, ...]
    infer: Callable[[Call], Sequence[Result]] | None
    check_values: Callable[[Call], None] | None
    conventions: Mapping[str, Convention]
    properties: tuple[str, ...]
    """What our own kernels promise beyond the contract."""
    weights: tuple[str, ...]
    """The tensors that stay the same from one step of a model to the next."""
    dispatchers: dict[str, Callable[..., Any]] = field(default_factory=dict, init=False)
    """By backend name, which is all that a compiled graph can hold of them."""
    operator: Any = field(default=None, init=False)
    writing_operator: Any = field(default=None, init=False)
    """What stands for it in such a graph: without, and with, an optional tensor to write to."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.dispatchers["reference"](*arguments, **options)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @property
    def name(self) -> str:
        return self.formula.__name__

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: kind for name, kind in self.arguments.items() if isinstance(kind, Tensor)}

    @cached_property
    def mutated(self) -> tuple[str, ...]:
        return tuple(name for name, kind in self.tensors.items() if kind.mutated)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The options, which are the arguments that a caller or a candidate may leave out."""
        parameters = inspect.signature(self.formula).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}

    @cached_property
    def required(self) -> tuple[str, ...]:
        return tuple(name for name in self.arguments if name not in self.defaults)

    @cached_property
    def signature(self) -> inspect.Signature:
        """The formula's parameters, with `out` and `validate` where they apply."""
        signature = inspect.signature(self.formula)
        parameters = list(signature.parameters.values())
        if self.results:
            parameters.append(inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None))
        if self.check_values or any(kind.values for kind in self.tensors.values()):
            parameters.append(inspect.Parameter("validate", inspect.Parameter.KEYWORD_ONLY, default=False))
        return signature.replace(parameters=parameters)

    def bind(self, values: Mapping[str, Any]) -> tuple[Call, Sequence[Result]]:
        """Check all but the tensors' contents, and work out the results' shapes and dtypes."""
        call = Call(**(self.defaults | dict(values)))
        given = [
            name for name in self.arguments if getattr(call, name) is not None or self.defaults.get(name, 0) is not None
        ]
        first, *others = tensors = [name for name in given if name in self.tensors]
        # A tensor's shape may depend on the options, and on whether a later tensor is given.
        for name in tensors:
            require_dense(name, getattr(call, name))
        for name in sorted(given, key=self.tensors.__contains__):
            self.arguments[name].bind(name, getattr(call, name), call)
        call.device = getattr(call, first).device
        for name in others:
            if getattr(call, name).device != call.device:
                raise ArgumentError(
                    f"{name} is on device {getattr(call, name).device}, but {first} is on {call.device}"
                )
        return call, self.infer(call) if self.infer else ()

    def check_out(self, out: Sequence[Any], results: Sequence[Result], device: torch.device) -> None:
        if len(out) != len(results):
            raise ArgumentError(
                f"out must be a tuple of {len(results)} tensors ({', '.join(self.results)}), got {len(out)}"
            )
        for name, buffer, (shape, dtype) in zip(self.results, out, results, strict=True):
            require_dense(f"out ({name})", buffer)
            if (buffer.shape, buffer.dtype, buffer.device) != (shape, dtype, device):
                raise ArgumentError(
                    f"out ({name}) must be {dtype_name(dtype)} of shape {list(shape)} on {device}, "
                    f"got {dtype_name(buffer.dtype)} of shape {list(buffer.shape)} on {buffer.device}"
                )

    def launch_formula(self, *values: Any) -> None:
        """The reference, as a `Launch`."""
        count = len(self.arguments)
        with torch.no_grad():
            returned = self.formula(**dict(zip(self.arguments, values[:count], strict=True)))
            for buffer, result in zip(values[count:], as_tuple(returned), strict=True):
                buffer.copy_(result)


def as_tuple(returned: Any) -> tuple[Any, ...]:
    """Ops return None, one tensor or a tuple."""
    return () if returned is None else tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)


def as_returned(results: Sequence[torch.Tensor]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None
