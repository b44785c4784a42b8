"""Checks one op of one candidate, from the list of cases to the result row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from kernproof._backends.emulation import MACHINE_CODE
from kernproof._backends.registry import built_in
from kernproof._harness import sanitizing
from kernproof._harness.budget import Attempt, Budget
from kernproof._harness.cases import CaseList, list_cases
from kernproof._harness.conditions import Known
from kernproof._harness.coverage import Plan
from kernproof._harness.failures import as_failure
from kernproof._harness.finding import Finding
from kernproof._harness.lines import in_words
from kernproof._harness.profiles import COMPILING_SECONDS, Effort, effort_of
from kernproof._harness.recipe import Recipe
from kernproof._harness.results import CheckRow, Failure, How
from kernproof._harness.runner import Runner
from kernproof._harness.search import EarlierFailures, recipes, search
from kernproof._harness.spec import Spec
from kernproof._harness.support import Narrower, Support
from kernproof._harness.tally import Decided, Enough, Tally

_SECONDS_TO_STOP_COMPILING = 60
_SECONDS_FOR_A_DRAWN_CASE = 0.5  # under the interpreter
_LEAST_FOR_LARGE = 0.6
_SMALL_SHARE = 0.25  # of a check's time, for its progress


@dataclass(frozen=True)
class Settings:
    profile: str = "full"
    seed: int = 0
    known: Sequence[Known] = ()
    on_failure: Callable[[CheckRow], None] | None = lambda row: None
    """Gets a failure as soon as it is found. With None, the check ends there, with no shrinking and no cause."""
    progress: Callable[[str, float], None] = lambda doing, share: None
    first: Recipe | None = None
    """A case to run ahead of all others."""
    compiles: bool = True
    sanitize: bool = False
    budget: float | None = None
    """Seconds, in place of the profile's."""
    remembers: bool = False
    """Whether failures are kept in hypothesis's example database, and tried first the next time."""


def check(runner: Runner, spec: Spec, settings: Settings) -> CheckRow:
    op, name = spec.name, runner.candidate.name
    support, runner.assumed = runner.load(spec), {}  # a check that ended in an error may have left some
    if isinstance(support, str):
        return CheckRow(op, name, "unsupported", MACHINE_CODE, 0, notes=[support])
    narrower, starts = Narrower(spec, support), runner.starts
    support, opening = first_call(runner, narrower, support)
    cases = list_cases(spec, support, settings.profile, settings.seed, runner.weights)
    row = blank_row(spec, name, support)
    row.profile, row.seed = settings.profile, settings.seed
    row.left_out, row.capped = dict(sorted(cases.left_out.items())), dict(cases.capped)

    entries = [entry for entry in settings.known if entry.applies(op, name)]
    tally = Tally(runner, narrower, row, entries, settings.on_failure)
    earlier = EarlierFailures(spec, name) if settings.remembers else None
    try:
        for recipe in opening:
            tally.run(recipe, opening.get)
        for recipe in filter(None, (settings.first, *(earlier or ()))):
            if narrower.fit(recipe)[0] == recipe and (runner.weights or not recipe.tensor):
                tally.run(recipe)
        _run_cases(tally, narrower, cases, effort_of(settings.profile, support.how), settings)
    except Decided:
        return row
    except Enough:
        pass
    tally.failures.conclude([each for each in cases.recipes if not any(entry.covers(each) for entry in entries)])
    _add(row, tally.failures.found)
    if earlier:
        earlier.replace([each.case for each in row.failures])
    if not row.failed and runner.starts == starts and runner.worker.is_running:
        row.unrun = in_words(runner.unrun(op))
    if settings.compiles and row.how == "interpreted":
        _compile(runner, row, settings.profile, tally)
    if settings.sanitize and not row.failed and (support.declaration.device or "").startswith("cuda"):
        _sanitize(runner, row, tally.failures.passed)
    return row if row.failed else _passed(tally, support, cases, settings)


def _run_cases(tally: Tally, narrower: Narrower, cases: CaseList, effort: Effort, settings: Settings) -> None:
    """The small ones, then those that hypothesis draws, and then the large ones."""
    runner, row = tally.runner, tally.row
    seconds = effort.seconds if settings.budget is None else settings.budget
    small_share, started = _SMALL_SHARE if seconds else 1.0, runner.clock()
    for done, recipe in enumerate(cases.recipes):
        settings.progress("", small_share * done / len(cases.recipes))
        tally.run(recipe)
    if tally.failures.has_fault:
        return
    strategy = recipes(narrower, 4 * effort.usual_work)
    attempt = partial(runner.attempt, seconds=_SECONDS_FOR_A_DRAWN_CASE)
    search(strategy, effort.drawn, settings.seed, partial(tally.run, attempt=attempt))
    if seconds:
        plan, seconds = (
            Plan(narrower, settings.seed),
            max(started + seconds - runner.clock(), _LEAST_FOR_LARGE * seconds),
        )
        budget = Budget(runner, plan, effort, seconds, row.how == "interpreted")

        def run(recipe: Recipe, attempt: Attempt) -> None:
            if tally.failures.has_fault:
                raise Enough
            settings.progress(f"large cases for {seconds:.0f} s", small_share + (1 - small_share) * budget.share_spent)
            tally.run(recipe, attempt)

        budget.spend(cases, run)
        row.unmet = plan.left_out(tally.judged)
    if waiting := len({*cases.large, *cases.long} - tally.tried.keys()):
        row.capped["long cases and benchmark shapes"] = waiting


