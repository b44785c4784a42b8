"""One TensorQuantizer, against the real quantizers and plain arithmetic."""

import copy
import json
import math

import numpy as np
import pytest
import torch

from kernproof.conformance.layers.samples import uniform
from kernproof.reference import quant
from kernproof.reference.fake_quant import QuantizerConfig, QuantizerError, TensorQuantizer

X = uniform(12, 64) * 2.0 ** torch.arange(-6, 6)[:, None]


def calibrated(config, *batches):
    quantizer = TensorQuantizer(config, if_calib=True)
    for batch in batches:
        quantizer(batch)
    quantizer.load_calib_amax()
    quantizer.disable_calib()
    return quantizer


def nvfp4(x):
    scale = quant.nvfp4_global_scale(x)
    return quant.dequant(*quant.quant_nvfp4(x, scale), global_scale=scale)


def shifted(codes, scales, zero_points):
    return (codes.int() - zero_points).unflatten(1, (1, -1)).mul(scales[..., None]).flatten(1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("config", "real"),
    [
        ({}, lambda x: quant.dequant(*quant.quant_int8(x, per_tensor=True), group_rows=12)),
        ({"granularity": "channel"}, lambda x: quant.dequant(*quant.quant_int8(x))),
        ({"granularity": "column"}, lambda x: quant.dequant(*quant.quant_int8(x.T)).T),
        ({"granularity": "token", "asymmetric": True}, lambda x: shifted(*quant.quant_int8_asymmetric(x))),
        (
            {"format": "uint4", "granularity": "token"},
            lambda x: shifted(*quant.quant_int4(x, group_size=None, asymmetric=True)),
        ),
        ({"format": "uint4b8", "granularity": 64}, lambda x: shifted(*quant.quant_int4(x, group_size=64))),
        (
            {"format": "FP8", "granularity": (5, 16)},
            lambda x: quant.dequant(*quant.quant_fp8(x, group_size=16, group_rows=5), group_rows=5),
        ),
        (
            {"format": "e5m2", "granularity": 32},
            lambda x: quant.dequant(*quant.quant_fp8(x, group_size=32, dtype=torch.float8_e5m2)),
        ),
        ({"format": "nvfp4"}, nvfp4),
        ({"format": "mxfp4", "scale_rule": "ceil"}, lambda x: quant.dequant(*quant.quant_mx(x, scale_rule="ceil"))),
        ({"format": "mxfp8"}, lambda x: quant.dequant(*quant.quant_mx(x, format="mxfp8"))),
    ],
)
def test_it_gives_what_the_real_codes_stand_for(config, real, dynamic):
    quantizer = calibrated(config | {"dynamic": dynamic}, X)
    assert torch.equal(quantizer(X.view(3, 4, 64)), real(X).view(3, 4, 64))


def test_e2m1_under_a_float_scale_rounds_ties_to_even():
    x = torch.tensor([0.25, 1.25, 2.5, 5, -9])
    assert TensorQuantizer("e2m1", amax=6)(x).tolist() == [0, 1, 2, 4, -6]


@pytest.mark.parametrize("config", [{"format": "int4", "granularity": 48}, {"format": "mxfp4"}])
def test_the_last_group_of_a_row_may_be_short(config):
    x, cut = X[:, :56], config.get("granularity", 32)
    parts = [calibrated(config, part)(part) for part in (x[:, :cut], x[:, cut:])]
    assert torch.equal(calibrated(config, x)(x), torch.cat(parts, dim=1))


def test_a_static_range_covers_every_batch_and_saturates_beyond():
    quantizer = calibrated("int8", torch.tensor([1.0, -127.0]), torch.empty(0, 2), torch.tensor([[5.0]]))
    assert quantizer(torch.tensor([0.5, 1.5, 300.0, -300.0])).tolist() == [0, 2, 127, -128]
    assert calibrated("fp8", torch.zeros(4))(torch.zeros(4)).tolist() == [0] * 4


@pytest.mark.parametrize("percentile", [1, 50, 99, 99.9, 100])
def test_percentiles_are_numpy_s(percentile):
    x = (uniform(500, 8) ** 3).half()
    expected = np.percentile(x.abs().double().numpy(), percentile, axis=0, method="inverted_cdf")
    assert (
        calibrated({"granularity": "column", "percentile": percentile}, *x.split(77)).amax[0].tolist()
        == expected.tolist()
    )
    wide = uniform(4001)
    ratio = calibrated({"percentile": percentile}, wide).amax.item() / np.percentile(
        wide.abs().numpy(), percentile, method="inverted_cdf"
    )
    assert 1 <= ratio <= 1 + 2**-10


