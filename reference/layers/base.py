"""What all layers share: a name, an `ops` object and a tensor-parallel group."""

from copy import deepcopy
from typing import Any, Self

import torch
from torch import nn

from kernproof.reference import ops as reference
from kernproof.reference.formulas import find_op
from kernproof.reference.layers.group import Group
from kernproof.reference.layers.parallel_state import get_tp_group
from kernproof.reference.layers.shards import Span


def ops_or_reference(ops: Any) -> Any:
    return reference if ops is None else ops


def needs_formula(*values: Any) -> bool:
    """Ops have no gradient, and do not take float64."""
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    return any(each.dtype == torch.float64 or (each.requires_grad and torch.is_grad_enabled()) for each in tensors)


class Layer(nn.Module):
    """`ops` is anything with the ops as attributes: the reference (the default), `kernproof.ops`, or a wrapper.

    A wrapper that must know who calls it has a method `for_layer(name)`, which gives that layer's own ops.
    """

    def __init__(self, prefix: str = "", ops: Any = None, disable_tp: bool = False) -> None:
        super().__init__()
        self.prefix = prefix
        ops = ops_or_reference(ops)
        self.ops = ops.for_layer(self.label) if hasattr(ops, "for_layer") else ops
        self.tp_group = Group() if disable_tp else get_tp_group()
        self.tp_rank, self.tp_size = self.tp_group.rank_in_group, self.tp_group.world_size

    @property
    def label(self) -> str:
        return self.prefix or type(self).__name__

    def call(self, op: str, *arguments: Any, **options: Any) -> Any:
        """That op of `self.ops` or, where no op will do, its formula in plain torch."""
        function = find_op(op).formula if needs_formula(*arguments, *options.values()) else getattr(self.ops, op)
        return function(*arguments, **options)

    def share(self, total: int, what: str) -> Span:
        """This rank's even share of an axis."""
        if total < 0 or total % self.tp_size:
            raise ValueError(f"{self.label}: {what} is {total}, which {self.tp_size} rank(s) cannot share evenly")
        length = total // self.tp_size
        return Span(total, self.tp_rank * length, length)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy shares `ops`, and its parameters keep their loaders, which torch would drop."""
        memo[id(self.ops)] = self.ops
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(deepcopy(self.__getstate__(), memo))
        for name, parameter in self.named_parameters(recurse=False):
            vars(twin.get_parameter(name)).update(deepcopy(vars(parameter), memo))
        return twin


def process_weights_after_loading(model: nn.Module) -> None:
    """Let each layer's `quant_method` prepare its weights. Call it once they are all loaded."""
    for module in model.modules():
        if (method := vars(module).get("quant_method")) is not None:
            method.process_weights_after_loading(module)
