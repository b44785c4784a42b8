"""The embedding and the logits with adapters, which may also add tokens of their own.

Each adapter numbers its added tokens from the base vocabulary's size on. Every rank holds all of these slots.
"""

import math
from typing import Any

import torch
from torch import nn

from kernproof.reference.layers import LogitsProcessor, ParallelLMHead, VocabParallelEmbedding
from kernproof.reference.lora.base import BaseLayerWithLoRA, put
from kernproof.reference.lora.config import LoRAConfig


class _WithAddedTokens(BaseLayerWithLoRA):
    embeddings_tensors: torch.Tensor
    """[slots, lora_extra_vocab_size, hidden]"""

    @property
    def lora_b_stacked(self) -> torch.Tensor:
        """A view [slots, 1, outputs, rank]."""
        return self._b[:, None]

    def create_lora_weights(self, max_loras: int, lora_config: LoRAConfig, model_config: Any = None) -> None:
        super().create_lora_weights(max_loras, lora_config, model_config)
        self.register_buffer("_added", self._a.new_zeros(max_loras, dtype=torch.int64), persistent=False)

    def _vocabulary_sizes(self, embeddings_tensor: Any, lora_bias: Any) -> list[int]:
        """The sizes that an adapter with these added tokens may have along the vocabulary."""
        if lora_bias is not None:
            raise ValueError("it takes no bias")
        original, (most, hidden) = self.base_layer.org_vocab_size, self.embeddings_tensors.shape[1:]
        if embeddings_tensor is None:
            return [original]
        self._check_tensor("embeddings_tensor", embeddings_tensor, (None, hidden))
        if len(embeddings_tensor) > most:
            raise ValueError(f"the adapter adds {len(embeddings_tensor)} tokens, but lora_extra_vocab_size is {most}")
        return [original, original + len(embeddings_tensor)]

    def _store(self, index: int, lora_a: Any, lora_b: Any, embeddings_tensor: Any, lora_bias: Any) -> None:
        put(self._a_by_inputs(index), lora_a)
        put(self._b[index].T, lora_b)
        put(self.embeddings_tensors[index], embeddings_tensor)
        self._added[index] = 0 if embeddings_tensor is None else len(embeddings_tensor)

    def _a_by_inputs(self, index: int) -> torch.Tensor:
        raise NotImplementedError

    def _added_counts(self, slots: torch.Tensor) -> torch.Tensor:
        return self._added[slots].masked_fill(slots < 0, 0)


class VocabParallelEmbeddingWithLoRA(_WithAddedTokens):
    """A is [vocabulary, r] and B is [r, hidden]. `embeddings_tensor` has a row for each added token."""

    @classmethod
    def can_replace_layer(
        cls, source_layer: nn.Module, lora_config: LoRAConfig, packed_modules_list: list[str], model_config: Any = None
    ) -> bool:
        return isinstance(source_layer, VocabParallelEmbedding) and not isinstance(source_layer, ParallelLMHead)

    @property
    def lora_a_stacked(self) -> torch.Tensor:
        """[slots, vocabulary, rank]"""
        return self._a

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        base, tokens = self.base_layer, input_.reshape(-1)
        slots = self.punica_wrapper.slots_of(len(tokens), tokens.device)
        if slots is None:
            return base(input_)
        limits = base.org_vocab_size + self._added_counts(slots)
        if tokens.is_cpu and not torch.compiler.is_compiling():
            for place in ((tokens < 0) | (tokens >= limits)).nonzero()[:1, 0]:
                raise ValueError(f"{self._label}: token {tokens[place]} is outside its vocabulary of {limits[place]}")
        is_added = tokens >= base.org_vocab_size
        y = base(tokens.masked_fill(is_added, 0))
        if most := self.lora_config.lora_extra_vocab_size:
            rows = self.embeddings_tensors[slots, (tokens - base.org_vocab_size).clamp(0, most - 1)]
            y = torch.where(is_added[:, None], rows.to(y.dtype).masked_fill((tokens >= limits)[:, None], 0), y)
        added = y if y.dtype == self._b.dtype else torch.zeros_like(y, dtype=self._b.dtype)
        base.ops.lora_embedding(added, tokens, self._a, self._b, slots)
        return (y if added is y else y.add_(added)).view(*input_.shape, y.shape[1])

    def _slot_shapes(self, config: LoRAConfig) -> dict[str, tuple[int, ...]]:
        rank, extra, hidden = config.max_lora_rank, config.lora_extra_vocab_size, self.base_layer.embedding_dim
        tokens = self.base_layer.org_vocab_size + extra
        return {"_a": (tokens, rank), "_b": (hidden, rank), "embeddings_tensors": (extra, hidden)}

    def _check(self, lora_a: Any, lora_b: Any, embeddings_tensor: Any, lora_bias: Any) -> None:
        sizes = self._vocabulary_sizes(embeddings_tensor, lora_bias)
        self._check_pair(lora_a, lora_b, sizes, [self.base_layer.embedding_dim])

    def _a_by_inputs(self, index: int) -> torch.Tensor:
        return self._a[index]


