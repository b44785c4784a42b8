"""What went wrong in one case, in words and numbers that can leave the process that found it."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.nn.functional import adaptive_avg_pool2d

from kernproof._harness.contracts import Violation, as_bits
from kernproof._harness.recipe import Recipe
from kernproof._harness.worker import ALLOCATED, HUNG
from kernproof._interpreter.watch import Seen

OR_NAN = ", or produces NaN"
_MAP_ROWS, _MAP_COLUMNS = 24, 64


@dataclass
class Finding:
    kind: str
    """"contract", "result", "memory", "property", "race", "compile", "float mode", "raised" or "crash", which shrinking
    keeps. "unsupported" and "inconclusive" say why there is no verdict. "no room" and "too slow" only leave their
    case out, and the first of them makes a pass narrow."""
    what: str
    causes: list[str] = field(default_factory=list)
    hints: dict[str, Sequence[float]] = field(default_factory=dict)
    shape: list[int] = field(default_factory=list)
    first_column: int = 0
    """Of the wrong elements, along the last axis."""
    wrong: int = 0
    """How many there are."""
    error_map: list[list[float]] = field(default_factory=list)
    """The share of wrong elements in each tile of the tensor, with all axes but the last as rows."""
    element: tuple[str, int | None] | None = None
    """The tensor that is wrong, and the flat index of its first wrong element if the rule is about single ones."""
    write: Literal["", "stray", "to an input"] = ""
    """Of a "memory" failure that was found after the call. `element` names the input."""
    seen: Seen = field(default_factory=Seen)

    @property
    def is_verdict(self) -> bool:
        return self.kind not in ("unsupported", "inconclusive", "no room", "too slow")

    @property
    def is_hang(self) -> bool:
        return self.what.startswith(HUNG)

    @property
    def is_over_memory_limit(self) -> bool:
        return self.what.startswith(ALLOCATED)

    @property
    def is_slow_to_repeat(self) -> bool:
        return self.is_hang or self.is_over_memory_limit


@dataclass
class Compilation:
    """Not beside the compiler, since a process that receives it must not import Triton: a peer may bring its own."""

    failures: list[tuple[Recipe, str]] = field(default_factory=list)
    """One for each kernel that a GPU would refuse."""
    notes: list[str] = field(default_factory=list)


class Failed(Exception):
    def __init__(self, kind: str, what: str, *causes: str, **fields: Any) -> None:
        super().__init__(what)
        self.finding = Finding(kind, what, list(causes), **fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return Failed, (self.finding.kind, self.finding.what), vars(self)


def is_out_of_memory(error: BaseException) -> bool:
    is_refused = getattr(error, "errno", None) == errno.ENOMEM or "can't allocate memory" in str(error)
    return is_refused or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def needing_room() -> Iterator[None]:
    """Around the harness's own work. When a kernel runs out of memory, that has become `Failed` before this."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        place = "GPU" if isinstance(error, torch.OutOfMemoryError) else "process"
        left_out = f"cases too large for the {place}'s memory"
        raise Failed("no room", f"the {place} has no room for this case's tensors", left_out) from None


def describe(violation: Violation, kind: str, stored: torch.Tensor | None, unwritten: torch.Tensor | None) -> Finding:
    """`stored` is the tensor that the kernel produced, and `unwritten` what it would hold had it been left alone."""
    wrong, count = violation.wrong, int(violation.wrong.sum())
    flat = wrong.flatten().byte().argmax()
    first = tuple(map(int, torch.unravel_index(flat, wrong.shape)))
    expected = "" if violation.expected is None else f", expected {_number(violation.expected[first])}"
    what = (
        f"{violation}: {violation.name}{list(first)} is {_number(violation.got[first])}{expected}"
        f" ({count:,} of {wrong.numel():,} wrong)"
    )
    untouched = (
        violation.expected is not None
        and stored is not None
        and unwritten is not None
        and stored.shape == wrong.shape
        and bool((as_bits(stored) == as_bits(unwritten))[wrong].all())
    )
    cause = violation.cause or _pattern(violation)
    if untouched:  # one of the poisons is itself a NaN
        is_nan = violation.got.double()[wrong].isnan().all()
        cause = f"never writes these elements of {violation.name}" + (OR_NAN if is_nan else "")
    matrix = wrong.reshape(-1, wrong.shape[-1])
    tiling = (min(matrix.shape[0], _MAP_ROWS), min(matrix.shape[1], _MAP_COLUMNS))
    tiles = adaptive_avg_pool2d(matrix[None].float(), tiling)[0]
    error_map = ((tiles * 100).ceil().double() / 100).tolist()
    first_column = int(matrix.any(dim=0).nonzero()[0])
    is_elementwise = stored is not None and stored.shape == wrong.shape and violation.expected is not None
    element = (violation.name, int(flat) if is_elementwise else None)
    causes = [cause] if cause else []
    return Finding(kind, what, causes, violation.hints, list(wrong.shape), first_column, count, error_map, element)


def _pattern(violation: Violation) -> str | None:
    got = violation.got.double()
    if got[violation.wrong].isnan().all():
        return "produces NaN"
    if got[violation.wrong].isinf().all():
        return "produces infinity"
    if violation.expected is None:
        return None
    if got.numel() > 1 and not got.any():
        return f"returns all zeros for {violation.name}"
    ratios = (got / violation.expected.double())[violation.wrong]
    ratio = float(ratios[0])
    if (
        len(ratios) > 1
        and ratio
        and abs(ratio - 1) > 1e-3
        and ((ratios / ratio - 1).abs() < 1e-3 * abs(ratio - 1)).all()
    ):
        return f"every wrong value of {violation.name} is {ratio:.5g} times the right one"
    if violation.got.dtype == torch.float32 and violation.expected.is_floating_point():
        for narrow in (torch.bfloat16, torch.float16):
            if (got.to(narrow) == got).all() and ((ratios - 1).abs() <= 2 * torch.finfo(narrow).eps).all():
                return f"computes {violation.name} in a 16-bit float instead of float32"
    return None


def _number(element: torch.Tensor) -> str:
    return f"{element.double().item():.9g}" if element.is_floating_point() else str(element.item())
