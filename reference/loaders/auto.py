"""Send a stream of named tensors to the parameters of a module tree."""

from collections.abc import Hashable, Iterator, Sequence
from difflib import get_close_matches
from typing import Any

import torch
from torch import nn

from kernproof.reference.layers.shards import LoadedNames, default_weight_loader
from kernproof.reference.loaders.mapper import Weights, WeightsMapper
from kernproof.reference.loaders.names import maybe_prefix
from kernproof.reference.loaders.stages import PLACEHOLDERS
from kernproof.reference.loaders.tied import Ties, same_bits, twin_of

_CACHED_ROTARY = ("rotary_emb.inv_freq", "rotary_pos_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_MAX_LISTED = 20


class AutoWeightsLoader:
    """A child with a `load_weights` method gets its own weights, and a parameter with a `weight_loader` loads itself.

    The lists hold names as they are after mapping. A skipped weight is never loaded; an ignored one is, if it has a
    place. Persistent buffers, such as BatchNorm's statistics, load like parameters.
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        skip_prefixes: Sequence[str] | None = None,
        skip_substrs: Sequence[str] | None = None,
        ignore_unexpected_prefixes: Sequence[str] | None = None,
        ignore_unexpected_suffixes: Sequence[str] | None = None,
    ) -> None:
        self.module = module
        self.skip_prefixes = _texts(skip_prefixes)
        self.skip_substrs = _texts(skip_substrs) + _CACHED_ROTARY
        self.ignore_unexpected_prefixes = _texts(ignore_unexpected_prefixes)
        self.ignore_unexpected_suffixes = _texts(ignore_unexpected_suffixes)

    def load_weights(self, weights: Weights, *, mapper: WeightsMapper | None = None) -> set[str]:
        """Read `weights` once, holding one tensor at a time, and return the names that were loaded."""
        loaded, ties = LoadedNames(), Ties(self.module)
        stream = _Stream(self._wanted(mapper.apply(weights) if mapper else weights, ties))
        written: set[tuple[int, Hashable]] = set()
        try:
            while (name := stream.next_name()) is not None:
                prefix, owner = self._owner(name)
                rest = name.removeprefix(f"{prefix}.") if prefix else name
                if isinstance(owner, PLACEHOLDERS):
                    stream.take()
                elif self._loads_itself(owner):
                    _delegate(owner, prefix, stream, loaded)
                elif (target := _own_tensors(owner).get(rest)) is not None:
                    _write(name, target, stream.take(), loaded, written)
                elif name.startswith(self.ignore_unexpected_prefixes) or name.endswith(self.ignore_unexpected_suffixes):
                    stream.take()
                else:
                    raise ValueError(self._describe_unknown(name, prefix, owner))
        finally:
            ties.settle(loaded)
        return loaded

    def _wanted(self, weights: Weights, ties: Ties) -> Iterator[tuple[str, torch.Tensor]]:
        seen = LoadedNames()
        for name, tensor in weights:
            if not name.startswith(self.skip_prefixes) and not any(text in name for text in self.skip_substrs):
                seen.note(name, _shards_of(tensor))
                ties.separate(name)
                yield name, tensor
            del tensor

    def _loads_itself(self, module: nn.Module) -> bool:
        # The root's own method is what usually calls this loader.
        return module is not self.module and callable(getattr(module, "load_weights", None))

    def _owner(self, name: str) -> tuple[str, Any]:
        """The module that answers for `name`, and its prefix."""
        module, path = self.module, list[str]()
        for part in name.split(".")[:-1]:
            if isinstance(module, PLACEHOLDERS) or self._loads_itself(module):
                break
            if (child := module._modules.get(part)) is None:
                break
            module = child
            path.append(part)
        return ".".join(path), module

    def _describe_unknown(self, name: str, prefix: str, owner: nn.Module) -> str:
        existing = [maybe_prefix(prefix, each) for each in owner.state_dict(keep_vars=True)]
        close = get_close_matches(name, existing, n=1, cutoff=0.8)
        hint = f" Did you mean {close[0]}?" if close else ""
        where = prefix or "It"
        return f"{type(self.module).__name__} has no parameter named {name}.{hint} {where} has: {listing(existing)}"


class _Stream:
    """Shows the next name without holding on to the tensor before it."""

    def __init__(self, weights: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._weights = weights
        self._next: Any = None

    def next_name(self) -> str | None:
        self._next = self._next or next(self._weights, None)
        return self._next and self._next[0]

    def take(self) -> torch.Tensor:
        taken, self._next = self._next, None
        return taken[1]


def _delegate(child: Any, prefix: str, stream: _Stream, loaded: LoadedNames) -> None:
    """Hand over the run of names under `prefix`. A stream that comes back to it later makes another call."""
    given: list[str] = []

    def run() -> Iterator[tuple[str, torch.Tensor]]:
        while (name := stream.next_name()) is not None and name.startswith(f"{prefix}."):
            given.append(name.removeprefix(f"{prefix}."))
            yield given[-1], stream.take()

    weights = run()
    try:
        returned = child.load_weights(weights)
    except ValueError as error:
        raise ValueError(f"while loading {prefix}: {error}") from error
    for name, _ in weights:
        raise ValueError(f"{prefix}.load_weights returned without reading {name}")
    for name in set(given) if returned is None else returned:
        # A plain set cannot say which shards came, so a fused name may be returned by several calls.
        if isinstance(returned, LoadedNames):
            loaded.note(f"{prefix}.{name}", returned.shards.get(name))
        else:
            loaded.add(f"{prefix}.{name}")


def _write(
    name: str, target: torch.Tensor, tensor: torch.Tensor, loaded: LoadedNames, written: set[tuple[int, Hashable]]
) -> None:
    shards = _shards_of(tensor)
    place = (id(target), shards)
    # One module under two names cannot be untied, so what the second name brings must be what is there.
    into = twin_of(target) if place in written else target
    try:
        if shards and not hasattr(target, "weight_loader"):
            raise ValueError("it has no weight_loader to place a shard")
        with torch.no_grad():
            getattr(target, "weight_loader", default_weight_loader)(into, tensor, *shards or ())
    except ValueError as error:
        raise ValueError(f"cannot load {name}{f' (shard {shards[0]!r})' if shards else ''}: {error}") from error
    if into is not target and not same_bits(into, target):
        raise ValueError(f"{name} is given twice, under two names of one module, with different values")
    written.add(place)
    loaded.note(name, shards)


def _shards_of(tensor: torch.Tensor) -> tuple[Hashable] | None:
    shard_id = getattr(tensor, "shard_id", None)
    return None if shard_id is None else (shard_id,)


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    tensors = {**module._parameters, **module._buffers}
    hidden = module._non_persistent_buffers_set
    return {name: tensor for name, tensor in tensors.items() if tensor is not None and name not in hidden}


def _texts(given: Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return (", ".join(names[:_MAX_LISTED]) or "nothing") + more


def unloaded_parameters(module: nn.Module, loaded: set[str]) -> list[str]:
    """What `load_weights` left unwritten, given what it returned. A missing part reads `qkv_proj.weight['k']`."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    shards = loaded.shards if isinstance(loaded, LoadedNames) else {}
    missing = []
    for parameter, aliases in names.items():
        if getattr(parameter, "optional", False):
            continue
        given = [name for name in aliases if name in loaded]
        if not given:
            missing.append(aliases[0])
        elif all(name in shards for name in given):
            present = set().union(*(shards[name] for name in given))
            missing += [
                f"{aliases[0]}[{each!r}]" for each in getattr(parameter, "shard_ids", ()) if each not in present
            ]
    return missing
