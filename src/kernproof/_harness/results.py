"""Result rows, as they are stored. A field may be added, with a default; none is ever removed or redefined."""

import os
import re
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["pass", "fail", "crash", "unsupported", "known", "inconclusive"]
How = Literal["native", "interpreted", "emulated", "compiled"]

NOT_TIMED = "not timed"
"""Starts the note of a kernel that `bench` left out, though it takes the op."""


@dataclass
class Failure:
    what: str
    case: str
    replay: str = ""
    causes: list[str] = field(default_factory=list)
    conventions: dict[str, str | float] = field(default_factory=dict)
    """Under which every case passes."""
    shape: list[int] = field(default_factory=list)
    error_map: list[list[float]] = field(default_factory=list)
    mapped_case: str = ""
    """The larger case that `shape` and `error_map` are of, if the smallest has too few elements to show a pattern."""
    mended_by: dict[str, str | float] = field(default_factory=dict)
    """Conventions under which this case passes."""
    assumed: dict[str, str | float] = field(default_factory=dict)
    """Those that mend an earlier failure, and under which this one was found."""
    script: str = ""
    is_reproduced: bool = False
    """From `kernproof table`: the failure as a script without kernproof, and whether that was seen to show it."""

    def lines(self) -> list[tuple[str, str]]:
        """Labelled lines for a person."""
        lines = [("what", self.what), *[("case", self.case)] * bool(self.case)]
        lines += [("likely", cause) for cause in self.causes]
        if self.conventions:
            lines.append(("passes", f"under another convention: {_as_flags(self.conventions)}"))
        elif self.mended_by:
            lines.append(("hint", f"this case passes under {_as_flags(self.mended_by)}"))
        return [*lines, ("replay", _printable(self.replay))] if self.replay else lines


