"""Adapters of whole numbers, and adapters that peft makes."""

from pathlib import Path
from typing import Any

import pytest
import torch

from kernproof.conformance.layers.samples import uniform, whole_numbers
from kernproof.reference.lora import BaseLayerWithLoRA, LoRAMapping, PunicaWrapper


def whole_pair(inputs: int, rank: int, outputs: int, seed: object) -> tuple[torch.Tensor, torch.Tensor]:
    """A [inputs, rank] and B [rank, outputs], whose products are exact in any order."""
    return whole_numbers(inputs, rank, seed=("a", seed), limit=3), whole_numbers(
        rank, outputs, seed=("b", seed), limit=3
    )


def use_slots(layer: BaseLayerWithLoRA, slots: list[int]) -> None:
    """Give each row that slot, or none for -1."""
    ids, batch = [slot + 1 for slot in slots], PunicaWrapper()
    batch.update_metadata(LoRAMapping(ids, ids), range(1, layer.max_loras + 1))
    layer.set_mapping(batch)


def save_adapter(model: Any, folder: Path, size: float = 0.25, **settings: Any) -> Any:
    """Wrap a model of transformers in a new adapter, with no weight left at zero, and save that. Gives peft's model."""
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval().requires_grad_(False)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.copy_(uniform(*parameter.shape, seed=(name, folder.name)) * size)
    # Left to itself, peft would ask the hub whether the vocabulary has changed.
    has_embeddings = bool({"embed_tokens", "lm_head"} & set(settings.get("target_modules", ())))
    adapted.save_pretrained(folder, save_embedding_layers=has_embeddings)
    return adapted
