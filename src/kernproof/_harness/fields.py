"""The fields that recipes are made of. Drawing, parsing, shrinking and narrowing all go by them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from urllib.parse import unquote

from kernproof._backends.declaration import DTYPES
from kernproof._errors import UsageError

Value = int | str

_PRIMES = (5, 11, 13, 23, 37, 53, 101, 193, 389, 769, 1543, 3079, 6151, 12289, 24593, 49157, 98317)
_MODEL_SIZES = (24, 48, 80, 96, 160, 192, 576, 768, 1536, 3584, 5120, 7168, 11008, 14336, 28672, 50257, 128256, 151936)
_BAND_ENDS = (0, 1, 4, 16, 64, 256, 1024, 4096, 16384, 65535, 2**62)


@dataclass(frozen=True)
class Size:
    """A dimension. Name it as the schema's shapes do, so that `multiple_of` and `at_most` apply to it."""

    largest: int
    """The most that served models use. Kernels hide their limits there, so cases reach it."""
    least: int = 0
    usual: int = 40
    """Its range in the cases that are about another size."""
    interpreted: int | None = None
    """For a size that usually becomes the number of programs: above this, an interpreted case counts as large."""
    default: int = 1
    option: str | None = None
    """The option that a value other than `default` needs."""
    works_at_zero: bool = False
    """The op still has something to compute, so such a case counts."""

    @cached_property
    def edges(self) -> tuple[int, ...]:
        """Either side of every vector and tile width, primes, and the sizes of real models."""
        around_powers = (2**power + step for power in range(32) for step in (-1, 0, 1))
        candidates = {*around_powers, *_PRIMES, *_MODEL_SIZES, self.least, self.largest}
        return tuple(sorted(size for size in candidates if self.least <= size <= self.largest))

    @cached_property
    def bands(self) -> tuple[range, ...]:
        """A kernel's thresholds are unknown, so the plan has one at every factor of four."""
        bands = (range(max(below + 1, self.least), min(top, self.largest) + 1) for below, top in pairwise(_BAND_ENDS))
        return tuple(filter(None, bands))

    def parse(self, name: str, text: str) -> int:
        return _whole_number(name, text, self.least, 16 * self.largest + 1024)


class Choice:
    """One of a few words or numbers. The first is the default and the simplest, and must stay so: lines omit it."""

    def __init__(
        self, *values: Value, option: str | None = None, rare: bool = False, telling: Sequence[Value] = ()
    ) -> None:
        """`option` is the option that any value but the first needs. With `rare`, most cases have the first.

        Large cases are few, so they take the `telling` values in turn: those that are served and hide no fault.
        """
        self.values = values
        self.drawn = tuple(value for value in values if value != "weights")
        """A checkpoint's values, and the follow-up of that name, get cases of their own."""
        self.default = values[0]
        self.option = option
        self.rare = rare
        self.telling = tuple(telling) or (*[self.default] * (3 * len(values) * rare + bool(option)), *self.drawn)

    def parse(self, name: str, text: str) -> Value:
        for value in self.values:
            if str(value).lower() == text.lower():
                return value
        raise UsageError(f"{name} must be one of {', '.join(map(str, self.values))}, got {text!r}")


class FloatType(Choice):
    """A dtype that a kernel's declared `dtypes` narrow."""

    def __init__(self, *values: str) -> None:
        values = values or tuple(DTYPES)
        super().__init__(*values, telling=(*values, *({"bf16"} & set(values))))


@dataclass(frozen=True)
class Label:
    """A number or text that is carried along, and neither drawn nor shrunk."""

    default: Value
    option = None

    def parse(self, name: str, text: str) -> Value:
        if not isinstance(self.default, str):
            return _whole_number(name, text, 0, 2**62)
        if not text.isprintable():
            raise UsageError(f"{name} must be printable text, with %XX for other bytes, got {text!r}")
        return unquote(text)


Field = Size | Choice | Label


def _whole_number(name: str, text: str, least: int, most: int) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
        raise UsageError(f"{name} must be a whole number from {least} to {most}, got {text!r}")
    return int(text)