@dataclass
class CheckRow:
    op: str
    backend: str
    status: Status
    how: How
    cases: int
    profile: str = ""
    seed: int = 0
    weight_cases: int = 0
    left_out: dict[str, int] = field(default_factory=dict)
    """Cases that the kernel's declared support changed or removed, or that the GPU had no room for, by reason."""
    capped: dict[str, int] = field(default_factory=dict)
    """Cases that the profile or its time budget left out, by reason."""
    conventions: dict[str, str | float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    known: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    failure: Failure | None = None
    version: str = ""
    more_failures: list[Failure] = field(default_factory=list)
    """Those after the first that differ from it."""
    largest: dict[str, int] = field(default_factory=dict)
    """Each size's largest value in a case that passed."""
    largest_case: str = ""
    """The one with the most work."""
    worst_error: float | None = None
    """As a share of its bound. None where the contract has no bound."""
    smallest_bias: float | None = None
    """Of a sampler: by how much a token's share would have had to be off to be seen."""
    unmet: dict[str, list[str]] = field(default_factory=dict)
    """For a band of a size, the bands and options that the time budget left it no case with."""
    unrun: str = ""
    """The lines of the kernel's own functions that no case ran."""
    narrow: bool = False
    """It passed, but `left_out` is not empty."""
    done_by: str = ""
    """Under --strict: "kernel", "torch", "kernel and torch" or "neither"."""
    declared: list[str] = field(default_factory=list)
    """From `kernproof table`: the kernel's declaration, as flags."""

    @property
    def failures(self) -> list[Failure]:
        return [self.failure, *self.more_failures] if self.failure else []

    @property
    def failed(self) -> bool:
        return self.status in ("fail", "crash")

    @property
    def verdict(self) -> str:
        if self.status == "unsupported" and any(note.startswith(NOT_TIMED) for note in self.notes):
            return NOT_TIMED
        return "pass (narrow)" if self.status == "pass" and self.left_out else self.status

    @property
    def reason(self) -> str:
        """Why an unsupported row did not run."""
        return "; ".join(note.removeprefix(NOT_TIMED).lstrip(": ") for note in self.notes) or counted(self.left_out)

    def remarks(self) -> list[str]:
        """All that keeps this from being a plain, full pass, but for the failure and the profile."""
        conventions = [f"{name}={_short(setting)}" for name, setting in self.conventions.items()]
        return [
            *([f"left out: {counted(self.left_out)}"] if self.left_out else []),
            *([f"conventions: {', '.join(conventions)}"] if conventions else []),
            *(f"known failure: {reason}" for reason in self.known),
            *(f"stale known failure, no case of it fails under this profile and seed: {place}" for place in self.stale),
            *([f"work done by: {self.done_by}"] if self.done_by else []),
            *([f"never ran: {self.unrun}"] if self.unrun else []),
            *self.notes,
        ]

    def reach(self) -> list[str]:
        """How far a pass goes."""
        if not self.largest or self.failed:
            return []
        sizes = ", ".join(f"{name}={size}" for name, size in self.largest.items())
        lines = [f"reached {sizes}; together {self.largest_case}"]
        if self.worst_error is not None:
            lines.append(f"the worst error is {self.worst_error:.0%} of its bound")
        if self.smallest_bias is not None:
            lines.append(f"a share of the draws that is off by {self.smallest_bias:.2g} would have been seen")
        if pairs := [f"{band} with {other}" for band, others in self.unmet.items() for other in others[:1]]:
            count = sum(map(len, self.unmet.values()))
            lines.append(f"{count} pair(s) of sizes and options were left out, the cheapest: {'; '.join(pairs[:2])}")
        return lines


@dataclass
class BenchRow:
    op: str
    case: str
    backend: str
    seconds: float
    """The median call."""
    peer: bool
    how: How = "native"
    recipe: str = ""
    calls: int = 0
    spread: float = 0.0
    """The interquartile range over the median."""
    bytes_per_second: float = 0.0
    flops_per_second: float = 0.0
    share_of_limit: float = 0.0
    limit: str = ""
    """What was measured beside it: "copy" or "matmul"."""
    speedup: float | None = None
    """Over the fastest peer of the same run, on the same device."""
    notes: list[str] = field(default_factory=list)
    version: str = ""
    extra_bytes: int | None = None
    """The most memory that a call took besides the tensors it was given. Peers are not measured."""
    device: str = ""
    busy: bool = False
    """Other programs were using the processor just before or after, so the time may be far off."""
    host_seconds: float | None = None
    """On a GPU, how long the host takes to launch a call."""
    pack_seconds: float | None = None
    """What its `pack` takes, which is no part of `seconds`."""
    speedup_over_ours: float | None = None
    """Of an outside kernel, over the fastest of kernproof's own in the same run."""
    baseline_ratio: float | None = None
    """Its time over that of --baseline."""
    slower: bool = False
    """Than the baseline, in every round."""


Row = CheckRow | BenchRow


def report(row: CheckRow) -> str:
    failure = [f"{label}: {text}" for each in row.failures for label, text in each.lines()]
    heading = f"{row.op} on {row.backend}: {row.verdict} ({row.how}, {row.cases} cases, profile {row.profile})"
    return "\n  ".join([heading, *failure, *row.remarks(), *row.reach()])


def counted(reasons: dict[str, int]) -> str:
    return ", ".join(f"{reason} ({count})" for reason, count in reasons.items())


def _printable(command: str) -> str:
    """The same shell command. A tab or a no-break space would not survive being shown and copied."""
    try:
        return command if command.isprintable() else " ".join(map(_printable_word, shlex.split(command)))
    except ValueError:  # a stored line may hold anything
        return command


def _printable_word(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    body = word.rstrip("\n")  # which $(...) would drop
    escaped = re.sub(rb"[^\w ./:=,]", lambda byte: b"\\%03o" % ord(byte[0]), os.fsencode(body)).decode()
    return f"\"$(printf '{escaped}')\"" + "$'\\n'" * (len(word) - len(body))


def _as_flags(conventions: dict[str, str | float]) -> str:
    return " ".join(f"--convention {name}={_short(setting)}" for name, setting in conventions.items())


def _short(setting: Any) -> str:
    return str(setting).removesuffix(".0")
