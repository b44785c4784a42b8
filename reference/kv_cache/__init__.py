"""The paged cache of attention keys and values."""

from kernproof.reference.formulas.kv_cache.attention import paged_attention
from kernproof.reference.formulas.kv_cache.dtypes import (
    STR_DTYPE_TO_TORCH_DTYPE,
    get_kv_cache_torch_dtype,
    is_quantized_kv_cache,
    kv_cache_dtype_str_to_dtype,
    kv_cache_uses_per_token_head_scales,
)
from kernproof.reference.formulas.kv_cache.gather import kv_gather
from kernproof.reference.formulas.kv_cache.latent import mla_attention
from kernproof.reference.formulas.kv_cache.merge import merge_attention
from kernproof.reference.formulas.kv_cache.nvfp4_pages import nvfp4_kv_cache_full_dim, nvfp4_split_data_scale
from kernproof.reference.formulas.kv_cache.write import kv_write
from kernproof.reference.kv_cache.quant_config import (
    MODELOPT_TO_VLLM_KV_CACHE_DTYPE_MAP,
    get_kv_cache_quant_algo_string,
    resolve_kv_cache_dtype_string,
)
from kernproof.reference.kv_cache.random_caches import create_kv_caches_with_random, create_kv_caches_with_random_flash

__all__ = [
    "MODELOPT_TO_VLLM_KV_CACHE_DTYPE_MAP",
    "STR_DTYPE_TO_TORCH_DTYPE",
    "create_kv_caches_with_random",
    "create_kv_caches_with_random_flash",
    "get_kv_cache_quant_algo_string",
    "get_kv_cache_torch_dtype",
    "is_quantized_kv_cache",
    "kv_cache_dtype_str_to_dtype",
    "kv_cache_uses_per_token_head_scales",
    "kv_gather",
    "kv_write",
    "merge_attention",
    "mla_attention",
    "nvfp4_kv_cache_full_dim",
    "nvfp4_split_data_scale",
    "paged_attention",
    "resolve_kv_cache_dtype_string",
]
