"""Our loader has the properties, and each property catches the loaders that lack it."""

from itertools import groupby

import pytest
import torch
from hypothesis import Phase, settings

from kernproof.conformance.loaders import properties
from kernproof.conformance.loaders.properties import LOADER_PROPERTIES, STACKED, check_loader, check_renaming
from kernproof.reference.layers import get_tensor_model_parallel_rank
from kernproof.reference.loaders import AutoWeightsLoader, WeightsMapper

MAPPER = WeightsMapper(orig_to_new_stacked=STACKED)


def ours(module, weights):
    return AutoWeightsLoader(module).load_weights(weights, mapper=MAPPER)


def rename(substr, prefix, suffix, names):
    return WeightsMapper(substr, prefix, suffix).apply_list(names)


@pytest.mark.parametrize("holds", LOADER_PROPERTIES)
def test_our_loader(holds):
    check_loader(ours, [holds])


def test_our_mapper():
    check_renaming(rename)


def needs_children_together(module, weights):
    runs = {first: list(run) for first, run in groupby(weights, lambda pair: pair[0].split(".")[0])}
    return ours(module, [pair for run in runs.values() for pair in run])


def reads_the_stream_twice(module, weights):
    assert sum(1 for _ in weights)
    return ours(module, weights)


def stacks_by_substring(module, weights):
    inside = {"v_proj_2": "qkv_proj_2", "setup_proj": "setgate_up_proj"}
    return ours(module, WeightsMapper(inside).apply(weights))


def writes_twice(module, weights):
    weights = list(weights)
    ours(module, weights)
    return ours(module, weights)


def zeroes_what_is_missing(module, weights):
    for tensor in module.state_dict().values():
        tensor.zero_()
    return ours(module, weights)


def rotates_rows_on_later_ranks(module, weights):
    rank = get_tensor_model_parallel_rank()
    return ours(module, ((name, each.roll(rank, 0) if each.dim() == 2 else each) for name, each in weights))


def broadcasts(module, weights):
    return ours(module, ((name, each.expand(12, 12) if each.dim() == 2 else each) for name, each in weights))


def ignores_unknown_names(module, weights):
    return AutoWeightsLoader(module, ignore_unexpected_prefixes=[""]).load_weights(weights, mapper=MAPPER)


WRONG_LOADERS = {
    "needs children together": (needs_children_together, properties.order_does_not_matter),
    "reads the stream twice": (reads_the_stream_twice, properties.order_does_not_matter),
    "stacks by substring": (stacks_by_substring, properties.order_does_not_matter),
    "writes twice": (writes_twice, properties.written_once_or_reported),
    "zeroes what is missing": (zeroes_what_is_missing, properties.written_once_or_reported),
    "hides a missing shard": (lambda *given: set(ours(*given)), properties.written_once_or_reported),
    "claims everything": (lambda m, w: ours(m, w) | set(m.state_dict()), properties.written_once_or_reported),
    "takes the wrong rows": (rotates_rows_on_later_ranks, properties.shards_give_the_original),
    "keeps the last of two": (lambda m, w: ours(m, dict(w).items()), properties.bad_tensors_are_refused),
    "broadcasts": (broadcasts, properties.bad_tensors_are_refused),
    "ignores unknown names": (ignores_unknown_names, properties.bad_tensors_are_refused),
}
WRONG_MAPPERS = {
    "prefix anywhere": lambda substr, prefix, suffix, names: rename(substr | prefix, {}, suffix, names),
    "suffix first": lambda substr, prefix, suffix, names: rename(substr, prefix, {}, rename({}, {}, suffix, names)),
    "replaces twice": lambda substr, prefix, suffix, names: rename(
        substr, prefix, suffix, rename(substr, {}, {}, names)
    ),
    "empty drops": lambda substr, *others: rename({old: new or None for old, new in substr.items()}, *others),
}


@pytest.fixture
def no_shrinking(monkeypatch):
    monkeypatch.setattr(properties, "_SEEDED", settings(properties._SEEDED, phases=[Phase.generate]))


@pytest.mark.parametrize("name", WRONG_LOADERS)
def test_a_wrong_loader_is_caught(name, no_shrinking):
    load, holds = WRONG_LOADERS[name]
    with pytest.raises(AssertionError), torch.no_grad():
        check_loader(load, [holds])


@pytest.mark.parametrize("name", WRONG_MAPPERS)
def test_a_wrong_mapper_is_caught(name, no_shrinking):
    with pytest.raises(AssertionError):
        check_renaming(WRONG_MAPPERS[name])
