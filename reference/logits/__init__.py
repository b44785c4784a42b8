"""From a model's logits to a token: processors, logprobs and the sampler."""

from kernproof.reference.formulas.logits.logprobs import token_logprobs
from kernproof.reference.formulas.logits.masks import apply_token_bitmask, ban_bad_words
from kernproof.reference.formulas.logits.penalties import apply_penalties
from kernproof.reference.formulas.logits.rejection import rejection_sample
from kernproof.reference.formulas.logits.sampling import sample
from kernproof.reference.formulas.logits.truncation import min_p, top_k_top_p
from kernproof.reference.logits.logprobs import (
    Logprob,
    LogprobsOnePosition,
    PromptLogprobs,
    SampleLogprobs,
    append_logprobs_for_next_position,
    build_prompt_logprobs,
    build_sample_logprobs,
    create_prompt_logprobs,
    create_sample_logprobs,
)
from kernproof.reference.logits.processors import (
    AllowedTokenIdsLogitsProcessor,
    LogitBiasLogitsProcessor,
    LogitsProcessor,
    MinTokensLogitsProcessor,
    NoBadWordsLogitsProcessor,
    TemperatureLogitsProcessor,
    TransformersLogitsProcessor,
    apply_logits_processors,
    get_bad_words_logits_processors,
)
from kernproof.reference.logits.request import SamplingParams
from kernproof.reference.logits.sampler import SampledToken, Sampler, SamplingError

__all__ = [
    "AllowedTokenIdsLogitsProcessor",
    "LogitBiasLogitsProcessor",
    "LogitsProcessor",
    "Logprob",
    "LogprobsOnePosition",
    "MinTokensLogitsProcessor",
    "NoBadWordsLogitsProcessor",
    "PromptLogprobs",
    "SampleLogprobs",
    "SampledToken",
    "Sampler",
    "SamplingError",
    "SamplingParams",
    "TemperatureLogitsProcessor",
    "TransformersLogitsProcessor",
    "append_logprobs_for_next_position",
    "apply_logits_processors",
    "apply_penalties",
    "apply_token_bitmask",
    "ban_bad_words",
    "build_prompt_logprobs",
    "build_sample_logprobs",
    "create_prompt_logprobs",
    "create_sample_logprobs",
    "get_bad_words_logits_processors",
    "min_p",
    "rejection_sample",
    "sample",
    "token_logprobs",
    "top_k_top_p",
]
