"""Run a batch of prompts through the paged cache and the pipeline. Every rank makes the same call."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from kernproof.reference.layers import PagedSequences, allocate_kv_caches

Prompts = Sequence[Sequence[int]]


class Decoder:
    """Sequences that grow in a model's cache, which it allocates anew."""

    def __init__(self, model: Any, max_lengths: Sequence[int], block_size: int = 16) -> None:
        self.model, self.dtype = model, model.vllm_config.dtype
        self.device = _device_of(model)
        self.sequences = PagedSequences(max_lengths, block_size, self.device)
        allocate_kv_caches(model, self.sequences.num_blocks, block_size, self.dtype, self.device)

    @torch.no_grad()
    def feed(self, tokens: Prompts, last_only: bool = False) -> torch.Tensor:
        """Append `tokens[b]` to sequence b, and give the float32 logits after each token, or after each last one."""
        model, stages = self.model, self.model.pp_group
        counts = [len(each) for each in tokens]
        flat = [int(token) for each in tokens for token in each]
        positions, metadata = self.sequences.extend(counts)
        received = None
        if not stages.is_first_rank:
            received = model.make_empty_intermediate_tensors(len(flat), self.dtype, self.device)
            for _, tensor in received.items():
                stages.recv(tensor)
        output = model(torch.tensor(flat, device=self.device), positions, received, metadata=metadata)
        rows = [end - 1 for end in accumulate(filter(None, counts))] if last_only else list(range(len(flat)))
        if stages.is_last_rank:
            logits = model.compute_logits(output[rows]).float().contiguous()
        else:
            for _, tensor in output.items():
                stages.send(tensor)
            logits = torch.empty(len(rows), model.config.vocab_size, dtype=torch.float32, device=self.device)
        return stages.broadcast(logits, stages.world_size - 1)


def _device_of(model: Any) -> torch.device:
    """Some parameters may be offloaded to the host."""
    devices = [parameter.device for parameter in model.parameters()]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _lengths(model: Any, prompts: Prompts) -> list[int]:
    """Checked on every stage, since the later ones would wait for ever if only the first refused."""
    limit = model.config.vocab_size
    if not len(prompts):
        raise ValueError("there are no prompts")
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, str | int) or not len(prompt):
            raise ValueError(f"prompt {index} must be a non-empty list of token ids, got {prompt!r}")
        if model.pp_group.world_size > 1 and not 0 <= min(prompt) <= max(prompt) < limit:
            raise ValueError(f"prompt {index} has a token outside the vocabulary of {limit}")
    return [len(prompt) for prompt in prompts]


def prompt_logits(model: Any, prompts: Prompts) -> list[torch.Tensor]:
    """For each prompt, the float32 logits [tokens, vocabulary] that follow each of its tokens."""
    lengths = _lengths(model, prompts)
    return list(Decoder(model, lengths).feed(prompts).split(lengths))


def generate(model: Any, prompts: Prompts, max_new_tokens: int) -> list[list[int]]:
    """Each prompt's greedy continuation, up to and including the end-of-sequence token."""
    if max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must not be negative, got {max_new_tokens}")
    decoder = Decoder(model, [length + max_new_tokens for length in _lengths(model, prompts)])
    outputs: list[list[int]] = [[] for _ in prompts]
    pending = [list(prompt) for prompt in prompts]
    for _ in range(max_new_tokens):
        if not (running := [row for row, tokens in enumerate(pending) if tokens]):
            break
        for row, token in zip(running, decoder.feed(pending, last_only=True).argmax(-1).tolist(), strict=True):
            outputs[row].append(token)
            pending[row] = [] if token in model.config.eos_token_ids else [token]
    return outputs
