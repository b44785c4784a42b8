"""Public kernels of the causal convolution and the gated delta rule.

Where a kernel keeps no slots, its adapter takes the states out of the pool and puts them back, as its engine does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernproof.conformance.peers.public import Function, public

_VLLM_CONV = "vllm.model_executor.layers.mamba.ops.causal_conv1d:"
_SGLANG_CONV = "sglang.kernels.ops.mamba.causal_conv1d_triton:"
_VLLM_RULE = "vllm.third_party.flash_linear_attention.ops."
_SGLANG_RULE = "sglang.kernels.ops.attention.fla."
_WIDTHS = {"W": [2, 3, 4], "state_dtype": ["input"]}
_EQUAL = {"counts": ["equal"], "padding": ["none"]}
_UNPADDED = {"slots": ["shuffled", "ordered"], "padding": ["none"], "counts": ["equal", "ragged"]}

convolving = partial(public, op="causal_conv1d", contiguous=True, conventions={"products": "input"})
token_by_token = partial(public, "recurrent", "gated_delta_rule", contiguous=True)
chunked = partial(
    public,
    "chunk",
    "gated_delta_rule",
    contiguous=True,
    dtypes=["f16", "bf16"],
    conventions={"intermediates": "input"},
    multiple_of={"K": 16, "V": 16},
)


def _named(activation: str) -> str | None:
    return None if activation == "none" else activation


def _or_all(has_initial_state: Tensor | None, slots: Tensor) -> Tensor:
    return torch.ones_like(slots, dtype=torch.bool) if has_initial_state is None else has_initial_state


@convolving("prefill", launcher=_VLLM_CONV + "causal_conv1d_fn", only=_WIDTHS)
def convolve(
    run: Function,
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
    bias: Tensor | None,
    activation: str,
    has_initial_state: Tensor | None,
) -> Tensor:
    return run(
        x.T,
        weight,
        bias,
        states,
        starts,
        slots,
        _or_all(has_initial_state, slots),
        _named(activation),
        null_block_id=-1,
    ).T


@convolving("update", launcher=_VLLM_CONV + "causal_conv1d_update", only=_WIDTHS | _EQUAL)
def update(
    run: Function,
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
    bias: Tensor | None,
    activation: str,
) -> Tensor:
    rows = x.unflatten(0, (len(slots), len(x) // max(len(slots), 1))).clone().mT
    return run(rows, states, weight, bias, _named(activation), slots, null_block_id=-1).mT.flatten(0, 1)


@convolving("prefill", launcher=_SGLANG_CONV + "causal_conv1d_fn", only=_WIDTHS)
def convolve_with_lengths(
    run: Function,
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
    bias: Tensor | None,
    activation: str,
    has_initial_state: Tensor | None,
) -> Tensor:
    return run(
        x.T,
        weight,
        bias,
        states,
        starts,
        starts.diff().tolist(),
        slots,
        _or_all(has_initial_state, slots),
        _named(activation),
    ).T


@convolving("update", launcher=_SGLANG_CONV + "causal_conv1d_update", only=_WIDTHS | _EQUAL)
def update_by_name(
    run: Function,
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
    bias: Tensor | None,
    activation: str,
) -> Tensor:
    rows = x.unflatten(0, (len(slots), len(x) // max(len(slots), 1))).mT
    return run(rows, states, weight, bias, _named(activation), conv_state_indices=slots).mT.flatten(0, 1)


@convolving("varlen", launcher="fla.modules.causal_conv1d.ops:causal_conv1d", only=_WIDTHS | _UNPADDED, conventions={})
def convolve_without_slots(
    run: Function,
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
    bias: Tensor | None,
    activation: str,
) -> Tensor:
    """Its state has one more input, which nothing reads."""
    options = {"initial_state": pad(states[slots], (1, 0)), "output_final_state": True, "cu_seqlens": starts}
    y, final = run(x[None], weight, bias, activation=_named(activation), **options)
    states[slots] = final[..., 1:]
    return y[0]


def _batch(*tensors: Tensor) -> dict[str, Tensor]:
    return {name: each[None] for name, each in zip(("q", "k", "v", "g", "beta"), tensors, strict=True)}


def _without_slots(
    is_transposed: bool,
    run: Function,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
    normalize: bool,
) -> Tensor:
    pool = states.mT if is_transposed else states
    options = {"initial_state": pool[slots].contiguous(), "output_final_state": True, "cu_seqlens": starts}
    output, final = run(**_batch(q, k, v, g, beta), use_qk_l2norm_in_kernel=normalize, **options)
    pool[slots] = final.to(pool.dtype)
    return output[0]


token_by_token("fla.ops.gated_delta_rule:fused_recurrent_gated_delta_rule", only=_UNPADDED)(
    partial(_without_slots, False)
)
chunked("fla.ops.gated_delta_rule:chunk_gated_delta_rule", only=_UNPADDED)(partial(_without_slots, False))
chunked(_VLLM_RULE + "chunk:chunk_gated_delta_rule", only=_UNPADDED)(partial(_without_slots, True))


@contextmanager
def _transposed(states: Tensor) -> Iterator[Tensor]:
    """A pool of [V, K], whose slot 0 is spare."""
    pool = pad(states.mT, (0, 0, 0, 0, 0, 0, 1, 0)).contiguous()
    yield pool
    states.copy_(pool[1:].mT)


@token_by_token(_VLLM_RULE + "fused_recurrent:fused_recurrent_gated_delta_rule", only={"pool": ["small"]})
def with_a_slot_for_each_token(
    run: Function,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
    normalize: bool,
) -> Tensor:
    each_token = (slots + 1)[:, None].repeat(1, max([1, *starts.diff().tolist()]))
    with _transposed(states) as pool:
        options = {"initial_state": pool, "cu_seqlens": starts, "ssm_state_indices": each_token}
        return run(**_batch(q, k, v, g, beta), use_qk_l2norm_in_kernel=normalize, **options)[0][0]


def _in_slots(
    name: str,
    run: Function,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
    normalize: bool,
) -> Tensor:
    with _transposed(states) as pool:
        options: dict[str, Any] = {name: pool[1:], "initial_state_indices": slots, "cu_seqlens": starts}
        output = run(**_batch(q, k, v, g, beta), use_qk_l2norm_in_kernel=normalize, **options)
    return (output[0] if isinstance(output, tuple) else output)[0]


token_by_token(_SGLANG_RULE + "fused_recurrent:fused_recurrent_gated_delta_rule_update", only={"pool": ["small"]})(
    partial(_in_slots, "initial_state_source")
)
chunked(_SGLANG_RULE + "chunk:chunk_gated_delta_rule", only={"pool": ["small"]})(partial(_in_slots, "initial_state"))