def test_the_gradient_passes_straight_through():
    x, quantizer = X.clone().requires_grad_(), TensorQuantizer("int4", amax=1.0)
    y = quantizer(x)
    y.backward(X)
    assert torch.equal(x.grad, X)
    assert torch.equal(y, quantizer(X))
    assert not torch.equal(y, X)


def test_off_it_returns_its_input():
    quantizer = TensorQuantizer({"format": "int4", "dynamic": True, "enable": False})
    assert quantizer(X) is X
    quantizer.enable()
    assert not torch.equal(quantizer(X), X)
    quantizer.disable_quant()
    assert quantizer(X) is X


def test_a_cast_or_a_copy_keeps_the_range_in_float32():
    quantizer = copy.deepcopy(TensorQuantizer(amax=1 + 2**-20).bfloat16())
    assert quantizer.amax.item() == 1 + 2**-20


@pytest.mark.parametrize("spoiler", [math.nan, -math.inf])
def test_a_batch_that_is_not_finite_is_refused_and_not_counted(spoiler):
    quantizer = TensorQuantizer(if_calib=True, name="here")
    quantizer(torch.tensor([2.0]))
    with pytest.raises(QuantizerError, match="here saw NaN or inf"):
        quantizer(torch.tensor([9.0, spoiler]))
    quantizer.load_calib_amax()
    assert quantizer.amax.item() == 2


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: TensorQuantizer()(X), "used before calibration"),
        (lambda: TensorQuantizer().load_calib_amax(), "has collected nothing"),
        (lambda: TensorQuantizer("int7"), "unknown format 'int7'"),
        (lambda: TensorQuantizer({"granularity": 0}), "granularity must be"),
        (lambda: TensorQuantizer({"group": 4}), "unknown setting 'group'"),
        (lambda: TensorQuantizer({"format": "nvfp4", "granularity": 32}), "granularity does not apply to nvfp4"),
        (lambda: TensorQuantizer({"format": "fp8", "asymmetric": True}), "asymmetric does not apply"),
        (lambda: TensorQuantizer({"percentile": 0}), "percentile must be above 0"),
        (lambda: TensorQuantizer({"percentile": 99, "dynamic": True}), "percentile does not apply"),
        (lambda: TensorQuantizer(amax=math.nan), "amax must be finite"),
        (lambda: TensorQuantizer(amax=[1, 2]), r"amax must have the shape \[1, 1\]"),
        (lambda: TensorQuantizer(amax=1)(X.double()), "got float64"),
        (lambda: TensorQuantizer(amax=1, num_experts=2)(X, 2), "has 2 experts"),
        (lambda: calibrated({"granularity": "channel"}, X)(X[:1]), r"calibrated for \[12, 1\] scales"),
        (lambda: calibrated({"granularity": "channel"}, X, X[:1]), r"earlier ones had \[12, 1\]"),
    ],
)
def test_misuse_is_named(act, message):
    with pytest.raises(QuantizerError, match=f"^TensorQuantizer.*{message}"):
        act()


VERSION_1 = {
    "version": 1,
    "enabled": True,
    "folded": False,
    "config": {
        "format": "int4",
        "granularity": [None, 2],
        "dynamic": False,
        "asymmetric": True,
        "power_of_two": False,
        "scale_rule": "floor",
        "percentile": None,
        "constant_amax": None,
    },
}


def saved(settings):
    text = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    return {"settings": text, "amax": torch.tensor([[12.0, 30.0]]), "amin": torch.tensor([[-3.0, 0.0]])}


def test_version_1_of_the_state_is_read_for_ever():
    quantizer = TensorQuantizer()
    quantizer.load_state_dict(saved(VERSION_1))
    assert quantizer.config == QuantizerConfig("uint4", (None, 2))
    assert quantizer(torch.tensor([-9.0, 2.4, -9.0, 2.9])).tolist() == [-3, 2, 0, 2]
    torch.testing.assert_close(dict(quantizer.state_dict()), saved(VERSION_1), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (saved(VERSION_1 | {"version": 2}), "has version 2, and this release reads version 1"),
        (saved(VERSION_1 | {"config": {"bits": 3}}), "damaged"),
        (saved([]), "no JSON object"),
        (saved(VERSION_1) | {"settings": torch.full((4000,), ord("["), dtype=torch.uint8)}, "no JSON"),
        (saved(VERSION_1) | {"amax": torch.tensor([[1.0, math.nan]])}, "amax must be finite"),
        (saved(VERSION_1) | {"amin": torch.zeros(3)}, "an amax of its shape"),
        ({}, "Missing key"),
    ],
)
def test_damaged_state_is_refused_and_changes_nothing(state, message):
    quantizer = TensorQuantizer(amax=3)
    with pytest.raises(RuntimeError, match=message):
        quantizer.load_state_dict(state)
    assert (quantizer.config, quantizer.amax.item()) == (QuantizerConfig(), 3)
