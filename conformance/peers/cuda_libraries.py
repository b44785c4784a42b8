"""The kernels that serve on NVIDIA's GPUs: cuBLAS, and CUTLASS, Marlin, Machete and FlashAttention 3 from vLLM's wheel.

Each may pack its weights, outside the timing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernproof._backends import declare
from kernproof._integers import ceil_div
from kernproof.conformance.peers import gpu_peer, translated
from kernproof.conformance.peers.libraries import vllm_cuda, vllm_module
from kernproof.reference.formulas.quant.products import dequantized_int4

Candidate = Callable[..., Any]
Arguments = dict[str, Any]
_HALVES = ["f16", "bf16"]
_ALIGNED = ["contiguous", "fenced"]
_E4M3 = {"format_a": ["e4m3fn"], "format_b": ["same"]}
_UINT4B8 = 4 << 8 | 8 << 17 | 1 << 50  # vLLM's id of a type: 4 bits of mantissa, a bias of 8, and no NaN


@gpu_peer("vllm-cuda", "quant_int8", package="vllm")
def vllm_int8() -> Candidate:
    quantize = vllm_cuda()._C.dynamic_scaled_int8_quant

    @declare(contiguous=True, conventions={"scale_floor": 0})
    def run(x: Tensor, codes: Tensor, scales: Tensor) -> None:
        quantize(codes, x, scales, None)

    return run


@gpu_peer("vllm-cuda", "quant_int8_asymmetric", package="vllm")
def vllm_int8_asymmetric() -> Candidate:
    quantize = vllm_cuda()._C.dynamic_scaled_int8_quant

    @declare(contiguous=True, conventions={"scale_floor": 0})
    def run(x: Tensor, codes: Tensor, scales: Tensor, zero_points: Tensor) -> None:
        quantize(codes, x, scales, zero_points)

    return run


@gpu_peer("vllm-cuda", "quant_fp8", package="vllm")
def vllm_fp8() -> Candidate:
    kernels = vllm_cuda()._C

    @declare(contiguous=True, only={"group_size": ["row", 128]}, conventions={"scale_floor": 1 / (448 * 512)})
    def run(x: Tensor, group_size: int | None, codes: Tensor, scales: Tensor) -> None:
        if group_size is None:
            kernels.dynamic_per_token_scaled_fp8_quant(codes, x, scales, None)
        else:  # its epsilon is a floor under amax
            kernels.per_token_group_fp8_quant(x, codes, scales, group_size, 1 / 512, -448, 448, False, False, False)

    return run


@gpu_peer("vllm-cuda", "kv_write", package="vllm")
def vllm_write() -> Candidate:
    write = vllm_cuda()._C_cache_ops.reshape_and_cache_flash
    only: dict[str, list[Any]] = {"kv_cache_dtype": ["auto", "fp8"], "scales": ["none", "scalar"], "index": ["int64"]}
    only |= {f"{name}.layout": [*_ALIGNED, "spaced"] for name in ("key", "value")}
    only |= {f"{name}.layout": _ALIGNED for name in ("key_cache", "value_cache", "slots")}

    @translated(_with_unit_scales)
    @declare(only=only)
    def run(*tensors: Tensor, kv_cache_dtype: str, k_scale: Tensor, v_scale: Tensor) -> None:
        write(*tensors, kv_cache_dtype, k_scale, v_scale)

    return run


def _with_unit_scales(given: Arguments) -> Arguments:
    one = torch.ones((), device=given["key_cache"].device)
    return given | {name: one for name in ("k_scale", "v_scale") if given[name] is None}


@gpu_peer("cutlass", "scaled_mm_int8", package="vllm")
def cutlass_int8() -> Candidate:
    multiply = vllm_cuda()._C.cutlass_scaled_mm
    only = {"out_dtype": _HALVES, "bias": ["no", "yes"]}

    @declare(contiguous=True, multiple_of={"N": 16, "K": 16}, only=only)
    def run(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any, out_dtype: Any, out: Tensor) -> None:
        multiply(out, a, b.T, scale_a, scale_b, bias)

    return run


@gpu_peer("cutlass", "scaled_mm_fp8", package="vllm")
def cutlass_fp8() -> Candidate:
    multiply = vllm_cuda()._C.cutlass_scaled_mm

    def translate(given: Arguments) -> Arguments:
        """In blocks, it reads the scales of a down their columns, as vLLM's quantizer can write them."""
        (M, K), N, size = given["a"].shape, len(given["b"]), given["group_size"] or given["a"].shape[1]
        scale_b = given["scale_b"].expand(ceil_div(N, given["group_rows"]), K // size)
        if given["group_size"] is None:
            return given | {"scale_b": scale_b.repeat_interleave(given["group_rows"], 0)[:N].contiguous()}
        if given["group_rows"] != size:
            raise ValueError("it takes blocks of 128 by 128")
        return given | {
            "scale_a": given["scale_a"].expand(M, K // size).T.contiguous().T,
            "scale_b": scale_b.contiguous().T,
        }

    only = _E4M3 | {"out_dtype": _HALVES, "group_size": ["row", 128]}

    @translated(translate)
    @declare(contiguous=True, multiple_of={"N": 16, "K": 16}, only=only, conventions={"accumulator": "fp22"})
    def run(*tensors: Tensor, group_size: Any, group_rows: int, out_dtype: Any, accumulator: str, out: Tensor) -> None:
        a, b, scale_a, scale_b = tensors
        multiply(out, a, b.T, scale_a, scale_b, None)

    return run


@gpu_peer("cublas", "scaled_mm_fp8", package="torch")
def cublas_fp8() -> Candidate:
    only = _E4M3 | {"scale_a": ["each"], "scale_b": ["each"]}

    @declare(contiguous=True, multiple_of={"N": 16, "K": 16}, only=only, conventions={"accumulator": "fp22"})
    def run(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, accumulator: str) -> Tensor:
        is_fast = accumulator == "fp22"
        return torch._scaled_mm(a, b.T, scale_a, scale_b.T, out_dtype=torch.bfloat16, use_fast_accum=is_fast)

    return run


@gpu_peer("cublas", "mm_w4a16", package="torch")
def cublas_dense() -> Candidate:
    """It keeps the weights in the dtype of x, at four times the memory."""

    def translate(given: Arguments) -> Arguments:
        return given | {"weight": dequantized_int4(given["weight"], given["scales"], None).to(given["x"].dtype)}

    @translated(translate)
    @declare(dtypes=_HALVES, conventions={"dequantized": "input"})
    def run(x: Tensor, weight: Tensor, scales: Tensor, out: Tensor) -> None:
        torch.mm(x, weight.T, out=out)

    return run


def _words(weight: Tensor) -> Tensor:
    """int32 [K / 8, N], which is GPTQ's layout transposed in memory."""
    return weight.view(torch.int32).T


_packs_int4 = declare(
    dtypes=_HALVES,
    contiguous=True,
    multiple_of={"N": 128, "K": 256},
    only={"group_size": [64, 128], "scale_dtype": ["same"]},
    conventions={"dequantized": "input"},
)


@gpu_peer("marlin", "mm_w4a16", package="vllm")
def marlin() -> Candidate:
    kernels = vllm_cuda()._C

    def pack(given: Arguments) -> Arguments:
        """It reads the scales of each 64 outputs as a transposed 8 by 8, and needs a zeroed lock per multiprocessor."""
        weight, scales = given["weight"], given["scales"]
        packed = kernels.gptq_marlin_repack(_words(weight).contiguous(), 2 * weight.shape[1], len(weight), 4, False)
        locks = packed.new_zeros(4 * torch.cuda.get_device_properties(weight.device).multi_processor_count)
        return given | {"weight": (packed, locks), "scales": scales.T.reshape(-1, 8, 8).mT.reshape(-1, len(weight))}

    @declare(pack=pack)
    @_packs_int4
    def run(x: Tensor, weight: tuple[Tensor, Tensor], scales: Tensor, out: Tensor) -> None:
        (packed, locks), sizes = weight, (*out.shape, x.shape[1])
        kernels.marlin_gemm(x, out, packed, None, scales, None, None, None, locks, _UINT4B8, *sizes, False, True, False)

    return run


@gpu_peer("machete", "mm_w4a16", package="vllm")
def machete() -> Candidate:
    kernels = vllm_cuda()._C

    def translate(given: Arguments) -> Arguments:
        dtype = given["x"].dtype
        packed = kernels.machete_prepack_B(_words(given["weight"]), dtype, _UINT4B8, dtype)
        return given | {"weight": packed, "scales": given["scales"].T.contiguous()}

    @translated(translate)
    @_packs_int4
    def run(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        return kernels.machete_mm(x, weight, _UINT4B8, None, scales, None, x.shape[1] // len(scales), None, None, None)

    return run


@gpu_peer("flash-attention-3", "paged_attention", package="vllm")
def flash_attention_3() -> Candidate:
    attend = vllm_cuda("vllm_flash_attn/_vllm_fa3_C")._vllm_fa3_C.fwd
    unused = dict.fromkeys(each.name for each in attend.default._schema.arguments)
    unused |= {"softcap": 0.0, "is_rotary_interleaved": True, "num_splits": 0, "sm_margin": 0}
    unused |= {"cp_world_size": 1, "cp_rank": 0}

    def translate(given: Arguments) -> Arguments:
        lengths, starts = given["seq_lens"], given["query_start_loc"]
        starts = torch.arange(len(lengths) + 1).to(lengths) if starts is None else starts
        batch = {"cu_seqlens_q": starts, "max_seqlen_q": int(starts.diff().max()), "seqused_k": lengths}
        return given | {"seq_lens": unused | batch | {"max_seqlen_k": int(lengths.max())}}

    only = {"D": [64, 96, 128, 192, 256], "index": ["int32"], "cache": ["small"]}

    @translated(translate)
    @declare(dtypes=_HALVES, contiguous=True, only=only)
    def run(
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        table: Tensor,
        batch: Arguments,
        query_start_loc: Tensor | None,
        scale: float | None,
        causal: bool,
        sliding_window: int | None,
        out: Tensor,
    ) -> None:
        left, right = (sliding_window - 1, 0) if sliding_window else (-1, -1)
        mask = {"is_causal": causal, "window_size_left": left, "window_size_right": right}
        tensors = {"q": query, "k": keys, "v": values, "page_table": table, "out": out}
        attend(**batch | mask | tensors | {"softmax_scale": query.shape[2] ** -0.5 if scale is None else scale})

    return run


@gpu_peer("vllm-triton", "fused_moe", package="vllm")
def vllm_experts() -> Candidate:
    """Its routing and activation are CUDA kernels."""
    experts = vllm_module("model_executor.layers.fused_moe.fused_moe").fused_experts_impl
    only = {
        "routing": ["even", "same", "skewed", "repeated"],
        "index": ["int32"],
        "topk_weights": ["normalized", "free"],
    }

    @declare(dtypes=_HALVES, contiguous=True, only=only)
    def run(x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return experts(x, w13, w2, topk_weights, topk_ids)

    return run
