"""The experts' weights and their product."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import gelu, linear, silu

from kernproof.reference.layers.shards import new_parameter

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


class UnquantizedFusedMoEMethod:
    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        """w13_weight[experts, gate rows then up rows, hidden] and w2_weight[experts, hidden, intermediate]."""
        width = intermediate_size_per_partition
        layer.w13_weight = new_parameter((num_experts, 2 * width, hidden_size), params_dtype, **extra_weight_attrs)
        layer.w2_weight = new_parameter((num_experts, hidden_size, width), params_dtype, **extra_weight_attrs)

    def process_weights_after_loading(self, layer: Any) -> None:
        pass

    def apply(self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
        """The weighted sum of each token's experts. `topk_ids` count this rank's experts; -1 is one held elsewhere."""
        total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        for expert in range(len(layer.w13_weight)):
            tokens, choice = torch.where(topk_ids == expert)
            gate, up = linear(x[tokens], layer.w13_weight[expert]).chunk(2, dim=-1)
            output = linear(ACTIVATIONS[layer.activation](gate) * up, layer.w2_weight[expert])
            total = total.index_add(0, tokens, output * topk_weights[tokens, choice, None])
        return total.to(x.dtype)
