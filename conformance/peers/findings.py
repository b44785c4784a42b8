"""What has been learnt about the causes of peers' failures. findings.toml has one entry for each."""

import tomllib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kernproof._harness.results import CheckRow, Failure

KINDS = {
    "bug": "A wrong value or a crash, which a script shows without kernproof.",
    "suspected bug": "The same, but its script does not show it on this machine. Most need a GPU for that.",
    "unreviewed": "Its cause has not been looked into.",
    "imprecise": "It rounds more than the contract allows.",
    "undefined": "It relies on what Triton leaves undefined, and is right where that goes its way.",
    "harmless": "It breaks the contract in a way that the library's own engine never sees.",
    "limit": "An input that the library refuses, or says that it does not take.",
    "convention": "A choice with a good reason, such as how ties round.",
}
_REFUSALS = ("raised AssertionError", "raised ValueError", "raised NotImplementedError")


class Reviewed(NamedTuple):
    peer: str
    case: str
    kind: str
    reason: str


@cache
def all_reviewed() -> list[Reviewed]:
    return [Reviewed(**each) for each in tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["finding"]]


def reviewed_of(row: CheckRow) -> list[Reviewed]:
    return [
        each for each in all_reviewed() if row.backend == f"peer:{each.peer}" and each.case.startswith(f"{row.op}:")
    ]


def kind_and_reason(row: CheckRow, failure: Failure) -> tuple[str, str]:
    for each in reviewed_of(row):
        if each.case == failure.case:
            return "suspected bug" if each.kind == "bug" and not failure.is_reproduced else each.kind, each.reason
    if failure.mended_by:
        return "convention", f"It passes with {', '.join(f'{name}={to}' for name, to in failure.mended_by.items())}."
    return "limit" if failure.what.startswith(_REFUSALS) else "unreviewed", ""
