"""Wrong kernels that the suite must catch, and right ones that it must pass. `kernproof mutants` runs them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Variant:
    op: str
    name: str
    function: Callable[..., Any]
    is_right: bool


_VARIANTS: list[Variant] = []


def wrong(op: str, name: str | None = None) -> Callable[[Function], Function]:
    """Register a candidate with one fault, under its own name or `name`."""
    return _register(op, name, is_right=False)


def right(op: str, name: str | None = None) -> Callable[[Function], Function]:
    """Register a right candidate that is written differently from the reference."""
    return _register(op, name, is_right=True)


def _register(op: str, name: str | None, is_right: bool) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _VARIANTS.append(Variant(op, name or function.__name__, function, is_right))
        return function

    return register


@cache
def all_variants() -> list[Variant]:
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return sorted(_VARIANTS, key=lambda each: each.op)
