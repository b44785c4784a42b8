"""Known answers, empty calls and refusals."""

import math

import pytest
import torch

import kernproof
from kernproof import ArgumentError
from kernproof.conformance.layers.samples import uniform
from kernproof.reference import ops as reference


def test_routes_are_sorted_and_padded(ops):
    ids = torch.tensor([[1, 2, 3], [0, 1, 3], [0, 2, 3], [0, 1, -1]])
    routes, experts, count = ops.moe_align(ids, 5, 4)
    assert routes[:16].tolist() == [3, 6, 9, 12, 0, 4, 10, 12, 1, 7, 12, 12, 2, 5, 8, 12]
    assert (experts.tolist(), count.tolist()) == ([0, 1, 2, 3, -1, -1], [16])
    routes, experts, count = ops.moe_align(ids, 5, 2, expert_map=torch.tensor([-1, -1, 1, 0, -1]))
    assert (routes[:6].tolist(), experts[:3].tolist(), count.tolist()) == ([2, 5, 8, 12, 1, 7], [0, 0, 1], [6])


def test_ties_go_to_the_lower_expert_and_nan_rows_get_distinct_ones(ops):
    weights, ids = ops.moe_route(torch.tensor([[0.0, 1, 1, 1], [math.nan] * 4]), 2)
    assert ids.tolist() == [[1, 2], [0, 1]]
    assert weights[0].tolist() == [0.5, 0.5]
    assert weights[1].isnan().all()


def test_views_of_one_product_turn_and_the_values_stay(ops):
    qkv, expected, positions, table = uniform(4, 8, 16), uniform(4, 8, 16), torch.tensor([3, 0, 8, 8]), uniform(9, 12)
    ops.rotary_embedding(positions, qkv[:, :4], qkv[:, 4:6], table)
    reference.rotary_embedding(positions, expected[:, :4], expected[:, 4:6], table)
    torch.testing.assert_close(qkv, expected)
    ops.rotary_embedding(positions, qkv[:, :4], qkv[:, :0], table)  # a layer that shares another's keys has none
    reference.rotary_embedding(positions, expected[:, :4], expected[:, :0], table)
    torch.testing.assert_close(qkv, expected)
    assert torch.equal(qkv[:, 6:], uniform(4, 8, 16)[:, 6:])


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swigluoai"])
def test_a_very_negative_gate_gives_zero(ops, activation):
    assert ops.act_and_mul(torch.tensor([[-1e3, -65504, -3e38, 1, 1, 1]]), activation=activation).abs().max() == 0


def test_rows_of_no_width_have_the_smallest_scale(ops):
    x, weight = torch.ones(3, 0), torch.ones(0)
    ops.fused_add_rms_norm(x, x.clone(), weight)
    assert ops.rms_norm(x, weight).shape == ops.act_and_mul(x).shape == (3, 0)
    for _, scales in (ops.rms_norm_quant(x, weight), ops.act_and_mul_quant(x)):
        assert scales.tolist() == [[2.0**-126]] * 3


def heads():
    return torch.ones(2, 1, 8)


@pytest.mark.parametrize(
    ("op", "arguments", "options", "message"),
    [
        ("rms_norm", (torch.ones(2, 8), torch.ones(3)), {"head_size": 3}, "head_size=3 does not divide the width K=8"),
        ("rms_norm", (torch.ones(2, 8), torch.ones(8)), {"eps": -1.0}, "eps must lie between 0"),
        ("rms_norm_quant", (torch.ones(2, 8), torch.ones(8)), {"group_size": 3}, "group_size=3 does not divide"),
        ("act_and_mul", (torch.ones(2, 7),), {}, r"x must have shape \[M, N\*2\]"),
        ("rotary_embedding", (torch.tensor([0, 4]), heads(), heads(), torch.ones(4, 8)), {}, r"positions\[1\] is 4"),
        (
            "rotary_embedding",
            (torch.tensor([0, 1]), heads(), heads(), torch.ones(4, 10)),
            {},
            "at most the head size 8",
        ),
        ("moe_route", (torch.ones(2, 8), 3), {"num_groups": 4}, "top_k is 3, but 2 experts compete"),
        ("moe_route", (torch.ones(2, 8), 1), {"num_groups": 3}, "equal groups of 8 experts"),
        ("moe_route", (torch.ones(1, 4097), 1), {}, "the limit is 4096"),
        ("moe_align", (torch.tensor([[0, 4]]), 4, 16), {}, r"topk_ids\[0, 1\] is 4"),
        ("moe_align", (torch.zeros(1, 1).long().expand(2**28, 8), 4, 16), {}, "too many for int32"),
    ],
)
def test_a_bad_call_is_named(op, arguments, options, message):
    with pytest.raises(ArgumentError, match=message):
        getattr(kernproof.ops, op)(*arguments, **options)
