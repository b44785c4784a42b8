"""quant_int8 and quant_fp8: the reference against ml_dtypes, and values pinned for every backend."""

import ml_dtypes
import numpy as np
import pytest
import torch

from kernproof._harness import Draw
from kernproof.reference import quant


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("options", "rows", "columns"),
    [
        ({}, 1, 96),
        ({"group_size": 32}, 1, 32),
        ({"per_tensor": True}, 5, 96),
        ({"group_size": 48, "group_rows": 2}, 2, 48),
    ],
)
@pytest.mark.parametrize(("op", "qmax"), [("quant_int8", 127), ("quant_fp8", 448)])
def test_reference_equals_a_loop_over_groups_in_numpy(op, qmax, options, rows, columns, dtype):
    x = Draw(1).floats((5, 96), dtype, "outliers")

    codes, scales = getattr(quant, op)(x, **options)

    for (down, across), scale in np.ndenumerate(scales.numpy()):
        place = np.s_[down * rows : (down + 1) * rows, across * columns : (across + 1) * columns]
        group = x.double().numpy()[place]
        assert scale == np.float32(np.abs(group).max() / qmax)
        expected = np.rint(group / scale) if qmax == 127 else (group / scale).astype(ml_dtypes.float8_e4m3fn)
        np.testing.assert_array_equal(codes.float().numpy()[place], expected.astype(np.float32))
    assert scales.shape == (-(-5 // rows), 96 // columns)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"])
def test_every_16_bit_input_gets_the_code_of_ml_dtypes(ops, name, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(16, -1)
    largest = float(ml_dtypes.finfo(getattr(ml_dtypes, name)).max)
    expected = (
        x.float()
        .clamp(-largest, largest)
        .masked_fill(~x.isfinite(), torch.nan)
        .numpy()
        .astype(getattr(ml_dtypes, name))
    )

    codes, _ = ops.quant_fp8(x, scale=1.0, dtype=getattr(torch, name))

    np.testing.assert_array_equal(codes.float().numpy(), expected.astype(np.float32))


@pytest.mark.parametrize("op", ["quant_int8", "quant_fp8"])
def test_a_row_of_zeros_stays_zeros(ops, op):
    codes, scales = getattr(ops, op)(torch.zeros(1, 2))

    assert (codes.float() * scales).tolist() == [[0, 0]]


def test_static_int8_ties_to_even_saturates_and_encodes_nan_as_zero(ops):
    x = torch.tensor([[0.25, 0.75, -1.25, 1e30, -1e30, torch.nan, torch.inf]])

    codes, scales = ops.quant_int8(x, scale=0.5)

    assert (codes.tolist(), scales.tolist()) == ([[0, 2, -2, 127, -128, 0, 127]], [[0.5]])


def test_a_column_slice_is_quantized_as_its_copy(ops):
    x = Draw(0).normal((2, 32))[:, :16]

    assert all(map(torch.equal, ops.quant_int8(x), ops.quant_int8(x.clone())))


@pytest.mark.parametrize(
    ("shape", "options", "scales_shape"),
    [
        ((0, 8), {}, (0, 1)),
        ((3, 0), {}, (3, 1)),
        ((3, 0), {"group_size": 4}, (3, 0)),
        ((0, 8), {"per_tensor": True}, (1, 1)),
        ((3, 0), {"group_rows": 2}, (2, 1)),
    ],
)
@pytest.mark.parametrize("scale", [None, 2.0])
def test_empty_tensors(ops, shape, options, scales_shape, scale):
    codes, scales = ops.quant_fp8(torch.empty(shape), scale=scale, **options)

    assert (codes.shape, scales.shape) == (shape, scales_shape)
    assert (scales == (scale or 2.0**-126)).all()
