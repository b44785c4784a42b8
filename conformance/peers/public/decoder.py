"""Public kernels of norms, activations, rotary embedding and routing."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from kernproof.conformance.peers.public import Function, public

Pair = tuple[Tensor, Tensor]
_LIGER, _SGLANG, _GEMS = "liger_kernel.ops.", "sglang.kernels.ops.", "flag_gems.fused."
_VLLM = "vllm.model_executor."
_ROUNDS = {"intermediates": "input"}
_GEMMA = {"weight_offset": [1]}
_ONE_TILE = {"K": 65536}
_ROUTED = {"routing": ["even", "same", "skewed", "apart", "full"]}

dense = partial(public, contiguous=True)


@dense("norm", "rms_norm", _LIGER + "rms_norm:rms_norm_forward", at_most=_ONE_TILE, conventions=_ROUNDS)
def liger_norm(norm: Function, x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    return norm(x, weight, eps, weight_offset, "gemma" if weight_offset else "llama", None)[0]


@dense("norm", "rms_norm", _SGLANG + "layernorm.fused_rmsnorm:fused_rmsnorm")
@public("invariant", "rms_norm", _VLLM + "determinism.batch_invariant:rms_norm_batch_invariant")
@public("norm", "rms_norm", "lightllm.models.llama.triton_kernel.rmsnorm:rmsnorm_forward", contiguous="rows")
def plain_norm(norm: Function, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return norm(x, weight, eps)


@dense("gemma", "rms_norm", _SGLANG + "layernorm.minimax_m3_rmsnorm:gemma_rmsnorm", only=_GEMMA)
def gemma_norm(norm: Function, x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    return norm(x, weight, eps)


@dense(
    "norm",
    "fused_add_rms_norm",
    _LIGER + "fused_add_rms_norm:fused_add_rms_norm_forward",
    at_most=_ONE_TILE,
    conventions=_ROUNDS,
)
def liger_add(norm: Function, x: Tensor, residual: Tensor, weight: Tensor, eps: float, weight_offset: float) -> None:
    y, total, *_ = norm(x, residual, weight, eps, weight_offset, "gemma" if weight_offset else "llama")
    x.copy_(y), residual.copy_(total)


@dense(
    "gemma",
    "fused_add_rms_norm",
    _SGLANG + "layernorm.minimax_m3_rmsnorm:gemma_fused_add_rmsnorm",
    only=_GEMMA,
    conventions={"sum": "f32"},
)
def gemma_add(norm: Function, x: Tensor, residual: Tensor, weight: Tensor, eps: float, weight_offset: float) -> None:
    y, total = norm(x, residual, weight, eps)
    x.copy_(y), residual.copy_(total)


@dense(
    "norm", "fused_add_rms_norm", _GEMS + "fused_add_rms_norm:fused_add_rms_norm", conventions=_ROUNDS | {"sum": "f32"}
)
def gems_add(norm: Function, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    norm(x, residual, weight.shape, weight, eps)


@dense("swiglu", "act_and_mul", _LIGER + "swiglu:swiglu_fused_gate_up_forward", conventions=_ROUNDS)
def liger_swiglu(gate: Function, x: Tensor) -> Tensor:
    return gate(x)[1]


@dense("geglu", "act_and_mul", _LIGER + "geglu:geglu_forward", only={"activation": ["gelu_tanh"]}, conventions=_ROUNDS)
def liger_geglu(gate: Function, x: Tensor, activation: str) -> Tensor:
    return gate(*(each.contiguous() for each in x.chunk(2, dim=1)))[2]


@dense(
    "gelu",
    "act_and_mul",
    _SGLANG + "activation.gelu_and_mul_triton:gelu_and_mul_triton",
    only={"activation": ["gelu"]},
    conventions=_ROUNDS,
)
def sglang_gelu(gate: Function, x: Tensor, activation: str) -> Tensor:
    return gate(x)


@dense(
    "oai", "act_and_mul", _SGLANG + "activation.minimax_m3_swiglu:swiglu_oai_split", only={"activation": ["swigluoai"]}
)
def split_oai(gate: Function, x: Tensor, activation: str, limit: float | None) -> Tensor:
    return gate(x, 1.702, 1.0, limit or 7.0)


@dense(
    "groups",
    "act_and_mul_quant",
    _VLLM + "layers.quantization.utils.fp8_utils:silu_mul_per_token_group_quant_fp8_colmajor",
    only={"group_size": [128]},
    multiple_of={"M": 128},
    conventions=_ROUNDS | {"amax_floor": 1e-10},
)
def vllm_silu_quant(gate: Function, x: Tensor, limit: float | None, group_size: int, power_of_two: bool) -> Pair:
    return gate(x, use_ue8m0=power_of_two, clamp_limit=limit)


@dense(
    "groups",
    "act_and_mul_quant",
    _SGLANG + "activation.silu_mul_fp8_group_quant:silu_mul_fp8_group_quant",
    dtypes="bf16",
    only={"group_size": [128]},
    conventions=_ROUNDS | {"amax_floor": 1e-10},
)
def sglang_silu_quant(gate: Function, x: Tensor, group_size: int) -> Pair:
    return gate(x, False)


@dense("rope", "rotary_embedding", _LIGER + "rope:rope_forward", conventions=_ROUNDS)
def liger_rope(rotate: Function, positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor) -> None:
    cos, sin = (each.repeat(1, 2) for each in cos_sin[positions].chunk(2, dim=1))
    heads = [each.transpose(0, 1)[None] for each in (query, key)]
    for each, turned in zip(heads, rotate(*heads, cos, sin, rotary_dim=cos.shape[1]), strict=False):
        each.copy_(turned)


@dense("mrope", "rotary_embedding", _VLLM + "layers.rotary_embedding.mrope:triton_mrope", conventions=_ROUNDS)
def vllm_mrope(
    rotate: Function, positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, interleaved: bool
) -> None:
    """Text has the same position on all three axes."""
    cos, sin = cos_sin[positions.expand(3, -1)].chunk(2, dim=2)
    half = cos.shape[2]
    sections = [half - 2 * (half // 3), half // 3, half // 3]
    rotate(query.flatten(1), key.flatten(1), cos, sin, sections, query.shape[2], 2 * half, False, not interleaved)


@dense("mrope", "rotary_embedding", _SGLANG + "attention.rotary_triton:triton_mrope_fused", conventions=_ROUNDS)
def sglang_mrope(
    rotate: Function, positions: Tensor, query: Tensor, key: Tensor, cos_sin: Tensor, interleaved: bool
) -> None:
    half = cos_sin.shape[1] // 2
    sections = [half - 2 * (half // 3), half // 3, half // 3]
    heads = query.flatten(1), key.flatten(1)
    rotate(
        *heads, cos_sin, positions.repeat(3, 1), sections, query.shape[2], 2 * half, False, False, not interleaved, None
    )


@dense(
    "gate",
    "moe_route",
    _SGLANG + "moe.moe_fused_gate:moe_fused_gate",
    only={"scoring": ["sigmoid"], "bias": ["small", "negative", "large", "integers"]},
    multiple_of={"E": 64},
)
def sglang_gate(
    route: Function,
    logits: Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: Tensor,
    num_groups: int,
    top_groups: int,
    scale: float,
) -> Pair:
    for cuda_kernel in ("radix", "warp"):  # which it would compile and prefer
        vars(import_module(f"sglang.kernels.ops.moe.moe_route_{cuda_kernel}"))["covered"] = lambda *_, **__: False
    return route(logits, bias, top_k, scoring, 0, renormalize, scale, True, 0.0, num_groups, top_groups)


@dense("softmax", "moe_route", _GEMS + "topk_softmax:topk_softmax", conventions={"sum_eps": 1e-8})
def gems_softmax(route: Function, logits: Tensor, top_k: int, renormalize: bool, weights: Tensor, ids: Tensor) -> None:
    route(weights, ids, torch.empty_like(ids), logits, renormalize)


@dense(
    "align",
    "moe_align",
    _GEMS + "moe_align_block_size:moe_align_block_size",
    only=_ROUTED,
    conventions={"absent_experts": "kept"},
)
def gems_align(align: Function, topk_ids: Tensor, num_experts: int, block_size: int, expert_map: Tensor | None) -> Any:
    return align(topk_ids, block_size, num_experts, expert_map)


@dense(
    "small",
    "moe_align",
    _SGLANG + "moe.moe_align_small_numel:moe_align_small_numel",
    only=_ROUTED,
    at_most={"T": 8, "K": 8},
)
def sglang_align(align: Function, topk_ids: Tensor, num_experts: int, block_size: int, out: Any) -> None:
    align(topk_ids, num_experts + 1, block_size, *out)
