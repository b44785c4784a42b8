"""The ops that the reference declares."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module

from kernproof._errors import UsageError
from kernproof._schema.op import Op

DECLARED: dict[str, Op] = {}


def all_ops() -> dict[str, Op]:
    return {name: DECLARED[name] for name in import_module("kernproof.reference.ops").__all__}


def find_op(name: str) -> Op:
    ops = all_ops()
    if name not in ops:
        raise unknown("op", name, ops)
    return ops[name]


def unknown(what: str, name: object, known: Iterable[str]) -> UsageError:
    names = list(known)
    close = get_close_matches(str(name).lower(), names, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return UsageError(f"unknown {what} {name!r}.{hint} Known: {', '.join(names) or 'none'}")
