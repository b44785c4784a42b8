"""`AutoWeightsLoader` and `WeightsMapper`, where the generated trees do not reach."""

import weakref
from itertools import permutations

import pytest
import torch
from torch import nn

from kernproof.conformance.loaders.properties import STACKED
from kernproof.reference.layers import MergedColumnParallelLinear, QKVParallelLinear
from kernproof.reference.loaders import (
    AutoWeightsLoader,
    PPMissingLayer,
    StageMissingLayer,
    WeightsMapper,
    unloaded_parameters,
)

ONE, TWO = torch.ones(1, 1), torch.full((1, 1), 2.0)
STACKING = WeightsMapper(orig_to_new_stacked=STACKED)


def model_of(*names):
    return nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in names})


def test_stacking_does_not_match_inside_the_new_name():
    [(name, tensor)] = STACKING.apply([("a.q_proj.weight", ONE)])
    assert (name, tensor.shard_id) == ("a.qkv_proj.weight", "q")
    assert not hasattr(ONE, "shard_id")
    fused = ["a.qkv_proj.weight", "gate_up_proj.weight"]
    assert STACKING.apply_list([*fused, "up_proj", "v_proj.bias"]) == [*fused, "gate_up_proj", "qkv_proj.bias"]


def test_mappers_combine_and_map_dicts():
    left, right = WeightsMapper({"a": "b", "c": "d"}), WeightsMapper({"a": "x"}, {"z": None})
    assert (left | right).apply_dict({"ac": 1, "z": 2}) == {"xd": 1}
    assert left == WeightsMapper({"a": "b", "c": "d"})
    assert left.apply_dict({"a": 1, "b": 1}) == {"b": 1}
    with pytest.raises(ValueError, match="b is mapped to b"):
        left.apply_dict({"a": 1, "b": 2})


def test_skipped_ignored_and_absent_names_leave_the_lists_alone():
    model = model_of("a", "b", "cc", "d")
    model.update({"far": PPMissingLayer(), "tower": StageMissingLayer("vision", nn.Linear(1, 1))})
    lists = {"skip_prefixes": ["b."], "skip_substrs": ["c.w"], "ignore_unexpected_prefixes": ["d.", "x"]}
    lists["ignore_unexpected_suffixes"] = [".scale"]
    before = repr(lists)
    names = ["a.weight", "b.weight", "cc.weight", "d.weight", "d.other", "x.y.z", "a.scale", "a.weight.scale"]
    names += ["a.rotary_emb.inv_freq", "rotary_emb.cos_cached", "far.deep.weight", "tower.weight"]
    loaded = AutoWeightsLoader(model, **lists).load_weights((name, TWO) for name in names)
    assert loaded == {"a.weight", "d.weight"}
    assert unloaded_parameters(model, loaded) == ["b.weight", "cc.weight"]
    assert repr(lists) == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.wieght", r"no parameter named a\.wieght\. Did you mean a\.weight\? a has: a\.weight$"),
        ("c.weight", r"It has: a\.weight, b\.weight$"),
        ("a.bias", r"no parameter named a\.bias"),
        ("a.weight.x", r"no parameter named a\.weight\.x"),
        ("a", "no parameter named a"),
        ("", "no parameter named"),
    ],
)
def test_an_unknown_name_lists_what_exists(name, message):
    with pytest.raises(ValueError, match=message):
        AutoWeightsLoader(model_of("a", "b")).load_weights([(name, ONE)])


def test_a_place_given_twice_under_different_names_is_an_error():
    with pytest.raises(ValueError, match=r"a\.weight is given twice"):
        AutoWeightsLoader(model_of("a")).load_weights(
            [("a.weight", ONE), ("b.weight", TWO)], mapper=WeightsMapper({"b": "a"})
        )
    model = nn.ModuleDict({"qkv_proj": QKVParallelLinear(1, 1, 1, bias=False)})
    for weights in permutations([("qkv_proj.weight", torch.ones(3, 1)), ("k_proj.weight", TWO)]):
        with pytest.raises(ValueError, match="given twice"):
            AutoWeightsLoader(model).load_weights(weights, mapper=STACKING)


def test_a_missing_shard_is_reported_through_a_child_that_loads_itself():
    class Block(nn.ModuleDict):
        def load_weights(self, weights):
            return AutoWeightsLoader(self).load_weights(weights, mapper=STACKING)

    model = model_of("a")
    model["block"] = Block({"qkv_proj": QKVParallelLinear(1, 1, 1, bias=False)})
    names = ["block.v_proj.weight", "a.weight", "block.q_proj.weight"]
    loaded = AutoWeightsLoader(model).load_weights((name, ONE) for name in names)
    assert unloaded_parameters(model, loaded) == ["block.qkv_proj.weight['k']"]


def test_a_child_that_drops_weights_is_an_error():
    model = model_of("a")
    model["a"].load_weights = lambda weights: set()
    with pytest.raises(ValueError, match=r"a\.load_weights returned without reading weight"):
        AutoWeightsLoader(model).load_weights([("a.weight", ONE)])


def test_one_tensor_is_alive_at_a_time():
    model = model_of("a", "b")
    model["gate_up_proj"] = MergedColumnParallelLinear(1, [1, 1], bias=False)
    earlier = []

    def new_tensor():
        assert all(each() is None for each in earlier)
        tensor = torch.ones(1, 1)
        earlier.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    stream = ((f"{name}.weight", new_tensor()) for name in ("a", "up_proj", "gate_proj", "b"))
    assert len(AutoWeightsLoader(model).load_weights(stream, mapper=STACKING)) == 3


def tied():
    model = model_of("embed", "head")
    model["head"].weight = model["embed"].weight
    return model


@pytest.mark.parametrize("names", [["embed"], ["head"], ["embed", "head"], ["head", "embed"]])
def test_tied_weights_load_from_either_name_or_from_two_equal_tensors(names, recwarn):
    model = tied()
    loaded = AutoWeightsLoader(model).load_weights((f"{name}.weight", TWO) for name in names)
    assert model["head"].weight is model["embed"].weight
    assert (model["head"].weight.item(), unloaded_parameters(model, loaded), len(recwarn)) == (2, [], 0)


@pytest.mark.parametrize("weights", list(permutations([("embed.weight", ONE), ("head.weight", TWO)])))
def test_a_head_of_its_own_is_used_with_a_warning(weights):
    model = tied()
    with pytest.warns(UserWarning, match=r"head\.weight is tied to embed\.weight"):
        AutoWeightsLoader(model).load_weights(weights)
    assert (model["embed"].weight.item(), model["head"].weight.item()) == (1, 2)


def test_a_failed_load_leaves_the_tie():
    model = tied()
    with pytest.raises(ValueError, match=r"cannot load head\.weight: expected shape \[1, 1\], got \[2\]"):
        AutoWeightsLoader(model).load_weights([("head.weight", torch.ones(2))])
    assert model["head"].weight is model["embed"].weight


def test_one_module_under_two_names_needs_equal_tensors():
    model = model_of("a")
    model["b"] = model["a"]
    assert len(AutoWeightsLoader(model).load_weights([("a.weight", ONE), ("b.weight", ONE)])) == 2
    with pytest.raises(ValueError, match="different values"):
        AutoWeightsLoader(model).load_weights([("a.weight", ONE), ("b.weight", TWO)])
