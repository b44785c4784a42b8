"""The outcomes of one check's cases, as they come."""

import math
from collections.abc import Callable, Sequence

from kernproof._harness.conditions import Known
from kernproof._harness.contracts import Measures
from kernproof._harness.failures import Failures, as_failure
from kernproof._harness.finding import Finding
from kernproof._harness.recipe import Recipe
from kernproof._harness.results import CheckRow
from kernproof._harness.runner import Runner
from kernproof._harness.support import Narrower


class Decided(Exception):
    """The row is final, and no further case would change it."""


class Enough(Exception):
    """No more cases are needed, but the failures are yet to be summed up."""


class Tally:
    def __init__(
        self,
        runner: Runner,
        narrower: Narrower,
        row: CheckRow,
        entries: Sequence[Known],
        on_failure: Callable[[CheckRow], None] | None,
    ) -> None:
        """`on_failure` gets the first failure before it is shrunk. Without it, that one ends the check."""
        self.runner, self.spec, self.row, self.entries = runner, narrower.spec, row, entries
        self.failures, self._on_failure = Failures(runner, narrower, entries), on_failure
        self.confirmed: list[Known] = []
        self.tried: dict[Recipe, Finding | None] = {}
        self._measured = Measures()

    def run(self, recipe: Recipe, attempt: Callable[[Recipe], Finding | None] | None = None) -> float:
        """Returns the case's error as a share of its bound."""
        row, failures = self.row, self.failures
        if failures.is_done:
            raise Enough
        if failures.explains(recipe) or (recipe in self.tried and not self._was_too_slow(recipe)):
            return 0.0
        excuses = [entry for entry in self.entries if entry.covers(recipe)]
        if any(entry in self.confirmed for entry in excuses):
            self._leave_out("known failures")
            return 0.0
        finding = self.tried[recipe] = (attempt or self.runner.attempt)(recipe)
        if finding and not finding.is_verdict:
            self._without_verdict(finding)
            return 0.0
        row.cases += bool(finding) or not self._is_empty(recipe)
        row.weight_cases += bool(recipe.tensor)
        if finding is None:
            failures.passed.append(recipe)
            for name, value in self.runner.measured.items():
                self._measured.note(name, value)
            return self.runner.measured.get("error", 0.0)
        if excuses:
            self.confirm(excuses)
        else:
            self._fail(recipe, finding)
        return 0.0

    def confirm(self, excuses: Sequence[Known]) -> None:
        self.confirmed += [entry for entry in excuses if entry not in self.confirmed]
        self.row.known = [entry.reason for entry in self.confirmed]
        self.row.status = self.row.status if self.row.failed else "known"

    @property
    def judged(self) -> list[Recipe]:
        return [recipe for recipe, finding in self.tried.items() if finding is None or finding.is_verdict]

    def note_reach(self) -> None:
        row, spec, passed = self.row, self.spec, self.failures.passed
        if slow := sum(map(self._was_too_slow, self.tried)):
            row.capped["cases that would take too long"] = slow
        if passed:
            row.largest = {name: max(recipe[name] for recipe in passed) for name in spec.sizes}
            largest = max(passed, key=spec.work)
            row.largest_case = ",".join(f"{name}={largest[name]}" for name in spec.sizes)
        row.worst_error = self._measured.get("error")
        if sharpness := self._measured.get("1/bias"):
            row.smallest_bias = math.ceil(1e4 / sharpness) / 1e4

    def _is_empty(self, recipe: Recipe) -> bool:
        return any(not self.spec.sizes[name].works_at_zero for name in self.spec.empty_sizes(recipe))

    def _was_too_slow(self, recipe: Recipe) -> bool:
        finding = self.tried[recipe]
        return finding is not None and finding.kind == "too slow"

    def _leave_out(self, reason: str) -> None:
        self.row.left_out[reason] = self.row.left_out.get(reason, 0) + 1

    def _without_verdict(self, finding: Finding) -> None:
        row = self.row
        if finding.kind == "no room":
            self._leave_out(finding.causes[0])
        elif finding.kind != "too slow" and not row.failed:
            row.status, row.notes = "unsupported" if finding.kind == "unsupported" else "inconclusive", [finding.what]
            row.cases *= finding.kind != "unsupported"
            raise Decided

    def _fail(self, recipe: Recipe, finding: Finding) -> None:
        row = self.row
        if not row.failed:
            row.status = "crash" if finding.kind == "crash" else "fail"
            row.failure = as_failure(self.runner, recipe, finding)
            if self._on_failure is None:
                raise Decided
            self._on_failure(row)
            row.failure = None
        self.failures.add(recipe, finding)
