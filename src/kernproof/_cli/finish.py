"""What every run ends with: its files and its exit code."""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import typer

from kernproof._errors import UsageError
from kernproof._harness.results import Row
from kernproof._report.store import Run, ShardOf, this_environment, write_whole


def finish(rows: Sequence[Row], json: Path | None, html: Path | None, shard: ShardOf | None = None) -> NoReturn:
    run = Run(list(rows), this_environment() if json or html else {}, shard)
    if json:
        write_whole(json, run.to_json())
    if html:
        from kernproof._report.page import render

        write_whole(html, render({f"shard {shard.index}/{shard.count}" if shard else "this run": run}))
    exit_for([run])


def exit_for(runs: Sequence[Run]) -> NoReturn:
    checks = [row for run in runs for row in run.checks]
    if any(row.failed for row in checks):
        raise typer.Exit(1)
    if all(row.status == "unsupported" for row in checks) and not any(run.timings for run in runs):
        raise UsageError("nothing ran")
    raise typer.Exit(0)
