"""The parallel linear layers. `ReplicatedLinear`, which routes tokens to experts, is left as it is."""

from dataclasses import replace
from typing import Any

import torch

from kernproof.reference.fake_quant.config import QuantizerError
from kernproof.reference.fake_quant.registry import QuantModule, QuantModuleRegistry
from kernproof.reference.layers import (
    ColumnParallelLinear,
    LinearMethodBase,
    RowParallelLinear,
    UnquantizedLinearMethod,
)


class WithWeights:
    """A layer as a `quant_method` reads it, but for some weights. The layer itself is never changed."""

    def __init__(self, layer: Any, **weights: torch.Tensor) -> None:
        self._layer, self._weights = layer, weights

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._layer, name)


def require_plain(layer: Any, plain: type) -> None:
    if not isinstance(layer.quant_method, plain):
        raise QuantizerError(f"it is already quantized, by {type(layer.quant_method).__name__}")


class FakeQuantMethod(LinearMethodBase):
    """Quantizes the input and the weight, calls the inner method, and quantizes the output."""

    def __init__(self, quant_method: LinearMethodBase) -> None:
        self.quant_method = quant_method

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        self.quant_method.create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.quant_method.process_weights_after_loading(layer)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        x, weight = layer.input_quantizer(x), layer.weight_quantizer(layer.weight)
        return layer.output_quantizer(self.quant_method.apply(WithWeights(layer, weight=weight), x, bias))


@QuantModuleRegistry.register({ColumnParallelLinear: "ColumnParallelLinear", RowParallelLinear: "RowParallelLinear"})
class QuantLinear(QuantModule):
    def _setup(self: Any) -> None:
        require_plain(self, UnquantizedLinearMethod)
        for kind in ("input", "weight", "output"):
            self._add_quantizer(f"{kind}_quantizer")
        self.quant_method = FakeQuantMethod(self.quant_method)
        self.parallel_state = replace(self.parallel_state, tensor_parallel_group=self.tp_group)

    def _split(self: Any, quantizer: str) -> tuple[int, list[int]] | None:
        if self.tp_size == 1:
            return None
        if isinstance(self, RowParallelLinear):
            return None if quantizer == "output_quantizer" else (1, [self.input_size_per_partition])
        rows = self.output_partition_sizes
        return {"weight_quantizer": (0, rows), "output_quantizer": (1, rows)}.get(quantizer)
