"""Times several candidates on one case. Each has a process of its own, and they take turns, so drift hits all alike."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from statistics import median, quantiles
from typing import Any, NamedTuple

from kernproof._backends.registry import is_ours
from kernproof._bench.judge import CLOCKS_APART, Verify
from kernproof._bench.roofline import Roofline
from kernproof._bench.timer import Turn
from kernproof._harness.conditions import Known
from kernproof._harness.failures import as_failure
from kernproof._harness.finding import Finding
from kernproof._harness.recipe import Recipe
from kernproof._harness.results import NOT_TIMED, BenchRow, CheckRow, Row
from kernproof._harness.runner import Limits, Runner
from kernproof._harness.spec import Traffic
from kernproof._harness.support import Support
from kernproof._harness.worker import Crashed, Worker
from kernproof.conformance.candidates import find_peer

ON_DEVICE = "on "
"""Starts the note that names a row's device, where a run has several."""

TURNS = 5
_TURN_SECONDS = 0.06
_TURN_SECONDS_ON_GPU = 0.02
_PATIENCE = 6
_FAR_BEHIND = 3
_COLD_START = 2
_CANNOT_RUN = ("crash", "raised", "unsupported", "inconclusive", "no room")


class Schedule(NamedTuple):
    """How races are run. Those that share a device in parallel hold `exclusive` while they time."""

    limits: Limits
    turns: int = TURNS
    exclusive: Callable[[], AbstractContextManager[Any]] = nullcontext
    known: Sequence[Known] = ()
    is_checked: bool = False
    """Whether the outside kernels have passed a check already."""


@dataclass
class Measurement:
    runner: Runner
    support: Support
    turns: list[Turn] = field(default_factory=list)
    finding: Finding | None = None
    is_out: bool = False
    extra_bytes: int | None = None
    fresh: list[float] = field(default_factory=list)
    """Calls on new inputs, if its time was below the roofline."""

    @property
    def device(self) -> str:
        return (self.support.declaration.device or "cpu").removesuffix(":0")

    @property
    def calls(self) -> list[float]:
        return [seconds for turn in self.turns for seconds in turn.seconds]

    def ask(self, op: str, method: str, *arguments: Any) -> Any:
        if self.is_out:
            return None
        patience = self.runner.limits.timeout * _PATIENCE
        try:
            answer = self.runner.ask(op, patience, method, *arguments)
            self.finding = self.runner.ask(op, patience, "verdict")
        except Crashed as crash:
            answer, self.finding = None, Finding("crash", str(crash))
        if self.finding:
            self.is_out = not self.runner.candidate.is_peer or self.finding.kind in _CANNOT_RUN
        return answer


def race(
    case: str, recipe: Recipe, measurements: Sequence[Measurement], schedule: Schedule, tick: Callable[[], None]
) -> list[Row]:
    """Each device has a race of its own, with its own peers and roofline."""
    devices = dict.fromkeys(each.device for each in measurements)
    rows: list[Row] = []
    for device in devices:
        here = [each for each in measurements if each.device == device]
        for row in _race_on_one(case, recipe, here, schedule, tick):
            row.notes += [ON_DEVICE + device] if len(devices) > 1 else []
            rows.append(row)
    return rows


def _race_on_one(
    case: str, recipe: Recipe, measurements: Sequence[Measurement], schedule: Schedule, tick: Callable[[], None]
) -> list[Row]:
    op, spec = recipe.op, measurements[0].runner.specs[recipe.op]
    traffic = spec.traffic(recipe)
    rates: dict[str, list[float]] = defaultdict(list)
    for each in measurements:
        each.ask(op, "enter", recipe, verification(each, op))
        tick()
    if all(each.is_out for each in measurements):
        return [refusal(each, case, recipe) for each in measurements]
    device = measurements[0].device
    duration = _TURN_SECONDS if device.startswith("cpu") else _TURN_SECONDS_ON_GPU
    with Worker(Roofline, schedule.limits.memory) as roofline:
        roofline.call(60, "enter", traffic.bytes, traffic.flops > 0, device, spec.arithmetic(recipe))
        with schedule.exclusive():
            for _ in range(schedule.turns):
                for each in measurements:
                    if not _is_far_behind(each, measurements, op) and (turn := each.ask(op, "turn", duration)):
                        each.turns.append(turn)
                for name, measured in roofline.call(60, "turn", duration / 2).items():
                    rates[name] += measured
                tick()

    rows: list[Row] = []
    for each in measurements:
        is_watched = not each.is_out and verification(each, op) == Verify.EVERY_TURN
        if is_watched and max(_shares(traffic, median(each.calls), rates).values()) > 1:
            each.fresh = each.ask(op, "on_fresh_inputs") or []
        if not each.runner.candidate.is_peer:
            each.extra_bytes = each.ask(op, "extra_bytes")
        each.ask(op, "leave")
        _unmask_cache(each)
        rows.append(refusal(each, case, recipe) if each.is_out else _timing(each, case, recipe, rates))
    marks = [each.runner.candidate.name for each in measurements if _is_mark(each, op)]
    peers = [row.seconds for row in rows if isinstance(row, BenchRow) and row.peer and row.backend not in marks]
    ours = [
        row.seconds for row in rows if isinstance(row, BenchRow) and is_ours(row.backend) and row.backend != "reference"
    ]
    for row in rows:
        if ours and isinstance(row, BenchRow) and not row.peer and not is_ours(row.backend):
            row.speedup_over_ours = min(ours) / row.seconds
        if peers and isinstance(row, BenchRow) and not row.peer:
            row.speedup = min(peers) / row.seconds
    return rows


