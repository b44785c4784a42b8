"""Moves a recipe to the nearest one that a kernel supports, and says what that left out."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kernproof._backends import Declaration
from kernproof._errors import UsageError
from kernproof._harness.fields import Choice, FloatType, Value
from kernproof._harness.layouts import ALLOWED
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import Spec
from kernproof._integers import round_up
from kernproof._schema.registry import unknown

_ROUNDS = 6


@dataclass(frozen=True)
class Support:
    """All that the harness knows of a kernel, outside the process that runs it."""

    declaration: Declaration
    options: frozenset[str]
    takes_out: bool
    how: str
    conventions: dict[str, Any] = field(default_factory=dict)
    """Those that differ from the reference's."""
    version: str = ""

    def __hash__(self) -> int:
        return hash((self.options, self.takes_out, self.how))


class Narrower:
    def __init__(self, spec: Spec, support: Support) -> None:
        self.spec = spec
        self.declaration = declaration = support.declaration
        self.allowed: dict[str, tuple[list[Value], str]] = {}
        for name in (*declaration.multiple_of, *declaration.at_most):
            if name not in spec.sizes:
                raise unknown(f"size of {spec.name}", name, spec.sizes)
        for name, each in spec.all_fields.items():
            if each.option and each.option not in support.options:
                self.allowed[name] = ([each.default], f"option {each.option}")
            elif isinstance(each, FloatType):
                self._allow(name, declaration.dtypes, "dtype {value}")
            elif name in spec.layouts:
                self._allow(name, (*ALLOWED[declaration.contiguous], "absent"), "non-contiguous tensors")
        if not support.takes_out:
            self.allowed["out.layout"] = (["contiguous"], "")
        for name, words in declaration.only.items():
            for target in spec.layouts if name == "layout" else (name,):
                if target not in spec.all_fields:
                    raise unknown(f"field of {spec.name}", name, [*spec.all_fields, "layout"])
                values = [spec.all_fields[target].parse(name, word) for word in words]
                before = self.allowed.get(target, (values, ""))
                reason = before[1] if len(before[0]) == 1 and target in self.allowed else f"other values of {name}"
                self.allowed[target] = ([value for value in values if value in before[0]] or before[0], reason)
        self.allowed = {name: rule for name, rule in self.allowed.items() if name in spec.all_fields}
        for name, (values, _) in self.allowed.items():
            if not values:
                raise UsageError(f"the declared support leaves {spec.name} no value for {name}")

    def fit(self, recipe: Recipe) -> tuple[Recipe | None, set[str]]:
        """Settling may undo what narrowing did, so they take turns. None if they never agree."""
        reasons: set[str] = set()
        recipe = self.spec.settle(recipe)
        for _ in range(_ROUNDS):
            changes = self._changes(recipe)
            if not changes:
                return recipe, reasons - {""}
            reasons |= {reason for _, reason in changes.values()}
            recipe = self.spec.settle(recipe.but(**{name: value for name, (value, _) in changes.items()}))
        return None, reasons - {""}

    def values(self, name: str) -> list[Value]:
        """Those of a choice that can be drawn."""
        choice = self.spec.all_fields[name]
        assert isinstance(choice, Choice)
        return [each for each in choice.drawn if name not in self.allowed or each in self.allowed[name][0]]

    @cached_property
    def choices(self) -> dict[str, list[Value]]:
        """The same for each of the op's own choices, and for the follow-up."""
        fields = {**self.spec.fields, "then": self.spec.all_fields["then"]}
        return {name: self.values(name) for name, each in fields.items() if isinstance(each, Choice)}

    def _allow(self, name: str, values: tuple[str, ...], reason: str) -> None:
        choice = self.spec.all_fields[name]
        assert isinstance(choice, Choice)
        self.allowed[name] = ([value for value in choice.values if value in values], reason)

    def _changes(self, recipe: Recipe) -> dict[str, tuple[Value, str]]:
        changes: dict[str, tuple[Value, str]] = {}
        for name, (values, reason) in self.allowed.items():
            if recipe[name] not in values:
                changes[name] = (values[recipe.seed % len(values)], reason.format(value=recipe[name]))
        for name in (*self.declaration.multiple_of, *self.declaration.at_most):
            multiple, most = self.declaration.multiple_of.get(name, 1), self.declaration.at_most.get(name)
            size = round_up(recipe[name], multiple)
            if most is not None and size > most:
                changes[name] = (max(most // multiple, 1) * multiple, f"{name} above {most}")
            elif size != recipe[name]:
                changes[name] = (size, f"{name} not a multiple of {multiple}")
        return changes
