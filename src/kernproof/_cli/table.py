"""`kernproof table`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernproof._backends import Declaration
from kernproof._cli import options
from kernproof._cli.check import check_all
from kernproof._cli.finish import require_outputs, save, write_text
from kernproof._errors import UsageError
from kernproof._files import require_writable
from kernproof._harness import check as checking
from kernproof._harness.candidates import as_flags
from kernproof._harness.causes import needs_of
from kernproof._harness.failures import symptom_of
from kernproof._harness.profiles import effort_of
from kernproof._harness.results import CheckRow, Failure
from kernproof._harness.runner import Limits, Runner
from kernproof._harness.spec import Spec
from kernproof._harness.strict import NO_VERDICT, check_answer
from kernproof._harness.support import Narrower, Support
from kernproof._report.paths import shareable
from kernproof._report.shards import digest, merged, stamp
from kernproof._report.store import RESULTS, Run, read_run, this_environment
from kernproof._report.table import PAGE, TEXT, Table
from kernproof._report.terminal import say
from kernproof._shard import Shard
from kernproof._standalone.script import script_of
from kernproof.conformance.candidates import PREFIX, named_candidate
from kernproof.conformance.peers import all_peers
from kernproof.conformance.peers.findings import kind_and_reason, reviewed_of
from kernproof.conformance.specs import parse_line

_LONGEST_KEPT_SCRIPT = 64 << 10


def table(
    files: Annotated[
        list[Path] | None, Argument(metavar="[RESULTS.json...]", help="Of earlier runs, to join and check nothing.")
    ] = None,
    op: options.Ops = None,
    backend: Annotated[options.Words, Option("--backend", metavar="peer:NAME", help="Only these peers.")] = None,
    profile: options.Profile = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run one of N parts, and join their files later.")] = None,
    jobs: options.Jobs = None,
    since: Annotated[Path | None, Option(metavar="OLD.json", help="Say what has changed since that table.")] = None,
    json: options.Json = None,
    html: Annotated[Path, Option("--html", metavar="FILE", help="The page to write.")] = Path("conformance.html"),
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write the page as text too.")] = None,
) -> None:
    """Check other libraries' kernels, and write the table of libraries by ops. Their failures are no exit 1."""
    require_outputs(json, html, files or (), (RESULTS, PAGE))
    if markdown:
        require_writable(markdown, TEXT)
    before = read_run(since) if since else None
    if files and (op or backend or profile or shard):
        raise UsageError("result files are joined as they are, without --op, --backend, --profile or --shard")
    run = _joined(files) if files else shareable(_checked(op, backend, profile or "quick", shard, jobs))
    found = Table(run, before)
    save(run, json, None)
    write_text(html, found.render("table.html"), PAGE)
    if markdown:
        write_text(markdown, found.render("table.md"), TEXT)
    say(f"Wrote {html}: {found.summary}")
    if not found.libraries and not shard:
        raise UsageError("no peer ran; `make peers` installs them")


def _joined(files: list[Path]) -> Run:
    """Where two runs have the same kernel, the later file counts."""
    runs, problems = merged([(str(path), read_run(path)) for path in files])
    if problems:
        raise UsageError("; ".join(problems))
    rows = {(row.backend, row.op): row for run in runs.values() for row in run.checks}
    return Run(list(rows.values()), list(runs.values())[-1].environment)


def _checked(ops: options.Words, backends: options.Words, profile: str, shard: str | None, jobs: int | None) -> Run:
    effort_of(profile, "native")
    wanted, named = options.chosen_ops(ops), [named_candidate(each).name for each in backends or ()]
    names = [(PREFIX + each.name, each.op) for each in all_peers() if each.op in wanted and not each.timed_only]
    checks = [(named_candidate(name), op) for name, op in names if not named or name in named]
    part = Shard.parse(shard or "1/1")
    settings = checking.Settings(profile)
    rows = check_all(_examined, part.share_of(checks), settings, Limits(), None, jobs)
    words = {"ops and kernels": digest([(each.name, op) for each, op in checks]), "profile": profile}
    return Run(list(rows), this_environment(), stamp(part, len(checks), words) if shard else None)


def _examined(runner: Runner, spec: Spec, settings: checking.Settings) -> CheckRow:
    """A check, the reviewed cases again, and a script for each failure. No peer ends the run."""
    row = check_answer(runner, spec, settings, is_strict=False)
    if row.status in ("unsupported", "inconclusive") or (row.failure and not row.failure.case):
        return row
    runner.assumed, support = {}, runner.load(spec)
    assert isinstance(support, Support)
    own = vars(support.declaration).items()
    row.declared = as_flags(
        {name: each for name, each in own if each != vars(Declaration())[name] and name != "device"}
    )
    narrower = Narrower(spec, support)
    replayed = [checking.replay(runner, spec, parse_line(each.case)).failure for each in reviewed_of(row)]
    failures = list(filter(None, replayed))
    failures += [each for each in row.failures if not any(_is_alike(narrower, each, known) for known in failures)]
    runner.stop()
    if failures:
        row.status = row.status if row.failed else "fail"
        row.failure, *row.more_failures = (_with_script(runner, spec, row, each) for each in failures)
    return row


def _is_alike(narrower: Narrower, found: Failure, reviewed: Failure) -> bool:
    """Shrinking may end at another case of the same fault."""
    needs, known = (needs_of(narrower, parse_line(each.case)).keys() for each in (found, reviewed))
    return symptom_of(found.what) == symptom_of(reviewed.what) and known <= needs and not found.mended_by


def _with_script(runner: Runner, spec: Spec, row: CheckRow, failure: Failure) -> Failure:
    failure = replace(failure, error_map=[], shape=[], mapped_case="")
    try:
        script = script_of(runner.candidate, spec, parse_line(failure.case), runner.limits, None, failure.assumed)
    except NO_VERDICT:  # as when it is too large
        return failure
    if script is None:
        return failure
    may_be_a_bug = kind_and_reason(row, failure)[0] in ("suspected bug", "unreviewed")
    text = script.text if len(script.text) <= _LONGEST_KEPT_SCRIPT else ""
    return replace(failure, script=text, is_reproduced=may_be_a_bug and script.shows_the_failure())
