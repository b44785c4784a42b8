"""Experts whose weights are stored as codes. Activations stay as they are."""

from dataclasses import dataclass
from typing import Any

import torch

from kernproof.reference.layers.moe_method import UnquantizedFusedMoEMethod
from kernproof.reference.quant import pack_nibbles, quant_fp8, quant_int4, quant_int8


@dataclass(frozen=True)
class WeightOnlyFusedMoEMethod:
    """Loads plain experts, then rounds them to "int8", "fp8" or "int4", with a scale by row or by `group_size`."""

    format: str = "int8"
    group_size: int | None = None

    def __post_init__(self) -> None:
        if self.format not in ("int8", "fp8", "int4"):
            raise ValueError(f"format must be 'int8', 'fp8' or 'int4', got {self.format!r}")

    def create_weights(self, layer: Any, *sizes: Any, **extra_weight_attrs: Any) -> None:
        step = self.group_size or 1
        for width in sizes[1:3]:
            if width % step or (self.format == "int4" and width % 2):
                raise ValueError(f"{layer.label}: {width} inputs on a rank are no whole groups of {self.format} codes")
        UnquantizedFusedMoEMethod().create_weights(layer, *sizes, **extra_weight_attrs)

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("w13", "w2"):
            weight = getattr(layer, f"{name}_weight")
            if not hasattr(layer, f"{name}_scale"):
                codes, scales = self._quantized(weight.detach().flatten(0, 1))
                setattr(layer, f"{name}_weight", torch.nn.Parameter(codes.unflatten(0, weight.shape[:2]), False))
                layer.register_buffer(f"{name}_scale", scales.unflatten(0, weight.shape[:2]))

    def _quantized(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.format == "int4":
            codes, scales, _ = quant_int4(rows, group_size=self.group_size)
            return pack_nibbles(codes), scales
        return (quant_int8 if self.format == "int8" else quant_fp8)(rows, group_size=self.group_size)

    def apply(self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
        if not hasattr(layer, "w2_scale"):
            raise RuntimeError(f"{layer.label} is not quantized yet: call process_weights_after_loading first")
        options = {"w13_scale": layer.w13_scale.float(), "w2_scale": layer.w2_scale.float()}
        options |= {} if layer.activation == "silu" else {"activation": layer.activation}
        return layer.ops.fused_moe(x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids, **options)
