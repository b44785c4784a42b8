"""Each kind of layer, against the real quantized products or the formula."""

import pytest
import torch
from torch import nn
from torch.nn.functional import silu

from kernproof.conformance.fake_quant.models import EXPERTS, Block, tokens
from kernproof.conformance.layers.samples import uniform
from kernproof.reference import layers, ops
from kernproof.reference.fake_quant import CalibrationWarning, QuantizerError, calibrate, quantize

F32 = 2.0**-24
DYNAMIC = {"format": "int4", "granularity": "token", "dynamic": True}


def int4(x):
    return ops.fake_quant(x.reshape(-1, x.shape[-1]), format="int4").reshape(x.shape)


@pytest.mark.parametrize(
    ("format", "codes", "product"),
    [("int8", ops.quant_int8, ops.scaled_mm_int8), ("fp8", ops.quant_fp8, ops.scaled_mm_fp8)],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_linear_layer_agrees_with_the_real_product(format, codes, product, dynamic):
    inputs = {"format": format} | ({"granularity": "token", "dynamic": True} if dynamic else {})
    config = {"weight_quantizer": {"format": format, "granularity": "channel"}, "input_quantizer": inputs}
    x = tokens()
    layer = quantize(Block().o_proj, config, lambda layer: layer(x))
    (a, scale_a), (b, scale_b) = codes(x, per_tensor=not dynamic), codes(layer.weight)
    real = product(a, b, scale_a, scale_b, bias=layer.bias, out_dtype=torch.float32)
    # Each term is rounded in both factors and in their product, then summed, and the real result is rounded once.
    bound = (x.shape[1] + 4) * F32 * ((a.float() * scale_a).abs() @ (b.float() * scale_b).abs().T + layer.bias.abs())
    assert ((layer(x) - real).abs() <= bound).all()
    assert ((Block().o_proj(x) - real).abs() > bound).float().mean() > 0.9


@pytest.mark.parametrize(
    ("format", "group_size"), [("int8", None), ("fp8", None), ("int4", 32), ("mxfp4", None), ("nvfp4", None)]
)
def test_the_moe_product_uses_the_quantized_weights(format, group_size):
    layer, real, x, logits = Block().experts, Block().experts, tokens(), uniform(24, EXPERTS)
    real.quant_method = layers.WeightOnlyFusedMoEMethod(format, group_size)
    layers.process_weights_after_loading(real)
    plain, expected = layer(x, logits)[1], real(x, logits)[1]
    grouping = {} if format.endswith("fp4") else {"granularity": group_size or "channel"}
    config = {"*weight_quantizer": {"format": format, **grouping}}
    torch.testing.assert_close(quantize(layer, config)(x, logits)[1], expected)
    assert (plain - expected).abs().max() > 1e-3
    with pytest.raises(QuantizerError, match="already quantized, by WeightOnlyFusedMoEMethod"):
        quantize(real, config)


def test_the_moe_quantizers_sit_around_both_products():
    layer, x, logits = quantize(Block().experts, {"*": DYNAMIC}), tokens()[:3], uniform(3, EXPERTS)
    expected = torch.zeros_like(x)
    weights, experts = layer.select_experts(x, logits)
    for expert in experts.unique():
        rows, choice = torch.where(experts == expert)
        gate, up = int4(int4(x[rows]) @ int4(layer.w13_weight[expert]).T).chunk(2, dim=1)
        expected[rows] += weights[rows, choice, None] * int4(int4(silu(gate) * up) @ int4(layer.w2_weight[expert]).T)
    torch.testing.assert_close(layer(x, logits)[1], expected)


def test_an_expert_that_saw_no_token_is_reported_and_takes_the_widest_range():
    layer, x = quantize(Block().experts, {"*input_quantizer": "fp8"}), tokens()
    logits = torch.tensor([9.0, 0, 8, 0]).expand(24, -1)
    with pytest.warns(CalibrationWarning, match=r"no token.*\[1, 3\] of SharedFusedMoE\.w13_input_quantizer"):
        idle = calibrate(layer, lambda layer: layer(x, logits))
    assert list(idle.values()) == [[1, 3]] * 2
    first, second, third, fourth = layer.w2_input_quantizer.amax.flatten()
    assert first == second == fourth > third > 0
    assert (layer(x, -logits)[1] != 0).all()


def test_a_layer_that_never_ran_is_reported():
    with pytest.warns(CalibrationWarning, match=r"no data reached .*mix\.input_quantizer"):
        quantize(Block(), "fp8", lambda model: model.qkv_proj(tokens()))


@pytest.mark.parametrize("cls", [layers.Attention, layers.EncoderOnlyAttention, layers.CrossAttention])
def test_attention_rounds_each_head_before_the_cache(cls):
    q, k, v = uniform(5, 4, 16), uniform(5, 2, 16), uniform(5, 2, 16, seed=1)
    layer, plain = quantize(cls(4, 16, 0.25, 2), {"*": DYNAMIC}), cls(4, 16, 0.25, 2)
    metadata = layers.PagedSequences([5]).extend([5])[1]
    layers.allocate_kv_caches(nn.ModuleList([layer, plain]), 1, 16, torch.float32)
    expected = plain(int4(q), int4(k), int4(v), metadata)
    assert torch.equal(layer(q.flatten(1), k.flatten(1), v, metadata), expected)
    if cls is layers.CrossAttention:
        assert torch.equal(layer(q, None, None, metadata), expected)


def test_mla_rounds_its_query_latent_and_rotary_key():
    expand = nn.Linear(16, 2 * (8 + 4)).requires_grad_(False)
    layer, plain = (layers.MLAAttention(2, 0.25, 8, 6, 4, None, 16, expand) for _ in range(2))
    quantize(layer, {f"{name}_bmm_quantizer": DYNAMIC for name in ("q", "kv_c", "k_pe")})
    inputs = uniform(5, 2, 14), uniform(5, 16), uniform(5, 1, 6)
    assert torch.equal(layer(*inputs), plain(*map(int4, inputs)))
