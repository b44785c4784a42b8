"""Known-failure files: a vendor's own list of the cases that its kernels are known to get wrong."""

import operator
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernproof._errors import UsageError
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import Spec, spec_of
from kernproof._schema.registry import unknown

MAX_BYTES = 1 << 20
_KEYS = ("op", "backend", "when", "reason")
_COMPARISON = re.compile(r"\s*(<=|>=|<|>|not multiple of)\s*([1-9][0-9]{0,17}|0)\s*", re.IGNORECASE)
_OPERATORS: dict[str, Callable[[int, int], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "not multiple of": lambda size, by: size % by if by else size,
}


@dataclass(frozen=True, eq=False)
class Known:
    op: str
    backend: str | None
    when: Mapping[str, list[Callable[[Any], Any]]]
    reason: str
    place: str

    def applies(self, op: str, backend: str) -> bool:
        return self.op == op and (self.backend is None or self.backend.lower() == backend.lower())

    def covers(self, recipe: Recipe) -> bool:
        return all(any(test(recipe[name]) for test in tests) for name, tests in self.when.items())


def read_known(path: Path) -> list[Known]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES} bytes")
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise UsageError(f"{path}: it is nested too deeply") from None
    except UnicodeError:
        raise UsageError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if (version := document.pop("format", 1)) != 1:
        raise UsageError(f"{path}: it has format {version!r}, and this kernproof reads format 1")
    entries = document.pop("known", [])
    if document or not isinstance(entries, list):
        raise UsageError(f"{path}: expected only [[known]] tables, found {next(iter(document), '[known]')!r}")
    known = []
    for number, entry in enumerate(entries, start=1):
        place = f"{path}, entry {number}"
        try:
            known.append(_entry(entry, place))
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from None
    return known


def _entry(entry: Any, place: str) -> Known:
    if not isinstance(entry, dict):
        raise UsageError("expected a [[known]] table")
    for key, value in entry.items():
        if key not in _KEYS:
            raise unknown("key", key, _KEYS)
        if not isinstance(value, dict if key == "when" else str):
            raise UsageError(f"{key} must be {'a table' if key == 'when' else 'a string'}, got {value!r}")
    for key in ("op", "reason"):
        if not entry.get(key, "").strip():
            raise UsageError(f'it needs {key} = "..."')
    spec = spec_of(entry["op"].strip().lower())
    when = {name: [_test(spec, name, each) for each in given] for name, given in _conditions(entry.get("when", {}))}
    return Known(spec.name, entry["backend"].strip() if "backend" in entry else None, when, entry["reason"], place)


def _conditions(table: Mapping[str, Any]) -> list[tuple[str, list[Any]]]:
    """TOML reads the key x.layout as a nested table."""
    flat = [
        pair
        for name, value in table.items()
        for pair in (
            [(f"{name}.{key}", each) for key, each in value.items()] if isinstance(value, dict) else [(name, value)]
        )
    ]
    return [(name, value if isinstance(value, list) else [value]) for name, value in flat]


def _test(spec: Spec, name: str, given: Any) -> Callable[[Any], Any]:
    if name not in spec.all_fields:
        raise unknown(f"field of {spec.name}", name, spec.all_fields)
    if name in spec.sizes and (comparison := _COMPARISON.fullmatch(str(given))):
        return lambda size: _OPERATORS[comparison[1].lower()](size, int(comparison[2]))
    wanted = spec.all_fields[name].parse(name, str(given).strip())
    return lambda value: value == wanted
