"""What any loader must do, over generated module trees and checkpoints. Run them on your own:

    check_loader(lambda module, weights: MyLoader(module).load_weights(weights))
    check_renaming(lambda substr, prefix, suffix, names: MyMapper(substr, prefix, suffix).apply_list(names))

A failure is an AssertionError, with the smallest tree or rule that shows it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from kernproof.conformance.loaders.trees import STACKED, UNWRITTEN, Entry, Tree, build, checkpoint, held, trees
from kernproof.reference.layers import as_rank
from kernproof.reference.loaders import unloaded_parameters

__all__ = ["LOADER_PROPERTIES", "STACKED", "check_loader", "check_renaming"]

Load = Callable[[nn.Module, Iterator[tuple[str, torch.Tensor]]], set[str]]
Rules = dict[str, str | None]
Rename = Callable[[Rules, Rules, Rules, list[str]], Iterable[str]]
_SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def _load(load: Load, module: nn.Module, entries: Sequence[Entry]) -> set[str]:
    """The stream can be read once, as a file's can."""
    return load(module, ((entry.name, entry.tensor.clone()) for entry in entries))


def _must_load(load: Load, module: nn.Module, entries: Sequence[Entry]) -> set[str]:
    try:
        return _load(load, module, entries)
    except Exception as error:
        raise AssertionError(f"a valid checkpoint was refused: {error!r}") from error


def _holds(module: nn.Module, entry: Entry) -> bool:
    return torch.equal(held(module, entry).flatten(), entry.tensor.flatten())


def order_does_not_matter(load: Load, tree: Tree, data: st.DataObject) -> None:
    entries, module = checkpoint(tree), build(tree)
    order = data.draw(st.permutations(range(len(entries))), label="order")
    loaded = _must_load(load, module, [entries[index] for index in order])
    for entry in entries:
        assert _holds(module, entry), f"{entry.target} does not hold {entry.name}"
    assert set(loaded) == {entry.target for entry in entries}, "the returned names are not the loaded ones"


def written_once_or_reported(load: Load, tree: Tree, data: st.DataObject) -> None:
    """What is not in the checkpoint stays as it was, and is missing from the returned names or named by an error."""
    entries, module = checkpoint(tree), build(tree)
    left_out = data.draw(st.sets(st.sampled_from([entry.name for entry in entries]), max_size=3), label="left out")
    writes = _count_writes(module)
    try:
        loaded = _load(load, module, [entry for entry in entries if entry.name not in left_out])
    except Exception as error:
        names = [name for entry in entries if entry.name in left_out for name in (entry.name, entry.target)]
        if any(name in str(error) for name in names):
            return
        raise AssertionError(f"the error names nothing that was left out: {error!r}") from error
    reported = {name.partition("[")[0] for name in unloaded_parameters(module, loaded)}
    for entry in entries:
        assert writes[entry.target] <= entry.parts, f"{entry.target} was written {writes[entry.target]} times"
        if entry.name in left_out:
            assert (held(module, entry) == UNWRITTEN).all(), f"the place of the absent {entry.name} was written"
            assert entry.target in reported or entry.target not in loaded, f"the absent {entry.name} went unreported"
        else:
            assert _holds(module, entry), f"{entry.target} does not hold {entry.name}"


def _count_writes(module: nn.Module) -> Counter[str]:
    writes: Counter[str] = Counter()

    def counting(name: str, loader: Callable[..., None]) -> Callable[..., None]:
        def load(*arguments: Any, **options: Any) -> None:
            writes[name] += 1
            loader(*arguments, **options)

        return load

    for name, parameter in module.named_parameters():
        if loader := getattr(parameter, "weight_loader", None):
            vars(parameter)["weight_loader"] = counting(name, loader)
    return writes


def shards_give_the_original(load: Load, tree: Tree, data: st.DataObject) -> None:
    entries, size = checkpoint(tree), data.draw(st.integers(2, 4), label="ranks")
    modules = []
    for rank in range(size):
        with as_rank(rank, size):
            modules.append(build(tree))
            _must_load(load, modules[-1], entries)
    for entry in entries:
        if entry.dim is None:
            assert all(_holds(module, entry) for module in modules), f"not every rank holds {entry.name}"
        else:
            joined = torch.cat([held(module, entry) for module in modules], entry.dim)
            assert torch.equal(joined, entry.tensor), f"the shards of {entry.name} do not give it back"


def bad_tensors_are_refused(load: Load, tree: Tree, data: st.DataObject) -> None:
    entries = checkpoint(tree)
    index = data.draw(st.integers(0, len(entries) - 1), label="tensor")
    entry, fault = entries[index], data.draw(st.sampled_from(["given twice", "unknown", "of the wrong shape"]))
    if fault == "given twice":
        entries.append(entry)
    elif fault == "unknown":
        entries.append(entry._replace(name=f"{entry.name}_"))
    else:  # one that copy_ would broadcast, if there is one
        entries[index] = entry._replace(tensor=entry.tensor[:1] if entry.tensor.dim() == 2 else torch.ones(2))
    try:
        _load(load, build(tree), entries)
    except Exception:
        return
    raise AssertionError(f"{entry.name}, {fault}, was accepted")


LOADER_PROPERTIES = (order_does_not_matter, written_once_or_reported, shards_give_the_original, bad_tensors_are_refused)


def check_loader(load: Load, properties: Iterable[Any] = LOADER_PROPERTIES, examples: int = 60) -> None:
    """`load(module, weights)` returns the loaded parameters' names. It stacks q/k/v and gate/up as `STACKED` says."""
    for holds in properties:
        _check(holds, load, examples)


def _check(holds: Any, load: Load, examples: int) -> None:
    @settings(_SEEDED, max_examples=examples, report_multiple_bugs=False)
    @given(trees(), st.data())
    def check(tree: Tree, data: st.DataObject) -> None:
        holds(load, tree, data)

    check()


def check_renaming(rename: Rename, examples: int = 300) -> None:
    """`rename(substr, prefix, suffix, names)` gives the names that are kept, under three dicts of rules."""
    text = st.text("ab.", min_size=1, max_size=2)
    rules = st.dictionaries(text, st.none() | st.text("ab.X", max_size=2), max_size=2)

    @settings(_SEEDED, max_examples=examples, report_multiple_bugs=False)
    @given(rules, rules, rules, st.lists(st.text("ab.", min_size=1, max_size=6), min_size=1, max_size=6))
    def check(substr: Rules, prefix: Rules, suffix: Rules, names: list[str]) -> None:
        steps = [("substr", *rule) for rule in substr.items()]
        steps += [("prefix", *rule) for rule in prefix.items()] + [("suffix", *rule) for rule in suffix.items()]
        expected = names
        for step in steps:
            expected = [new for name in expected for new in _after_rule(name, *step)]
        got = list(rename(dict(substr), dict(prefix), dict(suffix), list(names)))
        assert got == expected, f"{names} became {got}, not {expected}"

    check()


def _after_rule(name: str, kind: str, old: str, new: str | None) -> list[str]:
    """A rule looks in its own places only, and changes the first match and nothing else."""
    places = {"substr": range(len(name)), "prefix": [0], "suffix": [max(len(name) - len(old), 0)]}[kind]
    for place in places:
        if name[place : place + len(old)] == old:
            return [] if new is None else [name[:place] + new + name[place + len(old) :]]
    return [name]
