"""Experts whose weights are stored as codes. Activations stay as they are."""

from dataclasses import dataclass
from typing import Any

import torch

from kernproof.reference.formulas.quant.schemes import SCHEMES
from kernproof.reference.layers.moe_method import UnquantizedFusedMoEMethod
from kernproof.reference.quant import (
    nvfp4_global_scale,
    pack_nibbles,
    quant_fp8,
    quant_int4,
    quant_int8,
    quant_mx,
    quant_nvfp4,
)

_BLOCKS = {name: SCHEMES[name].block for name in ("mxfp4", "nvfp4")}


@dataclass(frozen=True)
class WeightOnlyFusedMoEMethod:
    """Loads plain experts, then rounds them to "int8", "fp8" or "int4", with a scale by row or by `group_size`, or
    to "mxfp4" or "nvfp4", whose groups are their own.
    """

    format: str = "int8"
    group_size: int | None = None

    def __post_init__(self) -> None:
        if self.format not in ("int8", "fp8", "int4", *_BLOCKS):
            raise ValueError(f"format must be 'int8', 'fp8', 'int4', 'mxfp4' or 'nvfp4', got {self.format!r}")
        if self.format in _BLOCKS and self.group_size not in (None, _BLOCKS[self.format]):
            raise ValueError(f"{self.format} has groups of {_BLOCKS[self.format]}, got {self.group_size}")

    def create_weights(self, layer: Any, *sizes: Any, **extra_weight_attrs: Any) -> None:
        step = _BLOCKS.get(self.format) or self.group_size or 1
        for width in sizes[1:3]:
            if width % step or (self.format == "int4" and width % 2):
                raise ValueError(f"{layer.label}: {width} inputs on a rank are no whole groups of {self.format} codes")
        UnquantizedFusedMoEMethod().create_weights(layer, *sizes, **extra_weight_attrs)

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("w13", "w2"):
            weight = getattr(layer, f"{name}_weight")
            if not hasattr(layer, f"{name}_scale"):
                if self.format == "nvfp4":
                    tops = [nvfp4_global_scale(expert) for expert in weight.detach()]
                    codes, scales = map(torch.cat, zip(*map(quant_nvfp4, weight.detach(), tops), strict=True))
                    layer.register_buffer(f"{name}_global_scale", torch.stack(tops).flatten())
                else:
                    codes, scales = self._quantized(weight.detach().flatten(0, 1))
                scales = scales.view(torch.uint8) if self.format in _BLOCKS else scales  # or a cast would change them
                setattr(layer, f"{name}_weight", torch.nn.Parameter(codes.unflatten(0, weight.shape[:2]), False))
                layer.register_buffer(f"{name}_scale", scales.unflatten(0, weight.shape[:2]))

    def _quantized(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.format == "mxfp4":
            return quant_mx(rows)
        if self.format == "int4":
            codes, scales, _ = quant_int4(rows, group_size=self.group_size)
            return pack_nibbles(codes), scales
        return (quant_int8 if self.format == "int8" else quant_fp8)(rows, group_size=self.group_size)

    def apply(self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
        if not hasattr(layer, "w2_scale"):
            raise RuntimeError(f"{layer.label} is not quantized yet: call process_weights_after_loading first")
        stored = {name: each for name, each in layer.named_buffers(recurse=False) if name.startswith(("w13_", "w2_"))}
        options = {
            name: each.view(SCHEMES[self.format].scales_dtype) if each.dtype == torch.uint8 else each.float()
            for name, each in stored.items()
        }
        options |= {} if layer.activation == "silu" else {"activation": layer.activation}
        return layer.ops.fused_moe(x, layer.w13_weight, layer.w2_weight, topk_weights, topk_ids, **options)
