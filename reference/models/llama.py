"""Llama and its relatives, on flat batches of tokens, for any number of tensor-parallel ranks and pipeline stages."""

from typing import Any, ClassVar

import torch
from torch import nn

from kernproof.reference.layers import (
    Attention,
    AttentionMetadata,
    FusedMoE,
    LogitsProcessor,
    MergedColumnParallelLinear,
    ParallelLMHead,
    QKVParallelLinear,
    ReplicatedLinear,
    RMSNorm,
    RotaryEmbedding,
    RowParallelLinear,
    SiluAndMul,
    VocabParallelEmbedding,
    get_pp_group,
)
from kernproof.reference.layers.shards import LoadedNames
from kernproof.reference.loaders import (
    AutoWeightsLoader,
    IntermediateTensors,
    ModelConfig,
    PPMissingLayer,
    WeightsMapper,
    make_empty_intermediate_tensors_factory,
    make_layers,
    maybe_prefix,
    unloaded_parameters,
)
from kernproof.reference.loaders.auto import listing
from kernproof.reference.loaders.mapper import Weights
from kernproof.reference.models.llama_config import Experts, LlamaConfig


def _options(build: ModelConfig, prefix: str) -> dict[str, Any]:
    return {"params_dtype": build.dtype, "quant_config": build.quant_config, "ops": build.ops, "prefix": prefix}


def _norm(size: int, config: LlamaConfig, build: ModelConfig, prefix: str) -> RMSNorm:
    return RMSNorm(size, config.rms_norm_eps, build.dtype, prefix=prefix, ops=build.ops)


def _layer_number(prefix: str) -> int:
    """Of model.layers.N.self_attn, whatever numbers come before it."""
    return int(prefix.split(".")[-2])


def _has_vocabulary(config: LlamaConfig) -> tuple[bool, bool]:
    """Whether this stage builds (the embedding, the head). A tied pair may be stored under either name."""
    first, last = get_pp_group().is_first_rank, get_pp_group().is_last_rank
    return (first or last, first or last) if config.tie_word_embeddings else (first, last)


class LlamaMLP(nn.Module):
    def __init__(self, config: LlamaConfig, build: ModelConfig, prefix: str) -> None:
        super().__init__()
        hidden, width, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_up_proj = MergedColumnParallelLinear(
            hidden, [width, width], bias, **_options(build, f"{prefix}.gate_up_proj")
        )
        self.act_fn = SiluAndMul(f"{prefix}.act_fn", build.ops)
        self.down_proj = RowParallelLinear(width, hidden, bias, **_options(build, f"{prefix}.down_proj"))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0]))[0]


