"""A kernel's distinct failures: each is shrunk and explained, and then kept from hiding the others."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernproof._harness.candidates import as_flags, replay_command
from kernproof._harness.causes import Experiments, needs_of, ordinary_sizes
from kernproof._harness.conditions import Known
from kernproof._harness.fields import Choice, Value
from kernproof._harness.finding import Finding
from kernproof._harness.mending import passing_conventions
from kernproof._harness.recipe import Recipe
from kernproof._harness.results import Failure
from kernproof._harness.runner import Runner
from kernproof._harness.shrink import Shrinker
from kernproof._harness.support import Narrower

_MOST = 6
_SECONDS_FOR_MORE = 40.0
_SECONDS_TO_SHRINK_MORE = 10.0
_SHRINKING_TIMEOUT = 1.5
_WITNESSES, _MOST_WITNESS_WORK = 6, 2**21
_NAME_A_LINE = ("raised", "race")
"""Failures of these kinds at one line are one, whatever each case needs."""
_REPEATS, _SECONDS_TO_REPEAT, _SECONDS_TO_RESTART = 12, 1.5, 10.0
_FLAKY = "is flaky: the same case passes in some runs and fails in others"
_NEEDS_HISTORY = "is flaky, or depends on earlier calls: alone in a new process, this case passed"


def as_failure(runner: Runner, recipe: Recipe, finding: Finding) -> Failure:
    line, source = runner.specs[recipe.op].line(recipe), runner.specs[recipe.op].source
    weights = runner.weights.source if runner.weights and recipe.tensor else None
    assumed = as_flags({"conventions": runner.assumed}) if runner.assumed else []
    command = replay_command(line, runner.candidate, weights, source, assumed)
    failure = Failure(finding.what, line, command, finding.causes, shape=finding.shape, error_map=finding.error_map)
    return replace(failure, assumed=dict(runner.assumed))


class _Fault(NamedTuple):
    """One that no convention mends."""

    symptom: str
    needs: dict[str, Value]


def symptom_of(what: str, names_a_line: bool = False) -> str:
    """The rule that was broken, or the line, without the case's numbers."""
    return re.sub(r"(?<!\.py:)\b\d+", "", what if names_a_line else what.partition(": ")[0])


def _symptom(finding: Finding) -> str:
    return finding.kind + symptom_of(finding.what, finding.kind in _NAME_A_LINE)


