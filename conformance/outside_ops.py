"""Ops that are not ours: from a user's file, or from a package's entry point in the group `kernproof.ops`."""

import sys
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from pkgutil import iter_modules

from kernproof._errors import UsageError
from kernproof._harness import fork_server
from kernproof._harness.buffers import explain
from kernproof._harness.candidates import import_function
from kernproof._harness.runner import Limits
from kernproof._harness.spec import adopted, spec_for
from kernproof._harness.worker import Crashed, Worker
from kernproof._problems.problem import Problem, pickled_spec
from kernproof._schema import Op
from kernproof._schema.registry import unknown
from kernproof.reference.formulas import all_ops

_SECONDS_TO_IMPORT = 300
_from_files: dict[str, Op] = {}
"""Those that this command has named. Each hides any other op of its name."""


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {each.name: each for each in entry_points(group="kernproof.ops") if each.name not in all_ops()}


def forget_files() -> None:
    _from_files.clear()
    _imported.cache_clear()


def all_op_names() -> list[str]:
    return [*all_ops(), *sorted(_entry_points())]


def name_as_known(name: str) -> str:
    """For a name in any letter case, which must never be taken for a file to import."""
    known = {each.lower(): each for each in (*all_op_names(), *_from_files)}
    if name.lower() not in known:
        raise unknown("op", name, known.values())
    return known[name.lower()]


def find_any_op(name: str) -> Op:
    """By its name, as FILE.py:FUNCTION or MODULE:FUNCTION, or as a problem's FILE.py."""
    if ":" in name or name.lower().endswith(".py"):
        return _imported(name)
    if found := _from_files.get(name) or all_ops().get(name):
        return found
    if name in _entry_points():
        return _installed(name)
    raise unknown("op", name, all_op_names())


@cache
def _imported(reference: str) -> Op:
    if ":" in reference and not all(reference.rpartition(":")[::2]):
        raise UsageError(f"--op must be a name, FILE.py:FUNCTION or MODULE:FUNCTION, got {reference!r}")
    try:
        with Worker(_Importer, Limits.memory) as importer:
            pickled, path = importer.call(_SECONDS_TO_IMPORT, "spec_at", reference)
    except Crashed as crash:
        raise UsageError(f"{reference} does not import: it {crash}") from None
    _extend_path(path)
    spec = adopted(pickled)
    if ":" not in reference and spec.name in all_op_names():
        raise UsageError(f"{reference} has the name of another op; rename the file")
    if _from_files.setdefault(spec.name, spec.op) is not spec.op:
        raise UsageError(f"two of the ops are called {spec.name}")
    spec.source = reference
    return spec.op


def _extend_path(path: list[str]) -> None:
    """The op's folder comes last if that changes nothing, or an answer could put its own `sympy.py` there."""
    folders = [each for each in path if each not in sys.path]
    shadows = any(PathFinder.find_spec(module.name) for module in iter_modules(folders))
    sys.path[:] = path if shadows else [*sys.path, *folders]


class _Importer:
    """In a process of its own. The file may hold the candidate too, and start a GPU or crash as it loads."""

    def spec_at(self, reference: str) -> tuple[bytes, list[str]]:
        if ":" not in reference:
            sys.path.insert(0, str(Path(reference).expanduser().resolve().parent))
            return pickled_spec(Problem.read(reference)), sys.path
        return spec_for(_required(import_function(reference), reference)).by_value, sys.path


@cache
def _installed(name: str) -> Op:
    fork_server.start()
    entry_point = _entry_points()[name]
    try:
        op = _required(entry_point.load(), entry_point.value)
    except Exception as error:
        raise UsageError(f"the op {name} = {entry_point.value} does not load: {explain(error)}") from None
    if op.name != name:
        raise UsageError(f"the entry point {name} = {entry_point.value} must be an op of that name")
    spec_for(op).source = ""
    return op


def _required(found: object, reference: str) -> Op:
    if not isinstance(found, Op):
        raise UsageError(
            f'{reference} is no op: put @kernproof.op(x="M K", ...) above it, with a shape for each tensor'
        )
    return found
