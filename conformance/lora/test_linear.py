"""Each linear class against the base layer with the adapter merged into its weights, on real ranks.

All numbers are small and whole, so every order of summation gives the same result, and the tests ask for equality.
"""

import copy
from functools import partial

import pytest
import torch

import kernproof
from kernproof.conformance.layers.samples import whole_numbers
from kernproof.conformance.lora.samples import use_slots, whole_pair
from kernproof.conformance.ranks import run_on_ranks
from kernproof.reference import layers, lora
from kernproof.reference.lora import LoRAConfig, from_layer

INPUTS = 48
SLOTS = [2, -1, 0, 0, 1, -1, 2, 3, 1, 0]
RANKS = [6, 1, 2]
"""Of the adapters in the first three slots, which have rank 6. The fourth is empty."""

LAYERS = {
    "ReplicatedLinearWithLoRA": (partial(layers.ReplicatedLinear, INPUTS, 24), [24]),
    "ColumnParallelLinearWith{}LoRA": (partial(layers.ColumnParallelLinear, INPUTS, 24, gather_output=True), [24]),
    "ColumnParallelLinearWith{}LoRA, fused": (partial(layers.MergedColumnParallelLinear, INPUTS, [6, 18]), [24]),
    "MergedColumnParallelLinearWith{}LoRA": (
        partial(layers.MergedColumnParallelLinear, INPUTS, [6, 18, 12], gather_output=True),
        [6, 18, 12],
    ),
    "QKVParallelLinearWith{}LoRA": (partial(layers.QKVParallelLinear, INPUTS, 4, 6, 1), [32]),
    "MergedQKVParallelLinearWith{}LoRA": (partial(layers.QKVParallelLinear, INPUTS, 4, 6, 6), [24, 24, 24]),
    "MergedQKVParallelLinearWith{}LoRA, one KV head": (partial(layers.QKVParallelLinear, INPUTS, 4, 6, 1), [24, 4, 4]),
    "RowParallelLinearWith{}LoRA": (partial(layers.RowParallelLinear, INPUTS, 24, input_is_parallel=False), [24]),
}


def loaded(layer, **tensors):
    for name, tensor in tensors.items():
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor)
    layers.process_weights_after_loading(layer)
    return layer


def with_adapters(base, widths, **settings):
    """The wrapped layer, and for each slot what it adds to the whole weight and bias. Slot 1 has no second slice."""
    config = LoRAConfig(max_lora_rank=6, bias_enabled=True, **settings)
    layer = from_layer(base, 4, config, ["part"] * len(widths))
    changes = {slot: (torch.zeros(sum(widths), INPUTS), torch.zeros(sum(widths))) for slot in (-1, 3)}
    for slot, rank in enumerate(RANKS):
        a, b = map(list, zip(*(whole_pair(INPUTS, rank, w, (slot, i)) for i, w in enumerate(widths)), strict=True))
        biases = [whole_numbers(width, seed=(slot, index)) for index, width in enumerate(widths)]
        kept = [(slot, index) != (1, 1) for index in range(len(widths))]
        weight = torch.cat([(each_a @ each_b).T * keep for each_a, each_b, keep in zip(a, b, kept, strict=True)])
        changes[slot] = weight, torch.cat([bias * keep for bias, keep in zip(biases, kept, strict=True)])
        a, b, biases = ([each if keep else None for each, keep in zip(x, kept, strict=True)] for x in (a, b, biases))
        layer.set_lora(slot, *((a, b, None, biases) if len(widths) > 1 else (a[0], b[0], None, biases[0])))
    use_slots(layer, SLOTS)
    return layer, changes


def assert_equals_merged(layer, changes, make, weight, bias, x):
    output, late_bias = layer(x)
    for slot, (added_weight, added_bias) in changes.items():
        expected, expected_late = loaded(make(), weight=weight + added_weight, bias=bias + added_bias)(x)
        assert output.shape == expected.shape
        rows = torch.tensor(SLOTS).view(x.shape[:-1]) == slot
        got = output if late_bias is None else output + late_bias
        assert torch.equal(got[rows], (expected if late_bias is None else expected + expected_late)[rows]), layer