class LogitsProcessorWithLoRA(_WithAddedTokens):
    """A is [hidden, r] and B is [r, vocabulary]. `embeddings_tensor` has the head's row for each added token.

    The logits get `lora_extra_vocab_size` more columns, which are -inf where a row's adapter has no such token.
    """

    def __init__(
        self,
        base_layer: LogitsProcessor,
        hidden_size: int,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(base_layer)
        self.hidden_size = hidden_size
        self._like = torch.empty(0, dtype=dtype, device=device)

    @property
    def lora_a_stacked(self) -> torch.Tensor:
        """A view [slots, 1, rank, hidden]."""
        return self._a[:, None]

    def forward(
        self, lm_head: Any, hidden_states: torch.Tensor, embedding_bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        base, extra = self.base_layer, self.embeddings_tensors.shape[1]
        if base.logits_as_input:
            return base(lm_head, hidden_states, embedding_bias)
        slots = self.punica_wrapper.slots_of(hidden_states.shape[:-1].numel(), hidden_states.device, logits=True)
        if slots is None:
            logits = base(lm_head, hidden_states, embedding_bias)
            return nn.functional.pad(logits, (0, extra), value=-math.inf) if extra else logits
        ops, rows = lm_head.ops, hidden_states.reshape(len(slots), hidden_states.shape[-1])
        logits, rows = base._get_logits(rows, lm_head, embedding_bias), rows.to(self._a.dtype)
        if extra:
            logits = torch.cat([logits, ops.lora_shrink(rows, self.embeddings_tensors, slots).to(logits.dtype)], 1)
        self._add_expanded(ops, logits, ops.lora_shrink(rows, self._a, slots), slots)
        if base.soft_cap is not None:
            logits = (logits / base.soft_cap).tanh() * base.soft_cap
        if base.scale != 1.0:
            logits = logits * base.scale
        # After the soft cap, which would make -inf finite.
        is_missing = torch.arange(extra, device=slots.device) >= self._added_counts(slots)[:, None]
        logits[:, base.org_vocab_size :].masked_fill_(is_missing, -math.inf)
        return logits.reshape(*hidden_states.shape[:-1], logits.shape[1])

    def _dtype_and_device(self) -> tuple[torch.dtype, torch.device]:
        return self._like.dtype, self._like.device

    def _slot_shapes(self, config: LoRAConfig) -> dict[str, tuple[int, ...]]:
        rank, extra, hidden = config.max_lora_rank, config.lora_extra_vocab_size, self.hidden_size
        tokens = self.base_layer.org_vocab_size + extra
        return {"_a": (rank, hidden), "_b": (tokens, rank), "embeddings_tensors": (extra, hidden)}

    def _check(self, lora_a: Any, lora_b: Any, embeddings_tensor: Any, lora_bias: Any) -> None:
        self._check_pair(lora_a, lora_b, [self.hidden_size], self._vocabulary_sizes(embeddings_tensor, lora_bias))

    def _a_by_inputs(self, index: int) -> torch.Tensor:
        return self._a[index].T
