"""Public kernels for attention's variants, for latent attention, and that merge parts."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernproof.conformance.peers.public import Function, public
from kernproof.conformance.peers.public.caches_and_logits import token_slots
from kernproof.reference.formulas.kv_cache.latent import own_positions

_VLLM = "vllm.v1.attention.ops."
_SGLANG = "sglang.kernels.ops.attention."
_SPLITS = 4
# Their empty sequences and their reads before a window have verdicts as paged_attention's first peers.
_USUAL = {"lengths": ["ragged", "equal", "edges", "close"], "unused": ["zero", "stale"], "stale": ["finite"]}

narrow = partial(public, contiguous=True, dtypes=["f16", "bf16"])
merging = partial(public, "merge", "merge_attention", contiguous=True)


@merging(_VLLM + "triton_merge_attn_states:merge_attn_states", only={"S": [2]})
def merge_heads_first(merge: Function, outputs: Tensor, lses: Tensor, output: Tensor, lse: Tensor) -> None:
    merge(output, outputs[0], lses[0].T, outputs[1], lses[1].T, lse.T)


@merging(_SGLANG + "merge_state:merge_state_triton", only={"S": [2]})
def merge_states(merge: Function, outputs: Tensor, lses: Tensor, output: Tensor, lse: Tensor) -> None:
    merge(outputs[0], lses[0], outputs[1], lses[1], output, lse)


def _unified_arguments(query: Tensor, keys: Tensor, table: Tensor, starts: Tensor | None, width: int) -> dict[str, Any]:
    """It reads the table a whole tile at a time, so the rows are padded. Few decodes are split into 16 segments."""
    starts = torch.arange(len(table) + 1, dtype=table.dtype, device="cuda") if starts is None else starts
    most_split = 128 // keys.shape[2]
    sums = torch.empty(most_split, query.shape[1], 16, 1 << (width - 1).bit_length(), device="cuda")
    return {
        "cu_seqlens_q": starts,
        "max_seqlen_q": max(starts.diff().tolist(), default=0),
        "block_table": pad(table, (0, math.ceil(128 / keys.shape[1]))),
        "softmax_scale": query.shape[2] ** -0.5,
        "causal": True,
        "seq_threshold_3D": most_split,
        "num_par_softmax_segments": 16,
        "softmax_segm_output": sums,
        "softmax_segm_max": torch.empty(sums.shape[:3], device="cuda"),
        "softmax_segm_expsum": torch.empty(sums.shape[:3], device="cuda"),
    }


@narrow(
    "variants",
    "paged_attention",
    _VLLM + "triton_unified_attention:unified_attention",
    only=_USUAL,
    multiple_of={"D": 16},
)
def unified(
    attend: Function,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor | None,
    chunk_size: int | None,
    soft_cap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    options = _unified_arguments(query, keys, block_table, query_start_loc, query.shape[2])
    options |= dict.fromkeys(("q_descale", "k_descale", "v_descale")) | {
        "max_seqlen_k": block_table.shape[1] * keys.shape[1]
    }
    options |= {"window_size": (chunk_size - 1, 0), "chunk_lookback": 0} if chunk_size else {"window_size": (-1, -1)}
    attend(
        query,
        keys,
        values,
        out,
        seqused_k=seq_lens,
        softcap=soft_cap or 0.0,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        **options,
    )


@narrow(
    "diffkv",
    "paged_attention",
    _VLLM + "triton_unified_attention_diffkv:unified_attention_diffkv",
    only=_USUAL,
    multiple_of={"D": 32},
)
def unified_with_other_values(
    attend: Function,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor | None,
    sliding_window: int | None,
    soft_cap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    value_size: int | None,
    out: Tensor,
) -> None:
    options = _unified_arguments(query, keys, block_table, query_start_loc, values.shape[3])
    options["window_size"] = (sliding_window - 1, 0) if sliding_window else (-1, -1)
    attend(
        query,
        keys,
        values,
        out,
        seqused_k=seq_lens,
        softcap=soft_cap or 0.0,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        **options,
    )


def _listed_slots(table: Tensor, size: int, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Where each sequence's slots start, and all of them."""
    slots = token_slots(table, size)
    return pad(lengths.cumsum(0), (1, 0)).int(), slots[torch.arange(slots.shape[1], device="cuda") < lengths[:, None]]


