"""An op with its weights, which are held in whatever layout suits the kernel."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch

from kernproof._errors import ArgumentError
from kernproof._schema.arguments import Call, require_dense
from kernproof._schema.huge_pages import empty_on_huge_pages
from kernproof._schema.op import Op
from kernproof._schema.overlap import byte_span
from kernproof._schema.plan import address_of

Weights = dict[str, Any]


class Layout(NamedTuple):
    """A backend's own form of an op's weights. `op` takes that form in their place, and so validates and compiles."""

    op: Op
    names: tuple[str, ...]
    """The weights whose form it changes."""
    pack: Callable[[Weights], Weights | None]
    """Gives new tensors for those, and any other argument of `op`. None where the form would waste memory."""
    unpack: Callable[[Weights], Weights]


class Packed(torch.nn.Module):
    """Call it with the op's other arguments, in their order, and with any options. Its weights are its parameters."""

    def __init__(self, op: Op, backend: str, weights: Mapping[str, Any], layout: Layout | None) -> None:
        super().__init__()
        self.op_name, self.backend = op.name, backend
        given = {name: value.detach() if torch.is_tensor(value) else value for name, value in weights.items()}
        self._plain = op.dispatchers[backend]
        self._others = tuple(name for name in op.required if name not in given)
        self._names: tuple[str, ...] = ()
        packed = layout and layout.pack(given)
        self._hold({name: _copy(value) for name, value in (given | (packed or {})).items()}, layout if packed else None)

    def _hold(self, values: Weights, layout: Layout | None) -> None:
        for name in self._names:
            delattr(self, name)
        for name, value in values.items():
            setattr(self, name, torch.nn.Parameter(value, False) if torch.is_tensor(value) else value)
        self._names, self._unpack = tuple(values), layout and layout.unpack
        self._run = layout.op.dispatchers[self.backend] if layout else self._plain
        self._fixed = (*values, *(layout.names if layout else ()))

    @property
    def has_own_layout(self) -> bool:
        """Otherwise it holds plain copies."""
        return self._unpack is not None

    def unpacked(self) -> Weights:
        """The weights as the op itself takes them."""
        held = {name: getattr(self, name) for name in self._names}
        return self._unpack(held) if self._unpack else held

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if len(arguments) > len(self._others):
            raise TypeError(
                f"a packed {self.op_name} takes ({', '.join(self._others)}), got {len(arguments)} arguments"
            )
        for name in self._fixed:
            if options.pop(name, None) is not None:
                raise ArgumentError(f"{self.op_name}: {name} is a weight, and must be given to pack")
        held = {name: getattr(self, name) for name in self._names}
        return self._run(**dict(zip(self._others, arguments, strict=False)), **held, **options)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """A layout suits one kind of device, so `to` another leaves it."""
        before = [each.device.type for each in self.parameters()]
        super()._apply(fn, recurse)
        if self.has_own_layout and before != [each.device.type for each in self.parameters()]:
            self._hold(self.unpacked(), None)
        return self

    def extra_repr(self) -> str:
        return f"{self.op_name}, backend={self.backend}"


def _copy(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    with torch.device(value.device):
        return empty_on_huge_pages(tuple(value.shape), value.dtype).copy_(value)


def checked_weights(op: Op, given: Mapping[str, Any]) -> tuple[Weights, torch.device]:
    """Those that are not None, in the op's order. What depends on the other arguments is left to each call."""
    if not op.weights:
        raise ArgumentError(f"{op.name} has no weights to pack")
    try:
        if strangers := given.keys() - set(op.weights):
            raise ArgumentError(f"{min(strangers)} is none of its weights ({', '.join(op.weights)})")
        weights = {name: given[name] for name in op.weights if given.get(name) is not None}
        if missing := [name for name in op.weights if name in op.required and name not in weights]:
            raise ArgumentError(f"its weight {missing[0]} is missing")
        if not weights:
            raise ArgumentError(f"none of its weights ({', '.join(op.weights)}) was given")
        return weights, _check_tensors(op, weights)
    except ArgumentError as error:
        raise ArgumentError(f"{op.name}: {error}") from None


def _check_tensors(op: Op, weights: Weights) -> torch.device:
    call, first = Call(), next(iter(weights))
    for name, value in weights.items():
        kind = op.tensors[name]
        if kind.number and type(value) in (int, float):
            continue
        require_dense(name, value)
        if value.is_meta or value.device != weights[first].device:
            raise ArgumentError(f"{name} is on {value.device}, but all weights must hold data on one device")
        if span := byte_span(value):
            address_of(name, value, span)
        if isinstance(kind.shape, str) and isinstance(kind.dtypes, tuple):
            kind.bind(name, value, call)
            if kind.values and (complaint := kind.values(call)(value)):
                raise ArgumentError(f"{name}{complaint}")
    return weights[first].device
