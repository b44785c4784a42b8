"""Registers one candidate many times, each with another switch as its first argument."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kernproof.conformance.mutants import right, wrong


def register(op: str, candidate: Callable[..., Any], *, ways: str, faults: str) -> None:
    """`ways` are right and `faults` are wrong. Both are names with spaces between them."""
    for way in ways.split():
        right(op, way)(partial(candidate, way))
    for fault in faults.split():
        wrong(op, fault)(partial(candidate, fault))
