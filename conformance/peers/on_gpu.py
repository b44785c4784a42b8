"""torch.compile as the peer of ops whose CPU peers make no sense on a GPU. They exist only where there is one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention, silu

from kernproof._backends import declare
from kernproof._backends.forms import float_activations
from kernproof.conformance.peers import gpu_peer


def _scaled_mm_int8(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    sums = torch._int_mm(pad(a, (0, 0, 0, max(32 - len(a), 0))), b.T)[: len(a)]  # cuBLAS refuses a few rows
    return (sums * scale_b.reshape(1, -1) * scale_a).bfloat16()


@declare(conventions={"dequantized": "bf16"})
def _scaled_mm_fp8(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return (a.float() * scale_a).bfloat16() @ (b.float() * scale_b).bfloat16().T


@declare(conventions={"dequantized": "input"})
def _mm_w4a16(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    steps = torch.stack([weight & 15, weight >> 4], 2).view(*scales.shape, -1).float() - 8
    return x @ (steps * scales[..., None]).flatten(1).to(x.dtype).T


@declare(conventions={"accumulator": "f32"})
def _mm_w4a8(a: Tensor, scale_a: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    steps = torch.stack([weight & 15, weight >> 4], 2).view(*scales.shape, -1).float() - 8
    return (float_activations(a, scale_a) @ (steps * scales[..., None]).flatten(1).T).bfloat16()


def _lora_shrink(x: Tensor, a: Tensor, ids: Tensor) -> Tensor:
    return torch.where(ids[:, None] >= 0, (a[ids].float() * x[:, None]).sum(2), 0)


def _lora_expand(y: Tensor, h: Tensor, b: Tensor, ids: Tensor) -> None:
    y.copy_(torch.where(ids[:, None] >= 0, y + (b[ids].float() * h[:, None]).sum(2), y))


def _lora_embedding(y: Tensor, tokens: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> None:
    _lora_expand(y, a[ids, tokens], b, ids)


@declare(only={"slots": ["shuffled", "ordered", "ends"]})
def _kv_write(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    places = slots // keys.shape[1], slots % keys.shape[1]
    keys[places], values[places] = key, value


def _kv_gather(keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
    is_read = torch.arange(table.shape[1] * keys.shape[1], device=keys.device) < lengths[:, None]
    return tuple(torch.where(is_read[:, :, None, None], cache[table].flatten(1, 2), 0) for cache in (keys, values))


def _decode(query: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    key, value = (each.transpose(1, 2) for each in _kv_gather(keys, values, table, lengths))
    is_seen = torch.arange(key.shape[2], device=key.device) < lengths[:, None, None, None]
    return scaled_dot_product_attention(query.unflatten(1, (key.shape[1], -1)), key, value, is_seen).flatten(1, 2)


def _top_k_top_p(logits: Tensor, k: Tensor, p: Tensor) -> None:
    ordered, ids = logits.float().sort(1, descending=True)
    last = torch.where(k > 0, k, logits.shape[1]).clamp(max=logits.shape[1]).long()[:, None] - 1
    ordered = ordered.masked_fill(ordered < ordered.gather(1, last), -math.inf)
    mass = ordered.softmax(1)
    is_dropped = (pad(mass.cumsum(1)[:, :-1], (1, 0), value=-1) >= p[:, None]) & (p[:, None] < 1)
    logits.scatter_(1, ids, ordered.masked_fill(is_dropped, -math.inf).to(logits.dtype))


def _fused_moe(x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    """Every expert takes every token, which needs no shape that depends on the routing."""
    gate, up = (x @ w13.mT).chunk(2, dim=2)
    parts = (silu(gate) * up) @ w2.mT
    chosen = parts[topk_ids, torch.arange(len(x), device=x.device)[:, None]].float()
    return torch.where(topk_ids[..., None] >= 0, chosen * topk_weights[..., None], 0).sum(1).to(x.dtype)


FORMULAS: dict[str, Callable[..., Any]] = {
    "scaled_mm_int8": _scaled_mm_int8,
    "scaled_mm_fp8": _scaled_mm_fp8,
    "mm_w4a16": _mm_w4a16,
    "mm_w4a8": _mm_w4a8,
    "lora_shrink": _lora_shrink,
    "lora_expand": _lora_expand,
    "lora_embedding": _lora_embedding,
    "kv_write": _kv_write,
    "kv_gather": _kv_gather,
    "paged_attention": _decode,
    "top_k_top_p": _top_k_top_p,
    "fused_moe": _fused_moe,
}


def compiled(formula: Callable[..., Any]) -> Callable[..., Any]:
    return declare(**getattr(formula, "kernproof", {}))(torch.compile(formula, dynamic=False))


for _op, _formula in FORMULAS.items():
    gpu_peer("torch.compile", _op, package="torch", timed_only=True)(partial(compiled, _formula))
