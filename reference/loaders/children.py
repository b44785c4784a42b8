"""Watch or replace the children that a module's constructor assigns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

Targets = type[nn.Module] | tuple[type[nn.Module], ...] | None


@contextmanager
def collect_children(module: nn.Module, *, targets: Targets = None) -> Iterator[list[str]]:
    """The names of the direct children assigned inside the context.

    With `targets`, the dotted names of the descendants of those types instead, filled in when the context ends.
    """
    names: list[str] = []
    if targets is not None:
        yield names
        names.extend(name for name, each in module.named_modules() if name and isinstance(each, targets))
        return

    def note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if parent is module and child is not None and name not in names:
            names.append(name)

    with register_module_module_registration_hook(note):
        yield names


@contextmanager
def no_init_weights(
    module: nn.Module, placeholder: Callable[[nn.Module], nn.Module], *, targets: Targets = None
) -> Iterator[None]:
    """Build on the meta device, and replace each direct child assigned inside the context by `placeholder(child)`.

    With `targets`, replace modules of those types at any depth instead. Their neighbours need real memory, so a
    target's parts are built as usual, and each is moved to the meta device as soon as it is assigned.
    """
    replacing = False

    def replace(parent: nn.Module, name: str, child: nn.Module | None) -> Any:
        nonlocal replacing
        if child is None or replacing:  # a placeholder may itself register the child
            return None
        chosen = parent is module if targets is None else isinstance(child, targets)
        if targets is not None and (chosen or isinstance(parent, targets)):
            child.to("meta")
        if not chosen:
            return None
        replacing = True
        try:
            return placeholder(child)
        finally:
            replacing = False

    with register_module_module_registration_hook(replace), torch.device("meta") if targets is None else nullcontext():
        yield
