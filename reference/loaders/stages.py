"""Pipeline stages: which layers a rank builds, and what stands in for the others."""

from collections.abc import Callable, ItemsView, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from kernproof.reference.layers.parallel_state import get_pp_group
from kernproof.reference.loaders.names import maybe_prefix
from kernproof.reference.loaders.offload import maybe_offload_to_cpu


class LayerFn(Protocol):
    def __call__(self, prefix: str) -> nn.Module: ...


class PPMissingLayer(nn.Module):
    """Stands for a layer of another pipeline stage, and returns its first argument."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (*args, *kwargs.values())[0]


class StageMissingLayer(nn.Module):
    """Stands for a part that this process must not run. It has the attributes of `module`, but not its parameters."""

    def __init__(self, stage_name: str, module: nn.Module | None = None) -> None:
        super().__init__()
        self.stage_name = stage_name
        vars(self)["module"] = module

    def __getattr__(self, name: str) -> Any:
        # Forwarding special names would make a copy of the placeholder a copy of the module.
        if name.startswith("__") or vars(self).get("module") is None:
            return super().__getattr__(name)
        return getattr(vars(self)["module"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"this layer belongs to the stage {self.stage_name!r}, which is not in this process")

    def extra_repr(self) -> str:
        return f"stage_name={self.stage_name!r}"


PLACEHOLDERS = (PPMissingLayer, StageMissingLayer)


def get_pp_indices(num_hidden_layers: int, pp_rank: int, pp_size: int) -> tuple[int, int]:
    """A stage's (start, end). Layers left over go to the stages before the last, which also has the head."""
    each, left_over = divmod(num_hidden_layers, pp_size)
    counts = [each + (pp_size - 1 - left_over <= stage < pp_size - 1) for stage in range(pp_size)]
    return sum(counts[:pp_rank]), sum(counts[: pp_rank + 1])


def make_layers(num_hidden_layers: int, layer_fn: LayerFn, prefix: str) -> tuple[int, int, nn.ModuleList]:
    """(start, end, all layers), with placeholders outside this stage."""
    group = get_pp_group()
    start, end = get_pp_indices(num_hidden_layers, group.rank_in_group, group.world_size)
    layers = nn.ModuleList(
        maybe_offload_to_cpu(layer_fn(prefix=maybe_prefix(prefix, str(index))))
        if start <= index < end
        else PPMissingLayer()
        for index in range(num_hidden_layers)
    )
    return start, end, layers


def get_pp_missing_layer_names(model: nn.Module) -> list[str]:
    """Each ends in a dot, so that `layers.1.` is no prefix of `layers.11.weight`."""
    modules = model.named_modules(remove_duplicate=False)
    return [f"{name}." for name, module in modules if isinstance(module, PLACEHOLDERS)]


def is_pp_missing_parameter(name: str, model: nn.Module) -> bool:
    module: nn.Module | None = model
    for part in name.split(".")[:-1]:
        if module is None or isinstance(module, PLACEHOLDERS):
            break
        module = module._modules.get(part)
    return isinstance(module, PLACEHOLDERS)


@dataclass(eq=False)
class IntermediateTensors:
    """What one stage hands to the next. A string picks a tensor, and a slice picks tokens from all of them."""

    tensors: dict[str, torch.Tensor]

    def __getitem__(self, key: str | slice) -> Any:
        if isinstance(key, slice):
            return IntermediateTensors({name: tensor[key] for name, tensor in self.items()})
        return self.tensors[key]

    def __setitem__(self, key: str, value: torch.Tensor) -> None:
        self.tensors[key] = value

    def items(self) -> ItemsView[str, torch.Tensor]:
        return self.tensors.items()

    def __len__(self) -> int:
        return len(self.tensors)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, IntermediateTensors) or self.tensors.keys() != other.tensors.keys():
            return False
        return all(torch.equal(tensor, other[name]) for name, tensor in self.items())


def make_empty_intermediate_tensors_factory(
    keys: Sequence[str], hidden_size: int
) -> Callable[..., IntermediateTensors]:
    """A function of (batch_size, dtype, device) that gives zeros [batch_size, hidden_size] under each key."""
    keys = tuple(keys)

    def make(batch_size: int, dtype: torch.dtype, device: torch.device | str) -> IntermediateTensors:
        shape = (batch_size, hidden_size)
        return IntermediateTensors({key: torch.zeros(shape, dtype=dtype, device=device) for key in keys})

    return make
