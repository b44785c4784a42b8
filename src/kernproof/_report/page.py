"""Results as one self-contained page: no script, no request, and every name and message escaped."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined

from kernproof._harness.results import NOT_TIMED, BenchRow, CheckRow, counted
from kernproof._report import units
from kernproof._report.store import Environment as Facts
from kernproof._report.store import Run

_MAX_MAP_SIDE = 128
_MAX_AXES = 64
_WORST_FIRST = ("crash", "fail", "inconclusive", "known", "pass", "unsupported")


def templates() -> Environment:
    loader = PackageLoader("kernproof._report")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def render(runs: Mapping[str, Run], problems: Sequence[str] = ()) -> str:
    """`runs` are by the name to show for each. `problems` say why they are not the whole story."""
    template = templates().get_template("report.html")
    checks = [(name, row) for name, run in runs.items() for row in run.checks]
    cells: dict[tuple[str, str, str], list[tuple[int, CheckRow]]] = {}
    for number, (name, row) in sorted(enumerate(checks), key=lambda each: _WORST_FIRST.index(each[1][1].status)):
        cells.setdefault((row.op, name, row.backend), []).append((number, row))
    races = [
        (name, op, case, sorted(rows, key=lambda row: row.seconds))
        for name, run in runs.items()
        for (op, case), rows in groupby(run.timings, key=lambda row: (row.op, row.case))
    ]
    return template.render(
        runs=runs,
        problems=[*problems, *(gap for run in runs.values() for gap in run.gaps())],
        checks=checks,
        totals=Counter((row.status, NOT_TIMED if row.verdict == NOT_TIMED else row.status) for _, row in checks),
        ops=list(dict.fromkeys(row.op for _, row in checks)),
        columns=list(dict.fromkeys((name, row.backend) for name, row in checks)),
        cells=cells,
        races=races,
        units=units,
        counted=counted,
        map_side=_MAX_MAP_SIDE,
        extent=_extent,
        machine=_machine,
    )


def _extent(shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of the matrix that an error map is of."""
    *others, last = [min(abs(size), 2**63) for size in shape[-_MAX_AXES:]] or [1]
    return math.prod(others), last


def _machine(facts: Facts, rows: Sequence[BenchRow]) -> str:
    """A row that does not name its device may have run on either."""
    devices, parts = {row.device.partition(":")[0] for row in rows}, []
    if facts.get("gpu") and devices != {"cpu"}:
        parts.append(str(facts["gpu"]))
    if facts.get("cpu") and (not parts or devices & {"cpu", ""}):
        parts.append(f"{facts['cpu']}, {facts['threads']} thread(s)" if facts.get("threads") else str(facts["cpu"]))
    torch = [f"torch {facts['torch']}"] if facts.get("torch") else []
    return " · ".join([*(parts or ["an unnamed machine"]), *torch])
