"""Makes a problem small enough to be judged. All of it runs on the meta device, so no size is too large for it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernproof._bound.carry import PRODUCTS_PER_ELEMENT
from kernproof._errors import UsageError
from kernproof._problems.source import Number, Source, built
from kernproof._schema import Result
from kernproof._schema.op import as_tuple

_COSTS = (2**23, 2**15)
"""Of the cases that are few, and of those that are many."""
_MOST_COST = 2**25
_LEAST, _LEAST_BATCH = 8, 4
_BATCH_FIRST = 16


class Scale(NamedTuple):
    """The problem at one size."""

    changes: Mapping[Number, int]
    inputs: Mapping[int, Result]
    """The tensors among `get_inputs()`, by position."""
    others: Mapping[int, Any]
    parameters: Mapping[str, Result]
    results: tuple[Result, ...]
    mutated: tuple[int, ...]
    cost: int
    """The elements that it reads and that its steps write, and a share of its products."""
    products: int

    @property
    def tensors(self) -> dict[str, Result]:
        """By the names of the op's arguments."""
        inputs = {f"input{index}": each for index, each in self.inputs.items()}
        return inputs | {f"parameter{index}": each for index, each in enumerate(self.parameters.values())}

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(each.shape for each in self.tensors.values())

    def in_order(self, tensors: Any) -> list[Any]:
        """The model's arguments, from the op's."""
        values = {**dict(zip(self.inputs, tensors, strict=False)), **self.others}
        return [values[index] for index in sorted(values)]


def scales_of(source: Source) -> tuple[Scale, list[Scale]]:
    """The problem as it is written, and the sizes that are checked, smallest first."""
    scale = own = _measured(source, {})
    found = {}
    for cost in _COSTS:
        stuck: set[Number] = set()
        while scale.cost > cost and (smaller := next(_smaller(source, scale, stuck), None)):
            scale = smaller
        found[scale.shapes] = scale
    if scale.cost > _MOST_COST:
        raise UsageError(f"{source.path} is too large to judge, and still has {scale.cost:,} elements when scaled down")
    return own, [each for each in reversed(found.values()) if each.cost <= _MOST_COST]


def _smaller(source: Source, scale: Scale, stuck: set[Number]) -> Iterator[Scale]:
    """With the largest number halved that can be. Numbers that differ stay so, or a mix-up of two would not show."""
    now = {each: scale.changes.get(each, each.value) for each in source.numbers}
    large = [each for each in now if now[each] // 2 >= (_LEAST_BATCH if each.is_batch else _LEAST)]
    large.sort(key=lambda each: -now[each] * (_BATCH_FIRST if each.is_batch else 1))
    for number in (each for each in large if each not in stuck):
        value = now[number]
        for smaller in sorted((value // 2 | value % 2, value * 3 // 4), key=lambda each: each in now.values()):
            yield from _if_smaller(source, scale, {number: smaller})
        stuck.add(number)
    # One number may have to stay a multiple of another.
    yield from _if_smaller(source, scale, {each: now[each] // 2 for each in large})


def _if_smaller(source: Source, scale: Scale, changes: Mapping[Number, int]) -> Iterator[Scale]:
    try:
        other = _measured(source, {**scale.changes, **changes})
    except UsageError:
        return
    is_alike = list(map(len, other.shapes)) == list(map(len, scale.shapes))
    if is_alike and other.cost < scale.cost and all(all(each.shape) for each in other.results):
        yield other


def _measured(source: Source, changes: Mapping[Number, int]) -> Scale:
    with torch.device("meta"), torch.no_grad():
        problem = source.module(changes)
        with source.blamed("cannot build its Model"):
            model = built(problem.Model, problem)
        with source.blamed("has a get_inputs that fails"):
            given = list(as_tuple(problem.get_inputs()))
        inputs = {index: each for index, each in enumerate(given) if isinstance(each, torch.Tensor)}
        versions = {index: each._version for index, each in inputs.items()}
        with source.blamed("has a Model that does not run on shapes alone"), _Cost() as counted:
            results = as_tuple(model(*given))
    if not inputs or not results or not all(isinstance(each, torch.Tensor) for each in results):
        raise UsageError(f"{source.path}: get_inputs and Model must each return tensors")
    parameters = dict(model.named_parameters())
    read = sum(each.numel() for each in (*inputs.values(), *parameters.values()))
    return Scale(
        changes,
        inputs={index: _kind(each) for index, each in inputs.items()},
        others={index: each for index, each in enumerate(given) if index not in inputs},
        parameters={name: _kind(each) for name, each in parameters.items()},
        results=tuple(map(_kind, results)),
        mutated=tuple(index for index, each in inputs.items() if each._version != versions[index]),
        cost=read + counted.elements + counted.products // PRODUCTS_PER_ELEMENT,
        products=counted.products,
    )


def _kind(tensor: torch.Tensor) -> Result:
    return Result(tuple(tensor.shape), tensor.dtype)


class _Cost(TorchDispatchMode):
    elements = products = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if not function.is_view:
            self.elements += sum(each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        if name in ("mm", "bmm", "addmm", "baddbmm", "mv"):
            self.products += result.numel() * args[-2].shape[-1]
        elif name == "convolution":
            x, weight, *_, is_transposed = args[:7]
            self.products += (x if is_transposed else result).numel() * weight.shape[1:].numel()
        return result
