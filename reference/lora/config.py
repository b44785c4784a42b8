"""The size of a model's adapter slots."""

from dataclasses import dataclass

import torch

from kernproof._schema import FLOATS, dtype_name


def require_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class LoRAConfig:
    max_lora_rank: int = 16
    max_loras: int = 1
    """The number of slots, and so of different adapters in one batch."""
    fully_sharded_loras: bool = False
    """Cut both A and B across tensor-parallel ranks, at the price of one small collective in each layer."""
    lora_dtype: torch.dtype | str = "auto"
    """The dtype of the slots. "auto" is each layer's own."""
    lora_extra_vocab_size: int = 0
    """The most tokens that one adapter may add. The logits get that many more columns."""
    bias_enabled: bool = False

    def __post_init__(self) -> None:
        require_count("max_lora_rank", self.max_lora_rank, 1)
        require_count("max_loras", self.max_loras, 1)
        require_count("lora_extra_vocab_size", self.lora_extra_vocab_size, 0)
        for name in ("fully_sharded_loras", "bias_enabled"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, got {getattr(self, name)!r}")
        known: dict[str, torch.dtype | str] = {"auto": "auto", **{dtype_name(each): each for each in FLOATS}}
        given = dtype_name(self.lora_dtype or "auto").lower()
        if given not in known:
            raise ValueError(f"lora_dtype must be one of {', '.join(known)}, got {self.lora_dtype!r}")
        object.__setattr__(self, "lora_dtype", known[given])
