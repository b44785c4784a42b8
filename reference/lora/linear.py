"""The linear layers with adapters. Each is called as its base layer is, and returns what that does."""

from typing import Any, ClassVar

import torch
from torch import nn

from kernproof.reference.layers import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from kernproof.reference.layers.linear_base import Output
from kernproof.reference.layers.shards import Span
from kernproof.reference.lora.config import LoRAConfig
from kernproof.reference.lora.linear_base import BaseLinearLayerWithLoRA


class _Replacing(BaseLinearLayerWithLoRA):
    _replaces: ClassVar[type[nn.Module]]
    _is_fully_sharded: ClassVar[bool] = False

    @classmethod
    def can_replace_layer(
        cls, source_layer: nn.Module, lora_config: LoRAConfig, packed_modules_list: list[str], model_config: Any = None
    ) -> bool:
        layer: Any = source_layer
        if not isinstance(source_layer, cls._replaces):
            return False
        if isinstance(source_layer, QKVParallelLinear) != (cls._replaces is QKVParallelLinear):
            return False
        parts = len(packed_modules_list)
        fits_parts = parts == len(layer.output_spans) > 1 if cls._is_merged else parts <= 1
        is_cut = lora_config.fully_sharded_loras and cls._replaces is not ReplicatedLinear
        return fits_parts and is_cut == cls._is_fully_sharded


class ReplicatedLinearWithLoRA(_Replacing):
    """Every rank holds all of A and B."""

    _replaces = ReplicatedLinear

    def forward(self, x: torch.Tensor) -> Output:
        base = self.base_layer
        return base._with_bias(self.apply(x, None if base.skip_bias_add else base.bias))


class ColumnParallelLinearWithLoRA(_Replacing):
    """A rank holds all of A, and its outputs of B. On a merged layer, one adapter spans the fused parts."""

    _replaces: ClassVar[type[nn.Module]] = ColumnParallelLinear

    def forward(self, input_: torch.Tensor) -> Output:
        base = self.base_layer
        output, bias = self.apply(input_, None if base.skip_bias_add else base.bias), base.bias
        if base.gather_output and base.tp_size > 1:
            output = base.gather(output)
            if base.return_bias and base.skip_bias_add and bias is not None:
                return output, base.gather(bias)
        return base._with_bias(output)


class MergedColumnParallelLinearWithLoRA(ColumnParallelLinearWithLoRA):
    """An A and a B for each fused part, such as gate and up."""

    _replaces, _is_merged = MergedColumnParallelLinear, True


class QKVParallelLinearWithLoRA(ColumnParallelLinearWithLoRA):
    """One A and one B for q, k and v together."""

    _replaces = QKVParallelLinear


class MergedQKVParallelLinearWithLoRA(MergedColumnParallelLinearWithLoRA):
    """An A and a B for each of q, k and v. Ranks that share a KV head share its part of B."""

    _replaces = QKVParallelLinear  # type: ignore[assignment]


class RowParallelLinearWithLoRA(_Replacing):
    """A rank holds its inputs of A, and all of B. The adapter's share is summed with the base layer's."""

    _replaces = RowParallelLinear

    def slice_bias(self, bias: Any) -> Any:
        """The ranks' outputs are added up, so only the first has the bias."""
        return bias if bias is None or self.base_layer.tp_rank == 0 else torch.zeros_like(bias)

    def forward(self, input_: torch.Tensor) -> Output:
        base, span = self.base_layer, self.base_layer.input_span
        if input_.shape[-1] != (wanted := span.length if base.input_is_parallel else span.total):
            raise ValueError(f"{self._label} takes {wanted} inputs, got {input_.shape[-1]}")
        x = input_ if base.input_is_parallel else input_.narrow(-1, span.start, span.length)
        output = self.apply(x, None if base.skip_bias_add or base.tp_rank else base.bias)
        return base._with_bias(base.tp_group.all_reduce(output) if base.reduce_results else output)


class ColumnParallelLinearWithShardedLoRA(ColumnParallelLinearWithLoRA):
    """A is cut too, along the rank of the slots, and the ranks gather what it gives."""

    _is_fully_sharded = True

    def slice_lora_a(self, lora_a: Any) -> Any:
        """By the slots' rank, not the adapter's: one of a lower rank leaves later ranks less, or nothing."""
        count, rank = self._ranks_of_a(self.lora_config), self.base_layer.tp_rank
        return self._by_slice(lora_a, lambda a, _: a[:, rank * count : (rank + 1) * count])

    def _ranks_of_a(self, config: LoRAConfig) -> int:
        return self.base_layer.share(config.max_lora_rank, "max_lora_rank").length

    def _whole_h(self, h: torch.Tensor) -> torch.Tensor:
        return self.base_layer.tp_group.all_gather(h)


class MergedColumnParallelLinearWithShardedLoRA(
    MergedColumnParallelLinearWithLoRA, ColumnParallelLinearWithShardedLoRA
):
    """As its namesake, with each A cut along the rank of the slots."""


class QKVParallelLinearWithShardedLoRA(QKVParallelLinearWithLoRA, ColumnParallelLinearWithShardedLoRA):
    """As its namesake, with A cut along the rank of the slots."""


class MergedQKVParallelLinearWithShardedLoRA(MergedQKVParallelLinearWithLoRA, ColumnParallelLinearWithShardedLoRA):
    """As its namesake, with each A cut along the rank of the slots."""


class RowParallelLinearWithShardedLoRA(RowParallelLinearWithLoRA):
    """B is cut too, along its outputs. The ranks sum what A gives, and each adds to its own columns."""

    _is_fully_sharded = True

    def slice_bias(self, bias: Any) -> Any:
        return self.slice_lora_b(bias)

    def _output_spans(self) -> list[Span]:
        return [self.base_layer.share(self.base_layer.output_size, "output_size")]

    def _first_output(self) -> int:
        return self._slices[0][0].start

    def _whole_h(self, h: torch.Tensor) -> torch.Tensor:
        return self.base_layer.tp_group.all_reduce(h)