class SparseMLP(nn.Module):
    def __init__(self, hidden: int, experts: Experts, build: ModelConfig, prefix: str) -> None:
        super().__init__()
        self.gate = ReplicatedLinear(hidden, experts.total, False, **_options(build, f"{prefix}.gate"))
        self.experts = FusedMoE(
            *(experts.total, experts.top_k, hidden, experts.width),
            renormalize=experts.renormalize,
            **_options(build, f"{prefix}.experts"),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.experts(x, self.gate(x)[0])


class LlamaAttention(nn.Module):
    def __init__(self, config: LlamaConfig, build: ModelConfig, prefix: str) -> None:
        super().__init__()
        hidden, size, heads = config.hidden_size, config.head_dim, config.num_attention_heads
        self.qkv_proj = qkv = QKVParallelLinear(
            *(hidden, size, heads, config.num_key_value_heads, config.qkv_bias),
            **_options(build, f"{prefix}.qkv_proj"),
        )
        self.sizes = qkv.output_partition_sizes
        self.q_norm, self.k_norm = (
            _norm(size, config, build, f"{prefix}.{name}_norm") if config.qk_norm else None for name in "qk"
        )
        self.rotary_emb = RotaryEmbedding(
            size, config.rope_theta, config.rope_scaling, inplace=True, prefix=f"{prefix}.rotary_emb", ops=build.ops
        )
        self.attn = Attention(
            *(qkv.num_heads, size, size**-0.5, qkv.num_kv_heads),
            per_layer_sliding_window=config.layer_windows[_layer_number(prefix)],
            prefix=f"{prefix}.attn",
            ops=build.ops,
        )
        self.o_proj = RowParallelLinear(
            heads * size, hidden, config.attention_bias, **_options(build, f"{prefix}.o_proj")
        )

    def forward(self, positions: torch.Tensor, x: torch.Tensor, metadata: AttentionMetadata | None) -> torch.Tensor:
        query, key, value = self.qkv_proj(x)[0].split(self.sizes, dim=-1)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm.by_heads(query), self.k_norm.by_heads(key)
        query, key = self.rotary_emb(positions, query, key)
        return self.o_proj(self.attn(query, key, value, metadata))[0]


class LlamaDecoderLayer(nn.Module):
    def __init__(self, config: LlamaConfig, build: ModelConfig, prefix: str) -> None:
        super().__init__()
        self.input_layernorm = _norm(config.hidden_size, config, build, f"{prefix}.input_layernorm")
        self.self_attn = LlamaAttention(config, build, f"{prefix}.self_attn")
        self.post_attention_layernorm = _norm(config.hidden_size, config, build, f"{prefix}.post_attention_layernorm")
        self.mlp: nn.Module
        if config.experts and _layer_number(f"{prefix}.mlp") in config.experts.layers:
            self.mlp = SparseMLP(config.hidden_size, config.experts, build, f"{prefix}.mlp")
        else:
            self.mlp = LlamaMLP(config, build, f"{prefix}.mlp")

    def forward(
        self,
        positions: torch.Tensor,
        x: torch.Tensor,
        metadata: AttentionMetadata | None,
        residual: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The hidden states are x + residual, before and after. The next norm adds them, in place."""
        x, residual = (self.input_layernorm(x), x.clone()) if residual is None else self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(positions, x, metadata), residual)
        return self.mlp(x), residual


class LlamaModel(nn.Module):
    def __init__(self, config: LlamaConfig, build: ModelConfig, prefix: str) -> None:
        super().__init__()
        self.embed_tokens: Any = PPMissingLayer()
        if _has_vocabulary(config)[0]:
            options = _options(build, f"{prefix}.embed_tokens")
            self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size, **options)
        self.start_layer, self.end_layer, self.layers = make_layers(
            config.num_hidden_layers, lambda prefix: LlamaDecoderLayer(config, build, prefix), f"{prefix}.layers"
        )
        last = get_pp_group().is_last_rank
        self.norm = _norm(config.hidden_size, config, build, f"{prefix}.norm") if last else PPMissingLayer()

    def forward(self, positions: torch.Tensor, x: torch.Tensor, metadata: AttentionMetadata | None) -> torch.Tensor:
        residual = None
        for index in range(self.start_layer, self.end_layer):
            x, residual = self.layers[index](positions, x, metadata, residual)
        if residual is None:
            return self.norm(x)
        return x + residual if isinstance(self.norm, PPMissingLayer) else self.norm(x, residual)[0]


def _note_state_dict(model: Any, keys: Any) -> None:
    if not keys.missing_keys:
        model._missing = []


class LlamaForCausalLM(nn.Module):
    packed_modules_mapping: ClassVar = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }
    hf_to_vllm_mapper: ClassVar = WeightsMapper(
        orig_to_new_stacked={
            "q_proj": ("qkv_proj", "q"),
            "k_proj": ("qkv_proj", "k"),
            "v_proj": ("qkv_proj", "v"),
            "gate_proj": ("gate_up_proj", 0),
            "up_proj": ("gate_up_proj", 1),
        }
    )

    def __init__(self, vllm_config: ModelConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = config = LlamaConfig.read(vllm_config.hf_config)
        self.vllm_config, self.pp_group = vllm_config, get_pp_group()
        self.model = LlamaModel(config, vllm_config, maybe_prefix(prefix, "model"))
        self.lm_head: Any = PPMissingLayer()
        if _has_vocabulary(config)[1]:
            options = _options(vllm_config, maybe_prefix(prefix, "lm_head"))
            self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size, **options)
            if config.tie_word_embeddings:
                self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)
        self.make_empty_intermediate_tensors = make_empty_intermediate_tensors_factory(
            ["hidden_states"], config.hidden_size
        )
        self._loaded = LoadedNames()
        self._missing: list[str] | None = None
        """What `load_weights` has yet to be given. None before its first call, since there are other ways to load."""
        self.register_load_state_dict_post_hook(_note_state_dict)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: torch.Tensor | None = None,
        metadata: AttentionMetadata | None = None,
    ) -> torch.Tensor | IntermediateTensors:
        """Hidden states [tokens, hidden] on the last stage, and what the next stage needs on the others.

        Without `metadata`, the tokens are one whole sequence and no cache is used.
        """
        self._require_weights()
        if self.pp_group.is_first_rank:
            x = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        elif intermediate_tensors is None:
            raise ValueError("a stage after the first needs the intermediate_tensors of the one before it")
        else:
            x = intermediate_tensors["hidden_states"]
        x = self.model(positions, x, metadata)
        return x if self.pp_group.is_last_rank else IntermediateTensors({"hidden_states": x})

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        self._require_weights()
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        """They may come in several calls. The model runs once all have come."""
        if self._missing is None:
            self._missing = unloaded_parameters(self, self._loaded)
        loaded = AutoWeightsLoader(self).load_weights(filter(self._matters, weights), mapper=self.hf_to_vllm_mapper)
        if self._missing:
            self._loaded.merge(loaded)
            self._missing = unloaded_parameters(self, self._loaded)
        return loaded

    def _require_weights(self) -> None:
        if self._missing:
            raise ValueError(f"the model cannot run, since load_weights has not finished {listing(self._missing)}")

    def _matters(self, weight: tuple[str, torch.Tensor]) -> bool:
        """GPTQ's tools store a bias of zeros for layers that have none."""
        name, tensor = weight
        of_attention = self.config.attention_bias if ".o_proj." in name else self.config.qkv_bias
        has_bias = of_attention if "self_attn." in name else self.config.mlp_bias
        return not name.endswith("_proj.bias") or has_bias or bool(tensor.any())
