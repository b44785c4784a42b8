"""A request's settings, and all the state that the sampler keeps for it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from kernproof.reference.logits.checks import as_number, as_token_ids, as_whole_number, as_words, require_in_vocabulary
from kernproof.reference.logits.processors import (
    AllowedTokenIdsLogitsProcessor,
    LogitBiasLogitsProcessor,
    LogitsProcessor,
    MinTokensLogitsProcessor,
)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Every default is off. They are checked when the request joins a sampler, so that an error can name it."""

    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 and -1 are off."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    """Any 64 bits. Without one, the request takes a seed from torch's generator when it joins."""
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words_ids: Sequence[Sequence[int]] = ()
    min_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    """What `min_tokens` holds back. Stopping is up to the caller."""
    logits_processors: Sequence[LogitsProcessor] = ()
    logprobs: int | None = None
    """How many of the most probable tokens to report beside the chosen one. -1 is all."""


class Request:
    """It copies what it is given, so the caller's lists and dicts stay the caller's."""

    def __init__(
        self, params: SamplingParams, prompt_ids: Iterable[int], output_ids: Iterable[int], vocab_size: int
    ) -> None:
        self.params = _checked(params, vocab_size)
        self.prompt_ids = as_token_ids("prompt_ids", prompt_ids)
        self.output_ids = as_token_ids("output_ids", output_ids)
        require_in_vocabulary("prompt_ids", self.prompt_ids, vocab_size)
        require_in_vocabulary("output_ids", self.output_ids, vocab_size)
        self.processors = _processors(params, vocab_size)


def _checked(params: SamplingParams, vocab_size: int) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise ValueError(f"params must be SamplingParams, got {type(params).__name__}")
    if as_number("top_p", params.top_p) <= 0 or params.top_p > 1:
        raise ValueError(f"top_p must be in (0, 1], got {params.top_p!r}")
    words = as_words("bad_words_ids", params.bad_words_ids)
    require_in_vocabulary("bad_words_ids", (token for word in words for token in word), vocab_size)
    seed = int(torch.randint(2**63 - 1, (), device="cpu")) if params.seed is None else params.seed
    logprobs = None if params.logprobs is None else as_whole_number("logprobs", params.logprobs, -1, vocab_size)
    return replace(
        params,
        temperature=as_number("temperature", params.temperature, 0),
        top_k=as_whole_number("top_k", params.top_k, -1),
        min_p=as_number("min_p", params.min_p, 0, 1),
        presence_penalty=as_number("presence_penalty", params.presence_penalty),
        frequency_penalty=as_number("frequency_penalty", params.frequency_penalty),
        repetition_penalty=as_number("repetition_penalty", params.repetition_penalty, 2.0**-126),
        seed=(as_whole_number("seed", seed, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63,
        bad_words_ids=words,
        logprobs=vocab_size if logprobs == -1 else logprobs,
    )


def _processors(params: SamplingParams, vocab_size: int) -> list[LogitsProcessor]:
    own: list[LogitsProcessor] = []
    if params.logit_bias is not None:
        own.append(bias := LogitBiasLogitsProcessor(params.logit_bias))
        require_in_vocabulary("logit_bias", bias.logit_bias, vocab_size)
    if params.allowed_token_ids is not None:
        own.append(allowed := AllowedTokenIdsLogitsProcessor(params.allowed_token_ids))
        require_in_vocabulary("allowed_token_ids", allowed.allowed_token_ids, vocab_size)
    minimum = MinTokensLogitsProcessor(params.min_tokens, params.stop_token_ids)
    require_in_vocabulary("stop_token_ids", minimum.stop_token_ids, vocab_size)
    if not isinstance(params.logits_processors, Sequence) or not all(map(callable, params.logits_processors)):
        raise ValueError(f"logits_processors must be a list of callables, got {params.logits_processors!r}")
    return [*params.logits_processors, *own, *([minimum] if minimum.min_tokens else [])]
