"""Rotary position embedding. Element i of a head is paired with element i + head_size / 2."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


class RotaryEmbedding(nn.Module):
    """`scaling` is a config's `rope_scaling`, of the type "default", "linear" or "llama3". Angles are in float64."""

    def __init__(self, head_size: int, base: float = 10000.0, scaling: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        if head_size % 2:
            raise ValueError(f"rotary embedding needs an even head size, got {head_size}")
        self.head_size = head_size
        # Not a buffer, which casting the model would round.
        self.frequencies = [_scaled(base ** (-index / head_size), scaling or {}) for index in range(0, head_size, 2)]

    def forward(
        self, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        angles = positions[:, None, None] * torch.tensor(self.frequencies, dtype=torch.float64, device=query.device)
        wide = torch.promote_types(query.dtype, torch.float32)
        cos, sin = angles.cos().to(wide), angles.sin().to(wide)

        def rotate(x: torch.Tensor) -> torch.Tensor:
            first, second = x.flatten(1).unflatten(1, (-1, self.head_size)).chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).reshape(x.shape).to(x.dtype)

        return rotate(query), rotate(key)


def _scaled(frequency: float, scaling: Mapping[str, Any]) -> float:
    kind = scaling.get("rope_type", scaling.get("type", "default"))

    def setting(name: str) -> float:
        value = scaling.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
            raise ValueError(f"rope scaling lacks a usable setting: {name} must be a positive number, got {value!r}")
        return value

    if kind == "default":
        return frequency
    if kind == "linear":
        return frequency / setting("factor")
    if kind == "llama3":
        turns = setting("original_max_position_embeddings") * frequency / (2 * math.pi)
        low, high = setting("low_freq_factor"), setting("high_freq_factor")
        kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
        return frequency * (kept + (1 - kept) / setting("factor"))
    raise ValueError(f"rope scaling of type {kind!r} is not supported: only default, linear and llama3 are")
