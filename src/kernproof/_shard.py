"""`--shard I/N`: one of N parts of a run. It imports no torch, since the pytest plugin uses it."""

import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

from kernproof._errors import UsageError

Item = TypeVar("Item")

MAX_SHARDS = 1000


class Shard(NamedTuple):
    number: int
    of: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*([0-9]{1,4})\s*/\s*([0-9]{1,4})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
            raise UsageError(f"--shard takes I/N with 1 <= I <= N <= {MAX_SHARDS}, such as 2/4, got {text!r}")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"

    def share_of(self, items: Sequence[Item]) -> Sequence[Item]:
        """Dealt in turn, for a list that is the same on every machine."""
        return items[self.number - 1 :: self.of]

    def holds(self, name: str) -> bool:
        """By name alone, for lists that may differ, as pytest's does where an optional package is missing."""
        return zlib.crc32(name.encode(errors="backslashreplace")) % self.of == self.number - 1