def _is_far_behind(measurement: Measurement, measurements: Sequence[Measurement], op: str) -> bool:
    """A slow peer that cannot be the fastest one needs no more turns."""
    peers = [each for each in measurements if each.runner.candidate.is_peer and each.turns and not _is_mark(each, op)]
    if not any(each is measurement for each in peers):
        return False
    return min(measurement.calls) > max(_TURN_SECONDS, _FAR_BEHIND * min(median(each.calls) for each in peers))


def verification(measurement: Measurement, op: str) -> Verify:
    candidate = measurement.runner.candidate
    if candidate.is_peer:
        return Verify.NONE if _is_mark(measurement, op) else Verify.BEFORE
    return Verify.BEFORE_AND_AFTER if is_ours(candidate.name) else Verify.EVERY_TURN


def _is_mark(measurement: Measurement, op: str) -> bool:
    peer = find_peer(measurement.runner.candidate.name, op)
    return peer is not None and peer.is_mark


def _unmask_cache(measurement: Measurement) -> None:
    """Right answers can still come from a cache. Then new data takes far longer than any cold start explains."""
    if measurement.is_out or measurement.runner.candidate.is_peer or measurement.device != "cpu":
        return
    repeated = median(measurement.calls)
    fresh = min(turn.on_other_data for turn in measurement.turns)
    if fresh > 10 * repeated + 2e-3:
        what = f"takes {repeated * 1e3:.3g} ms on repeated inputs but {fresh * 1e3:.3g} ms on new ones"
        measurement.finding, measurement.is_out = Finding("property", what, ["answers from a cache"]), True


def refusal(measurement: Measurement, case: str, recipe: Recipe) -> CheckRow:
    finding, candidate = measurement.finding, measurement.runner.candidate
    assert finding is not None
    if candidate.is_peer or finding.kind == "no room":
        it = "" if finding.kind in ("no room", "unsupported") else "it "
        notes, version = [f"{NOT_TIMED} on {case}: {it}{finding.what}"], measurement.support.version
        return CheckRow(recipe.op, candidate.name, "unsupported", "native", 0, notes=notes, version=version)
    failure = as_failure(measurement.runner, recipe, finding)
    if measurement.turns:
        failure.causes.append("was right when first checked, and went wrong while it was timed or afterwards")
    status = "crash" if finding.kind == "crash" else "fail"
    return CheckRow(recipe.op, candidate.name, status, "native", 1, notes=[f"{NOT_TIMED} on {case}"], failure=failure)  # type: ignore[arg-type]


def _shares(traffic: Traffic, seconds: float, rates: dict[str, list[float]]) -> dict[str, float]:
    amounts = {"copy": traffic.bytes, "matmul": traffic.flops}
    return {name: amounts[name] / seconds / median(each) for name, each in rates.items()}


def _timing(measurement: Measurement, case: str, recipe: Recipe, rates: dict[str, list[float]]) -> BenchRow:
    spec, candidate = measurement.runner.specs[recipe.op], measurement.runner.candidate
    calls, notes = measurement.calls, []
    if (least := min(turn.by_judge for turn in measurement.turns)) > CLOCKS_APART * median(calls):
        notes.append("most of its calls were far faster than all of them together, so this is the mean")
        calls = [least]
    elif measurement.fresh and measurement.device == "cpu" and min(measurement.fresh) > _COLD_START * median(calls):
        notes.append("beat the roofline only on repeated inputs, so this is its time on new ones")
        calls = measurement.fresh
    elif measurement.fresh:
        notes.append("beat the roofline, and was right on new inputs too")
    low, seconds, high = quantiles(calls, n=4) if len(calls) > 1 else 3 * calls
    size, flops = traffic = spec.traffic(recipe)
    shares = _shares(traffic, seconds, rates)
    packs = [turn.pack_seconds for turn in measurement.turns if turn.pack_seconds is not None]
    limit = max(shares, key=shares.__getitem__)
    if _is_mark(measurement, recipe.op):
        notes.append("a mark: it does only part of the job")
    elif spec.op.results and not measurement.support.takes_out:
        notes.append("allocates its results")
    if measurement.turns[0].waits:
        notes.append("waits for the GPU, so it was timed outside a graph")
    if measurement.finding:
        notes.append(f"breaks the contract: {measurement.finding.what.partition(': ')[0]}")
    return BenchRow(
        *(recipe.op, case, candidate.name, seconds, candidate.is_peer),
        recipe=spec.line(recipe),
        calls=len(calls),
        spread=(high - low) / seconds,
        bytes_per_second=size / seconds,
        flops_per_second=flops / seconds,
        share_of_limit=shares[limit],
        limit=limit,
        notes=notes,
        version=measurement.support.version,
        extra_bytes=measurement.extra_bytes,
        device=measurement.device,
        host_seconds=measurement.turns[0].host_seconds,
        pack_seconds=min(packs, default=None),
    )
