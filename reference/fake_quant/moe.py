"""The MoE layers. Every quantizer has a range for each of this rank's experts."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.nn.functional import linear

from kernproof.reference.fake_quant.linear import FakeQuantMethod, WithWeights, require_plain
from kernproof.reference.fake_quant.parallel import ParallelState
from kernproof.reference.fake_quant.registry import QuantModule, QuantModuleRegistry
from kernproof.reference.formulas.decoder.activations import gated
from kernproof.reference.formulas.moe import mix_experts
from kernproof.reference.layers import FusedMoE, UnquantizedFusedMoEMethod

_PRODUCTS = ("w13", "w2")
_LAYERS: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""By a key, which is all that a compiled graph can hold of a layer."""


def _quantizer(layer: Any, product: str, kind: str) -> Any:
    return getattr(layer, f"{product}_{kind}_quantizer")


def _weight(layer: Any, product: str) -> torch.Tensor:
    weight, quantizer = getattr(layer, f"{product}_weight"), _quantizer(layer, product, "weight")
    if not (quantizer._is_active and len(weight)):
        return weight
    return torch.stack([quantizer(weight[expert], expert) for expert in range(len(weight))])


class FakeQuantMoEMethod(FakeQuantMethod):
    """Weights alone go through the inner method. Quantized activations need its two products apart."""

    def apply(self, layer: Any, x: torch.Tensor, topk_weights: Any, topk_ids: Any) -> torch.Tensor:  # type: ignore[override]
        inner: Any = self.quant_method
        if not any(_quantizer(layer, each, kind)._is_active for each in _PRODUCTS for kind in ("input", "output")):
            view = WithWeights(layer, w13_weight=_weight(layer, "w13"), w2_weight=_weight(layer, "w2"))
            return inner.apply(view, x, topk_weights, topk_ids)
        if not torch.compiler.is_compiling():
            return _run_experts(layer, x, topk_weights, topk_ids)
        # Rows are counted at run time, so tracing would compile each expert anew for every count.
        tensors = (x, topk_weights, layer.w13_weight, layer.w2_weight)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            return torch.compiler.disable(_run_experts)(layer, x, topk_weights, topk_ids)
        return _run_experts_as_operator(layer._key, x, topk_weights, topk_ids)


def _run_experts(layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
    def multiply(product: str, expert: int, rows: torch.Tensor) -> torch.Tensor:
        rows = _quantizer(layer, product, "input")(rows, expert)
        weight = _quantizer(layer, product, "weight")(getattr(layer, f"{product}_weight")[expert], expert)
        return _quantizer(layer, product, "output")(linear(rows, weight), expert)

    def run(expert: int, rows: torch.Tensor) -> torch.Tensor:
        return multiply("w2", expert, gated(multiply("w13", expert, rows), layer.activation))

    return mix_experts(x, topk_weights, topk_ids, run)


@torch.library.custom_op("_kernproof::fake_quant_experts", mutates_args=())
def _run_experts_as_operator(
    key: int, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor
) -> torch.Tensor:
    return _run_experts(_LAYERS[key], x, topk_weights, topk_ids).contiguous()


_run_experts_as_operator.register_fake(lambda key, x, topk_weights, topk_ids: x.new_empty(x.shape))


@QuantModuleRegistry.register(FusedMoE)
class QuantFusedMoE(QuantModule):
    def _setup(self: Any) -> None:
        require_plain(self, UnquantizedFusedMoEMethod)
        for product in _PRODUCTS:
            for kind in ("input", "weight", "output"):
                self._add_quantizer(f"{product}_{kind}_quantizer", self.local_num_experts)
        self.quant_method = FakeQuantMoEMethod(self.quant_method)
        tensor_and_expert = (None, self.tp_group) if self.use_ep else (self.tp_group, None)
        self.parallel_state = ParallelState(self.parallel_state.data_parallel_group, *tensor_and_expert)
        self._take_key()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is another layer."""
        super().__setstate__(state)
        self._take_key()

    def _take_key(self) -> None:
        self._key = id(self)
        _LAYERS[self._key] = self

    def _split(self: Any, quantizer: str) -> tuple[int, list[int]] | None:
        axes = {"w13_weight": 0, "w13_output": 1, "w2_input": 1, "w2_weight": 1}
        axis = axes.get(quantizer.removesuffix("_quantizer"))
        return None if axis is None or self.use_ep or self.tp_size == 1 else (axis, [self.intermediate_span.length])
