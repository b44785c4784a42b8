"""What the harness tells the interpreter about a call, and what it learns. Importing this does not import Triton."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_SECONDS_TO_EXTRAPOLATE = 0.1


class CannotInterpret(NotImplementedError):
    """The kernel uses something that the interpreter would get wrong. That is no verdict on the kernel."""


class MemoryFault(IndexError):
    """An active lane of a load or store is outside every tensor."""


class OutOfTime(BaseException):
    """The case would take the interpreter longer than it is allowed. Nothing on its way out may catch this."""


class Deadlock(Exception):
    """Every program that is left waits for another."""


class CannotCompile(Exception):
    """The GPU's compiler refuses the kernel."""

    def __init__(self, what: str, spares_other_configs: bool) -> None:
        super().__init__(what)
        self.spares_other_configs = spares_other_configs


class Race(NamedTuple):
    what: str
    is_certain: bool
    """If not, atomics may order the two accesses, or what is read may never be used."""
    has_atomics: bool


class Launched(NamedTuple):
    case: Any
    """The first that needed this specialisation."""
    rivals: list[Any]
    """The specialisations of the autotuner's other configs."""


class Planned(NamedTuple):
    specialisation: Any
    grid: tuple[int, ...]


class Region(NamedTuple):
    """A tensor's bytes, and the allocation around them."""

    name: str
    start: int
    end: int
    storage: int


@dataclass
class Seen:
    """During one case."""

    launches: int = 0
    filled: dict[str, bool] = field(default_factory=dict)
    """The loads that had masked lanes, by file and line, and whether each has an `other`."""
    tf32: str = ""
    """The file and line of a float32 `dot` that multiplied in tf32."""
    race: Race | None = None
    branches: set[Any] = field(default_factory=set)
    """Those that the candidate's own code took."""
    specialisations: set[tuple[str, str, int]] = field(default_factory=set)
    """The constants of the launches that can pick a path: by kernel and name, those that are small or powers of two."""
    needed: float = 0.0
    """About how many seconds a case that ran out of time would have taken."""


@dataclass
class Watch:
    """The process has one. Its settings change only through `using`, so that none outlasts its call."""

    seen: Seen = field(default_factory=Seen)
    regions: list[Region] = field(default_factory=list)
    """The harness's tensors. Any other tensor may be used up to the ends of its storage."""
    poison: int = 0xFF
    """The byte that fills the masked lanes of a load without `other`, which a GPU leaves undefined."""
    order: str = "forwards"
    """Of the programs, or "backwards" or "shuffled": a GPU promises none."""
    takes_turns: bool = False
    """Whether to run one program at a time, even where they could run in lockstep."""
    planned: list[Planned] | None = None
    """While this is set, launches are added to it and not run."""
    refill: tuple[str, float] | None = None
    """A load that had masked lanes ("" for all that lack `other`), and a filler to try in it."""
    without_tf32: bool = False
    case: Any = None
    """While this is set, launches are kept in `launched`, by their specialisation."""
    launched: dict[Any, Launched] = field(default_factory=dict)
    progress: tuple[float, float] = (0.0, 0.0)
    """When the current launch began, and the share of its programs that have run."""
    started: float = 0.0
    seconds: float = math.inf
    """The processor time at which the case began, and how much it may take."""

    @contextmanager
    def using(self, **settings: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in settings}
        vars(self).update(settings)
        try:
            yield
        finally:
            vars(self).update(before)

    def keep_time(self) -> None:
        now, (began, share) = time.process_time(), self.progress
        needed = now - self.started
        if share and now - began > _SECONDS_TO_EXTRAPOLATE:
            needed += (now - began) * (0.5 / share - 1) * (share < 0.5)  # too little rather than too much
        if needed > self.seconds:
            self.seen.needed = needed * (2 if share else 4)
            raise OutOfTime


watch = Watch()
