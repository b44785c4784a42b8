"""Our own rounding, encoding and decoding, against two independent libraries."""

import ml_dtypes
import numpy as np
import pytest
import torch

from kernproof.reference.formats import E2M1, E4M3FN, E8M0, FORMATS, INT8, UINT4B8, IntFormat, decode, encode, round_to

ML_DTYPES = {
    "e4m3fn": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
INTEGERS = [each for each in FORMATS.values() if isinstance(each, IntFormat)]


def in_gfloat(name):
    gfloat = pytest.importorskip("gfloat")
    if name == "e4m3fnuz":
        return gfloat.FormatInfo(
            "e4m3fnuz",
            k=8,
            precision=4,
            bias=8,
            is_signed=True,
            domain=gfloat.Domain.Finite,
            has_nz=False,
            num_high_nans=0,
            has_subnormals=True,
            is_twos_complement=False,
        )
    return getattr(pytest.importorskip("gfloat.formats"), f"format_info_ocp_{name.removesuffix('fn')}")


def all_codes(of):
    return torch.arange(2**of.bits, dtype=torch.uint8)


def telling_inputs(of):
    """Every finite 16-bit float, and every midpoint with its float32 neighbours."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    values = decode(all_codes(of), of).double()
    values = values[values.isfinite()].unique()
    midpoints = ((values[1:] + values[:-1]) / 2).float()
    beside = [midpoints.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    inputs = torch.cat(
        [patterns.view(torch.float16).float(), patterns.view(torch.bfloat16).float(), midpoints, *beside]
    )
    return inputs[inputs.isfinite()]


def assert_identical(got, expected):
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("name", ML_DTYPES)
def test_every_code_decodes_as_in_both_libraries(name):
    codes = all_codes(FORMATS[name])
    values = decode(codes, FORMATS[name]).double().numpy()

    assert_identical(values, codes.numpy().view(ML_DTYPES[name]).astype(np.float64))
    assert_identical(values, pytest.importorskip("gfloat").decode_ndarray(in_gfloat(name), codes.numpy().astype(int)))


@pytest.mark.parametrize("name", ML_DTYPES)
def test_encodes_as_ml_dtypes_does_within_the_range(name):
    of = FORMATS[name]
    inputs = telling_inputs(of)
    if of is E8M0:  # ml_dtypes rounds float32 subnormals up, even those nearer to 2^-127
        inputs = inputs[(inputs >= 2.0**-126) | (inputs <= 2.0**-127)]

    expected = inputs.clamp(of.min, of.max).numpy().astype(ML_DTYPES[name]).view(np.uint8)

    np.testing.assert_array_equal(encode(inputs, of).view(torch.uint8).numpy(), expected)


@pytest.mark.parametrize("name", ML_DTYPES)
def test_rounds_and_saturates_as_gfloat_does(name):
    gfloat, of = pytest.importorskip("gfloat"), FORMATS[name]
    inputs, mode = telling_inputs(of).double(), gfloat.RoundMode.TiesToEven
    if of is E8M0:  # without a mantissa, an even multiple of the spacing is always the larger power
        inputs, mode = inputs[inputs >= of.min], gfloat.RoundMode.TiesToAway

    assert_identical(
        round_to(inputs, of).numpy(), gfloat.round_ndarray(in_gfloat(name), inputs.numpy(), mode, sat=True)
    )


@pytest.mark.parametrize("of", INTEGERS, ids=lambda each: each.name)
def test_integers_round_to_even_and_saturate(of):
    inputs = telling_inputs(of)

    assert np.array_equal(decode(encode(inputs, of), of).numpy(), np.clip(np.rint(inputs.numpy()), of.min, of.max))


@pytest.mark.parametrize(("name", "dtype"), [("int4", ml_dtypes.int4), ("uint4", ml_dtypes.uint4), ("int8", np.int8)])
def test_integer_codes_decode_as_in_ml_dtypes(name, dtype):
    codes = all_codes(FORMATS[name])

    assert decode(codes, FORMATS[name]).tolist() == codes.numpy().view(dtype).astype(int).tolist()


def test_values_that_libraries_have_got_wrong():
    assert round_to(torch.tensor([0.25, 1.25, 2.5, 5]), E2M1).tolist() == [0, 1, 2, 4]
    assert round_to(torch.tensor([1.97, 465, torch.inf, -1e30]), E4M3FN).tolist() == [2, 448, 448, -448]
    assert encode(torch.tensor([-8.0, 0.0, 7.0]), UINT4B8).tolist() == [0, 8, 15]
    assert encode(torch.tensor([1.25 * 2.0**-127]), E8M0).view(torch.uint8).item() == 0


@pytest.mark.parametrize("of", FORMATS.values(), ids=FORMATS)
def test_nan_stays_nan_where_the_format_has_one(of):
    value = decode(encode(torch.tensor([torch.nan, -torch.nan]), of), of)

    assert value.tolist() == [0, 0] if of in (*INTEGERS, E2M1) else value.isnan().all()


def test_decode_refuses_wide_codes():
    with pytest.raises(ValueError, match="one byte"):
        decode(torch.zeros(2, dtype=torch.int32), INT8)
