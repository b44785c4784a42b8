"""paged_attention and mla_attention, as calls of one kernel."""

from typing import Any

from torch import Tensor

from kernproof.kernels.triton.attention import attend
from kernproof.kernels.triton.kv_pages import both_pages
from kernproof.reference.formulas.kv_cache.latent import MIXED
from kernproof.reference.formulas.kv_cache.pages import Pages

__all__ = ["mla_attention", "paged_attention"]


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start_loc: Tensor | None,
    scale: float | None,
    causal: bool,
    sliding_window: int | None,
    chunk_size: int | None,
    soft_cap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    value_size: int | None,
    lse: Tensor | None,
    *options_and_result: Any,
) -> None:
    *options, output = options_and_result
    keys, values = both_pages(key_cache, value_cache, *options)
    scale = max(query.shape[2], 1) ** -0.5 if scale is None else scale
    variant: dict[str, Any] = {"causal": causal, "window": sliding_window, "chunk": chunk_size}
    variant |= {"cap": soft_cap, "slopes": alibi_slopes, "sinks": sinks}
    attend(query, keys, values, block_table, seq_lens, query_start_loc, scale, output, lse, **variant)


def mla_attention(
    query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    value_size: int,
    query_start_loc: Tensor | None,
    token_indices: Tensor | None,
    kv_cache_dtype: str,
    k_scale: Tensor | None,
    lse: Tensor | None,
    output: Tensor,
) -> None:
    is_mixed = kv_cache_dtype == MIXED
    latents = Pages.of(cache[:, :, None], "fp8" if is_mixed else kv_cache_dtype, scale=k_scale)
    sequences = block_table, seq_lens, query_start_loc
    attend(query, latents, latents, *sequences, scale, output, lse, listed=token_indices, is_mixed=is_mixed)
