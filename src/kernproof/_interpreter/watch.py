"""What the harness tells the interpreter about a call, and what it learns. Importing this does not import Triton."""

from dataclasses import dataclass, field
from typing import NamedTuple


class CannotInterpret(NotImplementedError):
    """The kernel uses something that the interpreter would get wrong. That is no verdict on the kernel."""


class MemoryFault(IndexError):
    """An active lane of a load or store is outside every tensor."""


class Region(NamedTuple):
    """A tensor's bytes, and the allocation around them."""

    name: str
    start: int
    end: int
    storage: int


@dataclass
class Watch:
    launches: int = 0
    regions: list[Region] = field(default_factory=list)
    """The harness's tensors. Any other tensor may be used up to the ends of its storage."""
    poison: int = 0xFF
    """The byte that fills the masked lanes of a load without `other`, which a GPU leaves undefined."""
    backwards: bool = False
    """Run the programs last to first: a GPU promises no order."""
    filled: dict[str, bool] = field(default_factory=dict)
    """The loads that had masked lanes, by file and line, and whether each has an `other`."""
    refill: tuple[str, float] | None = None
    """One of those loads ("" for all that lack `other`), and a filler to try in it."""


watch = Watch()
