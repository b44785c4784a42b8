"""Root-mean-square normalisation."""

from typing import Any

import torch
from torch import nn

from kernproof.reference.layers.base import Layer, needs_formula
from kernproof.reference.layers.methods import flat_tokens


class RMSNorm(Layer):
    """x / sqrt(mean(x^2) + eps) * (weight + weight_offset), rounded once. Gemma's `weight_offset` is 1."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
        prefix: str = "",
        ops: Any = None,
    ) -> None:
        super().__init__(prefix, ops)
        self.eps, self.weight_offset = eps, weight_offset
        self.weight = nn.Parameter(torch.full((hidden_size,), 1 - weight_offset, dtype=dtype), requires_grad=False)

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        """With a residual [tokens, hidden], it returns (the norm of their sum, their sum), and may overwrite both."""
        if residual is None:
            return self._norm(x)
        if needs_formula(x, residual, self.weight) or residual.dtype != x.dtype:
            residual = residual + x
            return self._norm(residual), residual
        self.ops.fused_add_rms_norm(x, residual, self._weight_for(x), **self._options())
        return x, residual

    def by_heads(self, x: torch.Tensor) -> torch.Tensor:
        """Of x[tokens, heads * hidden_size], each head by itself."""
        return self._norm(x, head_size=len(self.weight))

    def _norm(self, x: torch.Tensor, **options: Any) -> torch.Tensor:
        return self.call("rms_norm", flat_tokens(x), self._weight_for(x), **self._options(), **options).reshape(x.shape)

    def _weight_for(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight if self.weight.dtype in (x.dtype, torch.float64) else self.weight.float()

    def _options(self) -> dict[str, float]:
        return {"eps": self.eps} | ({"weight_offset": self.weight_offset} if self.weight_offset else {})
