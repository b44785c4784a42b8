"""Run a batch of prompts on the reference Llama, each with its own adapter or, for id 0, with none."""

from collections.abc import Sequence
from typing import Any

import torch

from kernproof.reference.lora.batch import LoRAMapping
from kernproof.reference.lora.manager import LoRAModelManager
from kernproof.reference.models.running import Decoder, Prompts, _lengths


def _feed(
    manager: LoRAModelManager, decoder: Decoder, tokens: Prompts, adapter_ids: Sequence[int], last_only: bool
) -> torch.Tensor:
    """Afterwards the model is the base model again, whatever it is given."""
    if manager.lora_config.lora_extra_vocab_size and decoder.model.pp_group.world_size > 1:
        raise ValueError("added tokens cannot be run across pipeline stages")
    manager.set_adapter_mapping(LoRAMapping.for_requests(adapter_ids, list(map(len, tokens)), last_only=last_only))
    try:
        return decoder.feed(tokens, last_only)
    finally:
        manager.set_adapter_mapping(LoRAMapping(()))


def prompt_logits(manager: LoRAModelManager, prompts: Prompts, adapter_ids: Sequence[int]) -> list[torch.Tensor]:
    """For each prompt, the float32 logits [tokens, vocabulary] that follow each of its tokens."""
    lengths = _lengths(manager.model, prompts)
    return list(_feed(manager, Decoder(manager.model, lengths), prompts, adapter_ids, last_only=False).split(lengths))


def generate(
    manager: LoRAModelManager, prompts: Prompts, adapter_ids: Sequence[int], max_new_tokens: int
) -> list[list[int]]:
    """Each prompt's greedy continuation, up to and including the end-of-sequence token."""
    if max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must not be negative, got {max_new_tokens}")
    model: Any = manager.model
    decoder = Decoder(model, [length + max_new_tokens for length in _lengths(model, prompts)])
    outputs: list[list[int]] = [[] for _ in prompts]
    pending = prompts
    for _ in range(max_new_tokens):
        if not any(map(len, pending)):
            break
        chosen = iter(_feed(manager, decoder, pending, adapter_ids, last_only=True).argmax(-1).tolist())
        for output, tokens in zip(outputs, pending, strict=True):
            output += [next(chosen)] if len(tokens) else []
        pending = [[] if output[-1] in model.config.eos_token_ids else output[-1:] for output in outputs]
    return outputs
