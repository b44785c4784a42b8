"""Tiny factors beside huge ones. A bfloat16 dot product instruction reads a subnormal as zero, and flushes its sums."""

import pytest
import torch

from kernproof.reference import ops as reference

ROWS = pytest.mark.parametrize("rows", [1, 16, 40])


def full(shape, value):
    return torch.full(shape, value, dtype=torch.bfloat16)


@ROWS
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(
    ("pair", "total"), [((2.0**-130, 2.0**-130), 2.0**-129), ((2.0**-120 + 2.0**-127, -(2.0**-120)), 2.0**-127)]
)
def test_w4a16_keeps_subnormal_inputs_and_sums(ops, rows, groups, pair, total):
    x = full((rows, 128), 0.0)
    x[-1, :2] = torch.tensor(pair)
    ones = torch.full((3, 64), 0x99, dtype=torch.uint8)

    y = ops.mm_w4a16(x, ones, torch.full((3, groups), 2.0**100))

    assert y[-1].tolist() == [total * 2.0**100] * 3


@ROWS
@pytest.mark.parametrize("exponent", [-105, 105])
def test_fp8_scales_that_cancel_do_not_overflow(ops, kernproof_backend, rows, exponent):
    if not kernproof_backend.startswith("cpu-"):
        pytest.skip("only the C++ kernels promise this: the contract lets a kernel scale its sums")
    a, b = (torch.full((count, 128), 448.0).to(torch.float8_e4m3fn) for count in (rows, 3))

    y = ops.scaled_mm_fp8(a, b, 2.0**exponent, 2.0**-exponent, out_dtype=torch.float32)

    assert y.unique().tolist() == [128 * 448 * 448]


@ROWS
@pytest.mark.parametrize(
    ("x", "up", "down"), [(2.0**24, 2.0**-130, 2.0**90), (2.0**-130, 2.0**100, 2.0**20), (1.0, 2.0**20, 2.0**-130)]
)
def test_experts_keep_subnormal_factors(ops, rows, x, up, down):
    tokens, w13 = full((rows, 32), x), full((1, 64, 32), 0.0)
    tokens[:, 0], w13[0, :32, 0], w13[0, 32:, 1] = 1.0, 32.0, up  # every gate is 32, which silu keeps

    y = ops.fused_moe(tokens, w13, full((1, 32, 32), down), torch.ones(rows, 1), torch.zeros(rows, 1, dtype=torch.long))

    assert y.unique().tolist() == [32 * 32 * x * up * down]


@ROWS
@pytest.mark.parametrize(("x", "a"), [(2.0**-130, 2.0**100), (2.0**100, 2.0**-130)])
def test_lora_keeps_subnormal_factors(ops, rows, x, a):
    tokens = full((rows, 32), 0.0)
    tokens[-1] = x

    h = ops.lora_shrink(tokens, full((1, 5, 32), a), torch.zeros(rows, dtype=torch.long))

    assert h.tolist() == [[0.0] * 5] * (rows - 1) + [[32 * x * a] * 5]


@pytest.mark.parametrize("queries", [1, 16])
@pytest.mark.parametrize(
    ("query", "key", "value", "scale"),
    [(2.0**126, 2.0**-128, 1.0, 1.0), (2.0**-128, 2.0**120, 1.0, 64.0), (1.0, 0.25, 2.0**110, 1.0)],
)
def test_attention_keeps_extreme_factors(ops, queries, query, key, value, scale):
    keys, values = full((2, 16, 2, 32), 0.0), full((2, 16, 2, 32), 0.0)
    keys[0, 3, 1], values[0, 3, 1] = key, value  # its score is 8, and every other one is 0
    given = (full((queries, 8, 32), query), keys, values, torch.tensor([[0, 1]]), torch.tensor([32]))
    options = {"scale": scale, "query_start_loc": torch.tensor([0, queries])}

    got, true = (each.paged_attention(*given, **options).double() for each in (ops, reference))

    assert true[:, 4:].min() > 0.98 * value
    assert ((got - true).abs() <= 2.0**-6 * true).all()
