"""Tensors and small models that are the same in every process."""

import zlib
from functools import cache
from pathlib import Path
from typing import Any

import pytest
import torch

from kernproof.reference.loaders import Checkpoint, CheckpointError

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_LLAMA = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def whole_numbers(*shape: int, seed: object = 0, limit: int = 8) -> torch.Tensor:
    """Small integers as float32, so that sums of their products are exact in any order."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr((shape, seed)).encode()))
    return torch.randint(-limit, limit + 1, shape, generator=generator, device="cpu").float().to(torch.empty(0).device)


def uniform(*shape: int, seed: object = 0) -> torch.Tensor:
    """From -1 to 1."""
    return whole_numbers(*shape, seed=seed, limit=2**20) / 2**20


@cache
def smollm2_folder() -> Path:
    try:
        return Checkpoint(SMOLLM2).folder
    except CheckpointError as error:
        pytest.skip(str(error))


def tiny_llama(family: str = "Llama", **settings: Any) -> Any:
    """A model of transformers, with every parameter drawn: zero biases and unit norms would hide faults."""
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(**(TINY_LLAMA | settings))
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.copy_(uniform(*parameter.shape, seed=name) / 4 + ("norm" in name))
    return model
