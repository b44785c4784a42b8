"""Parameters that several layers share, such as an embedding tied to the LM head."""

import warnings

import torch
from torch import nn


def twin_of(parameter: torch.Tensor) -> nn.Parameter:
    twin = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
    vars(twin).update(vars(parameter))
    return twin


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(*(each.detach().reshape(-1).view(torch.uint8) for each in (first, second)))


class Ties:
    """A second name of a parameter is loaded apart from the first, so that their order in the stream cannot matter."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._first_names: dict[str, str] = {}
        self._apart: dict[str, nn.Parameter] = {}
        seen: dict[int, str] = {}
        for prefix, module in model.named_modules():
            for name, parameter in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
                if (first := seen.setdefault(id(parameter), name)) != name:
                    self._first_names[name] = first

    def separate(self, name: str) -> None:
        if name in self._first_names and name not in self._apart:
            self._apart[name] = self._model.get_parameter(name)
            self._assign(name, twin_of(self._apart[name]))

    def settle(self, loaded: set[str]) -> None:
        """Tie again what was separated, unless the checkpoint gave the two names different values."""
        filled = set(loaded)
        for name in sorted(self._apart):
            shared, own, first = self._apart[name], self._model.get_parameter(name), self._first_names[name]
            if name in loaded and first not in filled:
                shared.detach().copy_(own.detach())
                filled.add(first)
            elif name in loaded and not same_bits(shared, own):
                warnings.warn(f"{name} is tied to {first}, but the checkpoint has its own: using that", stacklevel=3)
                continue
            self._assign(name, shared)

    def _assign(self, name: str, parameter: nn.Parameter) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self._model.get_submodule(owner), attribute, parameter)
