"""`ops.pack`. The contract of packed calls is checked by test_kernels.py, as `BACKEND:packed`."""

import copy
from types import SimpleNamespace

import pytest
import torch

import kernproof
from kernproof import ArgumentError
from kernproof._backends import Kernel
from kernproof._harness import Draw
from kernproof._harness.contracts import same_bits
from kernproof._harness.judge import attempt
from kernproof._schema.op import as_tuple
from kernproof.conformance.calls import arguments_of, covering_recipes
from kernproof.conformance.layers.test_quant_methods import Everywhere
from kernproof.conformance.specs import parse_line, spec_of
from kernproof.reference.formulas import find_op
from kernproof.reference.layers import ColumnParallelLinear, W4A16LinearMethod, process_weights_after_loading

IN_PANELS = [
    f"{op}:M={M},N=47,K=256,group_size=32,zero_points=int32,bias=yes,values=integers"
    for op in ("mm_w4a16", "mm_w4a8")
    for M in (3, 40)
]


def split(op, arguments):
    weights = {name: value for name, value in arguments.items() if name in op.weights}
    leading = [arguments[name] for name in op.required if name not in weights]
    return weights, leading, {name: value for name, value in arguments.items() if name not in (*weights, *op.required)}


def outcome(op, returned, leading):
    return [*as_tuple(returned), *leading[: len(op.mutated)]]


def assert_packed_equals_plain(recipe, wrap=lambda packed: packed):
    op = find_op(recipe.op)
    plain = arguments_of(recipe)
    expected = outcome(op, getattr(kernproof.ops, op.name)(**plain), split(op, plain)[1])
    weights, leading, options = split(op, arguments_of(recipe))

    packed = kernproof.ops.pack(op.name, **weights)
    for source in filter(torch.is_tensor, weights.values()):
        source.flatten().view(torch.uint8).fill_(0x55)
    got = outcome(op, wrap(packed)(*leading, **options), leading)

    assert [same_bits(*pair) for pair in zip(got, expected, strict=True)] == [True] * len(expected)
    assert sum(each.nbytes for each in packed.parameters()) <= 1.1 * sum(each.nbytes for each in weights.values())


def compiled(packed):
    torch.compiler.reset()
    return torch.compile(lambda *leading, **options: packed(*leading, **options), fullgraph=True, backend="aot_eager")


def test_a_packed_op_owns_its_weights_and_compiles(kernproof_op):
    if not (op := find_op(kernproof_op)).weights:
        with pytest.raises(ArgumentError, match="has no weights"):
            kernproof.ops.pack(kernproof_op)
        return
    with pytest.raises(ArgumentError, match=r"is missing|was given"):
        kernproof.ops.pack(kernproof_op)
    for recipe in (each for each in covering_recipes(kernproof_op) if split(op, arguments_of(each))[0]):
        assert_packed_equals_plain(recipe)
    assert_packed_equals_plain(recipe, compiled)


@pytest.mark.parametrize("wrap", [copy.deepcopy, compiled])
@pytest.mark.parametrize("line", IN_PANELS)
def test_so_do_weights_in_panels(line, wrap):
    assert_packed_equals_plain(parse_line(line), wrap)


@pytest.fixture
def in_panels():
    draw = Draw(0)
    weights = {"weight": draw.bits((47, 32), torch.uint8), "scales": draw.normal((47, 2))}
    packed = kernproof.ops.pack("mm_w4a16", **weights)
    if not packed.has_own_layout:
        pytest.skip("the C++ kernels are not built")
    return packed, weights


def test_weights_come_back_as_they_were_and_leave_the_layout_with_the_device(in_panels):
    packed, weights = in_panels

    assert {name: torch.equal(each, weights[name]) for name, each in packed.unpacked().items()} == dict.fromkeys(
        weights, True
    )
    assert packed.to("meta").weight.shape == (47, 32)
    assert not packed.has_own_layout