def _passed(tally: Tally, support: Support, cases: CaseList, settings: Settings) -> CheckRow:
    runner, spec, row, judged = tally.runner, tally.spec, tally.row, tally.judged
    unjudged = tally.tried.keys() - judged
    tally.note_reach()
    # An entry is stale only if its cases ran.
    stale = [each for each in tally.entries if each not in tally.confirmed and any(map(each.covers, judged))]
    stale = [each for each in stale if not any(map(each.covers, unjudged))]
    if stale and settings.profile == "quick":  # which may stop short of the cases that the entry is about
        more = list_cases(spec, support, "full", settings.seed, runner.weights).recipes
        stale = [each for each in stale if not any(map(runner.attempt, filter(each.covers, more)))]
    row.stale = [each.place for each in stale]
    probes = spec.probes([each for each in cases.recipes if each not in unjudged])
    if probes is not None and tally.tried and (doubt := runner.ask(spec.name, runner.limits.timeout, "doubt", probes)):
        return replace(row, status="inconclusive", notes=[doubt])
    if row.cases:
        return replace(row, narrow=bool(row.left_out))
    notes = [] if tally.tried else ["its declared support fits no case"]
    notes += ["its declared support leaves only empty tensors"] if judged else []
    return replace(row, status="unsupported", notes=notes)


def replay(runner: Runner, spec: Spec, recipe: Recipe, sanitize: bool = False) -> CheckRow:
    name = runner.candidate.name
    support = runner.load(spec)
    if isinstance(support, str):
        return CheckRow(recipe.op, name, "unsupported", MACHINE_CODE, 0, notes=[support])
    if reasons := Narrower(spec, support).fit(recipe)[1]:
        notes = [f"this case is outside what it supports: {', '.join(sorted(reasons))}"]
        return replace(blank_row(spec, name, support), status="unsupported", notes=notes)
    finding = runner.attempt(recipe)
    row = blank_row(spec, name, replace(support, how="interpreted") if runner.interpreted else support)
    if finding is None:
        row.cases = 1
        if runner.interpreted:
            _compile(runner, row, "full")
        if sanitize:
            _sanitize(runner, row, [recipe])
        return row
    if not finding.is_verdict:
        is_doubted = finding.kind == "inconclusive"
        return replace(row, status="inconclusive" if is_doubted else "unsupported", notes=[finding.what])
    failure = as_failure(runner, recipe, finding)
    return replace(row, status="crash" if finding.kind == "crash" else "fail", cases=1, failure=failure)


def _add(row: CheckRow, failures: Sequence[Failure]) -> None:
    if failures:
        row.status = row.status if row.failed else "fail"
        row.failure, *row.more_failures = *row.failures, *failures


def _compile(runner: Runner, row: CheckRow, profile: str, tally: Tally | None = None) -> None:
    """Our own kernels are compiled by their tests, and here only for a GPU that is named."""
    is_ours = runner.candidate.flags in [("--backend", name) for name in built_in()]
    seconds = 0.0 if is_ours else COMPILING_SECONDS[profile]
    if not (compilation := runner.ask_host(row.op, seconds + _SECONDS_TO_STOP_COMPILING, "compile", seconds)):
        return
    row.notes += compilation.notes
    for recipe, what in compilation.failures:
        if tally and (excuses := [entry for entry in tally.entries if entry.covers(recipe)]):
            tally.confirm(excuses)
        elif not any(what.partition(": ")[2] == each.what.partition(": ")[2] for each in row.failures):
            _add(row, [as_failure(runner, recipe, Finding("compile", what))])


def _sanitize(runner: Runner, row: CheckRow, passed: Sequence[Recipe]) -> None:
    small = sanitizing.small_cases(runner, passed) or passed[:1]
    if small and (found := sanitizing.sanitize(runner, small)):
        failure = as_failure(runner, *found)
        _add(row, [replace(failure, replay=f"{failure.replay} --sanitize")])
    else:
        row.notes.append(f"{len(small)} case(s) passed compute-sanitizer's {', '.join(sanitizing.TOOLS)}")


def blank_row(spec: Spec, name: str, support: Support) -> CheckRow:
    row = CheckRow(spec.name, name, "pass", cast(How, support.how), 0, version=support.version)
    row.conventions, row.notes = support.conventions, list(spec.notes)
    if spec.op.results and not support.takes_out:
        row.notes.append(
            "it takes no `out`, so a write outside its results is seen only behind what it allocates through torch"
        )
    return row


def first_call(runner: Runner, narrower: Narrower, support: Support) -> tuple[Support, dict[Recipe, Finding | None]]:
    """A small, plain case. It shows whether the kernel is interpreted, which the other cases' sizes depend on."""
    spec = narrower.spec
    sizes = {name: max(size.least, min(size.usual, 4)) for name, size in spec.sizes.items() if not size.option}
    recipe, _ = narrower.fit(spec.parse("").but(**sizes))
    if recipe is None:
        return support, {}
    finding = runner.attempt(recipe, timeout=3 * runner.limits.timeout if runner.candidate.is_peer else None)
    return replace(support, how="interpreted") if runner.interpreted else support, {recipe: finding}
