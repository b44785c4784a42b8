"""Named ways in which right kernels differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernproof._errors import UsageError

Setting = str | float


@dataclass(frozen=True)
class Convention:
    name: str
    settings: tuple[Setting, ...]
    """The reference's setting, then the others that libraries use."""
    meaning: str
    span: tuple[float, float] | None = None
    """Any number in this range may be declared too."""
    defaults: Mapping[Setting, Mapping[str, Any]] = field(default_factory=dict)
    """Options whose default a setting changes."""

    def parse(self, given: object) -> Setting:
        text = str(given).strip().lower()
        try:
            setting: Setting = text if text in self.settings else float(text)
        except ValueError:
            setting = text
        if setting in self.settings:
            return setting
        if self.span and isinstance(setting, float) and self.span[0] <= setting <= self.span[1]:
            return setting
        known = f"from {self.span[0]:g} to {self.span[1]:g}" if self.span else " or ".join(map(str, self.settings))
        raise UsageError(f"the convention {self.name} can be {known}, not {given!r}")
