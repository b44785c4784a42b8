"""The settings of config.json that a Llama or a Qwen depends on."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from kernproof.reference.formulas.decoder.routing import MOST_EXPERTS
from kernproof.reference.loaders.settings import end_tokens, is_off, refuse_misspelled, refuse_unknown

_MAX_LAYERS = 4096
_MAX_HEAD_SIZE = 4096
_MAX_SIZE = 2**24
_WINDOW = 4096
_ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}
_OF_QWEN = "use_sliding_window max_window_layers"
_OF_A_FAMILY = {
    "qwen2": _OF_QWEN,
    "qwen3": _OF_QWEN,
    "qwen3_moe": f"""{_OF_QWEN} num_experts num_local_experts num_experts_per_tok moe_intermediate_size norm_topk_prob
        decoder_sparse_step mlp_only_layers output_router_logits router_aux_loss_coef""",
}
_DEFAULTS: dict[str | None, dict[str, int]] = {
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4},
}
"""Where transformers fills in other values than for a Llama."""
_ONLY = {"hidden_act": "silu", "rope_interleaved": False, "partial_rotary_factor": 1, "is_causal": True}
_ALSO_READ = """architectures model_type dtype torch_dtype quantization_config compression_config eos_token_id
    rope_parameters original_max_position_embeddings max_position_embeddings layer_types"""
_WITHOUT_EFFECT = """attention_dropout attn_implementation output_attentions output_hidden_states use_flash_attention
    use_flash_attn tie_encoder_decoder"""
_OF_THE_COMPUTATION = re.compile(
    r"(^|_)(rope|rotary|alibi|attn|attention|window|scale|scaling|multiplier|softcap\w*|\w*norm|experts?|moe|clip|bias"
    r"|act|activation|layers?|heads?|logits?|emb\w*|residual|qkv?|quant\w*|mlp|position|sinks?)(_|$)"
)
"""Tools leave all sorts of notes in config.json. An unknown name with one of these words is more than a note."""
_ROPE_SETTINGS = {
    "default": "",
    "linear": "factor original_max_position_embeddings",
    "llama3": "factor original_max_position_embeddings low_freq_factor high_freq_factor",
}


class Experts(NamedTuple):
    total: int
    top_k: int
    width: int
    renormalize: bool
    layers: frozenset[int]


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
    layer_windows: tuple[int | None, ...]
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool
    eos_token_ids: tuple[int, ...]
    qkv_bias: bool
    """`attention_bias` is also that of the attention's output."""
    qk_norm: bool
    experts: Experts | None

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "LlamaConfig":
        """Takes the spellings of transformers 4 and 5, and refuses settings that would be ignored."""
        family, rope = _family(config), _rope(config)
        given = {
            name: value for name, value in {**_DEFAULTS.get(family, {}), **config, **rope}.items() if value is not None
        }
        for name, only in _ONLY.items():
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

        hidden, heads = size("hidden_size"), size("num_attention_heads")
        layers = size("num_hidden_layers", limit=_MAX_LAYERS)
        is_qwen = family in _OF_A_FAMILY
        # As in transformers, Mistral has a window unless its config says null, and Qwen only if it is switched on.
        may_slide = family == "mistral" or (is_qwen and flag("use_sliding_window"))
        window = size("sliding_window", _WINDOW) if may_slide and config.get("sliding_window", 1) is not None else None
        kinds = None if family == "qwen3_moe" else given.get("layer_types")
        if family in ("qwen2", "qwen3") and window and is_off(kinds):
            if type(first := given.get("max_window_layers", 28)) is not int:
                raise ValueError(f"max_window_layers must be an integer, got {first!r}")
            kinds = ["sliding_attention" if index >= first else "full_attention" for index in range(layers)]
        experts = None
        if family == "qwen3_moe":
            count = size("num_local_experts" if "num_local_experts" in given else "num_experts", 128, MOST_EXPERTS)
            sparse = _sparse_layers(layers, size("decoder_sparse_step", 1), given.get("mlp_only_layers", []))
            width = size("moe_intermediate_size", 768)
            experts = Experts(count, size("num_experts_per_tok", 8, count), width, flag("norm_topk_prob"), sparse)
        # In a Llama, transformers' cache would obey one and its mask would not.
        if family == "llama" and size("sliding_window", _MAX_SIZE) < size("max_position_embeddings", _MAX_SIZE):
            raise ValueError(f"sliding_window={given['sliding_window']} is supported only for Mistral and Qwen")
        return cls(
            vocab_size=size("vocab_size"),
            hidden_size=hidden,
            intermediate_size=size("intermediate_size"),
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=size("num_key_value_heads", heads),
            head_dim=size("head_dim", hidden // heads, _MAX_HEAD_SIZE),
            rms_norm_eps=number("rms_norm_eps", 1e-6),
            rope_theta=number("rope_theta", 10000.0),
            rope_scaling=rope,
            sliding_window=window,
            layer_windows=_layer_windows(kinds, layers, window),
            attention_bias=family != "qwen2" and flag("attention_bias"),
            mlp_bias=not is_qwen and flag("mlp_bias"),
            tie_word_embeddings=flag("tie_word_embeddings"),
            eos_token_ids=end_tokens(config),
            qkv_bias=family == "qwen2" or flag("attention_bias"),
            qk_norm=family in ("qwen3", "qwen3_moe"),
            experts=experts,
        )


def _family(config: Mapping[str, Any]) -> str | None:
    """None under an architecture that somebody has registered, whose code may read settings of its own."""
    names = [str(name) for name in config.get("architectures") or ()]
    built_in = [_ARCHITECTURES[name] for name in names if name in _ARCHITECTURES]
    if names and not built_in:
        return None
    known = {*(each.name for each in fields(LlamaConfig)), *_ONLY, *_ALSO_READ.split(), *_WITHOUT_EFFECT.split()}
    known -= {"layer_windows", "eos_token_ids", "qkv_bias", "qk_norm", "experts"}
    # transformers chooses its code by this, whatever the architecture is called.
    family = config.get("model_type") or [*built_in, "llama"][0]
    known |= set(_OF_A_FAMILY.get(str(family), "").split())
    refuse_misspelled(config, known)
    suspect = {name: value for name, value in config.items() if _OF_THE_COMPUTATION.search(str(name).lower())}
    refuse_unknown({name: value for name, value in suspect.items() if not name.startswith("_")}, known, "a model")
    if family not in (*_ARCHITECTURES.values(), "ministral"):
        raise ValueError(f"model_type={family!r} is not supported, only {', '.join(_ARCHITECTURES.values())}")
    return "mistral" if family == "ministral" else family


def _sparse_layers(layers: int, step: int, dense: Any) -> frozenset[int]:
    if not isinstance(dense, list | tuple) or any(type(each) is not int for each in dense):
        raise ValueError(f"mlp_only_layers must be a list of layers' numbers, got {dense!r:.200}")
    return frozenset(range(step - 1, layers, step)) - set(dense)


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the order of precedence that transformers has."""
    old, new = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        raise ValueError(f"rope_scaling and rope_parameters must be objects, got {old!r} and {new!r}")
    rope = dict(old or new)
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000.0
    if new.get("rope_theta") not in (None, theta):
        raise ValueError(f"rope_parameters has rope_theta={new['rope_theta']!r}, which rope_scaling would replace")
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if kind in _ROPE_SETTINGS:  # the layer refuses the others
        known = f"rope_type type rope_theta partial_rotary_factor {_ROPE_SETTINGS[kind]}"
        refuse_unknown(rope, known.split(), f"rope of type {kind!r}")
    if kind == "llama3":
        name = "original_max_position_embeddings"
        rope[name] = config.get(name, rope.get(name, config.get("max_position_embeddings")))
    return rope


def _layer_windows(kinds: Any, layers: int, window: int | None) -> tuple[int | None, ...]:
    if is_off(kinds):
        return (window,) * layers
    allowed = ["full_attention", *(["sliding_attention"] if window else [])]
    if not isinstance(kinds, list | tuple) or len(kinds) != layers or any(each not in allowed for each in kinds):
        raise ValueError(f"layer_types must say {' or '.join(allowed)} for each of {layers} layers, got {kinds!r:.200}")
    return tuple(window if each == "sliding_attention" else None for each in kinds)