def check_every_class(on_kernels):
    x = whole_numbers(2, 5, INPUTS)
    for name, (make, widths) in LAYERS.items():
        weight, bias = whole_numbers(sum(widths), INPUTS), whole_numbers(sum(widths))
        for sharded, skip in ((False, False), (True, False), (True, True), (False, True)):
            base = loaded(make(skip_bias_add=skip, ops=kernproof.ops if on_kernels else None), weight=weight, bias=bias)
            layer, changes = with_adapters(base, widths, fully_sharded_loras=sharded)
            assert type(layer) is getattr(lora, name.partition(",")[0].format("Sharded" * sharded))
            assert_equals_merged(layer, changes, partial(make, skip_bias_add=skip), weight, bias, x)


@pytest.mark.parametrize(("tp", "on_kernels"), [(1, False), (1, True), (2, True), (3, False)])
def test_each_class_equals_merged_weights(tp, on_kernels):
    run_on_ranks(check_every_class, on_kernels, tp=tp) if tp > 1 else check_every_class(on_kernels)


class Quantized(layers.QuantizationConfig):
    def __init__(self, method):
        self.method = method

    def get_quant_method(self, layer, prefix):
        return self.method


def check_quantized_bases():
    """Weights and inputs that each format holds exactly, so that merged float weights are an exact oracle."""
    for name, (make, widths) in LAYERS.items():
        outputs = sum(widths)
        weight, bias = whole_numbers(outputs, INPUTS, limit=7), whole_numbers(outputs)
        packed = ((weight.long() + 8).view(outputs, -1, 8) << torch.arange(0, 32, 4)).sum(2).int()
        for method, largest, tensors in (
            (layers.W8A8LinearMethod(), 127, {"weight": weight.to(torch.int8)}),
            (layers.Fp8LinearMethod(), 448, {"weight": weight.to(torch.float8_e4m3fn)}),
            (layers.W4A16LinearMethod(None), 1, {"weight_packed": packed}),
        ):
            x = whole_numbers(10, INPUTS).index_fill(1, torch.arange(0, INPUTS, 8), largest)  # every scale is 1
            for sharded in (False, True):
                base = make(quant_config=Quantized(method))
                loaded(base, **tensors, weight_scale=torch.full((outputs, 1), 2.0), bias=bias)
                layer, changes = with_adapters(base, widths, fully_sharded_loras=sharded)
                assert layer.weight is getattr(base, next(iter(tensors))), name
                assert layer.bias is base.bias
                assert_equals_merged(layer, changes, make, 2 * weight, bias, x)


@pytest.mark.parametrize("tp", [1, 2])
def test_each_class_on_quantized_base_layers(tp):
    run_on_ranks(check_quantized_bases, tp=tp) if tp > 1 else check_quantized_bases()


def two_query_heads_and_one_kv_head(sharded):
    base = loaded(layers.QKVParallelLinear(8, 4, 2, 1, bias=False, return_bias=False), weight=whole_numbers(16, 8))
    layer = from_layer(base, 1, LoRAConfig(max_lora_rank=4, fully_sharded_loras=sharded), ["q", "k", "v"])
    layer.set_lora(0, *zip(*(whole_pair(8, 2, width, seed) for seed, width in enumerate((8, 4, 4))), strict=True))
    use_slots(layer, [0, 0, 0])
    return layer(whole_numbers(3, 8))


@pytest.mark.parametrize("sharded", [False, True])
def test_two_ranks_with_one_kv_head_and_rank_two_in_slots_of_four_equal_one_rank(sharded):
    first, second = run_on_ranks(two_query_heads_and_one_kv_head, sharded, tp=2)

    whole = two_query_heads_and_one_kv_head(False)
    assert torch.equal(torch.cat([first[:, :4], second], 1), whole)
    assert torch.equal(first[:, 4:], whole[:, 8:])


def test_fully_sharded_layers_hold_a_share_of_both_matrices():
    config = LoRAConfig(max_lora_rank=8, fully_sharded_loras=True)
    with layers.as_rank(1, 2):
        qkv = from_layer(layers.QKVParallelLinear(12, 4, 4, 2), 3, config, ["q", "k", "v"])
        row = from_layer(layers.RowParallelLinear(12, 20), 3, config, [])
        with pytest.raises(ValueError, match="max_lora_rank is 3, which 2 rank"):
            from_layer(qkv.base_layer, 1, LoRAConfig(max_lora_rank=3, fully_sharded_loras=True), [])

    assert [each.shape for each in qkv.lora_a_stacked] == [(3, 1, 4, 12)] * 3
    assert [each.shape for each in qkv.lora_b_stacked] == [(3, 1, 8, 8), (3, 1, 4, 8), (3, 1, 4, 8)]
    assert (row.lora_a_stacked[0].shape, row.lora_b_stacked[0].shape) == ((3, 1, 8, 6), (3, 1, 10, 8))


