"""Every op's reference, under the names of `kernproof.ops`. Listing an op here is what adds it to kernproof."""

from kernproof.reference.fake_quant import fused_moe
from kernproof.reference.kv_cache import kv_gather, kv_write, paged_attention
from kernproof.reference.loaders import load_shard, scatter_embeddings
from kernproof.reference.logits import (
    apply_penalties,
    apply_token_bitmask,
    ban_bad_words,
    min_p,
    sample,
    token_logprobs,
    top_k_top_p,
)
from kernproof.reference.lora import lora_embedding, lora_expand, lora_shrink
from kernproof.reference.quant import (
    dequant,
    fake_quant,
    mm_w4a16,
    quant_fp8,
    quant_int8,
    quant_int8_asymmetric,
    quant_mx,
    quant_nvfp4,
    repack_int4,
    scaled_mm_fp8,
    scaled_mm_int8,
)

__all__ = [
    "apply_penalties",
    "apply_token_bitmask",
    "ban_bad_words",
    "dequant",
    "fake_quant",
    "fused_moe",
    "kv_gather",
    "kv_write",
    "load_shard",
    "lora_embedding",
    "lora_expand",
    "lora_shrink",
    "min_p",
    "mm_w4a16",
    "paged_attention",
    "quant_fp8",
    "quant_int8",
    "quant_int8_asymmetric",
    "quant_mx",
    "quant_nvfp4",
    "repack_int4",
    "sample",
    "scaled_mm_fp8",
    "scaled_mm_int8",
    "scatter_embeddings",
    "token_logprobs",
    "top_k_top_p",
]
