"""Keep some of a model's parameters in host memory, and bring them to the device for each call."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn


@dataclass
class _Budget:
    bytes_left: int = 0


_budget = _Budget()


def set_cpu_offload_max_bytes(max_bytes: int) -> None:
    """Start a new budget, shared by all modules that are offloaded from now on."""
    if max_bytes < 0:
        raise ValueError(f"max_bytes must not be negative, got {max_bytes}")
    _budget.bytes_left = max_bytes


def maybe_offload_to_cpu(module: nn.Module) -> nn.Module:
    """Move those of the module's parameters that still fit the budget. One that is on the CPU already costs nothing."""
    moved = []
    for parameter in module.parameters():
        if parameter.device.type not in ("cpu", "meta") and 0 < parameter.nbytes <= _budget.bytes_left:
            _budget.bytes_left -= parameter.nbytes
            host = torch.empty_like(parameter, device="cpu", pin_memory=parameter.is_cuda).copy_(parameter.detach())
            moved.append((parameter, parameter.device))
            parameter.data = host
    if moved:
        on_host: list[torch.Tensor] = []
        module.register_forward_pre_hook(partial(_fetch, moved, on_host))
        module.register_forward_hook(partial(_release, moved, on_host), always_call=True)
    return module


def _fetch(moved: list[tuple[nn.Parameter, torch.device]], on_host: list[torch.Tensor], *_: Any) -> None:
    for parameter, device in moved:
        on_host.append(parameter.data)
        parameter.data = parameter.data.to(device, non_blocking=True)


def _release(moved: list[tuple[nn.Parameter, torch.device]], on_host: list[torch.Tensor], *_: Any) -> None:
    for (parameter, _device), host in zip(moved, on_host, strict=False):
        parameter.data = host
    on_host.clear()
