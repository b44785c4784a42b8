"""The parallel linears against one whole matrix product, on real ranks."""

import copy

import pytest
import torch
from torch.nn.functional import linear

from kernproof.conformance.layers.samples import whole_numbers
from kernproof.conformance.ranks import run_on_ranks
from kernproof.reference.layers import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    as_rank,
    get_dp_group,
    get_pp_group,
    get_tp_group,
    initialize_model_parallel,
)


def filled(layer, weight, bias):
    layer.weight.weight_loader(layer.weight, weight)
    layer.bias.weight_loader(layer.bias, bias)
    return layer


def check_linears():
    weight, bias, x = whole_numbers(24, 12), whole_numbers(24), whole_numbers(2, 5, 12)
    expected = linear(x, weight, bias)
    for skip in (False, True):
        for layer in (
            ReplicatedLinear(12, 24, skip_bias_add=skip),
            ColumnParallelLinear(12, 24, gather_output=True, skip_bias_add=skip),
            MergedColumnParallelLinear(12, [6, 18], gather_output=True, skip_bias_add=skip),
            RowParallelLinear(12, 24, input_is_parallel=False, skip_bias_add=skip),
            ColumnParallelLinear(12, 24, skip_bias_add=skip, disable_tp=True),
        ):
            output, late_bias = filled(layer, weight, bias)(x)
            assert (late_bias is not None) == skip
            assert torch.equal(output + late_bias if skip else output, expected), layer
            assert layer(x[:, :0])[0].shape == (2, 0, 24)

    column = filled(ColumnParallelLinear(12, 24, return_bias=False), weight, bias)
    row = filled(RowParallelLinear(24, 12, return_bias=False), weight.T, bias[:12])
    assert torch.equal(row(column(x)), linear(expected, weight.T, bias[:12]))
    row.reduce_results = False
    assert torch.equal(get_tp_group().all_reduce(row(column(x))), linear(expected, weight.T, bias[:12]))


@pytest.mark.parametrize("tp", [1, 2, 3])
def test_ranks_together_give_the_whole_product(tp):
    run_on_ranks(check_linears, tp=tp)


def groups():
    rank = torch.tensor([torch.distributed.get_rank()])
    return [group.all_gather(rank).tolist() for group in (get_tp_group(), get_pp_group(), get_dp_group())]


def test_tensor_parallel_ranks_are_neighbours():
    assert run_on_ranks(groups, tp=2, pp=2)[2] == [[2, 3], [0, 2], [2]]
    assert run_on_ranks(groups, tp=2, dp=2)[1] == [[0, 1], [1], [1, 3]]


def test_more_ranks_than_processes_are_refused():
    with pytest.raises(ValueError, match="init_process_group"):
        initialize_model_parallel(2)


@pytest.mark.parametrize(("heads", "kv_heads", "tp"), [(2, 1, 2), (9, 3, 3), (8, 2, 4), (8, 4, 2), (4, 1, 4)])
@pytest.mark.parametrize("fused", [False, True])
def test_each_query_head_finds_its_kv_head_on_its_rank(heads, kv_heads, tp, fused):
    parts = {"q": whole_numbers(heads, 4, 6), "k": whole_numbers(kv_heads, 4, 6), "v": whole_numbers(kv_heads, 2, 6)}
    for rank in range(tp):
        with as_rank(rank, tp):
            layer = QKVParallelLinear(6, 4, heads, kv_heads, bias=False, v_head_size=2)
        if fused:
            layer.weight_loader(layer.weight, torch.cat([part.flatten(0, 1) for part in parts.values()]))
        else:
            for shard_id, part in parts.items():
                layer.weight_loader(layer.weight, part.flatten(0, 1), shard_id)
        q, k, v = layer.weight.split(layer.output_partition_sizes)
        for local in range(layer.num_heads):
            head = rank * heads // tp + local
            kv_head, local_kv_head = head * kv_heads // heads, local * layer.num_kv_heads // layer.num_heads
            assert torch.equal(q.view(-1, 4, 6)[local], parts["q"][head])
            assert torch.equal(k.view(-1, 4, 6)[local_kv_head], parts["k"][kv_head])
            assert torch.equal(v.view(-1, 2, 6)[local_kv_head], parts["v"][kv_head])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ColumnParallelLinear(4, 5, prefix="up"), "up: output_size is 5, which 2 rank"),
        (lambda: MergedColumnParallelLinear(4, [3, 5]), r"output_sizes\[0\] is 3"),
        (lambda: RowParallelLinear(5, 4), "input_size is 5"),
        (lambda: QKVParallelLinear(4, 2, 9, 3), "query heads is 9"),
        (lambda: QKVParallelLinear(4, 2, 6, 3), "KV heads is 3"),
        (lambda: QKVParallelLinear(4, 2, 6, 4), "cannot share 4 KV heads"),
    ],
)
def test_sizes_that_ranks_cannot_share_are_refused(build, message):
    with as_rank(0, 2), pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("weight", "shard_id", "message"),
    [
        (torch.ones(6, 4), 0, r"expected shape \[4, 4\], got \[6, 4\]"),
        (torch.ones(4, 1), 0, "expected shape"),
        (torch.ones(4, 4), None, r"expected shape \[8, 4\]"),
        (torch.ones(4, 4), "q", r"has the shards \[0, 1\], not 'q'"),
        (torch.ones(4, 4, dtype=torch.int8), 0, "quantized"),
        (torch.ones(4, 4).to(torch.float8_e4m3fn), 0, "quantized"),
    ],
)
def test_a_wrong_tensor_is_refused_before_any_write(weight, shard_id, message):
    with as_rank(0, 2):
        layer = MergedColumnParallelLinear(4, [4, 4])
    layer.weight.fill_(9)
    with pytest.raises(ValueError, match=message):
        layer.weight_loader(layer.weight, weight, shard_id)
    assert (layer.weight == 9).all()


def test_a_pretended_rank_cannot_run_a_collective():
    with as_rank(1, 2):
        layer = RowParallelLinear(4, 4)
    with pytest.raises(RuntimeError, match="no other processes"):
        layer(torch.ones(1, 2))


def test_a_copy_loads_into_itself():
    layer = filled(MergedColumnParallelLinear(4, [2, 2]), torch.ones(4, 4), torch.ones(4))
    twin = copy.deepcopy(layer)
    twin.weight.weight_loader(twin.weight, torch.zeros(2, 4), 1)
    assert twin.weight.weight_loader.__self__ is twin
    assert (twin.ops, twin.weight.sum(), layer.weight.sum()) == (layer.ops, 8, 16)
