"""Attention layers. They take flat batches [tokens, heads * head_size]; `num_heads` counts this rank's heads."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from kernproof._integers import ceil_div
from kernproof.reference.layers.base import Layer
from kernproof.reference.layers.batch import AttentionMetadata


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, causal: bool, window: int | None = None
) -> torch.Tensor:
    """One sequence, [tokens, heads, size], in at least float32. The queries are the last of the keys' tokens."""
    wide = torch.promote_types(query.dtype, torch.float32)
    grouped = query.to(wide).unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key.to(wide)) * scale
    places = torch.arange(len(key), device=key.device)
    behind = torch.arange(len(key) - len(query), len(key), device=key.device)[:, None] - places
    if causal:
        scores = scores.masked_fill(behind < 0, -math.inf)
    if window is not None:
        scores = scores.masked_fill(behind.abs() >= window, -math.inf)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), value.to(wide)).flatten(1, 2).to(query.dtype)


def split_sequences(tokens: torch.Tensor, metadata: AttentionMetadata | None) -> Sequence[torch.Tensor]:
    return [tokens] if metadata is None or not len(tokens) else tokens.split(metadata.query_lens)


def read_sequences(cache: torch.Tensor, metadata: Any) -> list[torch.Tensor]:
    """Each sequence's tokens from a cache [blocks, block_size, ...]."""
    return [
        cache[blocks[: ceil_div(length, cache.shape[1])]].flatten(0, 1)[:length]
        for blocks, length in zip(metadata.block_table, metadata.seq_lens.tolist(), strict=True)
    ]


class CachingLayer(Layer):
    """A layer with a paged `kv_cache`, which is no part of its state dict."""

    kv_cache: Any = None

    def allocate_kv_cache(self, num_blocks: int, block_size: int, dtype: torch.dtype, device: Any = None) -> None:
        raise NotImplementedError

    def uses_cache(self, metadata: AttentionMetadata | None) -> bool:
        if metadata is None or metadata.block_table is None:
            return False
        if self.kv_cache is None:
            raise RuntimeError(f"{self.label} has no cache: call allocate_kv_caches first")
        return True


def allocate_kv_caches(
    model: nn.Module, num_blocks: int, block_size: int, dtype: torch.dtype, device: Any = None
) -> None:
    """Give every attention layer a new cache for activations of `dtype`."""
    for module in model.modules():
        if isinstance(module, CachingLayer):
            module.allocate_kv_cache(num_blocks, block_size, dtype, device)


class Attention(CachingLayer):
    """Causal attention. A token sees itself and those before it: at most `per_layer_sliding_window` in all.

    With a block table in `metadata`, new keys and values go to the paged cache and attention reads it.
    Without one the sequences are whole, no op is called, and gradients flow.
    """

    causal = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        *,
        per_layer_sliding_window: int | None = None,
        prefix: str = "",
        ops: Any = None,
    ) -> None:
        super().__init__(prefix, ops)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.sliding_window = per_layer_sliding_window
        if self.num_kv_heads < 1 or num_heads % self.num_kv_heads:
            raise ValueError(f"{self.label}: {num_heads} query heads cannot share {num_kv_heads} KV heads evenly")
        if self.sliding_window is not None and self.sliding_window < 1:
            raise ValueError(f"{self.label}: a sliding window holds at least one token, got {self.sliding_window}")

    def allocate_kv_cache(self, num_blocks: int, block_size: int, dtype: torch.dtype, device: Any = None) -> None:
        shape = (2, num_blocks, block_size, self.num_kv_heads, self.head_size)
        self.kv_cache = torch.zeros(shape, dtype=dtype, device=device)

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, metadata: AttentionMetadata | None = None
    ) -> torch.Tensor:
        query = self._heads(query, self.num_heads)
        key, value = self._heads(key, self.num_kv_heads), self._heads(value, self.num_kv_heads)
        if not self.uses_cache(metadata):
            return self._attend(*(split_sequences(each, metadata) for each in (query, key, value)))
        self._write(key, value, metadata)
        return self._read(query, metadata).flatten(1)

    def _heads(self, tokens: torch.Tensor, heads: int) -> torch.Tensor:
        if tokens.shape[1:] not in ((heads * self.head_size,), (heads, self.head_size)):
            raise ValueError(f"{self.label} takes [tokens, {heads} * {self.head_size}], got {list(tokens.shape)}")
        return tokens.reshape(len(tokens), heads, self.head_size)

    def _attend(self, *sequences: Sequence[torch.Tensor]) -> torch.Tensor:
        outputs = [
            attend(query, key, value, self.scale, self.causal, self.sliding_window)
            for query, key, value in zip(*sequences, strict=True)
        ]
        return torch.cat(outputs).flatten(1)

    def _write(self, key: torch.Tensor, value: torch.Tensor, metadata: Any) -> None:
        self.ops.kv_write(key, value, self.kv_cache[0], self.kv_cache[1], metadata.slot_mapping)

    def _read(self, query: torch.Tensor, metadata: Any) -> torch.Tensor:
        # An option is passed only where it is needed, so that a kernel for plain decoding can answer those steps.
        options: dict[str, Any] = {} if self.causal else {"causal": False}
        if self.scale != self.head_size**-0.5:
            options["scale"] = self.scale
        if metadata.query_lens != [1] * len(metadata.seq_lens):
            options["query_start_loc"] = metadata.query_start_loc
        if self.sliding_window is not None:
            options["sliding_window"] = self.sliding_window
        return self.ops.paged_attention(query, *self.kv_cache, metadata.block_table, metadata.seq_lens, **options)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, num_kv_heads={self.num_kv_heads}, head_size={self.head_size}"


class EncoderOnlyAttention(Attention):
    """Every token sees its whole sequence, or those less than a window away. Nothing is cached."""

    causal = False

    def allocate_kv_cache(self, num_blocks: int, block_size: int, dtype: torch.dtype, device: Any = None) -> None:
        pass

    def uses_cache(self, metadata: AttentionMetadata | None) -> bool:
        return False


class CrossAttention(Attention):
    """A decoder's queries see all of their encoder's tokens. In `metadata`, all but `query_start_loc` is the encoder's.

    With a cache, the encoder's keys and values are given once, and are None in later steps.
    """

    causal = False

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        metadata: AttentionMetadata | None = None,
    ) -> torch.Tensor:
        if self.sliding_window is not None:
            raise ValueError(f"{self.label}: cross attention has no sliding window")
        query = self._heads(query, self.num_heads)
        given = [self._heads(each, self.num_kv_heads) for each in (key, value) if each is not None]
        if self.uses_cache(metadata) and len(given) != 1:
            if given:
                self._write(given[0], given[1], metadata)
            return self._read(query, metadata).flatten(1)
        if len(given) != 2:
            raise ValueError(f"{self.label} needs both keys and values, unless both are in its cache")
        if metadata is None:
            return self._attend([query], *([each] for each in given))
        if metadata.seq_lens is None:
            raise ValueError(f"{self.label} needs the encoder's lengths as seq_lens")
        lengths = metadata.seq_lens.tolist()
        return self._attend(query.split(metadata.query_lens), *(each.split(lengths) for each in given))
