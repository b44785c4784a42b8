"""Which part of a checkpoint's tensor a rank holds, and the copy that puts it there."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kernproof._integers import ceil_div
from kernproof._schema import FLOATS
from kernproof._schema.huge_pages import empty_on_huge_pages
from kernproof.reference.formulas.copies import CODES

_OP_DTYPES = [{first, second} for first in FLOATS for second in FLOATS] + [{each} for each in CODES]
_WIDE_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_WIDE_INTEGERS = (torch.int64, torch.int32)


@dataclass(frozen=True)
class Span:
    """Of an axis of `total` places, a rank holds `length` from `start` on, at `offset` of its parameter."""

    total: int
    start: int
    length: int
    offset: int = 0

    def in_units(self, unit: int) -> "Span":
        """The same span on an axis where one element stands for `unit` places. Only the last may be short."""
        if self.start % unit or self.offset % unit or (self.length % unit and self.start + self.length < self.total):
            raise ValueError(f"a shard of {self.length} out of {self.total} cuts through a group of {unit}")
        return Span(ceil_div(self.total, unit), self.start // unit, ceil_div(self.length, unit), self.offset // unit)


class LoadedNames(set[str]):
    """The names that were loaded. `shards` says which shards, for those that came in pieces."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        super().__init__(names)
        self.shards: dict[str, set[Hashable]] = {}

    def note(self, name: str, shards: Iterable[Hashable] | None = None) -> None:
        """Record a write of `shards`, or of all of `name`. Writing any place a second time is an error."""
        pieces = None if shards is None else set(shards)
        if name in self and (pieces is None or name not in self.shards or pieces & self.shards[name]):
            raise ValueError(f"{name} is given twice")
        self.add(name)
        if pieces is not None:
            self.shards.setdefault(name, set()).update(pieces)

    def merge(self, later: set[str]) -> None:
        """Add what another load wrote, which may be the same places again."""
        for name in later:
            pieces = later.shards.get(name) if isinstance(later, LoadedNames) else None
            if pieces is None:
                self.shards.pop(name, None)
            elif name not in self or name in self.shards:
                self.shards.setdefault(name, set()).update(pieces)
            self.add(name)


def set_weight_attrs(weight: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(weight).update(attributes)


def new_parameter(shape: Sequence[int], dtype: torch.dtype, **attributes: Any) -> nn.Parameter:
    """Left unwritten, so that its memory is first touched by the loader."""
    parameter = nn.Parameter(empty_on_huge_pages(tuple(shape), dtype), requires_grad=False)
    set_weight_attrs(parameter, attributes)
    return parameter


def check_loadable(weight: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    """Floats are cast to each other if they fit. Codes are not: without their scales they are not the weights."""
    if list(weight.shape) != list(shape):
        raise ValueError(f"expected shape {list(shape)}, got {list(weight.shape)}")
    kinds = ((dtype,), _WIDE_FLOATS, _WIDE_INTEGERS)
    if not any(dtype in kind and weight.dtype in kind for kind in kinds):
        raise ValueError(f"expected {dtype}, got {weight.dtype}: is it quantized otherwise than the config says?")
    if dtype != weight.dtype and dtype in _WIDE_FLOATS and torch.finfo(weight.dtype).max / 2 > torch.finfo(dtype).max:
        _require_in_range(weight.detach(), dtype)


def _require_in_range(weight: torch.Tensor, dtype: torch.dtype) -> None:
    if weight.is_meta or not weight.numel() or torch.stack(weight.aminmax()).to(dtype).isfinite().all():
        return
    if len(lost := weight[weight.isfinite() & weight.to(dtype).isinf()]):
        raise ValueError(f"it holds {lost[0].item():g}, which {dtype} would turn into inf: load it in a wider dtype")


def copy_span(ops: Any, param: torch.Tensor, weight: torch.Tensor, dim: int, span: Span) -> None:
    """Slice `weight` along `dim`, cast it and put it in its place in `param`."""
    if param.dim() == 1:
        param, weight, dim = param[None], weight[None], 1
    if param.dim() == 2 and param.device == weight.device and {param.dtype, weight.dtype} in _OP_DTYPES:
        ops.load_shard(
            param.detach(), weight.detach(), dim=dim, start=span.start, offset=span.offset, length=span.length
        )
    else:  # to another device, where only the slice should travel
        param.detach().narrow(dim, span.offset, span.length).copy_(weight.detach().narrow(dim, span.start, span.length))


def default_weight_loader(param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
    """Copy a whole tensor. Shapes must be equal, but a scalar may be stored as [] or [1]."""
    if param.numel() == loaded_weight.numel() == 1:
        loaded_weight = loaded_weight.reshape(param.shape)
    check_loadable(loaded_weight, param.shape, param.dtype)
    param.detach().copy_(loaded_weight.detach())
