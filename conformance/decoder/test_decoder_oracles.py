"""The formulas against transformers, which they share no code with."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from kernproof.conformance.layers.samples import uniform
from kernproof.conformance.peers.decoder import transformers_gpt_oss, transformers_rms_norm, transformers_rotary
from kernproof.reference import ops
from kernproof.reference.layers import RotaryEmbedding

transformers = pytest.importorskip("transformers")


def modeling(family):
    return import_module(f"transformers.models.{family}.modeling_{family}")


@pytest.mark.parametrize(("offset", "head_size"), [(0.0, None), (1.0, None), (0.0, 16)])
def test_the_norms_are_those_of_llama_and_gemma(offset, head_size):
    x, weight = uniform(5, 64) / 100, uniform(head_size or 64)
    expected = transformers_rms_norm()(x, weight, 1e-5, offset, head_size)
    torch.testing.assert_close(ops.rms_norm(x, weight, eps=1e-5, weight_offset=offset, head_size=head_size), expected)


def test_the_fused_ops_are_their_halves():
    x, residual, weight = uniform(5, 64), uniform(5, 64, seed=1), uniform(64)
    total, summed = x + residual, residual.clone()
    normal = ops.rms_norm(total, weight)
    fused = ops.rms_norm_quant(x, weight, residual=summed, dtype=torch.int8, group_size=16)
    torch.testing.assert_close(fused, ops.quant_int8(normal, group_size=16))
    torch.testing.assert_close(
        ops.act_and_mul_quant(x, power_of_two=True), ops.quant_fp8(ops.act_and_mul(x), power_of_two=True)
    )
    ops.fused_add_rms_norm(x, residual, weight)
    torch.testing.assert_close((x, residual, summed), (normal, total, total), rtol=0, atol=0)


@pytest.mark.parametrize(("ours", "theirs"), [("silu", "silu"), ("gelu", "gelu_python"), ("gelu_tanh", "gelu_new")])
def test_the_activations_are_those_of_transformers(ours, theirs):
    x = uniform(5, 64) * 6
    expected = import_module("transformers.activations").ACT2FN[theirs](x[:, :32]) * x[:, 32:]
    torch.testing.assert_close(ops.act_and_mul(x, activation=ours), expected)


def test_swigluoai_is_that_of_gpt_oss():
    x, options = uniform(5, 64) * 12, {"activation": "swigluoai", "interleaved": True}
    torch.testing.assert_close(ops.act_and_mul(x, **options), transformers_gpt_oss()(x, limit=None, **options))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [16, 4])
def test_views_of_one_product_turn_as_in_neox_and_glm(width, interleaved):
    positions, table, products = torch.tensor([3, 0, 8, 8]), uniform(9, width), [uniform(4, 8, 16), uniform(4, 8, 16)]
    for rotate, qkv in zip((ops.rotary_embedding, transformers_rotary()), products, strict=True):
        rotate(positions, qkv[:, :4], qkv[:, 4:6], table, interleaved=interleaved)
    torch.testing.assert_close(*products)


def test_the_layer_turns_by_the_true_angle_at_a_million():
    positions, ones = torch.tensor([10**6, 5]), torch.ones(2, 4)
    angles = positions[:, None] * torch.tensor([1.0, 0.01], dtype=torch.float64)
    expected = torch.cat([angles.cos() - angles.sin(), angles.cos() + angles.sin()], dim=1).float()
    torch.testing.assert_close(RotaryEmbedding(4)(positions, ones, ones), (expected, expected))
    assert (ones == 1).all()


def by_expert(weights, ids):
    return torch.zeros(len(ids), 32).scatter(1, ids.long(), weights)


@pytest.mark.parametrize("renormalize", [False, True])
def test_the_routers_are_those_of_qwen_and_deepseek(renormalize):
    logits, bias = uniform(50, 32) * 3, uniform(32) / 4 - 1
    router = SimpleNamespace(top_k=4, num_experts=32, hidden_dim=32, weight=torch.eye(32), norm_topk_prob=renormalize)
    vars(router).update(num_group=8, topk_group=3, routed_scaling_factor=2.5, e_score_correction_bias=bias)
    grouped = {"scoring": "sigmoid", "bias": bias, "num_groups": 8, "top_groups": 3, "scale": 2.5}
    for theirs, options in (
        (modeling("qwen3_moe").Qwen3MoeTopKRouter, {}),
        (modeling("deepseek_v3").DeepseekV3TopkRouter, grouped),
    ):
        ours = ops.moe_route(logits, 4, renormalize=renormalize, **options)
        torch.testing.assert_close(by_expert(*ours), by_expert(*theirs.forward(router, logits)[1:]))
