"""`kernproof bench`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import psutil
import torch
from typer import Option

from kernproof._backends.emulation import MACHINE_CODE
from kernproof._backends.registry import built_in, forms_of
from kernproof._backends.triton import has_gpu
from kernproof._bench import run
from kernproof._bench.baseline import THRESHOLD, Baseline
from kernproof._bench.model_cases import find_model, model_cases
from kernproof._bench.race import TURNS, Schedule
from kernproof._bench.summary import summarize
from kernproof._bench.sweep import CLIFF
from kernproof._bench.variations import VARIATIONS, varied
from kernproof._cli import options
from kernproof._cli.finish import asked_for, finish, require_outputs
from kernproof._cli.progress import progress
from kernproof._errors import UsageError
from kernproof._harness.candidates import Candidate
from kernproof._harness.recipe import Recipe
from kernproof._harness.results import BenchRow, CheckRow, Row
from kernproof._harness.runner import Limits
from kernproof._report.paths import Shortener
from kernproof._report.store import Asked, read_run, this_environment
from kernproof._report.terminal import say, show_remarks, show_timings
from kernproof._schema.registry import is_registered, unknown
from kernproof.conformance.candidates import OF_ANY_FORMULA, PREFIX, named_candidate, peer_candidate
from kernproof.conformance.gpu_benchmarks import GPU_BENCHMARKS
from kernproof.conformance.known import read_known
from kernproof.conformance.peers import all_peers
from kernproof.conformance.specs import spec_of


def bench(
    op: options.Ops = None,
    backend: options.Backends = None,
    impl: options.Impls = None,
    peers: options.Peers = False,
    case: Annotated[options.Words, Option(metavar="NAME|M=16,K=4096", help="Cases by name, or your own.")] = None,
    threads: Annotated[int | None, Option(min=1, max=4096, metavar="N", help="Default: as many as torch uses.")] = None,
    json: options.Json = None,
    html: options.Html = None,
    dtype: options.Dtypes = None,
    multiple_of: options.Multiples = None,
    at_most: options.Maxima = None,
    only: options.Only = None,
    contiguous: options.Contiguous = None,
    device: options.Device = None,
    convention: options.Conventions = None,
    timeout: options.Timeout = Limits.timeout,
    memory_limit: options.Memory = options.MEMORY_GIB,
    vary: Annotated[
        options.Words, Option(metavar="KIND", help=f"Each case in another form: {', '.join(VARIATIONS)}.")
    ] = None,
    sweep: Annotated[
        bool, Option("--sweep", help="Time each case's neighbours in size and values, and name any step over 2x.")
    ] = False,
    turns: Annotated[int, Option(min=1, max=1000, metavar="N", help="More give steadier ratios.")] = TURNS,
    model: Annotated[str | None, Option(metavar="NAME|config.json", help="Time this model's own shapes.")] = None,
    baseline: Annotated[Path | None, Option(metavar="FILE", help="Exit 1 if slower than in this result file.")] = None,
    threshold: Annotated[
        float | None, Option(min=1, max=1000, metavar="RATIO", help=f"What counts as slower. Default: {THRESHOLD}.")
    ] = None,
    known: options.Known = None,
    junit: options.Junit = None,
) -> None:
    """Check kernels, time them in alternation, and check them again. --impl runs beside the best backend."""
    ops = options.chosen_ops(op, impl)
    declared = options.declared(dtype, multiple_of, at_most, only, contiguous, device, convention, None)
    candidates = options.chosen_candidates(backend, impl, declared, ops[0])
    named = [each.name for each in candidates if not each.is_peer]  # a peer is only there to be compared with
    if not backend:
        native = [name for name, each in built_in().items() if each.how == MACHINE_CODE and not each.missing()]
        if any(is_registered(spec_of(name).op) for name in ops):
            candidates += map(named_candidate, native[-1:] if impl else native[1:] or native)
    cases = chosen_cases(ops, case, has_gpu() and ("triton" in named or "cuda" in (device or "")))
    if model is not None:
        if case:
            raise UsageError("--model and --case both choose the cases; give one")
        served = find_model(model)
        cases = {name: chosen for name in ops if (chosen := model_cases(spec_of(name), served, say))}
    if vary:
        kinds = [kind.strip().lower() for each in vary for kind in each.split(",")]
        cases = {name: forms for name, chosen in cases.items() if (forms := varied(spec_of(name), chosen, kinds))}
    require_outputs(json, html, [*(known or ()), *filter(None, [baseline])], junit=junit)
    entries = [entry for path in known or () for entry in read_known(path)]
    asked = asked_for(list(cases) if op else [], named)
    if threads:
        torch.set_num_threads(threads)

    earlier = _baseline(baseline, threshold, sweep, named)
    schedule = Schedule(options.limits(timeout, memory_limit), turns, known=entries)
    rows: list[Row] = []
    was_busy = _is_busy()
    with progress(len(cases)) as update:
        for done, (name, chosen) in enumerate(cases.items()):
            timed = [each for each in all_peers() if peers and each.op == name and not each.checked_only]
            rivals = [named_candidate(PREFIX + each.name) for each in timed]
            if not is_registered(spec_of(name).op):
                rivals = [
                    peer_candidate(PREFIX + each, {"device": device} if device else {}) for each in OF_ANY_FORMULA
                ]
            packed = [named_candidate(form) for each in candidates for form in forms_of(each.name, spec_of(name).op)]
            entrants = list({each.name: each for each in (*rivals, *candidates, *packed)}.values())
            entrants.sort(key=lambda each: each.is_peer)
            new = run.bench(
                spec_of(name),
                chosen,
                entrants,
                schedule,
                partial(update, done=done),
                sweep,
                backend or (),
            )
            if earlier:
                new = earlier.compare(new, partial(_again, chosen, entrants, schedule, partial(update, done=done)))
            is_busy = _is_busy()
            rows += [replace(row, busy=was_busy or is_busy) if isinstance(row, BenchRow) else row for row in new]
            was_busy = is_busy
    if timings := [row for row in rows if isinstance(row, BenchRow)]:
        show_timings(timings)
    show_remarks([row for row in rows if isinstance(row, CheckRow)])
    if sweep and timings:
        cliffs = sum(note.startswith(CLIFF) for row in timings for note in row.notes)
        say(f"\n{cliffs} step(s) over 2x among {len(timings)} timings.", "bold")
    for line in summarize(timings):
        say(line)
    if any(row.host_seconds is None for row in timings):
        say(f"\nMedians of single calls, native, on {torch.get_num_threads()} thread(s).", "dim")
    for note in (note for name in cases for note in spec_of(name).notes):
        say(note, "dim")
    if earlier and timings and not any(row.baseline_ratio for row in timings):
        say(f"{baseline} has no time for any of these kernels and cases.", "yellow")
        asked.append(Asked(backend="the comparison with --baseline"))
    finish(rows, json, html, asked=asked, junit=junit)


def _baseline(path: Path | None, threshold: float | None, sweeps: bool, names: list[str]) -> Baseline | None:
    if path is None:
        if threshold is not None:
            raise UsageError("--threshold needs --baseline")
        return None
    if sweeps:
        raise UsageError("--baseline cannot be used with --sweep")
    if threshold is not None and math.isnan(threshold):
        raise UsageError("--threshold must be a number")
    old, here = read_run(path), this_environment()
    for fact in ("cpu", "gpu", "threads"):
        if old.environment.get(fact, here[fact]) != here[fact]:
            say(f"The baseline's {fact}: {old.environment[fact]}. Here: {here[fact]}.", "yellow")
    return Baseline(path, old.timings, threshold or THRESHOLD, Shortener(names).path)


def _again(
    cases: dict[str, Recipe],
    entrants: list[Candidate],
    schedule: Schedule,
    progress: Callable[[str], None],
    row: BenchRow,
) -> list[Row]:
    """The row's race, in new processes."""
    return run.bench(
        spec_of(row.op), {row.case: cases[row.case]}, entrants, schedule._replace(is_checked=True), progress
    )


def _is_busy() -> bool:
    return bool(psutil.cpu_percent(interval=0.25) * (psutil.cpu_count() or 1) > 50)


def chosen_cases(ops: list[str], wanted: options.Words, on_gpu: bool) -> dict[str, dict[str, Recipe]]:
    usual = {op: (on_gpu and GPU_BENCHMARKS.get(op)) or spec_of(op).benchmarks for op in ops}
    named = {op: {**GPU_BENCHMARKS.get(op, {}), **spec_of(op).benchmarks} for op in ops}
    for name in wanted or ():
        if "=" not in name and not any(name in each for each in named.values()):
            raise unknown("case", name, dict.fromkeys(name for each in named.values() for name in each))
    cases = {
        op: {name: spec_of(op).parse(own.get(name, name)) for name in wanted or usual[op] if name in own or "=" in name}
        for op, own in named.items()
    }
    return {op: chosen for op, chosen in cases.items() if chosen}
