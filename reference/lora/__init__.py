"""Many LoRA adapters on one model, with a different one for each token of a batch."""

from kernproof.reference.lora.products import lora_embedding, lora_expand, lora_shrink

__all__ = ["lora_embedding", "lora_expand", "lora_shrink"]
