"""Attention layers. A row is one head of one token, and keys and values are rounded before they are cached."""

from dataclasses import replace
from typing import Any

import torch

from kernproof.reference.fake_quant.registry import QuantModule, QuantModuleRegistry
from kernproof.reference.layers import Attention, MLAAttention


def _add_quantizers(layer: Any, *names: str) -> None:
    for name in names:
        layer._add_quantizer(f"{name}_bmm_quantizer")
    layer.parallel_state = replace(layer.parallel_state, tensor_parallel_group=layer.tp_group)


def _by_head(quantizer: Any, tokens: Any, head_size: int) -> Any:
    """Cross attention may have no keys. A width that is no whole heads is for the layer to refuse."""
    if tokens is None or not quantizer.is_enabled or tokens.shape[-1] % head_size:
        return tokens
    return quantizer(tokens.unflatten(-1, (tokens.shape[-1] // head_size, head_size))).flatten(-2)


@QuantModuleRegistry.register(Attention)
class QuantAttention(QuantModule):
    def _setup(self) -> None:
        _add_quantizers(self, "q", "k", "v")

    def forward(self: Any, query: torch.Tensor, key: Any, value: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        query = _by_head(self.q_bmm_quantizer, query, self.head_size)
        key = _by_head(self.k_bmm_quantizer, key, self.head_size)
        value = _by_head(self.v_bmm_quantizer, value, self.head_size)
        return super().forward(query, key, value, *args, **kwargs)


@QuantModuleRegistry.register(MLAAttention)
class QuantMLAAttention(QuantModule):
    def _setup(self) -> None:
        _add_quantizers(self, "q", "kv_c", "k_pe")

    def forward(
        self: Any, q: torch.Tensor, kv_c_normed: torch.Tensor, k_pe: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        q = _by_head(self.q_bmm_quantizer, q, self.qk_nope_head_dim + self.qk_rope_head_dim)
        return super().forward(q, self.kv_c_bmm_quantizer(kv_c_normed), self.k_pe_bmm_quantizer(k_pe), *args, **kwargs)
