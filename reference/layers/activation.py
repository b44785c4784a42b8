"""The gated activation of an MLP."""

from typing import Any

import torch

from kernproof.reference.layers.base import Layer
from kernproof.reference.layers.methods import flat_tokens


class SiluAndMul(Layer):
    """silu(gate) * up, of a last axis that holds gate and then up."""

    def __init__(self, prefix: str = "", ops: Any = None) -> None:
        super().__init__(prefix, ops)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.call("act_and_mul", flat_tokens(x)).reshape(*x.shape[:-1], x.shape[-1] // 2)
