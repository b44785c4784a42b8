"""GPTQ's and AWQ's packing, and repack_int4."""

import pytest
import torch

import kernproof.ops
from kernproof import ArgumentError
from kernproof._harness import Draw
from kernproof.reference.quant import pack_awq, pack_gptq, pack_nibbles, unpack_awq, unpack_gptq


def test_zero_to_seven():
    assert pack_gptq(torch.arange(8)[:, None]).tolist() == [[0x76543210]]
    assert pack_awq(torch.arange(8)[None, :]).tolist() == [[0x75316420]]


@pytest.mark.parametrize(("pack", "unpack"), [(pack_gptq, unpack_gptq), (pack_awq, unpack_awq)])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_every_word_unpacks_and_packs_again(pack, unpack, dim):
    words = Draw(0).bits((3, 5, 7), torch.int32)

    codes = unpack(words, dim)

    assert codes.shape[dim] == 8 * words.shape[dim]
    assert torch.equal(pack(codes, dim), words)


def test_every_source_gives_the_same_weight(ops):
    codes = Draw(1).bits((24, 40), torch.uint8) & 15
    stored = {"gptq": pack_gptq(codes.T), "awq": pack_awq(codes.T), "compressed-tensors": pack_gptq(codes, dim=1)}

    for source, packed in stored.items():
        assert torch.equal(ops.repack_int4(packed, source=source), pack_nibbles(codes)), source


def test_an_act_order_checkpoint_multiplies_right(ops):
    draw = Draw(2)
    codes, g_idx = draw.integers(0, 15, (64, 8)), draw.permutation(64) // 32
    scales, x = draw.powers_of_two(-2, 2, (2, 8)).float(), draw.integers(-4, 4, (3, 64)).float()
    perm = g_idx.argsort()

    y = ops.mm_w4a16(x[:, perm], ops.repack_int4(pack_gptq(codes), perm=perm), scales.T)

    assert torch.equal(y, x @ ((codes - 8) * scales[g_idx]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack_gptq(torch.arange(-4, 4)), "from 0 to 15"),
        (lambda: pack_gptq(torch.full((8,), 16)), "from 0 to 15"),
        (lambda: pack_gptq(torch.ones(8)), "must be integers"),
        (lambda: pack_awq(torch.ones(8, 12).int()), "12 entries along dim 1, which is not a multiple of 8"),
        (lambda: unpack_awq(torch.ones(1, 1).long()), "packed must be int32"),
        (lambda: kernproof.ops.repack_int4(torch.ones(3, 1).int(), source="awq"), "K=3 must be even"),
        (lambda: kernproof.ops.repack_int4(torch.ones(1, 1).int(), source="marlin"), "source must be one of"),
        (lambda: kernproof.ops.repack_int4(torch.ones(1, 1).int(), perm=torch.arange(1, 9)), r"perm\[7\] is 8"),
        (lambda: kernproof.ops.repack_int4(torch.ones(1, 1).int(), perm=torch.arange(7)), "perm must have shape"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
