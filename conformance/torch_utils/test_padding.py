"""Padded rows are held against lists padded by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernproof.reference.torch_utils import make_ndarray_with_pad, make_tensor_with_pad

ELEMENTS = {
    torch.bool: st.booleans(),
    torch.int8: st.integers(-128, 127),
    torch.int64: st.integers(-(2**63), 2**63 - 1),
    torch.float16: st.floats(width=16, allow_nan=False),
    torch.bfloat16: st.floats(width=32, allow_nan=False),
    torch.float8_e4m3fn: st.floats(-448, 448),
    torch.float64: st.floats(allow_nan=False),
}


@pytest.mark.parametrize("dtype", ELEMENTS, ids=str)
@settings(derandomize=True, deadline=None, max_examples=30)
@given(data=st.data(), extra=st.none() | st.integers(0, 3), pin_memory=st.booleans())
def test_rows_come_first_and_the_pad_after(dtype, data, extra, pin_memory):
    rows = data.draw(st.lists(st.lists(ELEMENTS[dtype], max_size=4), max_size=4))
    pad, width = data.draw(ELEMENTS[dtype]), max(map(len, rows), default=0) + (extra or 0)
    max_len = None if extra is None else width
    by_hand = [row + [pad] * (width - len(row)) for row in rows]

    padded = make_tensor_with_pad(rows, pad, dtype, max_len=max_len, pin_memory=pin_memory)
    assert (padded.dtype, padded.shape) == (dtype, (len(rows), width))
    assert padded.tolist() == torch.tensor(by_hand, dtype=dtype).tolist()
    assert make_ndarray_with_pad(rows, pad, np.array(pad).dtype, max_len=max_len).tolist() == by_hand


def test_the_device_is_the_one_named():
    assert make_tensor_with_pad([[1], []], 0, torch.int32, device="meta").is_meta


def test_a_row_is_never_cut():
    with pytest.raises(ValueError, match="max_len is 2, but the longest row has 3"):
        make_tensor_with_pad([[1], [1, 2, 3]], 0, torch.int32, max_len=2)
