"""ModelOpt's configs, and its rounding of real weights."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors import safe_open

from kernproof.conformance.fake_quant.modelopt_side import presets_and_outputs
from kernproof.conformance.fake_quant.models import Block, quantizers, tokens
from kernproof.conformance.layers.samples import smollm2_folder
from kernproof.reference.fake_quant import QuantizerConfig, QuantizerError, TensorQuantizer, quantize
from kernproof.reference.layers import ColumnParallelLinear

COMPARED = [
    "INT8_DEFAULT_CFG",
    "FP8_DEFAULT_CFG",
    "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "INT4_BLOCKWISE_WEIGHT_ONLY_CFG",
    "NVFP4_DEFAULT_CFG",
    "MXFP4_DEFAULT_CFG",
    "MXFP8_DEFAULT_CFG",
]


@pytest.fixture(scope="module")
def weights():
    with safe_open(smollm2_folder() / "model.safetensors", "pt") as file:
        names = ("0.self_attn.q_proj", "11.mlp.up_proj", "29.self_attn.o_proj")
        return torch.cat([file.get_tensor(f"model.layers.{name}.weight")[:320] for name in names]).float()


@pytest.fixture(scope="module")
def modelopt(weights):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(presets_and_outputs, COMPARED, weights).result()
        except ModuleNotFoundError as error:
            pytest.skip(f"{error.name} is not installed: run `make peers`")


@pytest.mark.parametrize("preset", COMPARED)
def test_real_weights_round_as_in_modelopt_but_for_midpoints(preset, weights, modelopt, record_property):
    layer = ColumnParallelLinear(weights.shape[1], len(weights), bias=False)
    layer.weight_loader(layer.weight, weights)
    ours, theirs = quantize(layer, modelopt[0][preset]).weight_quantizer(weights), modelopt[1][preset]
    rounding = 2.0**-21 * ours.abs().maximum(theirs.abs())
    differs = (ours - theirs).abs() > rounding
    is_midpoint = ((ours + theirs) / 2 - weights).abs() <= rounding
    record_property("share that differs", differs.float().mean().item())
    assert not (differs & ~is_midpoint).any()
    assert not torch.equal(ours, weights)


def test_each_of_its_presets_runs_or_is_refused_by_name(modelopt):
    refused = {}
    for name, preset in modelopt[0].items():
        try:
            model = quantize(Block(), preset, lambda model: model(tokens()))
        except QuantizerError as error:
            refused[name] = str(error)
        else:
            assert not torch.equal(model(tokens()), Block()(tokens())), name
    assert not {*COMPARED, "FP8_KV_CFG", "NVFP4_KV_CFG"} & set(refused)
    assert "algorithm" in refused["INT4_AWQ_CFG"]
    assert "num_bits is e3m2" in refused["MXFP6_DEFAULT_CFG"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"num_bits": 8, "axis": None}, QuantizerConfig()),
        ({"num_bits": (4, 3), "axis": 0}, QuantizerConfig("e4m3fn", "channel")),
        ({"axis": -1}, QuantizerConfig("int8", "column")),
        ({"num_bits": [4, 3], "type": "dynamic", "block_sizes": {"-1": None}}, QuantizerConfig("fp8", "token", True)),
        ({"num_bits": 4, "block_sizes": {-1: 128, -2: 64}}, QuantizerConfig("int4", (64, 128))),
        (
            {"num_bits": "e2m1", "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}},
            QuantizerConfig("nvfp4"),
        ),
        (
            {"num_bits": (2, 1), "block_sizes": {-1: 32, "type": "dynamic", "scale_bits": (8, 0)}},
            QuantizerConfig("mxfp4", scale_rule="ceil"),
        ),
        ({"num_bits": (4, 3), "use_constant_amax": True}, QuantizerConfig("fp8", constant_amax=448.0)),
    ],
)
def test_its_attributes_map(theirs, ours):
    assert TensorQuantizer(theirs).config == ours


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"num_bits": 3}, "num_bits is 3"),
        ({"num_bits": 8, "narrow_range": True}, "narrow_range=True has no counterpart"),
        ({"num_bits": 8, "format": "int4"}, "cannot be mixed"),
        ({"axis": 2}, "no axis of a matrix"),
        ({"num_bits": (2, 1), "block_sizes": {-1: 32, "type": "dynamic", "scale_bits": (4, 3)}}, "unknown format"),
    ],
)
def test_what_does_not_map_is_named(theirs, message):
    with pytest.raises(QuantizerError, match=message):
        TensorQuantizer(theirs)


def test_its_older_dict_of_patterns_is_taken():
    patterns = {
        "mix.weight_quantizer": {"num_bits": 4, "axis": 0},
        "*lm_head*": {"enable": False},
        "default": {"enable": False},
    }
    model = quantize(Block(), {"quant_cfg": patterns, "algorithm": "max"})
    assert [name for name, each in quantizers(model).items() if each.is_enabled] == ["mix.weight_quantizer"]
