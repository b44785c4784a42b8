"""The kinds of argument that an op can take."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from kernproof._errors import ArgumentError
from kernproof._schema.shapes import match_shape

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int64, torch.int32)

Call = SimpleNamespace
"""One call's arguments and the sizes that their shapes bound, as attributes: `call.x`, `call.M`."""

ValueCheck = Callable[[torch.Tensor], str | None]
"""Looks at a tensor's contents, and says what is wrong with them."""


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def shown(value: object) -> str:
    """A value of any size, for a message. Python refuses to print an int of thousands of digits."""
    if isinstance(value, int) and abs(value) >= 2**100:
        return f"an int of {value.bit_length()} bits"
    return reprlib.repr(value)


def require_dense(name: str, value: object) -> None:
    """Kernels address memory by pointer and strides, so those must be all there is to a tensor."""
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested or value.is_neg():
        raise ArgumentError(f"{name} must be a plain strided tensor, not a sparse, nested or lazily negated one")


@dataclass(frozen=True)
class Tensor:
    """A tensor of any strides. `shape` and `dtypes` may be functions of the options and the earlier tensors."""

    shape: str | Callable[[Call], str]
    dtypes: tuple[torch.dtype, ...] | Callable[[Call], tuple[torch.dtype, ...]]
    mutated: bool = False
    values: Callable[[Call], ValueCheck] | None = None
    """Makes the check of its contents: on every call on a CPU, and with `validate=True` elsewhere."""
    number: bool = False
    """A Python number may stand for a float32 scalar."""

    def bind(self, name: str, value: Any, call: Call) -> None:
        dtypes = self.dtypes(call) if callable(self.dtypes) else self.dtypes
        if value.dtype not in dtypes:
            raise ArgumentError(f"{name} must be {' or '.join(map(dtype_name, dtypes))}, got {dtype_name(value.dtype)}")
        match_shape(name, value.shape, self.shape(call) if callable(self.shape) else self.shape, vars(call))


@dataclass(frozen=True)
class Integer:
    min: int = -(2**63)
    max: int = 2**63 - 1
    torch_type = "SymInt"

    def bind(self, name: str, value: Any, call: Call) -> None:
        if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
            raise ArgumentError(f"{name} must be an int, got {type(value).__name__}")
        if value < self.min:
            raise ArgumentError(f"{name} must be at least {self.min}, got {shown(value)}")
        if value > self.max:
            raise ArgumentError(f"{name} must be at most {self.max}, got {shown(value)}")


@dataclass(frozen=True)
class Real:
    """A number that is finite in float32."""

    min: float = -torch.finfo(torch.float32).max
    max: float = torch.finfo(torch.float32).max
    torch_type = "float"

    def bind(self, name: str, value: Any, call: Call) -> None:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ArgumentError(f"{name} must be a number, got {type(value).__name__}")
        if not self.min <= value <= self.max or (isinstance(value, int) and abs(value) >= 2**63):
            raise ArgumentError(f"{name} must lie between {self.min:g} and {self.max:g}, got {shown(value)}")


@dataclass(frozen=True)
class Flag:
    torch_type = "bool"

    def bind(self, name: str, value: Any, call: Call) -> None:
        if not isinstance(value, bool):
            raise ArgumentError(f"{name} must be True or False, got {type(value).__name__}")


class OneOf:
    """One of a few strings, or of a few dtypes."""

    def __init__(self, *choices: str | torch.dtype) -> None:
        self.choices = choices
        self.torch_type = "str" if isinstance(choices[0], str) else "ScalarType"

    def bind(self, name: str, value: Any, call: Call) -> None:
        if not isinstance(value, str | torch.dtype) or value not in self.choices:
            raise ArgumentError(f"{name} must be one of {', '.join(map(repr, self.choices))}, got {shown(value)}")


Argument = Tensor | Integer | Real | Flag | OneOf
