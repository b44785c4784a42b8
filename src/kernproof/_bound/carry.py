"""Runs a function as it is, and keeps beside each storage the value and the error of every element."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from kernproof._bound.near import COMPOSITES, RULES, Choices, Near, NoRule, Step

_READ_NO_ELEMENT = ("_like", "new_", "is_same_size", "sym_")
PRODUCTS_PER_ELEMENT = 256


class _Shadow(NamedTuple):
    dtype: torch.dtype
    value: Tensor
    error: Tensor
    choices: Choices | None = None


class Carry(TorchDispatchMode):
    """A view shares its storage's shadow, so an update in place reaches all who see it. No shadow means exact.

    With `lost_term`, the sum of that number is computed without its last term: a fault for the bound to notice.
    """

    def __init__(self, tf32: bool = False, lost_term: int | None = None) -> None:
        super().__init__()
        self.tf32, self._lost_term = tf32, lost_term
        self.sums = 0
        self.products: list[float] = []
        """The multiplications of each matrix product."""
        self.costs: list[float] = []
        """Of each step, in elements."""
        self._shadows = WeakIdKeyDictionary()
        self._decomposing: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Asks torch not to wrap this mode, for which it would spend a second importing its compiler."""
        return False

    def loses_a_term(self) -> bool:
        self.sums += 1
        return self.sums - 1 == self._lost_term

    def note_products(self, count: int) -> None:
        self.products.append(count)
        self.costs.append(count / PRODUCTS_PER_ELEMENT)

    def near(self, tensor: Tensor) -> Near:
        shadow = self._shadows.get(tensor.untyped_storage())
        if shadow is None or (shadow.dtype != tensor.dtype and not shadow.error.any()):
            return Near(tensor.detach().to(torch.float64, copy=True), real=tensor)
        if shadow.dtype != tensor.dtype:
            raise NoRule("view(dtype) of a computed tensor")
        is_whole = tensor.is_contiguous() and tensor.numel() == len(shadow.value)
        value, error = (_view(each, tensor) for each in (shadow.value, shadow.error))
        return Near(value, error, tensor, shadow.choices if is_whole else None)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in function.tags and "attention" not in name:
            raise NoRule(f"{name}, which draws random numbers")
        if function.namespace == "prims":
            return self._through(function.impl_aten, function, args, kwargs)
        with self:  # as autograd would have; `to` and `reshape` are views only if they need not copy
            if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if (
            function.is_view
            or torch.Tag.inplace_view in function.tags
            or any(each in name for each in _READ_NO_ELEMENT)
        ):
            return function(*args, **kwargs)

        written = [each for each in function._schema.arguments if each.alias_info and each.alias_info.is_write]
        named = dict(zip((each.name for each in function._schema.arguments), args, strict=False)) | kwargs
        if written and (functional := _functional(function, written)):
            targets = [named[each.name] for each in written]
            inputs = {key: value for key, value in kwargs.items() if key not in [each.name for each in written]}
            with self:
                results = functional(*args, **inputs)
            for target, result in zip(targets, tree_leaves(results), strict=True):
                self._assign(target, result)
            return targets[0] if len(targets) == 1 else tuple(targets)
        return self._compute(function, named, args, kwargs)

    def _compute(self, function: Any, named: dict[str, Any], args: Any, kwargs: Any) -> Any:
        name, tensors = function.overloadpacket.__name__, [x for x in tree_leaves(named) if isinstance(x, Tensor)]
        if any(each.is_complex() for each in tensors):
            raise NoRule("complex numbers")
        keys = (f"{name}.{function._overloadname}", name) if function.namespace == "aten" else ()
        rule, composite = (next((table[key] for key in keys if key in table), None) for table in (RULES, COMPOSITES))
        if not any(each.is_floating_point() or each.untyped_storage() in self._shadows for each in tensors):
            result = function(*args, **kwargs)
            if not tensors or not any(
                each.is_floating_point() for each in tree_leaves(result) if torch.is_tensor(each)
            ):
                return result
        if rule is None or function._schema.is_mutable:
            return self._through(composite or decomposition_table.get(function), function, args, kwargs)

        given = {each.name: named.get(each.name, each.default_value) for each in function._schema.arguments}
        step = Step(function, tree_map_only(Tensor, self.near, given), function(*args, **kwargs), self)
        outputs = [each for each in tree_leaves(step.result) if isinstance(each, Tensor)]
        self.costs.append(max(each.numel() for each in (*tensors, *outputs)))
        nears = rule(step, *step.arguments.values())
        for output, near in zip(outputs, nears if isinstance(nears, tuple) else (nears,), strict=False):
            if near is not None:
                self._write(output, near)
        return step.result

    def _through(self, decomposition: Any, function: Any, args: Any, kwargs: Any) -> Any:
        result = NotImplemented
        if decomposition and function not in self._decomposing:
            self._decomposing.append(function)
            try:
                with self:
                    result = decomposition(*args, **kwargs)
            finally:
                self._decomposing.pop()
        if result is NotImplemented:
            raise NoRule(function.name().removeprefix("aten::"))
        return result

    def _assign(self, target: Tensor, source: Tensor) -> None:
        if target.shape != source.shape:
            target.resize_(source.shape)
        with self:
            source = source.to(target.dtype)
        near = self.near(source)
        target.copy_(source)
        if not near.is_exact or target.untyped_storage() in self._shadows:
            self._write(target, near)

    def _write(self, tensor: Tensor, near: Near) -> None:
        """NaN may be anything, and its error is not a number either."""
        is_nan = near.value.isnan() | near.error.isnan()
        value, error = near.value.masked_fill(is_nan, 0.0) if is_nan.any() else near.value, near.error
        error = error.expand_as(is_nan).masked_fill(is_nan, math.inf)
        storage = tensor.untyped_storage()
        if (shadow := self._shadows.get(storage)) is None:
            if not near.choices and not error.any() and (tensor.double() == value).all():
                return
            whole = tensor.new_empty(0).set_(storage).to(torch.float64, copy=True)
            shadow = _Shadow(tensor.dtype, whole, torch.zeros_like(whole))
        if shadow.dtype != tensor.dtype:
            raise NoRule("view(dtype) of a computed tensor")
        _view(shadow.value, tensor).copy_(value)
        _view(shadow.error, tensor).copy_(error)
        self._shadows[storage] = shadow._replace(choices=near.choices if tensor.is_contiguous() else None)


def _view(flat: Tensor, like: Tensor) -> Tensor:
    return flat.as_strided(like.shape, like.stride(), like.storage_offset())


def _functional(function: Any, written: list[Any]) -> Any:
    """The operation that returns what this one writes in place or to `out`."""
    name = function.overloadpacket.__name__
    if function.namespace != "aten":
        return None
    if name == "zero_":
        return torch.zeros_like
    if all(each.kwarg_only for each in written):
        return function.overloadpacket
    plain = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    return getattr(torch.ops.aten, plain, None) if plain != name else None
