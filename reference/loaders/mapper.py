"""Rename a checkpoint's tensors to a model's parameters."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch

Weights = Iterable[tuple[str, torch.Tensor]]


@dataclass
class WeightsMapper:
    """Substring rules, then prefix rules, then suffix rules. Each replaces once, and None drops the weight.

    Last, `orig_to_new_stacked` sends a part of a fused parameter to (new name, shard id), as in
    `{"q_proj": ("qkv_proj", "q")}`. These rules match whole dotted components, and only the first that matches applies.
    """

    orig_to_new_substr: Mapping[str, str | None] = field(default_factory=dict)
    orig_to_new_prefix: Mapping[str, str | None] = field(default_factory=dict)
    orig_to_new_suffix: Mapping[str, str | None] = field(default_factory=dict)
    orig_to_new_stacked: Mapping[str, tuple[str, Hashable]] = field(default_factory=dict)

    def __or__(self, other: "WeightsMapper") -> "WeightsMapper":
        """The rules of both. Where both have a rule for the same text, the right one's counts."""
        return WeightsMapper(*({**getattr(self, each.name), **getattr(other, each.name)} for each in fields(self)))

    def _rename(self, name: str) -> str | None:
        for old, new in self.orig_to_new_substr.items():
            if old in name:
                if new is None:
                    return None
                name = name.replace(old, new, 1)
        for old, new in self.orig_to_new_prefix.items():
            if name.startswith(old):
                if new is None:
                    return None
                name = new + name.removeprefix(old)
        for old, new in self.orig_to_new_suffix.items():
            if name.endswith(old):
                if new is None:
                    return None
                name = name.removesuffix(old) + new
        return name

    def _stack(self, name: str) -> tuple[str, Hashable]:
        for old, (new, shard_id) in self.orig_to_new_stacked.items():
            before, found, after = f".{name}.".partition(f".{old.strip('.')}.")
            if found:
                return f"{before}.{new.strip('.')}.{after}"[1:-1], shard_id
        return name, None

    def map_name(self, name: str) -> str | None:
        renamed = self._rename(name)
        return None if renamed is None else self._stack(renamed)[0]

    def apply(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        """Lazy. A stacked part comes as a new view of its tensor, with the attribute `shard_id`."""
        for name, tensor in weights:
            if (renamed := self._rename(name)) is not None:
                renamed, shard_id = self._stack(renamed)
                if shard_id is not None:
                    tensor = tensor.detach()
                    vars(tensor)["shard_id"] = shard_id
                yield renamed, tensor
            del tensor  # or it would live on while the next one is read

    def apply_list(self, values: Iterable[str]) -> list[str]:
        return [new for name in values if (new := self.map_name(name)) is not None]

    def apply_dict(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Two keys that get one name must have equal values, or one of them would be lost."""
        mapped: dict[str, Any] = {}
        for name, value in values.items():
            if (new := self.map_name(name)) is not None and not _same(mapped.setdefault(new, value), value):
                raise ValueError(f"{name} is mapped to {new}, which another key with another value is mapped to")
        return mapped


def _same(first: Any, second: Any) -> bool:
    return first is second or (first == second) is True
