"""Public kernels that write the KV cache, attend to it, and edit logits."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernproof.conformance.peers.public import Function, public

_SGLANG = "sglang.kernels.ops."
_LIGHTLLM = "lightllm.common.basemodel.triton_kernel."

dense = partial(public, contiguous=True)


@dense("flash", "kv_write", _SGLANG + "kvcache.cache_ops:launch_reshape_and_cache_flash")
def write(store: Function, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    store(key, value, key_cache, value_cache, slots)


@dense("flash", "kv_write", "flag_gems.fused.reshape_and_cache_flash:reshape_and_cache_flash")
def write_with_scales(
    store: Function, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    one = torch.ones((), device="cuda")
    store(key, value, key_cache, value_cache, slots, "auto", one, one)


@dense("split", "kv_write", "flag_gems.fused.reshape_and_cache:reshape_and_cache", only={"cache_layout": ["split"]})
def write_split(
    store: Function,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    cache_layout: str,
) -> None:
    write_with_scales(store, key, value, key_cache, value_cache, slots)


@dense(
    "copy",
    "kv_write",
    _LIGHTLLM + "destindex_copy_kv:destindex_copy_kv",
    only={"slots": ["shuffled", "ordered", "ends"]},
    multiple_of={"D": 64},
    at_most={"D": 128},
)
def write_each(
    copy: Function, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    copy(key, slots, key_cache.flatten(0, 1))
    copy(value, slots, value_cache.flatten(0, 1))


decoding = partial(
    dense, "decode", "paged_attention", dtypes=["f16", "bf16"], multiple_of={"D": 64}, at_most={"D": 128}
)


def token_slots(block_table: Tensor, size: int) -> Tensor:
    return (block_table[..., None] * size + torch.arange(size, device="cuda")).flatten(1)


@decoding("lightllm.models.llama.triton_kernel.gqa_decode_flashattention_nopad:gqa_decode_attention_fwd")
def decode(
    attend: Function, query: Tensor, keys: Tensor, values: Tensor, block_table: Tensor, seq_lens: Tensor, out: Tensor
) -> None:
    slots, requests = token_slots(block_table, keys.shape[1]), torch.arange(len(query), device="cuda")
    attend(query, keys.flatten(0, 1), values.flatten(0, 1), out, slots, requests, seq_lens)


@decoding(_SGLANG + "attention.decode_attention:decode_attention_fwd")
def decode_in_parts(
    attend: Function, query: Tensor, keys: Tensor, values: Tensor, block_table: Tensor, seq_lens: Tensor, out: Tensor
) -> None:
    slots, parts = token_slots(block_table, keys.shape[1]), 2
    used = slots[torch.arange(slots.shape[1], device="cuda") < seq_lens[:, None]]
    starts = torch.nn.functional.pad(seq_lens.cumsum(0), (1, 0)).int()
    partials = torch.empty(*query.shape[:2], parts, query.shape[2], device="cuda")
    scratch = (partials, torch.empty(partials.shape[:3], device="cuda"), torch.full_like(starts[1:], parts), parts)
    attend(
        query, keys.flatten(0, 1), values.flatten(0, 1), out, starts, used, *scratch, query.shape[2] ** -0.5, 1.0, 1.0
    )


@dense("bitmask", "apply_token_bitmask", _SGLANG + "grammar.bitmask_ops:apply_token_bitmask_inplace_triton")
def bitmask(apply: Function, logits: Tensor, bitmask: Tensor) -> None:
    apply(logits, bitmask)


def _counted(given: dict[str, Any]) -> dict[str, Any]:
    """Each row's distinct tokens, and how often each is in its output. It knows nothing of prompts."""
    rows = [Counter(token for token in row if token >= 0) for row in given["output_ids"].tolist()]
    tokens, counts = [token for row in rows for token in row], [count for row in rows for count in row.values()]
    starts = torch.tensor([0, *map(len, rows)]).cumsum(0)
    lists = [torch.as_tensor(each, dtype=torch.int32, device="cuda") for each in (tokens, counts, starts)]
    return given | {"prompt_ids": (*lists, max([1, *map(len, rows)]))}


@dense("penalties", "apply_penalties", _LIGHTLLM + "apply_penalty:apply_penalty", only={"P": [0]}, translate=_counted)
def penalties(
    apply: Function,
    logits: Tensor,
    prompt_ids: Any,
    output_ids: Tensor,
    presence: Tensor,
    frequency: Tensor,
    repetition: Tensor,
) -> None:
    apply(logits, presence, frequency, repetition, *prompt_ids)
