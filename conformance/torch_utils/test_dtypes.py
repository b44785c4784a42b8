"""Lossless casts are decided by real round trips."""

import itertools
import math
from functools import cache

import numpy as np
import pytest
import torch

from kernproof.reference.torch_utils import (
    TORCH_DTYPE_TO_NUMPY_DTYPE,
    common_broadcastable_dtype,
    get_dtype_size,
    is_lossless_cast,
)

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:Casting complex")

NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex32 complex64"
NAMES += " complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
DTYPES = [getattr(torch, name) for name in NAMES.split()]


@cache
def samples(dtype):
    """Every value of up to 16 bits. Of wider ones, each run of set bits: the extremes, subnormals, inf and NaN too."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        parts = samples(dtype.to_real())
        return torch.view_as_complex(torch.stack([parts, parts.flip(0)], dim=1))
    bits = 8 * dtype.itemsize
    runs = [2**high - 2**low for high in range(bits + 1) for low in range(high + 1)]
    patterns = range(2**bits) if bits <= 16 else runs + [2**bits - 1 - run for run in runs]
    return torch.from_numpy(np.array(patterns, dtype=f"uint{bits}")).view(dtype)


def same_numbers(left, right):
    """Compared as Python numbers, which is exact between ints and floats."""
    return all(
        a == b or (math.isnan(a) and math.isnan(b))
        for x, y in zip(left.tolist(), right.tolist(), strict=True)
        for a, b in ((x.real, y.real), (x.imag, y.imag))
    )


@cache
def survives(source, target):
    # The cast itself is compared too: -1 comes back from uint8, but was 255 on the way.
    there = samples(source).to(target)
    return same_numbers(samples(source), there) and same_numbers(samples(source), there.to(source))


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_lossless_means_that_every_value_survives(source):
    assert {target: is_lossless_cast(source, target) for target in DTYPES} == {
        target: survives(source, target) for target in DTYPES
    }


def test_the_common_dtype_is_a_smallest_that_holds_them_all():
    for given in itertools.chain(*(itertools.product(DTYPES, repeat=count) for count in (1, 2, 3))):
        holding = [target for target in DTYPES if all(survives(source, target) for source in given)]
        if not holding:
            with pytest.raises(ValueError, match="no dtype holds every value"):
                common_broadcastable_dtype(given)
            continue
        common = common_broadcastable_dtype(iter(given))
        assert common in (set(holding) & set(given) or holding)
        assert common.itemsize == min(dtype.itemsize for dtype in holding)
        assert common.is_complex == any(dtype.is_complex for dtype in given)


def test_casts_that_only_look_wider():
    assert not is_lossless_cast(torch.int64, torch.float16)
    assert common_broadcastable_dtype([torch.float16, torch.bfloat16]) == torch.float32
    assert common_broadcastable_dtype({torch.int8, torch.uint8}) == torch.int16
    assert common_broadcastable_dtype([torch.int32, torch.uint32]) == torch.int64


def test_questions_without_an_answer_are_refused():
    with pytest.raises(ValueError, match="no dtypes"):
        common_broadcastable_dtype([])
    for packed in (torch.float4_e2m1fn_x2, torch.qint8, torch.bits8):
        assert is_lossless_cast(packed, packed)
        with pytest.raises(ValueError, match="not plain numbers"):
            is_lossless_cast(packed, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sizes_and_numpy_types_are_those_of_real_tensors(dtype):
    tensor = torch.empty(3, dtype=dtype)
    assert 3 * get_dtype_size(dtype) == tensor.untyped_storage().nbytes()
    if dtype in TORCH_DTYPE_TO_NUMPY_DTYPE:
        assert tensor.numpy().dtype == TORCH_DTYPE_TO_NUMPY_DTYPE[dtype]
    else:
        with pytest.raises(TypeError):
            tensor.numpy()
