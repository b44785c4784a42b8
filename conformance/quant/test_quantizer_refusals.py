"""Bad input to the quantizers is refused by name."""

import math

import pytest
import torch

from kernproof import ArgumentError, ops
from kernproof.reference.quant import pack_nibbles, quant_int4, tile_scales, unpack_nibbles, untile_scales

X, ODD = torch.ones(2, 64), torch.ones(2, 40)
INT8, PACKED = torch.ones(2, 64, dtype=torch.int8), torch.ones(2, 32, dtype=torch.uint8)
E4M3, E8M0 = torch.ones(2, 4).to(torch.float8_e4m3fn), torch.ones(2, 2).to(torch.float8_e8m0fnu)
ONE = torch.ones(2, 1)


def zero_point(value):
    return torch.full((2, 1), value, dtype=torch.int32)


REFUSALS = {
    "quant_nvfp4: the block of 16 does not divide the width K=40": lambda: ops.quant_nvfp4(ODD, 1.0),
    "quant_mx: the block of 32 does not divide the width K=40": lambda: ops.quant_mx(ODD),
    "fake_quant: the block of 16 does not divide": lambda: ops.fake_quant(ODD, format="nvfp4"),
    "fake_quant: group_size=16 does not divide": lambda: ops.fake_quant(ODD, group_size=16),
    "asymmetric: group_size=16 does not divide": lambda: ops.quant_int8_asymmetric(ODD, group_size=16),
    "quant_int4: group_size=128 does not divide": lambda: quant_int4(X),
    "quant_int4: group_size must be at least 1": lambda: quant_int4(X, group_size=0),
    "quant_int4: weight must have shape": lambda: quant_int4(X[0]),
    "dequant: the block of 16 does not divide": lambda: ops.dequant(PACKED[:, :20], E4M3, global_scale=1.0),
    "scales has 3 columns, which does not divide": lambda: ops.dequant(INT8, torch.ones(2, 3)),
    "scales has 0 columns": lambda: ops.dequant(INT8, torch.ones(2, 0)),
    r"scales must have shape .* row_groups=2, got \[3, 1\]": lambda: ops.dequant(INT8, torch.ones(3, 1)),
    r"rows=128, columns=4, got \[2, 4\]": lambda: ops.dequant(PACKED, E4M3, global_scale=1.0, scale_layout="tiled"),
    r"rows=2, columns=4, got \[128, 4\]": lambda: ops.dequant(PACKED, tile_scales(E4M3), global_scale=1.0),
    "scales must be float32, got float8_e8m0fnu": lambda: ops.dequant(INT8, E8M0),
    "scales must be float8_e4m3fn, got float8_e8m0fnu": lambda: ops.dequant(PACKED, E8M0, format="nvfp4"),
    "codes must be uint8, got int8": lambda: ops.dequant(INT8, ONE, format="int4"),
    "nvfp4 needs its global_scale": lambda: ops.dequant(PACKED, E4M3),
    "global_scale does not apply to mxfp4": lambda: ops.dequant(PACKED, E8M0, global_scale=1.0),
    "scale_layout does not apply to int8": lambda: ops.dequant(INT8, ONE, scale_layout="tiled"),
    "zero_points must have the shape of scales": lambda: ops.dequant(INT8, ONE, zero_points=zero_point(0)[:1]),
    "global_scale must have shape": lambda: ops.quant_nvfp4(X, ONE),
    "format must be one of": lambda: ops.quant_mx(X, format="nvfp4"),
    "scale_rule must be one of": lambda: ops.quant_mx(X, scale_rule="even"),
    "a static zero_point needs a static scale": lambda: ops.quant_int8_asymmetric(X, zero_point=zero_point(0)),
    "is 128, but must be from -128 to 127": lambda: ops.quant_int8_asymmetric(X, scale=1.0, zero_point=zero_point(128)),
    "is -1, but must be from 0 to 15": lambda: ops.fake_quant(X, format="int4", scale=1.0, zero_point=zero_point(-1)),
    "zero_point does not apply to e5m2": lambda: ops.fake_quant(X, format="e5m2", scale=1.0, zero_point=zero_point(0)),
    "needs a static zero_point": lambda: ops.fake_quant(X, scale=1.0, asymmetric=True),
    "scale does not apply to mxfp8": lambda: ops.fake_quant(X, format="mxfp8", scale=1.0),
    "group_size does not apply to nvfp4": lambda: ops.fake_quant(X, format="nvfp4", group_size=32),
    "fake_quant: power_of_two applies only": lambda: ops.fake_quant(X, asymmetric=True, power_of_two=True),
    "quant_fp8: power_of_two applies only": lambda: ops.quant_fp8(X, scale=1.0, power_of_two=True),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refused(message):
    with pytest.raises(ArgumentError, match=message):
        REFUSALS[message]()


@pytest.mark.parametrize("scale", [0.0, -1.0, math.nan, math.inf])
@pytest.mark.parametrize("given", [float, torch.tensor])
def test_a_bad_static_scale_is_refused_before_any_write(scale, given):
    y = torch.full_like(X, 9)

    for call in (
        lambda: ops.quant_nvfp4(X, given(scale)),
        lambda: ops.quant_int8_asymmetric(X, scale=given(scale)),
        lambda: ops.fake_quant(X, scale=given(scale), out=y),
        lambda: ops.dequant(PACKED, E4M3, global_scale=given(scale), out=y),
    ):
        with pytest.raises(ArgumentError, match=r"scale is .*, but must be positive and finite"):
            call()
    assert (y == 9).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_nibbles(PACKED[:, :3]), "come in pairs"),
        (lambda: unpack_nibbles(INT8), "must be uint8"),
        (lambda: tile_scales(ONE), "one-byte codes"),
        (lambda: untile_scales(E4M3, 2, 4), r"have the shape \[128, 4\]"),
    ],
)
def test_layout_helpers_refuse(call, message):
    with pytest.raises(ValueError, match=message):
        call()
