"""adapter_config.json, as PEFT writes it."""

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from kernproof.reference.lora.config import require_count

_REFUSED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "velora_config": "VeLoRA",
    "layer_replication": "repeating layers",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "training single tokens",
    "target_parameters": "adapting bare parameters",
}
_READ = "r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform"
_WITHOUT_EFFECT = """peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode bias
    lora_bias lora_dropout fan_in_fan_out init_lora_weights layers_pattern megatron_config megatron_core runtime_config
    loftq_config eva_config corda_config astra_config lora_ga_config qalora_group_size ensure_weight_tying
    target_modules_to_tie modules_to_tie merge_weights"""
"""On inference, or none that the tensors do not show."""
_KEEP_THE_BASE_WEIGHTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")

_MAX_PATTERNS = 10_000
_MAX_PATTERN_LENGTH = 1000
_MAX_BACKTRACKING_BITS = 24


class PeftConfig:
    """Raises ValueError for whatever would make the adapter compute something other than scale * B A x."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        _refuse_variants(settings)
        self.rank, self.alpha = _rank("r", settings.get("r", 8)), _alpha("lora_alpha", settings.get("lora_alpha", 8))
        self.use_rslora = settings.get("use_rslora") or False
        if not isinstance(self.use_rslora, bool):
            raise ValueError(f"use_rslora must be true or false, got {self.use_rslora!r}")
        self._ranks = [(key, _rank("rank_pattern", value)) for key, value in _patterns(settings, "rank_pattern")]
        self._alphas = [(key, _alpha("alpha_pattern", value)) for key, value in _patterns(settings, "alpha_pattern")]

        targets = settings.get("target_modules") or []
        if not isinstance(targets, str | list) or not all(isinstance(each, str) for each in targets):
            raise ValueError(f"target_modules must be a list of names or a pattern, got {targets!r}")
        self.target_modules = () if isinstance(targets, str) else tuple(targets)
        """Endings of module names. A pattern gives none: then the tensors alone say what is adapted."""
        layers = settings.get("layers_to_transform")
        self.targets_every_layer = layers in (None, []) and not settings.get("exclude_modules")

    def rank_and_scale(self, module_name: str) -> tuple[int, float]:
        rank = next((value for key, value in self._ranks if key.match(module_name)), self.rank)
        alpha = next((value for key, value in self._alphas if key.match(module_name)), self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _refuse_variants(settings: Mapping[str, Any]) -> None:
    if str(kind := settings.get("peft_type")).upper() != "LORA":
        raise ValueError(f"peft_type is {kind!r}, and only LORA is supported")
    for name, variant in _REFUSED.items():
        if settings.get(name):
            raise ValueError(f"{name} is set, and {variant} is not supported")
    if str(bias := settings.get("bias")).lower() != "none":
        raise ValueError(f"bias is {bias!r}, and training the base model's biases is not supported")
    if str(method := settings.get("init_lora_weights")).lower() not in _KEEP_THE_BASE_WEIGHTS:
        raise ValueError(
            f"init_lora_weights is {method!r}, which may change the base model's weights. "
            "Save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )
    known = {*_READ.split(), *_WITHOUT_EFFECT.split()}
    unknown = [name for name, value in settings.items() if value and name not in known]
    if misspelled := [name for name in unknown if name.strip().lower() in {*known, *_REFUSED}]:
        raise ValueError(f"{misspelled[0]!r} must be spelled {misspelled[0].strip().lower()!r}")
    if unknown:
        warnings.warn(f"adapter_config.json has settings that are ignored: {', '.join(unknown)}", stacklevel=2)


def _rank(name: str, value: Any) -> int:
    require_count(name, value, 1)
    if value > 2**31:
        raise ValueError(f"{name} is too large for a rank")
    return value


def _alpha(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not -1e30 < value < 1e30:
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    return value


def _patterns(settings: Mapping[str, Any], name: str) -> list[tuple[re.Pattern[str], Any]]:
    """A key is a regular expression for the last parts of a module's name, and the first that matches counts."""
    table = settings.get(name) or {}
    if not isinstance(table, dict) or len(table) > _MAX_PATTERNS:
        raise ValueError(f"{name} must be an object with at most {_MAX_PATTERNS} keys")
    patterns = []
    for key, value in table.items():
        if len(key) > _MAX_PATTERN_LENGTH or _backtracking_bits(key) > _MAX_BACKTRACKING_BITS:
            raise ValueError(f"{name} has the key {key[:80]!r}, which is too long or has too many repeats to match")
        try:
            patterns.append((re.compile(rf"(.*\.)?({key})$"), value))
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"{name} has the key {key!r}, which is no regular expression: {error}") from None
    return patterns


def _backtracking_bits(pattern: str) -> float:
    """About the logarithm of the ways in which it can try a name. Python's `re` has no time limit."""
    if re.search(r"\)[*+{]|\(\?[a-z-]*[x#]", pattern):  # a repeated group, or comments that could hide one
        return math.inf
    choices = sum(math.log2(part.count("|") + 1) for part in re.split(r"[()]", pattern))
    return choices + pattern.count("?") + 6 * sum(map(pattern.count, "*+{"))
