"""Registers one candidate many times, each with another switch as its first argument."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kernproof._backends import declare
from kernproof.conformance.mutants import right, wrong


def register(op: str, candidate: Callable[..., Any], *, ways: str, faults: str) -> None:
    """`ways` are right and `faults` are wrong. Both are names with spaces between them."""
    for way in ways.split():
        right(op, way)(partial(candidate, way))
    for fault in faults.split():
        wrong(op, fault)(partial(candidate, fault))


def register_conventions(op: str, candidate: Callable[..., Any], **conventions: dict[str, Any]) -> None:
    """Each switch is wrong, unless it is declared with its conventions."""
    for way, declared in conventions.items():
        wrong(op, way)(partial(candidate, way))
        right(op, f"declares_that_it_{way}")(declare(conventions=declared)(partial(candidate, way)))
