"""Every built-in backend, behind functions that take and return CPU tensors."""

from types import SimpleNamespace
from typing import Any

import pytest
import torch

import kernproof
from kernproof._backends.registry import built_in
from kernproof._schema.op import as_returned, as_tuple

on_every_backend = pytest.mark.parametrize("backend", list(built_in()))


def ops_of(name: str) -> Any:
    backend = built_in()[name]
    if reason := backend.missing():
        pytest.skip(reason)
    ops = kernproof.ops.using(name)
    if not backend.refuses_device(torch.device("cpu")):
        return ops

    def moved(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        return value.to(backend.device) if isinstance(value, torch.Tensor) else value

    def through_the_device(op: Any) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            results = op(*moved(arguments), **{key: moved(value) for key, value in options.items()})
            return as_returned([each.cpu() for each in as_tuple(results)])

        return call

    return SimpleNamespace(**{key: through_the_device(op) for key, op in vars(ops).items()})
