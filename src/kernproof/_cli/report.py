"""`kernproof report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernproof._cli.finish import exit_for
from kernproof._errors import UsageError
from kernproof._report.shards import merged
from kernproof._report.store import read_run, require_writable, write_whole
from kernproof._report.terminal import say


def report(
    files: Annotated[list[Path], Argument(metavar="RESULTS.json...", help="From check or bench, on any machines.")],
    html: Annotated[Path, Option("--html", metavar="FILE", help="The page to write.")] = Path("report.html"),
) -> None:
    """Put result files on one self-contained page, joining shards. The exit code is that of the runs together."""
    from kernproof._report.page import render

    require_writable(html)
    if html.resolve() in [path.resolve() for path in files]:
        raise UsageError(f"{html} is one of the result files, and would be overwritten")
    are_names_unique = len({path.stem for path in files}) == len(set(files))
    runs, problems = merged([(path.stem if are_names_unique else str(path), read_run(path)) for path in files])
    write_whole(html, render(runs, problems))
    failures = sum(row.failed for run in runs.values() for row in run.checks)
    say(f"Wrote {html}: {sum(len(run.results) for run in runs.values())} results, {failures} failed.")
    if problems:
        raise UsageError(f"the report is incomplete: {'; '.join(problems)}")
    exit_for(list(runs.values()))