def test_a_bias_may_come_with_the_call(in_panels):
    assert in_panels[0](torch.zeros(1, 64), bias=torch.arange(47.0)).tolist() == [list(range(47))]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ([torch.ones(1, 32)], {}, ArgumentError, "K=32 elements, which is not the width"),
        ([torch.ones(1, 64)], {"bias": torch.ones(48)}, ArgumentError, "bias must have shape"),
        ([torch.ones(1, 64)], {"zero_points": torch.ones(47, 2).byte()}, ArgumentError, "must be given to pack"),
        ([torch.ones(1, 64)] * 2, {}, TypeError, r"takes \(x\), got 2"),
    ],
)
def test_a_bad_call_is_refused(in_panels, arguments, options, error, words):
    with pytest.raises(error, match=words):
        in_panels[0](*arguments, **options)


def test_panels_that_were_tampered_with_are_refused(in_panels):
    packed = in_panels[0]
    packed.scales.data = torch.ones(1).expand(packed.scales.shape)
    with pytest.raises(RuntimeError, match="must stay contiguous"):
        packed(torch.ones(1, 64))
    packed.columns = 64
    with pytest.raises(ArgumentError, match="weight must have shape"):
        packed(torch.ones(1, 64))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x": torch.ones(1, 8)}, "x is none of its weights"),
        ({"scales": None}, "scales is missing"),
        ({"scales": torch.ones(15, 1)}, "scales must have shape"),
        ({"weight": torch.ones(16, 4)}, "weight must be uint8"),
        ({"weight": [1]}, "weight must be a tensor"),
        ({"scales": torch.ones(16, 1, device="meta")}, "scales is on meta"),
        ({"zero_points": torch.full((16, 1), 264, dtype=torch.int32)}, "is 264, but must be from 0 to 15"),
    ],
)
def test_bad_weights_are_refused(changes, words):
    with pytest.raises(ArgumentError, match=words):
        kernproof.ops.pack("mm_w4a16", **{"weight": torch.ones(16, 4).byte(), "scales": torch.ones(16, 1)} | changes)


def loaded_layer(ops):
    layer = ColumnParallelLinear(64, 32, quant_config=Everywhere(W4A16LinearMethod(32)), return_bias=False, ops=ops)
    draw = Draw(0)
    layer.weight_packed.data.copy_(draw.bits((32, 32), torch.uint8).view(torch.int32))
    layer.weight_scale.data.copy_(draw.powers_of_two(-2, 2, (32, 2)))
    layer.bias.data.copy_(torch.arange(32))
    process_weights_after_loading(layer)
    return layer


def test_a_layer_packs_and_drops_the_original(in_panels):
    layer, x = loaded_layer(kernproof.ops), Draw(1).integers(-9, 9, (2, 3, 64)).float()

    assert sorted(layer.state_dict()) == ["bias", "packed.scales", "packed.weight"]
    assert torch.equal(copy.deepcopy(layer)(x), loaded_layer(None)(x))


def test_a_layer_still_calls_an_op_that_was_replaced():
    ops = SimpleNamespace(**{name: getattr(kernproof.ops, name) for name in kernproof.ops.__all__})
    ops.mm_w4a16 = lambda x, *weights, **options: torch.full((len(x), 32), 7.0)

    assert loaded_layer(ops)(torch.ones(1, 64)).unique().tolist() == [7]


def test_a_candidate_packs_once_for_each_set_of_weights():
    seen, spec = [], spec_of("mm_w4a16")

    def pack(weights):
        seen.append(list(weights))
        return weights | {"weight": ~weights["weight"]}

    run = kernproof.declare(pack=pack)(lambda x, weight, scales: spec.op(x, ~weight, scales))
    counts = {}
    for then in ("threads", "refill"):
        seen.clear()
        assert attempt(spec, Kernel(spec.op, run), spec.parse(f"M=2,N=3,K=128,then={then}"), None) is None
        counts[then] = len(seen)

    assert counts == {"threads": 1, "refill": 2}
    assert seen[0] == ["weight", "scales", "zero_points", "bias"]
