"""The reference of fused_moe against transformers, and the edges of its signature."""

from functools import partial

import pytest
import torch

import kernproof
from kernproof._errors import ArgumentError
from kernproof.conformance.fake_quant.models import Block, tokens
from kernproof.conformance.layers.samples import uniform
from kernproof.conformance.peers.fused_moe import transformers_mixtral
from kernproof.reference import ops as reference
from kernproof.reference.quant import pack_nibbles, quant_int4


def arguments(T=5, H=32, width=16, E=3, K=2):
    ids = (torch.arange(T)[:, None] + torch.arange(K)) % max(E, 1) - int(E == 0)
    return [uniform(T, H), uniform(E, 2 * width, H), uniform(E, H, width), uniform(T, K), ids]


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_the_reference_matches_mixtral_s_experts(activation):
    pytest.importorskip("transformers")
    wide = [each.double() if each.is_floating_point() else each for each in arguments()]
    expected = transformers_mixtral()(*wide, activation)
    torch.testing.assert_close(reference.fused_moe(*arguments(), activation=activation), expected.float())


def test_int4_experts_are_those_of_quant_int4():
    x, *experts, weights, ids = arguments()
    stored, plain = [], []
    for each in experts:
        codes, scales, _ = quant_int4(each.flatten(0, 1), group_size=8)
        stored += [pack_nibbles(codes).unflatten(0, (3, -1)), scales.unflatten(0, (3, -1))]
        plain.append(reference.fake_quant(each.flatten(0, 1), format="int4", group_size=8).view(each.shape))
    got = reference.fused_moe(x, stored[0], stored[2], weights, ids, w13_scale=stored[1], w2_scale=stored[3])
    torch.testing.assert_close(got, reference.fused_moe(x, *plain, weights, ids))


@pytest.mark.parametrize("group_size", [None, 8])
@pytest.mark.parametrize("format", ["int8", "e4m3fn"])
def test_quantized_inputs_are_those_of_two_w8a8_products(format, group_size):
    x, *experts, weights, ids = arguments()
    quantize = partial(reference.quant_int8 if format == "int8" else reference.quant_fp8, group_size=group_size)
    (w13, s13), (w2, s2) = ([each.unflatten(0, (3, -1)) for each in quantize(of.flatten(0, 1))] for of in experts)

    def product(rows, codes, scales):
        return reference.dequant(*quantize(rows)) @ reference.dequant(codes, scales).T

    every = torch.stack([product(reference.act_and_mul(product(x, w13[e], s13[e])), w2[e], s2[e]) for e in range(3)])
    expected = (every[ids, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)
    options = {"w13_scale": s13, "w2_scale": s2, "input_format": format, "group_inputs": bool(group_size)}
    torch.testing.assert_close(reference.fused_moe(x, w13, w2, weights, ids, **options), expected)
    codes, options["x_scale"] = quantize(x)
    got = reference.fused_moe(codes, w13, w2, weights, ids, **options, out_dtype=torch.float32)
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("empty", ["T", "H", "width", "E", "K"])
def test_an_empty_axis_gives_zeros(ops, empty):
    given = arguments(**{empty: 0})
    assert torch.equal(ops.fused_moe(*given, out=torch.ones_like(given[0])), torch.zeros_like(given[0]))


def test_a_layer_runs_on_the_kernels():
    torch.testing.assert_close(Block(ops=kernproof.ops)(tokens()), Block()(tokens()), rtol=1e-4, atol=1e-4)


CODES = {1: torch.zeros(3, 32, 32, dtype=torch.int8), 2: torch.zeros(3, 32, 16, dtype=torch.int8)}
X_CODES = CODES | {0: torch.zeros(5, 32, dtype=torch.int8)}
W8A8 = {"w13_scale": torch.ones(3, 32, 1), "w2_scale": torch.ones(3, 32, 1), "input_format": "int8"}
NIBBLES = {index: codes[..., ::2].to(torch.uint8) for index, codes in CODES.items()}
BLOCK_SCALES = {
    f"{name}_scale": torch.ones(3, 32, count).to(torch.float8_e4m3fn) for name, count in (("w13", 2), ("w2", 1))
}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({4: torch.full((5, 2), 3)}, {}, r"topk_ids\[0, 0\] is 3, but must be from -1 to 2"),
        ({1: torch.zeros(3, 31, 32)}, {}, "as many up rows as gate rows"),
        ({2: torch.zeros(3, 16, 32)}, {}, "w2 must have shape"),
        ({1: torch.zeros(3, 32, 32).half()}, {}, "w13 must be float32 or int8"),
        (CODES, {}, "quantized experts need w13_scale"),
        (CODES, {"w13_scale": torch.ones(3, 32, 5), "w2_scale": torch.ones(3, 32, 1)}, "do not divide the width 32"),
        (CODES, {"w13_scale": torch.ones(3, 1, 1), "w2_scale": torch.ones(3, 1, 1)}, "w13_scale must have shape"),
        ({}, {"w2_scale": torch.ones(3, 32, 1)}, "plain experts take no w2_scale"),
        ({}, {"input_format": "int8"}, "plain experts take no input_format"),
        ({}, {"out_dtype": torch.float32}, "x_scale and out_dtype are for an x of codes"),
        (X_CODES, W8A8, "needs x_scale"),
        (X_CODES, W8A8 | {"x_scale": torch.ones(5, 1), "input_format": "e4m3fn"}, "the input_format of those codes"),
        (X_CODES, W8A8 | {"x_scale": torch.ones(5, 2)}, "x_scale must have shape"),
        ({}, {"group_inputs": True}, "group_inputs needs an input_format"),
        (NIBBLES, BLOCK_SCALES, "NVFP4 experts, and no others, need w13_global_scale"),
        (NIBBLES, {name: each.view(torch.float8_e8m0fnu) for name, each in BLOCK_SCALES.items()}, "for each 32 of"),
        ({}, {"activation": "relu"}, "activation must be one of"),
    ],
)
def test_a_bad_call_is_named_before_any_write(changes, options, message):
    out = torch.ones(5, 32)
    with pytest.raises(ArgumentError, match=message):
        kernproof.ops.fused_moe(*(dict(enumerate(arguments())) | changes).values(), **options, out=out)
    assert (out == 1).all()
