"""Public kernels for matrix products and experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernproof.conformance.peers.public import Function, public
from kernproof.reference.quant import pack_gptq, unpack_nibbles

_SGLANG = "sglang.kernels.ops.gemm."
_LIGHTLLM = "lightllm.common.basemodel.triton_kernel."
_EACH = {"scale_a": ["each"], "scale_b": ["each"]}
_E4M3 = {"format_a": ["e4m3fn"], "format_b": ["same"]}
_ALIGNED = {"layout": ["contiguous", "fenced"]}

blocks = partial(
    public, "block", "scaled_mm_fp8", only=_EACH | _E4M3 | _ALIGNED | {"group_size": [128], "group_rows": [128]}
)


@blocks(_SGLANG + "fp8_kernel:w8a8_block_fp8_matmul_triton")
@blocks("flag_gems.ops.w8a8_block_fp8_matmul:w8a8_block_fp8_matmul")
def block_scales(
    multiply: Function, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, group_size: int, group_rows: int
) -> Tensor:
    return multiply(a, b, scale_a, scale_b, [group_rows, group_size], torch.bfloat16)


@public("rows", "scaled_mm_int8", _SGLANG + "fp8_kernel:triton_scaled_mm", only=_ALIGNED)
@public("rows", "scaled_mm_fp8", _SGLANG + "fp8_kernel:triton_scaled_mm", only=_ALIGNED | _E4M3)
def row_scales(multiply: Function, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: Any) -> Tensor:
    return multiply(a, b.T, scale_a, scale_b, out_dtype)


@public("groups", "scaled_mm_int8", _SGLANG + "vidu_s3_int8:int8_matmul", only=_EACH | _ALIGNED, at_most={"K": 256})
def one_group(multiply: Function, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor) -> None:
    multiply(a, scale_a, b, scale_b, out)


@public("split", "scaled_mm_int8", _LIGHTLLM + "quantize_gemm_int8:matmul_int8", only=_EACH | {"out_dtype": ["f16"]})
def split_k(
    multiply: Function, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: Any, out: Tensor
) -> None:
    multiply(a, scale_a[:, 0], b.T, scale_b[:, 0], out)


def _as_gptq(given: dict[str, Any]) -> dict[str, Any]:
    weight, zero_points = pack_gptq(unpack_nibbles(given["weight"]).T, dim=0), pack_gptq(given["zero_points"].T, dim=1)
    return given | {"weight": weight, "scales": given["scales"].T.contiguous(), "zero_points": zero_points}


@public(
    "gptq",
    "mm_w4a16",
    _LIGHTLLM + "dequantize_gemm_int4:matmul_dequantize_int4_gptq",
    dtypes="f16",
    contiguous=True,
    multiple_of={"N": 256, "K": 128},
    only={"group_size": [128], "scale_dtype": ["same"], "zero_points": ["int32"]},
    conventions={"dequantized": "input", "zero_point": "factored"},
    pack=_as_gptq,
)
def gptq(multiply: Function, x: Tensor, weight: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    return multiply(x, weight, scales, zero_points, 128)


experts = partial(public, "experts", "fused_moe", contiguous=True, only={"routing": ["even", "same", "skewed"]})


@experts("liger_kernel.ops.fused_moe:LigerFusedMoEFunction", dtypes="bf16", multiple_of={"H": 16, "I": 16})
def liger(function: Any, x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    return function.apply(x, w13, w2, topk_ids.int(), topk_weights)


@experts("flag_gems.fused.fused_moe:fused_experts_impl", dtypes="bf16")
def flag_gems(run: Function, x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    return run(x, w13, w2, topk_weights, topk_ids.int())


@public(
    "w8a8-experts",
    "fused_moe",
    "flag_gems.fused.fused_moe:fused_experts_impl",
    contiguous=True,
    dtypes="bf16",
    multiple_of={"E": 8},
    at_most={"E": 16},
    only={"routing": ["even", "same"], "experts": ["int8"], "input_format": ["int8"], "group_size": ["row"]},
    conventions={"amax_floor": 1e-10, "dequantized": "input"},
)
def flag_gems_w8a8(
    run: Function,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    w13_scale: Tensor,
    w2_scale: Tensor,
    input_format: str,
) -> Tensor:
    scales = {"w1_scale": w13_scale[..., 0], "w2_scale": w2_scale[..., 0]}
    return run(x, w13, w2, topk_weights, topk_ids.int(), use_int8_w8a8=True, per_channel_quant=True, **scales)
