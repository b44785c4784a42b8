"""Times the working tree beside its base."""

import json
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.tools.verdict import Evidence, Round, measure
from kernproof import UsageError

_TURN_SECONDS = 0.02


class Case(NamedTuple):
    op: str
    name: str
    backend: str


class NotCompared(Exception):
    """Why. It counts against the change only if the change is at fault."""

    def __init__(self, why: str, is_fault: bool) -> None:
        super().__init__(why)
        self.is_fault = is_fault


class Side:
    def __init__(self, name: str, python: Path) -> None:
        self.name = name
        command: list[str | Path] = [python, "-P", Path(__file__).with_name("side.py")]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.communicate()

    def ask(self, *request: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise UsageError(f"the {self.name} cannot be timed: it ended with the error above")
        reply = json.loads(line)
        if "failed" in reply:
            raise NotCompared(f"the {self.name} fails: {reply['failed']}", is_fault=self.name == "change")
        if "not_timed" in reply:
            raise NotCompared(f"in the {self.name}, {reply['not_timed']}", is_fault=False)
        return reply["value"]


class Outcome(NamedTuple):
    compared: dict[Case, Evidence]
    not_compared: dict[Case, NotCompared]

    @property
    def alarms(self) -> list[Case]:
        slower = [case for case, evidence in self.compared.items() if evidence.direction == "slower"]
        return slower + [case for case, reason in self.not_compared.items() if reason.is_fault]


def compare(
    base: Side, change: Side, ops: Sequence[str], names: Sequence[str], backends: Sequence[str], threshold: float
) -> Outcome:
    (before, old_backends), (after, all_backends) = base.ask("list"), change.ask("list")
    _require("op", ops, list(after))
    _require("case", names, [name for op in ops or after for name in after[op]])
    _require("backend", backends, all_backends)
    outcome = Outcome({}, {})
    for op in ops or after:
        for name in (each for each in after[op] if each in names or not names):
            for case in (Case(op, name, backend) for backend in backends or all_backends):
                if before.get(op, {}).get(name) == after[op][name] and case.backend in old_backends:
                    outcome.compared[case] = Evidence(threshold)
                else:
                    outcome.not_compared[case] = NotCompared("it is new, or its inputs changed", is_fault=False)
    # A suspect is measured again only after all the others, when whatever disturbed it has most likely passed.
    while pending := [case for case, evidence in outcome.compared.items() if not evidence.is_settled]:
        for done, case in enumerate(pending, start=1):
            rounds = outcome.compared[case].rounds
            print(f"[{done}/{len(pending)}] {' '.join(case)}{', again' if rounds else ''}", file=sys.stderr)
            try:
                rounds.append(_round(base, change, case))
            except NotCompared as reason:
                outcome.not_compared[case] = reason
                del outcome.compared[case]
    return outcome


def _round(base: Side, change: Side, case: Case) -> Round:
    """Each side is checked before and after it is timed."""
    for side in (change, base):
        side.ask("enter", *case)
    measured = measure(partial(base.ask, "turn", _TURN_SECONDS), partial(change.ask, "turn", _TURN_SECONDS))
    for side in (change, base):
        side.ask("leave")
    return measured


def _require(what: str, wanted: Sequence[str], known: Sequence[str]) -> None:
    for name in wanted:
        if name not in known:
            raise UsageError(f"unknown {what} {name!r}; these are timed: {', '.join(dict.fromkeys(known))}")


def as_markdown(outcome: Outcome) -> str:
    lines = ["| op | case | backend | base, us | change, us | ratio in each round | |", "|---" * 7 + "|"]
    for case, evidence in sorted(outcome.compared.items(), key=lambda each: not each[1].direction):
        last, ratios = evidence.rounds[-1], ", ".join(f"{each.ratio:.2f}" for each in evidence.rounds)
        verdict = "**SLOWER**" if evidence.direction == "slower" else evidence.direction
        lines.append(
            f"| {' | '.join((*case, f'{last.base * 1e6:,.1f}', f'{last.change * 1e6:,.1f}', ratios, verdict))} |"
        )
    by_reason: dict[str, list[str]] = {}
    for case, reason in outcome.not_compared.items():
        by_reason.setdefault(" ".join(str(reason).split()), []).append(" ".join(case))
    lines.append("")
    for why, cases in by_reason.items():
        lines.append(f"- Not compared ({', '.join(cases) if len(cases) <= 3 else f'{len(cases)} cases'}): {why}")
    return "\n".join(
        [*lines, *[""] * bool(by_reason), f"{len(outcome.compared)} compared, {len(outcome.alarms)} alarm(s).\n"]
    )
