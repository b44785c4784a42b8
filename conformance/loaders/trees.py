"""Generated module trees, each with the checkpoint that fills it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from hypothesis import strategies as st
from torch import nn

from kernproof.reference import layers
from kernproof.reference.loaders import default_weight_loader

Tree = dict[str, Any]
"""A child's name to a kind of leaf, or to another tree."""

WIDTH = 12  # that 1, 2, 3 and 4 ranks can share
UNWRITTEN = -1
STACKED = {
    "q_proj": ("qkv_proj", "q"),
    "k_proj": ("qkv_proj", "k"),
    "v_proj": ("qkv_proj", "v"),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}
# Some names start, end or hold others, which is where matching by text goes wrong.
_NAMES = ("a", "ab", "ba", "1", "11", "proj", "weight_0", "v_proj_2", "setup_proj")
_KINDS = ("linear", "batch norm", "own loader", "own method", "column", "row", "embedding", "attention", "mlp")


def trees() -> st.SearchStrategy[Tree]:
    def branch(children: st.SearchStrategy[Any]) -> st.SearchStrategy[Tree]:
        return st.dictionaries(st.sampled_from(_NAMES), children, min_size=1, max_size=4)

    return branch(st.recursive(st.sampled_from(_KINDS), branch, max_leaves=3))


class Entry(NamedTuple):
    """A checkpoint's tensor is rows `part` of `parts` in the parameter `target`, which ranks cut along `dim`."""

    name: str
    tensor: torch.Tensor
    target: str
    dim: int | None
    part: int
    parts: int


class OwnMethod(nn.Module):
    """Stores the checkpoint's `stored` as `weight`, so a loader that does not defer to it cannot load it."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(WIDTH))

    def load_weights(self, weights: Any) -> set[str]:
        loaded = set()
        for name, tensor in weights:
            if name != "stored":
                raise ValueError(f"there is no {name}")
            default_weight_loader(self.weight, tensor)
            loaded.add("weight")
        return loaded


def _own_loader() -> nn.Module:
    module = nn.Linear(WIDTH, 1, bias=False)
    layers.set_weight_attrs(module.weight, {"weight_loader": lambda param, row: param.data[0].copy_(row)})
    return module


def _leaf(kind: str) -> nn.Module:
    builders = {
        "linear": lambda: nn.Linear(WIDTH, WIDTH),
        "batch norm": lambda: nn.BatchNorm1d(WIDTH),
        "own loader": _own_loader,
        "own method": OwnMethod,
        "column": lambda: layers.ColumnParallelLinear(WIDTH, WIDTH),
        "row": lambda: layers.RowParallelLinear(WIDTH, WIDTH),
        "embedding": lambda: layers.VocabParallelEmbedding(WIDTH, WIDTH, padding_size=1),
        "attention": lambda: nn.ModuleDict({"qkv_proj": layers.QKVParallelLinear(WIDTH, 1, WIDTH, bias=False)}),
        "mlp": lambda: nn.ModuleDict({"gate_up_proj": layers.MergedColumnParallelLinear(WIDTH, [WIDTH] * 2, False)}),
    }
    return builders[kind]()


def build(tree: Tree) -> nn.Module:
    """For the current rank, with every element `UNWRITTEN`."""
    module = nn.ModuleDict({name: _leaf(each) if isinstance(each, str) else build(each) for name, each in tree.items()})
    for tensor in module.state_dict().values():
        tensor.fill_(UNWRITTEN)
    return module


def _stored(kind: str) -> list[tuple[str, int, str, int | None]]:
    """(the name in the checkpoint, its number of axes, the parameter, the axis that ranks cut)."""
    statistics = [(name, 1, name, None) for name in ("weight", "bias", "running_mean", "running_var")]
    kinds: dict[str, Any] = {
        "linear": [("weight", 2, "weight", None), ("bias", 1, "bias", None)],
        "batch norm": [*statistics, ("num_batches_tracked", 0, "num_batches_tracked", None)],
        "own loader": [("weight", 1, "weight", None)],
        "own method": [("stored", 1, "weight", None)],
        "column": [("weight", 2, "weight", 0), ("bias", 1, "bias", 0)],
        "row": [("weight", 2, "weight", 1), ("bias", 1, "bias", None)],
        "embedding": [("weight", 2, "weight", 0)],
        "attention": [(f"{part}_proj.weight", 2, "qkv_proj.weight", 0) for part in "qkv"],
        "mlp": [(f"{part}_proj.weight", 2, "gate_up_proj.weight", 0) for part in ("gate", "up")],
    }
    return kinds[kind]


def _leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, each in tree.items():
        yield from [(f"{prefix}{name}.", each)] if isinstance(each, str) else _leaves(each, f"{prefix}{name}.")


def checkpoint(tree: Tree) -> list[Entry]:
    """No two of its elements are equal, so a misplaced one shows."""
    entries: list[Entry] = []
    for prefix, kind in _leaves(tree):
        for name, axes, target, dim in _stored(kind):
            values = (torch.arange(WIDTH**axes) + len(entries) * WIDTH**2).reshape([WIDTH] * axes)
            parts = [each[0] for each in _stored(kind) if each[2] == target]
            tensor = values.float() if axes else values
            entries.append(Entry(prefix + name, tensor, prefix + target, dim, parts.index(name), len(parts)))
    return entries


def held(module: nn.Module, entry: Entry) -> torch.Tensor:
    """This rank's part of the place that `entry` belongs in."""
    tensor = module.state_dict()[entry.target]
    return tensor.chunk(entry.parts)[entry.part] if entry.parts > 1 else tensor
