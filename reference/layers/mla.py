"""Multi-head latent attention, as in DeepSeek V2."""

from typing import Any

import torch
from torch import nn

from kernproof.reference.layers.attention import CachingLayer, attend, read_sequences, split_sequences
from kernproof.reference.layers.batch import AttentionMetadata


class MLAAttention(CachingLayer):
    """Causal attention whose cache holds, for each token, one latent vector and one rotary key for all heads.

    `kv_b_proj` expands a latent to each head's key and value. It is simply called, so it may have any `quant_method`.
    """

    def __init__(
        self,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        kv_b_proj: nn.Module,
        *,
        prefix: str = "",
        ops: Any = None,
    ) -> None:
        super().__init__(prefix, ops)
        self.num_heads, self.scale, self.v_head_dim = num_heads, scale, v_head_dim
        self.qk_nope_head_dim, self.qk_rope_head_dim = qk_nope_head_dim, qk_rope_head_dim
        self.q_lora_rank, self.kv_lora_rank, self.kv_b_proj = q_lora_rank, kv_lora_rank, kv_b_proj
        self.head_size = kv_lora_rank + qk_rope_head_dim
        if self.head_size % 2:
            raise ValueError(f"{self.label}: kv_lora_rank + qk_rope_head_dim must be even, got {self.head_size}")

    def allocate_kv_cache(self, num_blocks: int, block_size: int, dtype: torch.dtype, device: Any = None) -> None:
        self.kv_cache = torch.zeros(num_blocks, block_size, self.head_size, dtype=dtype, device=device)

    def forward(
        self, q: torch.Tensor, kv_c_normed: torch.Tensor, k_pe: torch.Tensor, metadata: AttentionMetadata | None = None
    ) -> torch.Tensor:
        """q[T, heads, nope + rope], kv_c_normed[T, kv_lora_rank] and k_pe[T, 1, rope] give [T, heads * v_head_dim]."""
        q = q.reshape(len(q), self.num_heads, self.qk_nope_head_dim + self.qk_rope_head_dim)
        latents = torch.cat([kv_c_normed, k_pe.reshape(len(q), self.qk_rope_head_dim)], dim=1)
        if metadata is not None and self.uses_cache(metadata) and len(q):
            # kv_write moves two tensors of one shape, so it is given the halves of each row.
            halves = (*latents[:, None].chunk(2, -1), *self.kv_cache[:, :, None].chunk(2, -1))
            self.ops.kv_write(*halves, metadata.slot_mapping)
            contexts = read_sequences(self.kv_cache, metadata)
        else:
            contexts = list(split_sequences(latents, metadata))
        pairs = zip(split_sequences(q, metadata), contexts, strict=True)
        outputs = [attend(query, *self._expand(context), self.scale, causal=True) for query, context in pairs]
        return torch.cat(outputs).flatten(1)

    def _expand(self, latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        kv_c, k_pe = latents.split([self.kv_lora_rank, self.qk_rope_head_dim], dim=1)
        expanded = self.kv_b_proj(kv_c)
        by_head = (expanded[0] if isinstance(expanded, tuple) else expanded).unflatten(1, (self.num_heads, -1))
        k_nope, value = by_head.split([self.qk_nope_head_dim, self.v_head_dim], dim=2)
        return torch.cat([k_nope, k_pe[:, None].expand(-1, self.num_heads, -1)], dim=2), value
