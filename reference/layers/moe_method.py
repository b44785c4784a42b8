"""The experts' weights and their product."""

from typing import Any

import torch
from torch.nn.functional import linear

from kernproof.reference.formulas.decoder.activations import gated
from kernproof.reference.formulas.moe import mix_experts
from kernproof.reference.layers.base import needs_formula
from kernproof.reference.layers.shards import new_parameter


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
        w13, w2, activation = layer.w13_weight, layer.w2_weight, layer.activation
        if needs_formula(x, w13, w2, topk_weights):
            return mix_experts(
                x, topk_weights, topk_ids, lambda at, rows: linear(gated(linear(rows, w13[at]), activation), w2[at])
            )
        options = {} if activation == "silu" else {"activation": activation}
        return layer.ops.fused_moe(x, w13, w2, topk_weights, topk_ids, **options)
