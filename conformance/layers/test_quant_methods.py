"""How the 8-bit methods treat activations and fused scales. Their weights are tested with real checkpoints."""

import pytest
import torch

from kernproof.conformance.layers.samples import uniform, whole_numbers
from kernproof.reference.layers import (
    Fp8LinearMethod,
    QKVParallelLinear,
    QuantizationConfig,
    W4A16LinearMethod,
    W8A8LinearMethod,
    process_weights_after_loading,
)


class Everywhere(QuantizationConfig):
    def __init__(self, method):
        self.method = method

    def get_quant_method(self, layer, prefix):
        return self.method


def layer_with(method):
    return QKVParallelLinear(16, 8, 1, quant_config=Everywhere(method), return_bias=False)


def test_one_fused_scale_fills_all_three_slots():
    scale = layer_with(Fp8LinearMethod("tensor")).weight_scale.fill_(9)
    scale.weight_loader(scale, torch.tensor(0.5))
    assert scale.tolist() == [0.5, 0.5, 0.5]
    scale.weight_loader(scale, torch.tensor([2.0]), "k")
    assert scale.tolist() == [0.5, 2, 0.5]
    with pytest.raises(ValueError, match=r"expected shape \[3\], got \[2\]"):
        scale.weight_loader(scale, torch.ones(2))


def rounded(x, method, static):
    """By torch's own rounding and casts."""
    top = 127 if isinstance(method, W8A8LinearMethod) else 448
    if not getattr(method, "symmetric", True):
        scale = (x.amax(-1, True).clamp(min=0) - x.amin(-1, True).clamp(max=0)) / 255
        return (x / scale).round() * scale
    amax = {"token": x.abs().amax(-1, True), "tensor": x.abs().max(), "static": static * top}[method.activations]
    scaled = x / (amax / top)
    codes = scaled.round().clamp(-128, 127) if top == 127 else scaled.clamp(-top, top).to(torch.float8_e4m3fn).float()
    return codes * (amax / top)


@pytest.mark.parametrize(
    "method",
    [
        *(kind("tensor", by) for kind in (W8A8LinearMethod, Fp8LinearMethod) for by in ("token", "tensor", "static")),
        W8A8LinearMethod("tensor", symmetric=False),
    ],
    ids=str,
)
def test_activations_are_rounded_as_declared_and_parts_keep_their_scales(method):
    layer, codes, bias = layer_with(method), whole_numbers(24, 16), uniform(24)
    x = uniform(2, 5, 16) * torch.arange(1, 6)[:, None]
    scales, input_scales = torch.tensor([0.5, 0.01, 3.0]), torch.tensor([0.001, 0.01, 0.002])
    tensors = {"weight": codes.to(method.code_dtype), "bias": bias, "weight_scale": scales, "input_scale": input_scales}
    for name, parameter in layer.named_parameters():
        parameter.weight_loader(parameter, tensors[name])
    process_weights_after_loading(layer)
    expected = rounded(x, method, 0.01) @ (codes * scales.repeat_interleave(8)[:, None]).T + bias
    torch.testing.assert_close(layer(x), expected, rtol=1e-5, atol=1e-4)
    assert layer(x[:, :0]).shape == (2, 0, 24)


def test_four_bit_weights_must_be_repacked_before_use():
    with pytest.raises(RuntimeError, match="call process_weights_after_loading"):
        layer_with(W4A16LinearMethod(8))(torch.ones(1, 16))
