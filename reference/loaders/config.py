"""What a model's constructor is given."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kernproof.reference.layers.methods import QuantizationConfig
from kernproof.reference.loaders.quantization import get_quant_config


@dataclass(frozen=True, eq=False)
class ModelConfig:
    """Stands where vLLM has its `VllmConfig`. `hf_config` is config.json's content, or a transformers config."""

    hf_config: Mapping[str, Any]
    dtype: torch.dtype = torch.float32
    quant_config: QuantizationConfig | None = None
    ops: Any = None
    draft: "ModelConfig | None" = None
    """The draft model's, in speculative decoding."""

    def __post_init__(self) -> None:
        to_dict = getattr(self.hf_config, "to_dict", None)
        object.__setattr__(self, "hf_config", to_dict() if to_dict else dict(self.hf_config))

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelConfig":
        return self


def get_draft_quant_config(vllm_config: ModelConfig) -> QuantizationConfig | None:
    """The draft model's own quantization, never the target's. None without a draft, or if it is not quantized."""
    draft = vllm_config.draft
    if draft is None:
        return None
    return draft.quant_config or get_quant_config(draft.hf_config)
