"""The embedding and the LM head, with the vocabulary cut across ranks."""

import math
from typing import Any, Self

import torch
from torch import nn
from torch.nn.functional import embedding

from kernproof._integers import round_up
from kernproof.reference.layers.base import Layer
from kernproof.reference.layers.methods import QuantizationConfig, UnquantizedLinearMethod, method_for
from kernproof.reference.layers.shards import Span, check_loadable, copy_span, new_parameter

DEFAULT_VOCAB_PADDING_SIZE = 64


def pad_vocab_size(vocab_size: int, pad_to: int = DEFAULT_VOCAB_PADDING_SIZE) -> int:
    return round_up(vocab_size, pad_to)


class UnquantizedEmbeddingMethod(UnquantizedLinearMethod):
    def embedding(self, layer: Any, input_: torch.Tensor) -> torch.Tensor:
        return embedding(input_, layer.weight)


class VocabParallelEmbedding(Layer):
    """A rank's rows are its original tokens (`org_span`), padding, its added tokens (`added_span`), padding.

    A checkpoint holds the `org_num_embeddings` original tokens. Adapters add the others, whose rows start as zeros.
    """

    weight: nn.Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        params_dtype: torch.dtype | None = None,
        org_num_embeddings: int | None = None,
        padding_size: int = DEFAULT_VOCAB_PADDING_SIZE,
        quant_config: QuantizationConfig | None = None,
        prefix: str = "",
        *,
        disable_tp: bool = False,
        ops: Any = None,
    ) -> None:
        super().__init__(prefix, ops, disable_tp)
        self.num_embeddings, self.embedding_dim, self.padding_size = num_embeddings, embedding_dim, padding_size
        self.org_vocab_size = num_embeddings if org_num_embeddings is None else org_num_embeddings
        self.num_added_embeddings = num_embeddings - self.org_vocab_size
        if not 0 < self.org_vocab_size <= num_embeddings:
            raise ValueError(f"{self.label}: {self.org_vocab_size} original tokens do not fit {num_embeddings} in all")
        self.params_dtype = params_dtype or torch.get_default_dtype()
        multiple = math.lcm(padding_size, self.tp_size)
        self.org_vocab_size_padded = pad_vocab_size(self.org_vocab_size, multiple)
        self.num_embeddings_padded = self.org_vocab_size_padded + pad_vocab_size(self.num_added_embeddings, multiple)
        self.num_embeddings_per_partition = self.num_embeddings_padded // self.tp_size
        self.org_span, self.added_span = self._spans(self.tp_rank)

        self.quant_method = method_for(self, quant_config, prefix, UnquantizedEmbeddingMethod())
        sizes = (embedding_dim, [self.num_embeddings_per_partition], embedding_dim, self.num_embeddings_padded)
        self.quant_method.create_weights(self, *sizes, self.params_dtype, weight_loader=self.weight_loader)

    def _spans(self, rank: int) -> tuple[Span, Span]:
        def span(total: int, rows: int, offset: int) -> Span:
            start = min(rank * rows, total)
            return Span(total, start, min(rows, total - start), offset)

        org_rows = self.org_vocab_size_padded // self.tp_size
        added_rows = self.num_embeddings_per_partition - org_rows
        return span(self.org_vocab_size, org_rows, 0), span(self.num_added_embeddings, added_rows, org_rows)

    def get_sharded_to_full_mapping(self) -> list[int]:
        """For each token in turn and then for the padding, its place among the rows of all ranks put together."""
        places: list[int] = []
        for kind in (0, 1):
            for rank in range(self.tp_size):
                span = self._spans(rank)[kind]
                first = rank * self.num_embeddings_per_partition + span.offset
                places += range(first, first + span.length)
        return places + sorted(set(range(self.num_embeddings_padded)).difference(places))

    def weight_loader(self, param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
        check_loadable(loaded_weight, [self.org_vocab_size, *param.shape[1:]], param.dtype)
        copy_span(self.ops, param, loaded_weight, 0, self.org_span)
        param.detach()[self.org_span.length :] = 0

    def local_rows(self, input_: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's row on this rank (0 if it has none here), and whether it has one."""
        org, added = input_ - self.org_span.start, input_ - self.org_vocab_size - self.added_span.start
        is_org, is_added = (org >= 0) & (org < self.org_span.length), (added >= 0) & (added < self.added_span.length)
        return org * is_org + (added + self.added_span.offset) * is_added, is_org | is_added

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        if input_.is_cpu and not torch.compiler.is_compiling():
            unknown = input_[(input_ < 0) | (input_ >= self.num_embeddings)]
            if unknown.numel():
                raise ValueError(f"{self.label}: token {unknown[0]} is outside the vocabulary of {self.num_embeddings}")
        rows, here = self.local_rows(input_)
        return self.tp_group.all_reduce(self.quant_method.embedding(self, rows).masked_fill(~here[..., None], 0))

    def extra_repr(self) -> str:
        return f"num_embeddings={self.num_embeddings}, embedding_dim={self.embedding_dim}, tp_size={self.tp_size}"


class ParallelLMHead(VocabParallelEmbedding):
    """The weights of the output projection. `LogitsProcessor` multiplies by them."""

    bias: nn.Parameter | None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        bias: bool = False,
        params_dtype: torch.dtype | None = None,
        org_num_embeddings: int | None = None,
        padding_size: int = DEFAULT_VOCAB_PADDING_SIZE,
        quant_config: QuantizationConfig | None = None,
        prefix: str = "",
        *,
        disable_tp: bool = False,
        ops: Any = None,
    ) -> None:
        super().__init__(
            *(num_embeddings, embedding_dim, params_dtype, org_num_embeddings, padding_size, quant_config, prefix),
            disable_tp=disable_tp,
            ops=ops,
        )
        self.register_parameter("bias", None)
        if bias:
            rows = self.num_embeddings_per_partition
            self.bias = new_parameter([rows], self.params_dtype, output_dim=0, weight_loader=self.weight_loader)

    def tie_weights(self, embed_tokens: VocabParallelEmbedding) -> Self:
        if (embed_tokens.weight.shape, embed_tokens.org_span) != (self.weight.shape, self.org_span):
            raise ValueError(f"{self.label} cannot be tied to {embed_tokens.label}: they are cut differently")
        self.weight = embed_tokens.weight
        return self

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        raise RuntimeError(f"{self.label} is not called: pass it to a LogitsProcessor")


class LogitsProcessor(nn.Module):
    """Hidden states to logits [..., vocab_size], on every rank: scale * soft_cap * tanh(product / soft_cap)."""

    def __init__(
        self,
        vocab_size: int,
        org_vocab_size: int | None = None,
        scale: float = 1.0,
        logits_as_input: bool = False,
        soft_cap: float | None = None,
    ) -> None:
        super().__init__()
        self.vocab_size, self.org_vocab_size = vocab_size, org_vocab_size or vocab_size
        self.scale, self.logits_as_input, self.soft_cap = scale, logits_as_input, soft_cap

    def forward(
        self, lm_head: Any, hidden_states: torch.Tensor, embedding_bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The bias is `embedding_bias`, or else the head's own. Only the original tokens get a logit."""
        logits = hidden_states if self.logits_as_input else self._get_logits(hidden_states, lm_head, embedding_bias)
        if self.soft_cap is not None:
            logits = torch.tanh(logits / self.soft_cap) * self.soft_cap
        return logits if self.scale == 1.0 else logits * self.scale

    def _get_logits(
        self, hidden_states: torch.Tensor, lm_head: Any, embedding_bias: torch.Tensor | None
    ) -> torch.Tensor:
        bias = getattr(lm_head, "bias", None) if embedding_bias is None else embedding_bias
        logits = lm_head.quant_method.apply(lm_head, hidden_states, bias)
        original = logits[..., : lm_head.org_vocab_size_padded // lm_head.tp_size]
        return lm_head.tp_group.all_gather(original)[..., : min(self.org_vocab_size, lm_head.org_vocab_size)]
