"""The settings of config.json that a Llama depends on."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_MAX_LAYERS = 4096
_MAX_HEAD_SIZE = 4096
_MAX_SIZE = 2**24
_MISTRAL_WINDOW = 4096


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    rope_scaling: Mapping[str, Any]
    sliding_window: int | None
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool
    eos_token_ids: tuple[int, ...]

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "LlamaConfig":
        """Takes the spellings of transformers 4 and 5, and refuses settings that would be ignored."""
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(rope, Mapping):
            raise ValueError(f"rope_scaling must be an object, got {rope!r}")
        given = {name: value for name, value in {**config, **rope}.items() if value is not None}
        for name, only in (("hidden_act", "silu"), ("rope_interleaved", False), ("partial_rotary_factor", 1)):
            if given.get(name, only) != only:
                raise ValueError(f"{name}={given[name]!r} is not supported, only {only!r}")

        def size(name: str, default: int | None = None, limit: int = _MAX_SIZE) -> int:
            value = given.get(name, default)
            if type(value) is not int or not 0 < value <= limit:
                raise ValueError(f"{name} must be an integer from 1 to {limit}, got {value!r}")
            return value

        def number(name: str, default: float) -> float:
            value = given.get(name, default)
            if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
                raise ValueError(f"{name} must be a positive number, got {value!r}")
            return value

        def flag(name: str) -> bool:
            if not isinstance(value := given.get(name, False), bool):
                raise ValueError(f"{name} must be true or false, got {value!r}")
            return value

        hidden, heads, eos = size("hidden_size"), size("num_attention_heads"), given.get("eos_token_id", [])
        eos = eos if isinstance(eos, list) else [eos]
        if any(type(token) is not int for token in eos):
            raise ValueError(f"eos_token_id must be an integer or a list of them, got {given['eos_token_id']!r}")
        # As in transformers, only Mistral has a window, and it has one unless its config says null.
        is_mistral = "MistralForCausalLM" in (config.get("architectures") or ())
        has_window = is_mistral and config.get("sliding_window", _MISTRAL_WINDOW) is not None
        return cls(
            vocab_size=size("vocab_size"),
            hidden_size=hidden,
            intermediate_size=size("intermediate_size"),
            num_hidden_layers=size("num_hidden_layers", limit=_MAX_LAYERS),
            num_attention_heads=heads,
            num_key_value_heads=size("num_key_value_heads", heads),
            head_dim=size("head_dim", hidden // heads, _MAX_HEAD_SIZE),
            rms_norm_eps=number("rms_norm_eps", 1e-6),
            rope_theta=number("rope_theta", 10000.0),
            rope_scaling=rope,
            sliding_window=size("sliding_window", _MISTRAL_WINDOW) if has_window else None,
            attention_bias=flag("attention_bias"),
            mlp_bias=flag("mlp_bias"),
            tie_word_embeddings=flag("tie_word_embeddings"),
            eos_token_ids=tuple(eos),
        )
