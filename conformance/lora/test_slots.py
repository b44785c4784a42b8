"""Adapters come, go and move between slots, and no request ever sees another's or the remains of one."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from torch import nn

import kernproof
from kernproof.conformance.layers.samples import whole_numbers
from kernproof.conformance.lora.samples import whole_pair
from kernproof.reference import layers
from kernproof.reference.lora import (
    BaseLayerWithLoRA,
    LoRAConfig,
    LoRALayerWeights,
    LoRAMapping,
    LoRAModel,
    LoRAModelManager,
    PunicaWrapper,
)

SLOTS, MAX_RANK, WIDTH = 2, 4, 6
MODULES = ("embed_tokens", "gate_proj", "up_proj", "down_proj", "lm_head")
IDS = st.integers(1, 4)


class Model(nn.Module):
    """Every layer works on the tokens by itself, so results are exact and any layer's slip shows."""

    packed_modules_mapping = {"gate_up_proj": ["gate_proj", "up_proj"]}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        options = {"bias": False, "ops": kernproof.ops}
        self.embed_tokens = layers.VocabParallelEmbedding(WIDTH, WIDTH, ops=kernproof.ops)
        self.gate_up_proj = layers.MergedColumnParallelLinear(WIDTH, [WIDTH, WIDTH], **options)
        self.down_proj = layers.RowParallelLinear(WIDTH, WIDTH, **options)
        self.lm_head = layers.ParallelLMHead(WIDTH, WIDTH, **options)
        self.logits_processor = layers.LogitsProcessor(WIDTH)
        for parameter in self.parameters():
            parameter.fill_(1)

    def forward(self, tokens):
        x = torch.eye(WIDTH)[tokens]
        outputs = [self.embed_tokens(tokens), self.gate_up_proj(x)[0], self.down_proj(x)[0]]
        return torch.cat([*outputs, self.logits_processor(self.lm_head, x)], 1)


def adapter(adapter_id, rank=2, modules=MODULES, seed=0):
    def weights(name):
        bias = whole_numbers(WIDTH, seed=(name, seed)) if seed % 2 and "proj" in name else None
        return LoRALayerWeights(*whole_pair(WIDTH, rank, WIDTH, (adapter_id, name, seed)), bias)

    return LoRAModel(adapter_id, {name: weights(name) for name in modules})


def expected_row(lora, token):
    parts = torch.ones(len(MODULES), WIDTH)
    for name, weights in lora.loras.items() if lora else ():
        parts[MODULES.index(name)] += weights.lora_a[token] @ weights.lora_b
        parts[MODULES.index(name)] += 0 if weights.bias is None else weights.bias
    return parts.flatten()


def new_manager():
    return LoRAModelManager(Model(), LoRAConfig(max_loras=SLOTS, max_lora_rank=MAX_RANK, bias_enabled=True))


class Slots(RuleBasedStateMachine):
    """Beside the manager runs the plainest model of it: a dict of adapters, and a list in the order of their use."""

    def __init__(self):
        super().__init__()
        self.manager, self.adapters, self.active, self.pinned = new_manager(), {}, [], set()
        self.batch, self.is_stale = [0], False
        for adapter_id in (1, 2, 3):
            self.load(adapter_id, MAX_RANK + 1 - adapter_id, MODULES[adapter_id - 1 :], adapter_id)
        self.remap([1, 0, 2])

    @rule(adapter_id=IDS, rank=st.integers(1, 5), modules=st.sets(st.sampled_from(MODULES), min_size=1), seed=IDS)
    def load(self, adapter_id, rank, modules, seed):
        new = adapter(adapter_id, rank, modules, seed)
        if adapter_id in self.adapters or rank > MAX_RANK:
            with pytest.raises(ValueError, match=r"another adapter has the id|above the slots'"):
                self.manager.add_adapter(new)
        else:
            assert self.manager.add_adapter(new)
            self.adapters[adapter_id] = new

    def leaves(self, adapter_id):
        if adapter_id in self.active:
            self.active.remove(adapter_id)
            self.pinned.discard(adapter_id)
            self.is_stale |= adapter_id in self.batch

    def uses(self, wanted, call):
        if not set(wanted) <= set(self.adapters) or len(self.pinned.union(wanted)) > SLOTS:
            with pytest.raises(ValueError, match=r"there is no adapter|but max_loras is 2"):
                call()
            return False
        call()
        self.active = [each for each in self.active if each not in wanted] + list(dict.fromkeys(wanted))
        while len(self.active) > SLOTS:
            self.leaves(next(each for each in self.active if each not in self.pinned))
        return True

    @rule(batch=st.lists(st.integers(0, 4), min_size=1, max_size=4))
    def remap(self, batch):
        if self.uses(list(filter(None, batch)), lambda: self.manager.set_adapter_mapping(LoRAMapping(batch, batch))):
            self.batch, self.is_stale = batch, False

    @rule(order=st.permutations(range(SLOTS)))
    def same_requests_after_their_adapters_left_and_returned(self, order):
        holders = self.manager.lora_index_to_id
        for adapter_id in filter(None, holders):
            self.reset(adapter_id, forget=False)
        for adapter_id in filter(None, (holders[slot] for slot in order)):
            self.activate(adapter_id, pin=False)
        self.remap(self.batch)

    @rule(adapter_id=IDS, pin=st.booleans())
    def activate(self, adapter_id, pin):
        call = self.manager.pin_adapter if pin else self.manager.activate_adapter
        if self.uses([adapter_id], lambda: call(adapter_id)) and pin:
            self.pinned.add(adapter_id)

    @rule(adapter_id=IDS, forget=st.booleans())
    def reset(self, adapter_id, forget):
        if forget:
            assert self.manager.remove_adapter(adapter_id) == (self.adapters.pop(adapter_id, None) is not None)
        else:
            assert self.manager.deactivate_adapter(adapter_id) == (adapter_id in self.active)
        self.leaves(adapter_id)

    @invariant()
    def the_least_recently_used_have_left(self):
        assert sorted(filter(None, self.manager.lora_index_to_id)) == sorted(self.active)
        assert self.manager.list_adapters() == self.adapters

    @invariant()
    def each_request_sees_its_own_adapter(self):
        tokens = torch.arange(len(self.batch))
        if self.is_stale:
            with pytest.raises(RuntimeError, match="has left its slot"):
                self.manager.model(tokens)
        else:
            expected = [expected_row(self.adapters.get(each), token) for token, each in enumerate(self.batch)]
            assert torch.equal(self.manager.model(tokens), torch.stack(expected))


