"""The cases that are timed on a GPU, by op and name. Sizes are those of Llama 3 8B, and for experts Qwen3 30B-A3B."""

_ACTIVATIONS = "M=8192,K=4096,dtype=bf16"
_GATED = "M=8192,N=4096,dtype=bf16"
_HEADS = "H=8,D=128,size=16,dtype=bf16"
_ATTENTION = f"{_HEADS},group=4,lengths=equal,index=int32"
_FROM_QKV = f"T=32768,{_HEADS},key.layout=spaced,value.layout=spaced"
_FP8_CACHE = "kv_cache_dtype=fp8,scales=scalar"


def _products(rows: tuple[int, ...], settings: str = "", suffix: str = "") -> dict[str, str]:
    return {f"{M}x14336x4096{suffix}": f"M={M},N=14336,K=4096{settings}" for M in rows}


def _logits(settings: str, rows: tuple[int, ...] = (1, 256), suffix: str = "") -> dict[str, str]:
    return {f"{B}x128256{suffix}": f"B={B},V=128256,dtype=f32,{settings}" for B in rows}


def _lora(settings: str) -> dict[str, str]:
    return {f"{T}x4096": f"T={T},L=8,R=16,dtype=bf16,{settings}" for T in (16, 4096)}


GPU_BENCHMARKS: dict[str, dict[str, str]] = {
    "quant_int8": {"8192x4096": _ACTIVATIONS},
    "quant_int8_asymmetric": {"8192x4096": _ACTIVATIONS},
    "quant_fp8": {"8192x4096": _ACTIVATIONS, "8192x4096-groups": f"{_ACTIVATIONS},group_size=128"},
    "quant_nvfp4": {"8192x4096": _ACTIVATIONS},
    "quant_mx": {"8192x4096": _ACTIVATIONS},
    "fake_quant": {"8192x4096": _ACTIVATIONS},
    "dequant": {"8192x4096": _ACTIVATIONS},
    "rms_norm": {"8192x4096": _ACTIVATIONS},
    "fused_add_rms_norm": {"8192x4096": _ACTIVATIONS},
    "rms_norm_quant": {"8192x4096": _ACTIVATIONS},
    "act_and_mul": {"8192x4096": _GATED},
    "act_and_mul_quant": {"8192x4096-groups": f"{_GATED},group_size=128"},
    "rotary_embedding": {"8192x40x128": "T=8192,H=32,G=8,D=128,P=2048,dtype=bf16,positions=run"},
    "moe_route": {f"{T}x128": f"T={T},E=128,K=8,dtype=bf16" for T in (32, 4096)},
    "moe_align": {f"{T}x128-experts": f"T={T},K=8,E=128,block_size=64" for T in (32, 4096)},
    "repack_int4": {"14336x4096-gptq": "N=14336,K=4096,source=gptq"},
    "load_shard": {"14336x4096": "N=14336,K=4096,dtype=bf16,source=bf16"},
    "scatter_embeddings": {"8192x4096": "T=8192,H=4096,dtype=bf16,source=bf16,mask=images"},
    "kv_write": {"32768x8x128": _FROM_QKV, "32768x8x128-fp8": f"{_FROM_QKV},{_FP8_CACHE}"},
    "kv_gather": {"8x4096x8x128": f"B=8,L=4096,lengths=equal,{_HEADS}"},
    "paged_attention": {
        "decode-1x32768": f"B=1,L=32768,{_ATTENTION}",
        "decode-128x4096": f"B=128,L=4096,{_ATTENTION}",
        "decode-16x4096-fp8": f"B=16,L=4096,{_ATTENTION},{_FP8_CACHE}",
        "prefill-4x4096": f"B=4,L=4096,Q=4096,phase=prefill,{_ATTENTION.replace('H=8', 'H=2')}",  # one of four ranks
    },
    "mla_attention": {
        f"decode-{B}x4096x{H}": f"B={B},L=4096,H={H},size=64,dtype=bf16,lengths=equal,index=int32"
        for B, H in ((32, 16), (8, 128))
    },
    "merge_attention": {"2x8192x16x128": "S=2,T=8192,H=16,D=128,dtype=bf16"},
    "causal_conv1d": {
        name: f"{batch},C=8192,dtype=bf16,activation=silu"
        for name, batch in (("decode-256", "B=256"), ("prefill-4x1024", "B=4,Q=1024"))
    },
    "gated_delta_rule": {
        name: f"{batch},H=16,group=2,K=128,V=128,dtype=bf16,normalize=yes"
        for name, batch in (("decode-64", "B=64"), ("prefill-4x512", "B=4,Q=512"))
    },
    "rejection_sample": {"64x3x128256": "B=64,N=3,V=128256,values=peaked"},
    "scaled_mm_int8": _products((1, 16, 128, 4096)),
    "scaled_mm_fp8": {
        **_products((16, 4096)),
        **_products((1, 128, 4096), ",accumulator=fp22", "-fp22"),
        **_products((16, 4096), ",accumulator=fp22,group_size=128,group_rows=128", "-blocks-fp22"),
    },
    "mm_w4a16": _products((1, 16, 128, 4096), ",dtype=bf16"),
    "mm_w4a8": _products((1, 16, 128, 4096), ",group_size=128,scale_a=rows,scale_dtype=bf16"),
    "fused_moe": {f"{T}x128-experts": f"T={T},H=2048,I=768,E=128,K=8,dtype=bf16" for T in (16, 4096)},
    "lora_shrink": _lora("K=4096"),
    "lora_expand": _lora("N=4096"),
    "lora_embedding": _lora("N=4096,V=32000"),
    "top_k_top_p": _logits("k=50,p=0.9") | _logits("k=off,p=0.9", suffix="-top-p"),
    "min_p": _logits("p=0.05"),
    "sample": _logits("temperature=usual"),
    "token_logprobs": _logits("num_top=5,tokens=anywhere"),
    "apply_penalties": _logits("P=1024,T=256,penalties=all", (256,)),
    "apply_token_bitmask": _logits("mask=random", (256,)),
    "ban_bad_words": _logits("T=256,W=64,L=4,lengths=full", (256,)),
}
