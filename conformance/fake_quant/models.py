"""Small models that are the same on any number of ranks."""

from typing import Any

import torch
from torch import nn

from kernproof.conformance.layers.samples import uniform
from kernproof.reference import layers
from kernproof.reference.fake_quant import TensorQuantizer

HIDDEN, EXPERTS, HEAD = 64, 4, 16


class Block(nn.Module):
    """Every kind of linear layer, attention, and experts behind a router."""

    def __init__(self, dtype: torch.dtype = torch.float32, whole_experts: bool = False, ops: Any = None) -> None:
        super().__init__()
        built: dict[str, Any] = {"params_dtype": dtype, "ops": ops}
        plain: dict[str, Any] = built | {"return_bias": False}
        self.qkv_proj = qkv = layers.QKVParallelLinear(HIDDEN, HEAD, 4, 2, **plain)
        self.attn = layers.Attention(qkv.num_heads, HEAD, HEAD**-0.5, qkv.num_kv_heads, ops=ops)
        self.o_proj = layers.RowParallelLinear(HIDDEN, HIDDEN, **plain)
        self.gate_up_proj = layers.MergedColumnParallelLinear(HIDDEN, [HIDDEN] * 2, gather_output=True, **plain)
        self.mix = layers.ColumnParallelLinear(2 * HIDDEN, HIDDEN, gather_output=True, **plain)
        self.router = layers.ReplicatedLinear(HIDDEN, EXPERTS, **plain)
        self.experts = layers.SharedFusedMoE(
            None, EXPERTS, 2, HIDDEN, 64, enable_expert_parallel=whole_experts, **built
        )
        for name, layer in self.named_children():
            if isinstance(layer, layers.LinearBase):
                layer.weight_loader(layer.weight, uniform(layer.output_size, layer.input_size, seed=name) / 4)
                layer.weight_loader(layer.bias, uniform(layer.output_size, seed=name) / 4)
        sizes = 2.0 ** -torch.arange(1, EXPERTS + 1)[:, None, None]
        w13, w2 = uniform(EXPERTS, 128, HIDDEN) * sizes, uniform(EXPERTS, HIDDEN, 64) * sizes
        self.experts.load_weights([("w13_weight", w13), ("w2_weight", w2)])

    def forward(self, x: torch.Tensor, router_logits: torch.Tensor | None = None) -> torch.Tensor:
        x = x + self.o_proj(self.attn(*self.qkv_proj(x).split(self.qkv_proj.output_partition_sizes, dim=-1)))
        x = self.mix(self.gate_up_proj(x))
        return x + self.experts(x, self.router(x) if router_logits is None else router_logits)[1]


def tokens(seed: object = 0, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return uniform(24, HIDDEN, seed=seed).to(dtype)


def quantizers(model: nn.Module) -> dict[str, TensorQuantizer]:
    return {name: each for name, each in model.named_modules() if isinstance(each, TensorQuantizer)}
