"""Each op as a torch operator, so that torch.compile, make_fx and torch.jit.trace keep it in their graphs."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from kernproof._schema.arguments import Tensor
from kernproof._schema.gradients import needing_gradient, traced_block
from kernproof._schema.op import Op, as_returned, as_tuple

_LIBRARY = torch.library.Library("_kernproof", "FRAGMENT")  # torch.ops.kernproof is for users' operators
_OPERATORS = torch.ops._kernproof


def register(op: Op) -> None:
    """Inductor fails on an operator that may write to an argument and is given none, so that call has its own."""
    always = tuple(name for name in op.mutated if name in op.required)
    op.operator = _defined(op, always)
    op.writing_operator = op.operator if always == op.mutated else _defined(op, op.mutated)


def _defined(op: Op, mutated: tuple[str, ...]) -> Any:
    parameters = []
    for name, kind in op.arguments.items():
        torch_type = (
            kind.torch_type if not isinstance(kind, Tensor) else f"Tensor({name}!)" if name in mutated else "Tensor"
        )
        parameters.append(f"{torch_type}{'?' if op.defaults.get(name, ...) is None else ''} {name}")
    returns = ", ".join("Tensor" for _ in op.results)
    # Somebody's own op may have the name of another.
    names = itertools.chain([op.name], (f"{op.name}_{number}" for number in itertools.count(2)))
    name = next(each for each in names if not hasattr(_OPERATORS, each))
    _LIBRARY.define(f"{name}(str backend, bool validate, {', '.join(parameters)}) -> ({returns})")

    def run(backend: str, validate: bool, *values: Any) -> Any:
        arguments = dict(zip(op.arguments, values, strict=True)) | ({"validate": True} if validate else {})
        return op.dispatchers[backend](**arguments)

    def shapes_only(backend: str, validate: bool, *values: Any) -> Any:
        call, results = op.bind(dict(zip(op.arguments, values, strict=True)))
        return as_returned([torch.empty(shape, dtype=dtype, device=call.device) for shape, dtype in results])

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # on real tensors `run` sees to autograd
    _LIBRARY.impl(name, shapes_only, "Meta")
    return getattr(_OPERATORS, name).default


def traceable(op: Op, backend: str) -> Callable[..., Any]:
    """What a tracer sees in place of the eager dispatcher."""
    plain, writing = op.operator, op.writing_operator
    optional = tuple(index for index, each in enumerate(op.arguments) if each in op.mutated and each in op.defaults)
    numbers = tuple(getattr(kind, "number", False) for kind in op.arguments.values())
    name, mutated = op.name, tuple(each in op.mutated for each in op.arguments)

    def traced(validate: bool, out: Any, *values: Any) -> Any:
        as_tensors = [
            values[0].new_full((), value, dtype=torch.float32) if number and isinstance(value, (int, float)) else value
            for number, value in zip(numbers, values, strict=True)
        ]
        sources = needing_gradient(as_tensors)
        detached = [each.detach() if sources and isinstance(each, torch.Tensor) else each for each in as_tensors]
        operator = writing if [index for index in optional if values[index] is not None] else plain
        returned = operator(backend, validate, *detached)
        if sources:
            changed = [
                value for value, is_mutated in zip(values, mutated, strict=True) if is_mutated and value is not None
            ]
            traced_block(name, (*as_tuple(returned), *changed), sources)
        if out is None:
            return returned
        for buffer, result in zip(as_tuple(out), as_tuple(returned), strict=True):
            if buffer.shape != result.shape or buffer.dtype != result.dtype:
                raise ValueError("out does not have the shape and dtype of the result")
            buffer.copy_(result)
        return out

    return traced
