"""Under torch.compile every op stays in one graph, and gives the bits that it gives eagerly."""

import copy

import pytest
import torch

from kernproof import ArgumentError, ops
from kernproof._harness import Draw
from kernproof._harness.contracts import same_bits
from kernproof._schema.op import as_returned, as_tuple
from kernproof.conformance.calls import arguments_of, covering_recipes
from kernproof.reference.formulas import find_op


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def assert_compiled_equals_eager(function, calls, **options):
    """The results count, and so does every argument afterwards."""

    def outcome(run):
        given = copy.deepcopy(calls)
        results = [result for returned in run(given) for result in as_tuple(returned)]
        return results + [value for call in given for value in call.values() if torch.is_tensor(value)]

    expected, got = outcome(function), outcome(torch.compile(function, fullgraph=True, **options))
    assert [same_bits(*pair) for pair in zip(got, expected, strict=True)] == [True] * len(expected)


def test_every_option_compiles(kernproof_op):
    op, has_results = getattr(ops, kernproof_op), bool(find_op(kernproof_op).results)

    def run(calls):
        returned = [op(**call) for call in calls]
        if has_results:
            out = [torch.empty_like(result) for result in as_tuple(returned[0])]
            op(**calls[0], out=as_returned(out))
            returned.append(out)
        return returned

    calls = [arguments_of(recipe) for recipe in covering_recipes(kernproof_op)]
    assert_compiled_equals_eager(run, calls, backend="aot_eager")


def test_symbolic_sizes_compile(kernproof_op):
    op, recipes = getattr(ops, kernproof_op), covering_recipes(kernproof_op)
    calls = [arguments_of(recipe) for recipe in recipes[:2]]

    assert_compiled_equals_eager(lambda calls: [op(**call) for call in calls], calls, backend="aot_eager", dynamic=True)


def test_a_batch_of_another_size_is_not_compiled_again():
    b, scale_b = ops.quant_int8(Draw(0).normal((8, 64)))
    graphs = []

    def linear(x):
        a, scale_a = ops.quant_int8(x)
        return ops.scaled_mm_int8(a, b, scale_a, scale_b)

    compiled = torch.compile(
        linear, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )

    for rows in (3, 5, 40):
        assert same_bits(compiled(x := Draw(rows).normal((rows, 64))), linear(x))
    assert len(graphs) == 1


def test_inductor_keeps_the_order_of_writes_to_views():
    """The two caches are views of one tensor, which a compiler must neither copy nor read too early."""
    reference = ops.using("reference")

    def decode(calls):
        qkv, pages, slots, table, lengths, head, scale, k, p = calls[0].values()
        query, key, value = qkv.split([4, 2, 2], dim=1)
        ops.kv_write(key, value, pages[:, 0], pages[:, 1], slots)
        attended = ops.paged_attention(query, pages[:, 0], pages[:, 1], table, lengths)
        codes, scales = reference.quant_int8(attended.flatten(1))
        logits = ops.scaled_mm_int8(codes, head, scales, scale, out_dtype=torch.float32)
        ops.top_k_top_p(logits, k, p)
        return [logits]

    draw = Draw(0)
    call = {"qkv": draw.normal((2, 8, 16)), "pages": draw.normal((3, 2, 4, 2, 16)), "slots": torch.tensor([9, 2])}
    call |= {"table": torch.tensor([[2], [0]]), "lengths": torch.tensor([2, 3])}
    call |= dict(zip(("head", "scale"), ops.quant_int8(draw.normal((50, 64))), strict=True))
    call |= {"k": torch.tensor([5, 0]), "p": torch.tensor([1.0, 0.5])}
    assert_compiled_equals_eager(decode, [call], backend="inductor")


def test_a_compiled_call_still_refuses_a_bad_index():
    key, pages = torch.ones(1, 1, 4), torch.zeros(2, 2, 4, 1, 4)
    write = torch.compile(lambda slots: ops.kv_write(key, key, *pages, slots), fullgraph=True, backend="aot_eager")

    with pytest.raises(ArgumentError, match=r"slots\[0\] is 8"):
        write(torch.tensor([8]))
    assert not pages.any()


def test_inductor_takes_an_optional_tensor_to_write_to():
    def attend(calls):
        query, cache, table, lengths, lse = calls[0].values()
        return [ops.paged_attention(query, cache, cache, table, lengths, lse=lse) * 2, lse + 1]

    call = {"query": Draw(0).normal((1, 2, 16)), "cache": Draw(1).normal((1, 4, 2, 16)), "table": torch.tensor([[0]])}
    call |= {"lengths": torch.tensor([3]), "lse": torch.zeros(1, 2)}
    assert_compiled_equals_eager(attend, [call], backend="inductor")