@pytest.fixture
def layer():
    base = loaded(layers.ReplicatedLinear(6, 5, bias=False, return_bias=False), weight=whole_numbers(5, 6))
    layer = from_layer(base, 2, LoRAConfig(max_lora_rank=4), [])
    layer.set_lora(1, *whole_pair(6, 4, 5, "first"))
    use_slots(layer, [1, -1, 1])
    return layer


def test_a_slot_holds_the_transposes_padded_with_zeros(layer):
    a, b = whole_pair(6, 2, 5, "smaller")

    layer.set_lora(1, a, b)

    assert torch.equal(layer.lora_a_stacked[0][1, 0], torch.cat([a.T, torch.zeros(2, 6)]))
    assert torch.equal(layer.lora_b_stacked[0][1, 0], torch.cat([b.T, torch.zeros(5, 2)], 1))
    layer.reset_lora(1)
    assert not layer.lora_a_stacked[0].any()
    assert not layer.lora_b_stacked[0].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, *whole_pair(6, 5, 5, 0)), "rank 5, which is above the slots' max_lora_rank of 4"),
        ((1, *whole_pair(7, 2, 5, 0)), r"lora_a must be \[6, any\], got \[7, 2\]"),
        ((1, torch.ones(6, 2), torch.ones(3, 5)), r"lora_b must be \[2, 5\]"),
        ((1, torch.ones(6, 2), None), "lora_b must be a float tensor"),
        ((1, torch.ones(6, 2), torch.ones(2, 5) / 0), "not finite"),
        ((1, *whole_pair(6, 2, 5, 0), None, torch.ones(5)), "needs bias_enabled"),
        ((1, *whole_pair(6, 2, 5, 0), torch.ones(1, 6)), "takes no embeddings_tensor"),
        ((2, *whole_pair(6, 2, 5, 0)), "no slot 2"),
        ((-1, *whole_pair(6, 2, 5, 0)), "no slot -1"),
    ],
)
def test_weights_that_do_not_fit_leave_the_slot_as_it_was(layer, arguments, message):
    x = whole_numbers(3, 6)
    before = layer(x)

    with pytest.raises(ValueError, match=message):
        layer.set_lora(*arguments)

    assert torch.equal(layer(x), before)


def test_a_mapping_of_another_length_is_refused(layer):
    with pytest.raises(ValueError, match="the batch has 4 rows, but the LoRA index_mapping has 3"):
        layer(torch.ones(4, 6))


@pytest.mark.parametrize(("dtype", "lora_dtype"), [(torch.float32, "bfloat16"), (torch.bfloat16, torch.float32)])
def test_slots_of_another_dtype_do_not_round_the_base_output(dtype, lora_dtype):
    weight, x = torch.tensor([[1001.0], [2.0]], dtype=dtype), torch.ones(2, 1, dtype=dtype)
    base = loaded(layers.ReplicatedLinear(1, 2, False, params_dtype=dtype, return_bias=False), weight=weight)
    layer = from_layer(base, 1, LoRAConfig(lora_dtype=lora_dtype), [])
    layer.set_lora(0, torch.ones(1, 1), torch.tensor([[8.0, 3.0]]))
    use_slots(layer, [0, -1])

    assert torch.equal(layer(x), weight.T + torch.tensor([[8, 3], [0, 0]]))


def test_it_behaves_as_a_module(layer):
    x, visited = whole_numbers(3, 6), []

    torch.nn.Sequential(layer).apply(visited.append)

    assert visited[:2] == [layer.base_layer, layer]
    assert list(layer.state_dict()) == ["base_layer.weight"]
    assert layer.output_size == 5
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))
    assert torch.equal(copy.deepcopy(layer).bfloat16()(x.bfloat16())[1], layer(x)[1].bfloat16())
