"""Pipeline stages, placeholders and the small helpers."""

import copy
import math

import pytest
import torch
from torch import nn

from kernproof.conformance.layers.samples import TINY_LLAMA
from kernproof.reference import loaders
from kernproof.reference.layers import as_rank
from kernproof.reference.loaders import IntermediateTensors, ModelConfig, PPMissingLayer, StageMissingLayer


def named_layer(prefix):
    layer = nn.Linear(1, 1)
    layer.prefix = prefix
    return layer


@pytest.mark.parametrize("count", [1, 4, 12, 13])
@pytest.mark.parametrize("stages", [1, 2, 3, 5])
def test_each_layer_is_built_on_exactly_one_stage(count, stages):
    built, sizes = [], []
    for stage in range(stages):
        with as_rank(pp_rank=stage, pp_size=stages):
            start, end, layers = loaders.make_layers(count, named_layer, "layers")
        model = nn.ModuleDict({"layers": layers})
        absent = [index for index in range(count) if not start <= index < end]
        assert len(layers) == count
        assert loaders.get_pp_missing_layer_names(model) == [f"layers.{index}." for index in absent]
        assert [i for i in range(count + 1) if loaders.is_pp_missing_parameter(f"layers.{i}.a.b", model)] == absent
        built += [layer.prefix for layer in layers[start:end]]
        sizes.append(end - start)
    assert built == [f"layers.{index}" for index in range(count)]
    assert max(sizes) - 1 <= min(sizes) == sizes[-1]


def test_missing_layers_are_not_remembered():
    model = nn.ModuleDict({"a": PPMissingLayer()})
    assert loaders.get_pp_missing_layer_names(model) == ["a."]
    model["a"] = nn.Linear(1, 1)
    assert loaders.get_pp_missing_layer_names(model) == []
    assert not loaders.is_pp_missing_parameter("a.weight", model)
    assert loaders.is_pp_missing_parameter("weight", PPMissingLayer())


def test_placeholders():
    assert (PPMissingLayer(1, a=2)(3, 4), PPMissingLayer()(x=5, y=6)) == (3, 5)
    missing = copy.deepcopy(StageMissingLayer("vision", nn.Linear(2, 3)))
    assert (missing.out_features, list(missing.parameters()), missing.state_dict()) == (3, [], {})
    assert not hasattr(StageMissingLayer("vision"), "weight")
    with pytest.raises(RuntimeError, match="vision"):
        missing(torch.ones(2))


def test_intermediate_tensors():
    made = loaders.make_empty_intermediate_tensors_factory(["a", "b"], 4)(3, torch.float16, "cpu")
    made["b"] = made["b"] + 1
    assert (len(made), made["a"].dtype) == (2, torch.float16)
    assert made[:2] == IntermediateTensors({"a": torch.zeros(2, 4).half(), "b": torch.ones(2, 4).half()})
    assert made != IntermediateTensors({"a": made["a"], "b": made["a"]})


def test_collect_children():
    model = nn.ModuleDict({"before": nn.ReLU()})
    with loaders.collect_children(model) as direct, loaders.collect_children(model, targets=nn.Linear) as linears:
        model["a"] = nn.Sequential(nn.ReLU(), nn.Linear(1, 1))
        model["b"] = nn.Linear(1, 1)
    model["after"] = nn.Linear(1, 1)
    assert (direct, linears) == (["a", "b"], ["a.1", "b"])


def test_no_init_weights():
    def placeholder(child):
        return StageMissingLayer("vision", child)

    model = nn.ModuleDict()
    with loaders.no_init_weights(model, placeholder):
        model["huge"] = nn.Sequential(nn.Linear(2**20, 2**20))
    with loaders.no_init_weights(model, placeholder, targets=nn.Conv1d):
        model["mixed"] = nn.Sequential(nn.Linear(1, 1), nn.Conv1d(1, 1, 1))
    with loaders.no_init_weights(model, nn.Sequential, targets=nn.Conv1d):
        model["wrapped"] = nn.Conv1d(1, 1, 1)
    with pytest.raises(KeyError), loaders.no_init_weights(model, placeholder):
        raise KeyError
    model["after"] = nn.Linear(1, 1)
    assert model["huge"].module[0].weight.is_meta
    assert model["mixed"][1].weight.is_meta
    real = [name for name, each in model.named_parameters() if not each.is_meta]
    assert real == ["mixed.0.weight", "mixed.0.bias", "after.weight", "after.bias"]


@pytest.fixture
def offload_budget():
    loaders.set_cpu_offload_max_bytes(1100)
    yield
    loaders.set_cpu_offload_max_bytes(0)


def test_a_module_on_the_cpu_is_not_offloaded(offload_budget):
    layer = nn.Linear(16, 16)
    address = layer.weight.data_ptr()
    assert loaders.maybe_offload_to_cpu(layer).weight.data_ptr() == address
    assert not layer._forward_pre_hooks
    with pytest.raises(ValueError, match="negative"):
        loaders.set_cpu_offload_max_bytes(-1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU to offload from")
def test_offloading_stays_within_the_budget_and_keeps_the_result(offload_budget):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).cuda()
    x = torch.ones(2, 16, device="cuda")
    expected = model(x)
    for layer in model:
        loaders.maybe_offload_to_cpu(layer)
    with pytest.raises(RuntimeError):
        model(x[:, :3])
    assert torch.equal(model(x), expected)
    assert [each.is_cpu for each in model.parameters()] == [True, True, False, False]


