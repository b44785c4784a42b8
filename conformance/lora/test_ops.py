"""What the specs do not draw: known values, calls that only our own ops must take, and bad input."""

import pytest
import torch

from kernproof.conformance.layers.samples import whole_numbers


def test_a_token_without_an_adapter_gets_nothing(ops):
    one, ids, y = torch.ones(1, 1, 1), torch.tensor([0, -1]), torch.zeros(2, 1)

    h = ops.lora_shrink(torch.ones(2, 1), one, ids)
    ops.lora_expand(y, torch.ones(2, 1), one, ids)

    assert h.tolist() == y.tolist() == [[1], [0]]


def test_shrink_and_expand_are_a_product_with_merged_weights(ops):
    x, a, b, ids = whole_numbers(7, 33), whole_numbers(3, 5, 33), whole_numbers(3, 40, 5), torch.arange(7) % 3
    y = torch.ones(7, 50)

    ops.lora_expand(y, ops.lora_shrink(x, a, ids, scale=0.5), b, ids)

    assert torch.equal(y[:, :40], 1 + 0.5 * torch.einsum("tnk,tk->tn", (b @ a)[ids], x))
    assert (y[:, 40:] == 1).all()


def test_the_sum_is_rounded_once(ops):
    y = torch.full((1, 1), 256.0, dtype=torch.bfloat16)

    ops.lora_expand(y, torch.full((1, 1), 1 + 2**-10), torch.ones(1, 1, 1, dtype=torch.bfloat16), torch.tensor([0]))

    assert y.item() == 258


@pytest.mark.parametrize("empty", "TKLRN")
def test_any_size_may_be_zero(ops, empty):
    tokens, inputs, adapters, rank, outputs = (0 if name == empty else 3 for name in "TKLRN")
    ids, y = torch.full((tokens,), adapters - 1), torch.ones(tokens, outputs)
    b = torch.ones(adapters, outputs, rank)

    h = ops.lora_shrink(torch.ones(tokens, inputs), torch.ones(adapters, rank, inputs), ids)
    ops.lora_expand(y, h, b, ids)
    ops.lora_embedding(y, ids * 0, torch.ones(adapters, 1, rank), b, ids)

    assert h.shape == (tokens, rank)
    assert (h == inputs * bool(adapters)).all()
    assert (y == 1 + rank * (inputs + 1) * bool(adapters)).all()


def test_bad_calls_are_refused_before_anything_is_written(ops):
    y, h, b, ids = torch.ones(2, 4), torch.ones(2, 3), torch.ones(5, 4, 3), torch.tensor([0, 1])

    for call, message in (
        (
            lambda: ops.lora_expand(y, h, b, torch.tensor([0, 5])),
            r"ids\[1\] is 5, but must be from -1 to 4",
        ),
        (lambda: ops.lora_shrink(h, b, torch.tensor([-2, 0]), out=y), r"ids\[0\] is -2"),
        (lambda: ops.lora_embedding(y, torch.tensor([0, 4]), b, b, ids), r"tokens\[1\] is 4"),
        (lambda: ops.lora_expand(y, h, b, ids, offset=1), "y has 4 columns, too few for the 4 of b from offset 1"),
        (
            lambda: ops.lora_expand(y, h.expand(2, 2, 3), b, ids, output_slices=ids + 1),
            "add up to 3, but b has 4",
        ),
        (lambda: ops.lora_expand(y, h.half(), b, ids), "h must be float32"),
        (lambda: ops.lora_shrink(h, b, ids, slices=3), "a must have shape"),
    ):
        with pytest.raises(ValueError, match=message):
            call()

    assert (y == 1).all()
