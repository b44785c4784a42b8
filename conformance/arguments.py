"""An op's arguments and results in words: types from its schema, and meanings from arguments.toml."""

import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kernproof._schema import FLOATS, Flag, Integer, OneOf, Op, Real, Tensor, dtype_name
from kernproof._schema.arguments import Argument
from kernproof._schema.registry import is_registered


class Described(NamedTuple):
    name: str
    type: str
    meaning: str


@cache
def _meanings() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


def described(op: Op) -> Iterator[Described]:
    known = _meanings()["any"] | _meanings().get(op.name, {}) if is_registered(op) else {}
    for name in (*op.arguments, *op.results):
        entry = known.get(name, "")
        kind, meaning = entry if isinstance(entry, list) else (_type_of(op.arguments.get(name)), entry)
        roles = (
            ["result"] * (name in op.results) + ["in place"] * (name in op.mutated) + ["weight"] * (name in op.weights)
        )
        is_tensor = kind and (name in op.tensors or name in op.results)
        yield Described(
            name, f"{'Tensor: ' if is_tensor else ''}{kind}{''.join(f' ({each})' for each in roles)}", meaning
        )


def _type_of(kind: Argument | None) -> str:
    """Empty where the schema computes it."""
    match kind:
        case Tensor(shape=str(shape), dtypes=tuple(dtypes)):
            shapes = " or ".join(f"[{', '.join(each.split())}]" for each in shape.split("|"))
            names = "float" if dtypes == FLOATS else " or ".join(map(dtype_name, dtypes))
            return f"{names} {shapes}{', or a number' * kind.number}"
        case OneOf():
            return " or ".join(f"`{each}`" for each in kind.choices)
    return {Integer: "int", Real: "float", Flag: "bool"}.get(type(kind), "")
