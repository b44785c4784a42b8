"""The two copies' reference against ml_dtypes, and the calls that they refuse."""

import ml_dtypes
import numpy as np
import pytest
import torch

import kernproof
from kernproof.reference import ops as reference

NUMPY = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}
BOTH = pytest.mark.parametrize("ops", [reference, kernproof.ops], ids=["reference", "best"])


@BOTH
@pytest.mark.parametrize("target", NUMPY, ids=str)
@pytest.mark.parametrize("source", NUMPY, ids=str)
def test_every_16_bit_value_and_every_tie_is_cast_as_by_ml_dtypes(ops, source, target):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int32)[None]
    low_halves = torch.tensor([0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)[:, None]
    bits = halves << 16 | low_halves if source == torch.float32 else halves.short()
    with np.errstate(all="ignore"):
        cast = bits.numpy().view(NUMPY[source]).astype(np.float32).astype(NUMPY[target]).astype(np.float32)
    loaded, scattered = torch.zeros(2, *bits.shape, dtype=target)
    ops.load_shard(loaded, bits.view(source))
    ops.scatter_embeddings(scattered, bits.view(source), torch.ones(len(bits), dtype=torch.bool))
    for got in (loaded, scattered):
        torch.testing.assert_close(got.float(), torch.from_numpy(cast), rtol=0, atol=0, equal_nan=True)


@BOTH
def test_a_shard_goes_to_its_place(ops):
    param = torch.zeros(2, 4)
    ops.load_shard(param, torch.arange(10.0).view(2, 5), dim=1, start=2, offset=1, length=2)
    assert param.tolist() == [[0, 2, 3, 0], [0, 7, 8, 0]]


@BOTH
@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (torch.ones(5, 3), {}, "reach past the 4 places of param"),
        (torch.ones(2, 3), {"offset": 3}, "reach past the 4 places of param"),
        (torch.ones(2, 3), {"start": 3}, "reach past the 2 places of weight"),
        (torch.ones(2, 3), {"start": 2**63 - 1, "length": 1}, "reach past the 2 places of weight"),
        (torch.ones(2, 3), {"start": -1}, "start must be at least 0"),
        (torch.ones(2, 3), {"dim": 1}, "weight must have shape"),
        (torch.ones(2, 3), {"dim": 2}, "dim must be at most 1"),
        (torch.ones(2, 3, dtype=torch.int8), {}, "weight must be float32"),
    ],
)
def test_a_shard_that_does_not_fit_is_refused(ops, weight, options, message):
    param = torch.zeros(4, 3)
    with pytest.raises(kernproof.ArgumentError, match=message):
        ops.load_shard(param, weight, **options)
    assert not param.any()


@BOTH
@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_count_that_differs_from_the_mask_is_refused(ops, count):
    text = torch.zeros(4, 3)
    with pytest.raises(kernproof.ArgumentError, match=f"2 placeholders, but there are {count} embeddings"):
        ops.scatter_embeddings(text, torch.ones(count, 3), torch.arange(4) < 2)
    assert not text.any()