@narrow(
    "extend",
    "paged_attention",
    _SGLANG + "extend_attention:extend_attention_fwd_unified",
    only=_USUAL | {"phase": ["prefill", "mixed", "chunk"]},
    multiple_of={"D": 32},
    at_most={"D": 128},
)
def extend(
    attend: Function,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor,
    soft_cap: float | None,
    sinks: Tensor | None,
    value_size: int | None,
    lse: Tensor | None,
    out: Tensor,
) -> None:
    counts, slots = query_start_loc.diff(), _listed_slots(block_table, keys.shape[1], seq_lens)
    batch = (query_start_loc, *slots, seq_lens - counts, max(counts.tolist(), default=0))
    attend(
        query,
        out,
        keys.flatten(0, 1),
        values.flatten(0, 1),
        1.0,
        1.0,
        *batch,
        logit_cap=soft_cap or 0.0,
        sinks=sinks,
        lse=lse,
    )


@narrow(
    "latent",
    "mla_attention",
    _VLLM + "triton_decode_attention:decode_attention_fwd",
    only=_USUAL | {"kv_cache_dtype": ["auto", "fp8"]},
)
def latent_decode(
    attend: Function,
    query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    kv_cache_dtype: str,
    k_scale: Tensor | None,
    lse: Tensor | None,
    out: Tensor,
) -> None:
    keys = (cache.view(torch.float8_e4m3fn) if kv_cache_dtype == "fp8" else cache)[:, :, None]
    parts = torch.empty(*query.shape[:2], _SPLITS, 513, device="cuda")
    lse = torch.empty(query.shape[:2], device="cuda") if lse is None else lse
    options = {"k_scale": k_scale, "v_scale": k_scale, "is_mla": True}
    attend(
        query, keys, keys[..., :512], out, lse, block_table, seq_lens, parts, _SPLITS, scale, cache.shape[1], **options
    )


@narrow("latent", "mla_attention", _SGLANG + "decode_attention:decode_attention_fwd", only=_USUAL)
def latent_decode_by_slot(
    attend: Function, query: Tensor, cache: Tensor, block_table: Tensor, seq_lens: Tensor, scale: float, out: Tensor
) -> None:
    keys, (starts, slots) = cache.flatten(0, 1)[:, None], _listed_slots(block_table, cache.shape[1], seq_lens)
    parts = torch.empty(*query.shape[:2], _SPLITS, 512, device="cuda")
    scratch = (parts, torch.empty(parts.shape[:3], device="cuda"), torch.full_like(starts[1:], _SPLITS), _SPLITS)
    attend(query, keys, keys[..., :512], out, starts, slots, *scratch, scale, 1.0, 1.0, has_mla=True)


def _with_slots(given: dict[str, Any]) -> dict[str, Any]:
    """Both take each listed token's slot in the whole cache."""
    listed, size = given["token_indices"].long(), given["cache"].shape[1]
    sequence, _ = own_positions(given["seq_lens"], given["query_start_loc"])
    table = pad(given["block_table"], (0, 1))
    slots = table[sequence[:, None], listed.clamp(min=0) // size] * size + listed % size
    return given | {
        "token_indices": slots.where(listed >= 0, -1).int()[:, None],
        "cache": given["cache"].flatten(0, 1)[:, None],
    }


sparse = partial(
    public,
    "sparse",
    "mla_attention",
    translate=_with_slots,
    contiguous=True,
    dtypes="bf16",
    only={"tokens": ["packed", "holes", "late", "some_empty"], "padding": ["none"]},
    multiple_of={"topk": 64},
)


@sparse(_VLLM + "xpu_mla_sparse:triton_bf16_mla_sparse_interface")
def sparse_whole(
    attend: Function,
    query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    query_start_loc: Any,
    token_indices: Tensor,
) -> Tensor:
    return attend(query, cache, token_indices, scale)[0]


@sparse(_SGLANG + "dsa.triton_sparse_mla:triton_sparse_mla_fwd")
def sparse_in_two_parts(
    attend: Function,
    query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    query_start_loc: Any,
    token_indices: Tensor,
) -> Tensor:
    return attend(query[..., :512], query[..., 512:], cache, token_indices, scale).view(*query.shape[:2], 512)
