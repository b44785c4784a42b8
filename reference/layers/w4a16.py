"""The linear method with 4-bit weights, in the layouts of compressed-tensors, GPTQ and AWQ."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernproof._integers import ceil_div
from kernproof.reference.layers.methods import (
    LinearMethodBase,
    flat_tokens,
    packed_by,
    require_scales,
    require_whole_groups,
)
from kernproof.reference.layers.shards import new_parameter
from kernproof.reference.quant import unpack_awq, unpack_gptq


class _Layout(NamedTuple):
    """What a checkpoint calls its tensors. Zero points are packed along the outputs, eight to an int32."""

    codes: str
    scales: str
    zero_points: str
    groups: str
    output_dim: int
    packs_outputs: bool = False


_GPTQ = _Layout("qweight", "scales", "qzeros", "g_idx", output_dim=1)
_LAYOUTS = {
    "compressed-tensors": _Layout("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", output_dim=0),
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ,
    "awq": _GPTQ._replace(packs_outputs=True),
}


@dataclass(frozen=True)
class W4A16LinearMethod(LinearMethodBase):
    """Loads the tensors of `layout`, then turns them into `weight_packed`, `weight_scale` and `weight_zero_point`.
    Where the backend has a layout of its own, only `packed` holds them.

    A `group_size` of None is a whole row. With `act_order`, the checkpoint says which group each input belongs to.
    """

    group_size: int | None = 128
    layout: str = "compressed-tensors"
    zero_points: bool = False
    act_order: bool = False

    def __post_init__(self) -> None:
        if self.layout not in _LAYOUTS:
            raise ValueError(f"layout must be one of {', '.join(_LAYOUTS)}, got {self.layout!r}")
        if self.group_size is not None and (type(self.group_size) is not int or self.group_size < 1):
            raise ValueError(f"group_size must be a positive integer or None, got {self.group_size!r}")

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        names, size, parts = _LAYOUTS[self.layout], self.group_size, len(output_partition_sizes)

        def add(name: str, dtype: torch.dtype, output_unit: int, input_unit: int | None) -> None:
            require_whole_groups(layer, output_unit, input_unit or 1)
            rows = ceil_div(sum(output_partition_sizes), output_unit)
            columns = input_size_per_partition // input_unit if input_unit else 1
            cut = {"output_dim": names.output_dim, "output_unit": output_unit}
            cut |= {"input_dim": 1 - names.output_dim, "input_unit": input_unit} if input_unit else {}
            shape = (columns, rows) if names.output_dim else (rows, columns)
            setattr(layer, name, new_parameter(shape, dtype, **cut, **extra_weight_attrs))

        add(names.codes, torch.int32, *((8, 1) if names.packs_outputs else (1, 8)))
        add(names.scales, torch.float32, 1, size)
        if self.zero_points:
            add(names.zero_points, torch.int32, 8, size)
        per_shard = {"one_per_shard": True, **extra_weight_attrs}
        shape = (parts, input_size_per_partition)
        groups = new_parameter(shape, torch.int32, input_dim=1, optional=not self.act_order, **per_shard)
        setattr(layer, names.groups, groups)
        groups.copy_(self._in_order(layer))
        if self.layout == "compressed-tensors":  # the codes' own shape says the same
            layer.weight_shape = new_parameter((parts, 2), torch.int64, optional=True, **per_shard)

    def _in_order(self, layer: Any) -> torch.Tensor:
        span = layer.input_span
        return torch.arange(span.start, span.start + span.length) // (self.group_size or span.total)

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "input_order"):
            return
        names = _LAYOUTS[self.layout]
        require_scales(layer, names.scales)
        order = self._input_order(layer, getattr(layer, names.groups))
        source = self.layout.removesuffix("_v2")
        prepared = {
            "weight_packed": layer.ops.repack_int4(getattr(layer, names.codes), source=source, perm=order),
            "weight_scale": getattr(layer, names.scales).movedim(names.output_dim, 0),
            "weight_zero_point": self._zero_points(layer, names),
        }
        for name in (*names[:4], "weight_shape"):
            if hasattr(layer, str(name)):
                delattr(layer, str(name))
        weights = dict(zip(("weight", "scales", "zero_points"), prepared.values(), strict=True))
        layer.packed = packed_by(layer.ops, "mm_w4a16", weights)
        for name, tensor in prepared.items() if layer.packed is None else ():
            layer.register_parameter(name, None if tensor is None else torch.nn.Parameter(tensor.contiguous(), False))
        layer.register_buffer("input_order", order)

    def _zero_points(self, layer: Any, names: _Layout) -> torch.Tensor | None:
        if not self.zero_points:
            return None
        unpack = unpack_awq if self.layout == "awq" else unpack_gptq
        words = getattr(layer, names.zero_points)
        if self.layout == "gptq":  # it stores each whole word less this, so a zero point of 0 borrows from the next
            words = words + 0x11111111
        points = unpack(words, dim=names.output_dim).movedim(names.output_dim, 0)[: layer.output_size_per_partition]
        return None if (points == 8).all() else points

    def _input_order(self, layer: Any, groups: torch.Tensor) -> torch.Tensor | None:
        """The order of the inputs that brings each group together, or None if they already are."""
        in_order = self._in_order(layer).to(groups.device)
        if (groups == in_order).all():
            return None
        if layer.input_size_per_partition != layer.input_size:
            raise ValueError(f"{layer.label}: act-order groups cannot be cut across tensor-parallel ranks")
        if not (groups == groups[0]).all():
            raise ValueError(f"{layer.label}: the fused parts have different g_idx")
        ordered, order = groups[0].sort(stable=True)
        if not (ordered == in_order).all():
            raise ValueError(f"{layer.label}: g_idx must name each group {self.group_size} times")
        return order

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if not hasattr(layer, "input_order"):
            raise RuntimeError(f"{layer.label} is not repacked yet: call process_weights_after_loading first")
        tokens = flat_tokens(x if layer.input_order is None else x[..., layer.input_order])
        if layer.packed is not None:
            product = layer.packed(tokens, bias=bias)
        else:
            weight, scales, zero_points = layer.weight_packed, layer.weight_scale, layer.weight_zero_point
            product = layer.ops.mm_w4a16(tokens, weight, scales, zero_points=zero_points, bias=bias)
        return product.reshape(*x.shape[:-1], product.shape[1])
