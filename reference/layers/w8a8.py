"""Linear methods with 8-bit weights and 8-bit activations."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from kernproof._integers import ceil_div
from kernproof.reference.layers.methods import LinearMethodBase, flat_tokens, require_scales, require_whole_groups
from kernproof.reference.layers.shards import new_parameter


@dataclass(frozen=True)
class _EightBits(LinearMethodBase):
    weights: str | tuple[int, int] = "channel"
    activations: str = "token"
    code_dtype: ClassVar[torch.dtype]

    def __post_init__(self) -> None:
        if self.weights not in ("channel", "tensor") and not self._takes_blocks():
            raise ValueError(f"{type(self).__name__} has no weight scales by {self.weights!r}")
        if self.activations not in ("token", "tensor", "static"):
            raise ValueError(f"activations must be 'token', 'tensor' or 'static', got {self.activations!r}")

    def _takes_blocks(self) -> bool:
        return False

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
        def scales(*shape: int, **cut: Any) -> torch.Tensor:
            return new_parameter(shape, torch.float32, **cut, **extra_weight_attrs)

        rows, columns, parts = sum(output_partition_sizes), input_size_per_partition, len(output_partition_sizes)
        layer.weight = new_parameter((rows, columns), self.code_dtype, output_dim=0, input_dim=1, **extra_weight_attrs)
        if isinstance(self.weights, tuple):
            height, width = self.weights
            require_whole_groups(layer, height, width)
            cut = {"output_dim": 0, "input_dim": 1, "output_unit": height, "input_unit": width}
            layer.weight_scale = scales(ceil_div(rows, height), columns // width, **cut)
        elif self.weights == "tensor":
            layer.weight_scale = scales(parts, one_per_shard=True)
        else:
            layer.weight_scale = scales(rows, 1, output_dim=0)
        if self.activations == "static":
            layer.input_scale = scales(parts, one_per_shard=True)

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("weight_scale", "input_scale")[: 1 + (self.activations == "static")]:
            require_scales(layer, name, lowest=0.0)
            getattr(layer, name).detach().clamp_(min=torch.finfo(torch.float32).tiny)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        # Fused parts keep their own weight scales. They share one input, so they share the widest of its scales.
        scales = layer.weight_scale.float()
        if self.weights == "tensor":
            parts = zip(scales, layer.output_partition_sizes, strict=True)
            scales = torch.cat([scale.expand(rows, 1) for scale, rows in parts])
        options: dict[str, Any] = {"per_tensor": True} if self.activations == "tensor" else {}
        if self.activations == "static":
            options["scale"] = layer.input_scale.float().max()
        product = self._multiply(layer.ops, flat_tokens(x), options, layer.weight, scales, bias)
        return product.reshape(*x.shape[:-1], len(layer.weight))

    @abstractmethod
    def _multiply(
        self, ops: Any, x: torch.Tensor, options: dict[str, Any], weight: torch.Tensor, scales: torch.Tensor, bias: Any
    ) -> torch.Tensor:
        """Quantize x with `options`, and multiply."""


@dataclass(frozen=True)
class W8A8LinearMethod(_EightBits):
    """int8 `weight`, with a `weight_scale` by "channel" or "tensor".

    Activations get a scale by "token" or "tensor", with a zero point unless `symmetric`, or a "static" `input_scale`.
    """

    symmetric: bool = True
    code_dtype = torch.int8

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activations == "static" and not self.symmetric:
            raise ValueError("static activations with a zero point are not supported")

    def _multiply(
        self, ops: Any, x: torch.Tensor, options: dict[str, Any], weight: torch.Tensor, scales: torch.Tensor, bias: Any
    ) -> torch.Tensor:
        codes, x_scales, *shift = (ops.quant_int8 if self.symmetric else ops.quant_int8_asymmetric)(x, **options)
        zero_points = shift[0] if shift else None
        return ops.scaled_mm_int8(
            codes, weight, x_scales, scales, zero_points=zero_points, bias=bias, out_dtype=x.dtype
        )


@dataclass(frozen=True)
class Fp8LinearMethod(_EightBits):
    """As `W8A8LinearMethod`, in e4m3fn. `weights` may also be a block (rows, columns), whose width groups x too."""

    code_dtype = torch.float8_e4m3fn

    def _takes_blocks(self) -> bool:
        block = self.weights if isinstance(self.weights, tuple) else ()
        return len(block) == 2 and all(type(side) is int and side > 0 for side in block)

    def _multiply(
        self, ops: Any, x: torch.Tensor, options: dict[str, Any], weight: torch.Tensor, scales: torch.Tensor, bias: Any
    ) -> torch.Tensor:
        rows, size = self.weights if isinstance(self.weights, tuple) else (1, None)
        codes, x_scales = ops.quant_fp8(x, **(options or {"group_size": size}))
        return ops.scaled_mm_fp8(
            codes, weight, x_scales, scales, group_size=size, group_rows=rows, bias=bias, out_dtype=x.dtype
        )
