"""Philox4x32-10 (Salmon et al., 2011): random bits as a function of a key and a counter, with no state."""

import torch

_WORD = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def philox(key: torch.Tensor, counter: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Four 32-bit words for int64 keys and counters. The counter's upper 64 bits are 0."""
    key0, key1 = key & _WORD, key >> 32 & _WORD
    a, b, c, d = counter & _WORD, counter >> 32 & _WORD, torch.zeros_like(key), torch.zeros_like(key)
    for _ in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]  # int64 wraps, and so keeps all 64 bits
        a, b, c, d = (second >> 32 ^ b ^ key0) & _WORD, second & _WORD, (first >> 32 ^ d ^ key1) & _WORD, first & _WORD
        key0, key1 = key0 + _KEY_STEPS[0], key1 + _KEY_STEPS[1]
    return a, b, c, d


def uniforms(key: torch.Tensor, counter: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two float64 in [0, 1), from the first 53 bits of each half."""
    words = philox(key, counter)
    first, second = ((high << 21 | low >> 11).double() * 2.0**-53 for high, low in (words[:2], words[2:]))
    return first, second


def uniform(key: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
    return uniforms(key, counter)[0]
