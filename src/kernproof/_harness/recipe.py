"""A recipe says how to build one case. It prints as one line, which builds the same case on any machine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import torch

from kernproof._backends.declaration import DTYPES
from kernproof._errors import UsageError
from kernproof._harness.fields import Field, Value
from kernproof._integers import round_up
from kernproof._schema.registry import unknown

MAX_LINE = 4096


@dataclass(frozen=True)
class Recipe:
    """Its fields read as attributes: `recipe.M`, `recipe.values`."""

    op: str
    settings: Mapping[str, Value]

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["settings"][name]
        except KeyError:
            raise AttributeError(name) from None

    def __getitem__(self, name: str) -> Any:
        return self.settings[name]

    def __hash__(self) -> int:
        return hash((self.op, *self.settings.values()))

    def but(self, **changes: Value) -> "Recipe":
        return Recipe(self.op, {**self.settings, **changes})

    def rounded_up(self, **multiples: int | str) -> "Recipe":
        """With each of these sizes a multiple of its number. A word, as a group size of "row" is, asks for none."""
        return self.but(**{name: round_up(self[name], of) for name, of in multiples.items() if isinstance(of, int)})

    def torch_dtype(self, field: str = "dtype") -> torch.dtype:
        return DTYPES[self[field]]


def format_settings(recipe: Recipe, fields: Mapping[str, Field], always: Mapping[str, Field]) -> str:
    shown = (name for name, field in fields.items() if name in always or recipe[name] != field.default)
    return ",".join(f"{name}={quote(str(recipe[name]), safe='')}" for name in shown)


def parse_settings(op: str, text: str, fields: Mapping[str, Field]) -> Recipe:
    """A field that the text leaves out has its default, so old lines keep their meaning when fields are added."""
    if len(text) > MAX_LINE:
        raise UsageError(f"a case is at most {MAX_LINE} characters long, got {len(text)}")
    given: dict[str, Value] = {}
    for part in filter(None, map(str.strip, text.split(","))):
        name, equals, value = map(str.strip, part.partition("="))
        if not equals:
            raise UsageError(f"expected NAME=VALUE in the case, got {part!r}")
        if name not in fields:
            raise unknown(f"field of {op}", name, fields)
        if name in given:
            raise UsageError(f"the case gives {name} twice")
        given[name] = fields[name].parse(name, value)
    return Recipe(op, {name: given.get(name, field.default) for name, field in fields.items()})