def test_an_inner_model_gets_its_own_config_and_prefix():
    outer = ModelConfig({"architectures": ["Outer"]}, torch.float16)
    inner = loaders.init_vllm_registered_model(
        outer, prefix="text", hf_config=TINY_LLAMA, architectures=["Unknown", "LlamaForCausalLM"]
    )
    layer = inner.model.layers[1].mlp.down_proj
    assert (layer.prefix, layer.weight.dtype) == ("text.model.layers.1.mlp.down_proj", torch.float16)
    assert outer.hf_config == {"architectures": ["Outer"]}
    loaders.register_model("Registered", lambda vllm_config, prefix: named_layer(prefix))
    assert loaders.init_vllm_registered_model(outer, prefix="x", architectures=["Registered"]).prefix == "x"


def test_the_draft_never_gets_the_targets_quantization():
    target, own = object(), object()
    drafts = [None, ModelConfig({}), ModelConfig({}, quant_config=own)]
    found = [loaders.get_draft_quant_config(ModelConfig({}, quant_config=target, draft=draft)) for draft in drafts]
    assert found == [None, None, own]


def test_names():
    assert (loaders.maybe_prefix("", "a"), loaders.maybe_prefix("a", "b")) == ("a", "a.b")
    assert loaders.extract_layer_index("encoder.layers.11.fc2") == 11
    assert loaders.extract_layer_index("layers.3.self_attn.1", num_attn_module=2) == 7
    for name, count in (("layers", 1), ("layers.3.attn.1", 1), ("layers.3.mlp.1", 2), ("layers.1_0", 1)):
        with pytest.raises(ValueError, match=name):
            loaders.extract_layer_index(name, count)
    assert [loaders.get_layer_index(index, 24) for index in (-1, -2, -25, 0, 24)] == [24, 23, 0, 0, 24]
    with pytest.raises(ValueError, match="no hidden state 25"):
        loaders.get_layer_index(25, 24)
    draft = nn.Module()
    loaders.process_eagle_weight(draft, "model.embed_tokens.weight")
    assert (draft.has_own_embed_tokens, hasattr(draft, "has_own_lm_head")) == (True, False)
    loaders.process_eagle_weight(draft, "lm_head.weight")
    assert draft.has_own_lm_head


def test_tensor_helpers():
    x = torch.tensor([[3, 9, 1], [4, 0, 5]])
    assert loaders.isin_list(x, [9, 4]).tolist() == [[False, True, False], [True, False, False]]
    assert not loaders.isin_list(x, []).any()
    assert loaders.split_list_into_ranges(x[0], 2) == [[1], [3], [], [], [9]]
    assert loaders.split_list_into_ranges([], 2) == []
    with pytest.raises(ValueError, match="negative"):
        loaders.split_list_into_ranges([5, -1], 2)
    for k in (1, 2):
        torch.testing.assert_close(tuple(loaders.fast_topk(x, k, 1)), tuple(x.topk(k, 1)))
    large = torch.tensor([65504.0, -math.inf, math.nan]).half()
    assert loaders.cast_overflow_tensors(large[:1]).item() == 65504
    clamped = torch.tensor([64504, -64504, math.nan]).half()
    torch.testing.assert_close(loaders.cast_overflow_tensors(large), clamped, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 2), (1, 2), (5,), (6, 2), (7, 2, 3)])
def test_sequence_chunks_give_the_padded_whole(shape):
    x, chunks = torch.arange(1.0, math.prod(shape) + 1).reshape(shape), []
    for rank in range(3):
        with as_rank(rank, 3):
            chunks.append(loaders.sequence_parallel_chunk(x))
    assert {len(chunk) for chunk in chunks} == {math.ceil(len(x) / 3)}
    assert torch.equal(torch.cat(chunks)[: len(x)], x)
    assert not torch.cat(chunks)[len(x) :].any()


def test_flatten_bn():
    x = torch.arange(12).reshape(2, 3, 2)
    assert torch.equal(loaders.flatten_bn(x), x.reshape(6, 2))
    assert torch.equal(loaders.flatten_bn(list(x), concat=True), x.reshape(6, 2))
    assert torch.equal(torch.stack(loaders.flatten_bn(list(x))), x.reshape(6, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(8,), (2, 4), (2, 2, 2)])
def test_nested_embeddings_overwrite_the_masked_rows_in_order(shape, dtype):
    rows = torch.arange(1.0, 11).reshape(5, 2)
    mask = torch.tensor([1, 0, 1, 1, 0, 1, 0, 1]).bool().reshape(shape)
    text = torch.zeros(2, *shape[::-1], dtype=dtype).permute(*range(len(shape), -1, -1))
    nested = [rows[0], (rows[1:1], [rows[1:].reshape(2, 2, 2)])]
    assert loaders.merge_multimodal_embeddings(text, nested, mask) is text
    assert torch.equal(text[mask], rows.to(dtype))
    assert not text[~mask].any()


@pytest.mark.parametrize(("count", "placeholders"), [(0, 2), (1, 3), (3, 2), (1, 0)])
def test_any_count_mismatch_gives_both_counts(count, placeholders):
    text = torch.zeros(4, 2)
    with pytest.raises(ValueError, match=f"got {count} multimodal embeddings for {placeholders} placeholders"):
        loaders.merge_multimodal_embeddings(text, [torch.ones(count, 2)][:count], torch.arange(4) < placeholders)
    assert not text.any()