class Failures:
    """The conventions that mend a failure are assumed for the cases after it."""

    def __init__(self, runner: Runner, narrower: Narrower, entries: Sequence[Known]) -> None:
        self.runner, self.narrower, self.entries = runner, narrower, entries
        self.found: list[Failure] = []
        self.passed: list[Recipe] = []
        self._faults: list[_Fault] = []
        self._first: tuple[Recipe, Finding] | None = None
        self._deadline = float("inf")
        self._may_assume = runner.candidate.is_peer or "--impl" in runner.candidate.flags

    @property
    def is_done(self) -> bool:
        return len(self.found) >= _MOST or time.monotonic() > self._deadline

    @property
    def has_fault(self) -> bool:
        """One that no convention mends."""
        return bool(self._faults)

    def explains(self, recipe: Recipe) -> bool:
        """Whether the case has all that a failure found so far needs."""
        return any(each.needs and each.needs.items() <= recipe.settings.items() for each in self._faults)

    def add(self, recipe: Recipe, finding: Finding | None) -> None:
        while finding and finding.is_verdict and not self.is_done and not self._is_known(recipe, finding):
            if not self._record(recipe, finding):
                return
            finding = self.runner.attempt(recipe)

    def conclude(self, recipes: Sequence[Recipe]) -> None:
        """Looks for conventions under which all of `recipes` pass."""
        assumed, self.runner.assumed = self.runner.assumed, {}
        if self._first and self.found[0].mended_by and not (assumed and self._faults):
            self.found[0].conventions = passing_conventions(self.runner, recipes, *self._first)

    def _is_known(self, recipe: Recipe, finding: Finding) -> bool:
        runner = self.runner
        if runner.assumed:
            assumed, runner.assumed = runner.assumed, {}
            if runner.attempt(recipe) is None:  # so they had mended the earlier cases by luck
                self._may_assume, self._deadline = False, 0
                self.found[1:] = []
                self.found[0].mended_by = {}
                return True
            runner.assumed = assumed
        if finding.kind in _NAME_A_LINE and any(each.symptom == _symptom(finding) for each in self._faults):
            return True
        if _Fault(_symptom(finding), {}) not in self._faults:
            return False
        defaults = {name: self.narrower.spec.all_fields[name].default for name in needs_of(self.narrower, recipe)}
        plain, _ = self.narrower.fit(recipe.but(**defaults))
        return plain is None or plain == recipe or bool(recipe.tensor) or runner.attempt(plain) is not None

    def _record(self, first: Recipe, found: Finding) -> bool:
        """Says whether conventions mend it."""
        runner = self.runner
        recipe, finding, failure = self._diagnosed(first, found)
        fault = _Fault(_symptom(finding), needs_of(self.narrower, recipe))
        reseeded = [recipe.but(seed=recipe.seed + step) for step in range(1, _WITNESSES)]
        witnesses = [*reseeded, *self.passed[-_WITNESSES:], *self._under_other_values(first)]
        is_steady = failure.causes not in ([_FLAKY], [_NEEDS_HISTORY])
        failure.mended_by = passing_conventions(runner, witnesses, recipe, finding) if is_steady else {}
        is_mended = self._may_assume and not failure.mended_by.keys() <= runner.assumed.keys()
        if is_mended or not any(self._is_alike(fault, each) for each in self._faults):
            self.found.append(failure)
        if is_mended:
            runner.assumed = runner.assumed | failure.mended_by
        else:
            self._faults.append(fault)
        self._first = self._first or (recipe, finding)
        self._deadline = min(self._deadline, time.monotonic() + _SECONDS_FOR_MORE)
        # Where the plainest case fails, all others do too.
        if finding.is_slow_to_repeat or not is_steady or not (is_mended or self.passed or fault.needs):
            self._deadline = 0
        return is_mended

    def _under_other_values(self, recipe: Recipe) -> list[Recipe]:
        """A looser bound may hide a fault in most values. A convention that only does that mends nothing."""
        field, ordinary = self.narrower.spec.fields.get("values"), ordinary_sizes(self.narrower.spec, recipe)
        if self.narrower.spec.work(recipe.but(**ordinary)) <= _MOST_WITNESS_WORK and not self.runner.interpreted:
            recipe = recipe.but(**ordinary)
        others = dict.fromkeys(field.telling) if isinstance(field, Choice) and not recipe.tensor else ()
        return [fitted for each in others if (fitted := self.narrower.fit(recipe.but(values=each))[0])]

    def _is_alike(self, one: _Fault, other: _Fault) -> bool:
        """A tensor's layouts are one matter."""
        layouts = self.narrower.spec.layouts
        needs = [{name: name in layouts or value for name, value in each.needs.items()} for each in (one, other)]
        return one.symptom == other.symptom and needs[0] == needs[1]

    def _diagnosed(self, first: Recipe, found: Finding) -> tuple[Recipe, Finding, Failure]:
        runner, narrower = self.runner, self.narrower

        def attempt(recipe: Recipe) -> Finding | None:
            if any(entry.covers(recipe) for entry in self.entries) or self.explains(recipe):
                return None
            timeout = _SHRINKING_TIMEOUT if found.is_hang else None
            return runner.attempt(recipe, timeout=timeout, seconds=_SECONDS_TO_SHRINK_MORE)

        shrinker = Shrinker(narrower, attempt, first, found, _SECONDS_TO_SHRINK_MORE if self.found else None)
        recipe, finding = shrinker.run()
        for each in dict.fromkeys((recipe, recipe.but(then="refill"), first)):
            # The replay line must fail in a new process too, where no earlier call has left anything behind.
            if again := finding if finding.is_slow_to_repeat else self._in_a_new_process(each):
                recipe, finding = each, again
                break
        else:
            return recipe, finding, replace(as_failure(runner, recipe, finding), causes=[_NEEDS_HISTORY])
        failure = as_failure(runner, recipe, finding)
        if self._is_flaky(recipe, finding):
            return recipe, finding, replace(failure, causes=[_FLAKY])
        experiments = Experiments(runner, narrower, recipe, finding)
        failure.causes = experiments.causes(found)
        if larger := experiments.picture():
            failure.mapped_case = narrower.spec.line(larger[0])
            failure.shape, failure.error_map = larger[1].shape, larger[1].error_map
        return recipe, finding, failure

    def _in_a_new_process(self, recipe: Recipe) -> Finding | None:
        self.runner.worker.stop()
        finding = None if any(entry.covers(recipe) for entry in self.entries) else self.runner.attempt(recipe)
        return finding if finding and finding.is_verdict else None

    def _is_flaky(self, recipe: Recipe, finding: Finding) -> bool:
        """A fault that needs a first call also comes and goes, but not from one new process to the next."""

        def always_fails(attempt: Callable[[Recipe], Finding | None], seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            return all(attempt(recipe) for _ in range(_REPEATS) if time.monotonic() < deadline)

        return not (
            finding.is_slow_to_repeat
            or always_fails(self.runner.attempt, _SECONDS_TO_REPEAT)
            or always_fails(self._in_a_new_process, _SECONDS_TO_RESTART)
        )