def run_the_machine(**options):
    chosen = settings(
        max_examples=40, stateful_step_count=25, deadline=None, derandomize=True, database=None, **options
    )
    run_state_machine_as_test(Slots, settings=chosen)


def test_no_request_sees_another_adapter():
    run_the_machine()


def keeps_the_slots_of_the_same_requests(self, mapping, holders, update=PunicaWrapper.update_metadata):
    if mapping != getattr(self, "last", None):
        update(self, mapping, holders)
    self.last, self._refusal = mapping, None


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (BaseLayerWithLoRA, "reset_lora", lambda self, index: None),
        (PunicaWrapper, "update_metadata", keeps_the_slots_of_the_same_requests),
        (PunicaWrapper, "invalidate", lambda self, reason: None),
    ],
)
def test_the_machine_finds_planted_faults(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)

    with pytest.raises((AssertionError, pytest.fail.Exception)):
        run_the_machine(phases=["generate"], report_multiple_bugs=False)


def test_adapters_that_return_in_swapped_slots_give_the_same_output():
    manager, mapping, tokens = new_manager(), LoRAMapping([1, 2, 0], [1, 2, 0]), torch.arange(3)
    manager.add_adapter(adapter(1))
    manager.add_adapter(adapter(2))
    manager.set_adapter_mapping(mapping)
    before = manager.model(tokens)

    for step in (manager.deactivate_adapter, manager.activate_adapter):
        step(2)
        step(1)
    manager.set_adapter_mapping(mapping)

    assert manager.lora_index_to_id == [2, 1]
    assert torch.equal(manager.model(tokens), before)


def test_a_layer_is_wrapped_under_all_its_names_unless_it_runs_on_cached_rows():
    model = Model()
    model.alias, model.kv_b_proj = model.down_proj, layers.ColumnParallelLinear(WIDTH, WIDTH)
    model.attn = layers.MLAAttention(1, 1.0, 2, 2, 4, None, WIDTH, model.kv_b_proj)

    manager = LoRAModelManager(model, LoRAConfig())

    assert model.alias is model.down_proj is manager.modules["down_proj"]
    with pytest.raises(ValueError, match="the model has no kv_b_proj that takes an adapter"):
        manager.add_adapter(adapter(1, modules=["kv_b_proj"]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LoRAMapping([1, -1]), "has the id -1"),
        (lambda: LoRAMapping([1.5]), "whole numbers"),
        (lambda: LoRAMapping.for_requests([1, 2], [3]), "one count of tokens each"),
        (lambda: PunicaWrapper().update_metadata(LoRAMapping([3]), [1, None]), "adapter 3 is in no slot"),
        (lambda: adapter(0), "id must be a whole number of at least 1"),
        (lambda: LoRAConfig(max_loras=0), "max_loras must be"),
        (lambda: LoRAConfig(lora_dtype=torch.int8), "lora_dtype must be one of"),
        (lambda: LoRAModelManager(new_manager().model, LoRAConfig()), "already has adapter slots"),
        (lambda: LoRAModelManager(nn.Linear(2, 2), LoRAConfig()), "no layer inside this Linear"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
