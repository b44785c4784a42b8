"""Rotary position embedding. Element i of a head is paired with element i + head_size / 2."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from kernproof.reference.layers.base import Layer, needs_formula

_MOST_TABULATED = 2**15


class RotaryEmbedding(Layer):
    """`scaling` is a config's `rope_scaling`, of the type "default", "linear" or "llama3". Angles are in float64.

    With `inplace` it may overwrite the query and the key that it is given.
    """

    def __init__(
        self,
        head_size: int,
        base: float = 10000.0,
        scaling: Mapping[str, Any] | None = None,
        *,
        inplace: bool = False,
        prefix: str = "",
        ops: Any = None,
    ) -> None:
        super().__init__(prefix, ops)
        if head_size % 2:
            raise ValueError(f"rotary embedding needs an even head size, got {head_size}")
        self.head_size, self.inplace = head_size, inplace
        # Not a buffer, which casting the model would round.
        self.frequencies = [_scaled(base ** (-index / head_size), scaling or {}) for index in range(0, head_size, 2)]

    def forward(
        self, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.inplace or needs_formula(query, key):
            query, key = query.clone(), key.clone()
        rows, cos_sin = self._rows_and_table(positions, torch.promote_types(query.dtype, torch.float32))
        heads = [each.flatten(1).unflatten(1, (-1, self.head_size)) for each in (query, key)]
        self.call("rotary_embedding", rows, *heads, cos_sin)
        return heads[0].reshape(query.shape), heads[1].reshape(key.shape)

    def _rows_and_table(self, positions: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """All layers share a table of the first positions. Any others get one of their own, with a row a token."""
        can_look = not (torch.compiler.is_compiling() or positions.is_meta or positions.is_floating_point())
        if (
            can_look
            and len(positions)
            and int(positions.min()) >= 0
            and (last := int(positions.max())) < _MOST_TABULATED
        ):
            return positions.long(), _first_rows(
                2 ** last.bit_length(), tuple(self.frequencies), dtype, positions.device
            )
        return torch.arange(len(positions), device=positions.device), _table(positions, self.frequencies, dtype)


def _table(positions: torch.Tensor, frequencies: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
    angles = positions[:, None] * torch.tensor(frequencies, dtype=torch.float64, device=positions.device)
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype)


@lru_cache(maxsize=2)
def _first_rows(count: int, frequencies: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return _table(torch.arange(count, device=device), frequencies, dtype)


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
