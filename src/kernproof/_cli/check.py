"""`kernproof check` and `kernproof replay`."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernproof._backends import all_backends
from kernproof._backends.forms import PackedCalls
from kernproof._backends.registry import forms_of, is_ours
from kernproof._bench.race import Schedule
from kernproof._cli import model as model_options
from kernproof._cli import options
from kernproof._cli.answers import show_answers, with_speed
from kernproof._cli.finish import asked_for, finish, require_outputs, write_text
from kernproof._cli.parallel import how_many, in_order
from kernproof._cli.progress import interrupt, progress
from kernproof._errors import UsageError
from kernproof._files import require_writable
from kernproof._harness import check as checking
from kernproof._harness.candidates import Candidate
from kernproof._harness.checkpoint import Checkpoint, Offline
from kernproof._harness.profiles import effort_of
from kernproof._harness.results import CheckRow, Row
from kernproof._harness.runner import Limits, Runner
from kernproof._harness.sanitizing import find_sanitizer
from kernproof._harness.sources import source_hashes
from kernproof._harness.spec import Spec
from kernproof._harness.strict import check_answer, strictly
from kernproof._report.shards import digest, stamp
from kernproof._report.terminal import say, show_checks
from kernproof._shard import Shard
from kernproof._standalone.script import SCRIPT, Script, script_of
from kernproof.conformance.candidates import PREFIX, named_candidate
from kernproof.conformance.known import read_known
from kernproof.conformance.outside_ops import find_any_op
from kernproof.conformance.peers import all_peers
from kernproof.conformance.specs import parse_line, spec_of

Check = Callable[[Runner, Spec, checking.Settings], CheckRow]


def check(
    op: options.Ops = None,
    backend: options.Backends = None,
    impl: options.Impls = None,
    peers: options.Peers = False,
    weights: options.Weights = None,
    model: model_options.Source = None,
    quantize: model_options.Quantize = None,
    prompt: model_options.Prompt = None,
    allow_offline: Annotated[bool, Option("--allow-offline", help="Go on if the hub cannot be reached.")] = False,
    profile: options.Profile = None,
    budget: options.Budget = None,
    seed: Annotated[int | None, Option(min=0, max=2**32, metavar="N", help="Another seed gives other cases.")] = None,
    known: options.Known = None,
    jobs: options.Jobs = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run one of N parts; `report` joins them.")] = None,
    json: options.Json = None,
    html: options.Html = None,
    dtype: options.Dtypes = None,
    multiple_of: options.Multiples = None,
    at_most: options.Maxima = None,
    only: options.Only = None,
    contiguous: options.Contiguous = None,
    device: options.Device = None,
    convention: options.Conventions = None,
    property: options.Properties = None,
    gpu: options.Gpu = None,
    sanitize: options.Sanitize = False,
    timeout: options.Timeout = Limits.timeout,
    memory_limit: options.Memory = options.MEMORY_GIB,
    strict: options.Strict = False,
    junit: options.Junit = None,
) -> None:
    """Check kernels against the reference. The profile is full with --op, and quick without."""
    ops = options.chosen_ops(op, impl)
    declared = options.declared(dtype, multiple_of, at_most, only, contiguous, device, convention, property)
    if strict and (not impl or backend or peers or model is not None):
        raise UsageError("--strict is for --impl, without --backend, --peers or --model")
    if strict and seed is None and shard is not None:
        raise UsageError("the shards of a strict run need the same --seed")
    if strict:
        seed = secrets.randbelow(2**31) if seed is None else seed
        say(f"Strict, with --seed {seed}", "bold")
    seed = seed or 0
    unwatched = named = options.chosen_candidates(backend, impl, declared, ops[0])
    if strict:
        named, unwatched = ([strictly(each, declared, is_watched) for each in named] for is_watched in (True, False))
    is_folder = any(map(options.answers_in, impl or ()))
    candidates = named or list(map(named_candidate, [] if peers else all_backends()))
    chosen = [(candidate, ops) for candidate in candidates]
    for base in (each.name for each in candidates if model is None):
        if packing := [name for name in ops if base + PackedCalls.suffix in forms_of(base, spec_of(name).op)]:
            chosen.append((named_candidate(base + PackedCalls.suffix), packing))
    for each in all_peers() if peers else ():
        if each.op in ops and not each.timed_only:
            chosen.append((named_candidate(PREFIX + each.name), [each.op]))
    chosen = [(candidate.on(gpu), names) for candidate, names in chosen]
    if sanitize:
        find_sanitizer()
    profile = profile or ("full" if op else "quick")
    effort_of(profile, "native")
    entries = [entry for path in known or () for entry in read_known(path)]
    part = Shard.parse("1/1" if shard is None else shard)
    require_outputs(json, html, known or (), junit=junit)
    asked = asked_for(ops if op else [], [each.name for each in named])
    limits = options.limits(timeout, memory_limit)
    if model is not None:
        model_options.refuse({"--weights": weights, "--known": known, "--seed": seed, "--allow-offline": allow_offline})
        model_options.refuse({"--shard": shard, "--sanitize": sanitize, "--budget": budget})
        rows = model_options.check(model, quantize, prompt, chosen, ops if op else [], profile, limits)
        finish(rows, json, html, asked=asked, junit=junit)
    if quantize is not None or prompt is not None:
        raise UsageError("--quantize and --prompt need --model")
    checkpoint = _open(weights, allow_offline)

    settings = checking.Settings(profile, seed, entries, _announce, sanitize=sanitize, budget=budget, remembers=True)
    checks = [(candidate, name) for candidate, names in chosen for name in names]
    shard_of = None
    if shard is not None:
        words = _in_words(checks, settings, known or (), checkpoint) | _versions(candidates, ops, limits)
        shard_of = stamp(part, len(checks), words)
    check_one: Check = partial(check_answer, is_strict=strict) if strict or is_folder else checking.check
    rows = check_all(check_one, part.share_of(checks), settings, limits, checkpoint, jobs)
    results: Sequence[Row] = rows
    if is_folder:
        results = list(with_speed(spec_of(ops[0]), unwatched, rows, Schedule(limits)))
        show_answers(spec_of(ops[0]), results)
    else:
        show_checks(sorted(rows, key=lambda row: ops.index(row.op)), [each.name for each in named])
    if shard_of:
        say(f"Shard {part}: {len(rows)} of the run's {len(checks)} checks.", "dim")
    finish(results, json, html, shard_of, asked, junit)


def replay(
    case: Annotated[list[str], Argument(metavar="CASE...", help="As a failure printed it.")],
    op: Annotated[options.Words, Option("--op", metavar="FILE.py:FN", help="Where an op of your own is.")] = None,
    backend: options.Backends = None,
    impl: options.Impls = None,
    script: Annotated[
        Path | None,
        Option("--script", metavar="FILE.py", help="Write the failure as a script that needs no kernproof."),
    ] = None,
    mutant: Annotated[str | None, Option(metavar="NAME", help="One of the op's own mutants.")] = None,
    weights: options.Weights = None,
    json: options.Json = None,
    html: options.Html = None,
    dtype: options.Dtypes = None,
    multiple_of: options.Multiples = None,
    at_most: options.Maxima = None,
    only: options.Only = None,
    contiguous: options.Contiguous = None,
    device: options.Device = None,
    convention: options.Conventions = None,
    property: options.Properties = None,
    gpu: options.Gpu = None,
    sanitize: options.Sanitize = False,
    timeout: options.Timeout = Limits.timeout,
    memory_limit: options.Memory = options.MEMORY_GIB,
    strict: options.Strict = False,
) -> None:
    """Run single cases again: on the kernel named, or on every backend."""
    for reference in op or ():
        find_any_op(reference)
    recipes = [parse_line(line) for line in case]
    declared = options.declared(dtype, multiple_of, at_most, only, contiguous, device, convention, property)
    candidates = options.chosen_candidates(backend, impl, declared, recipes[0].op)
    candidates = [strictly(each, declared) if strict else each for each in candidates]
    candidates += [options.mutant_candidate(recipes[0].op, mutant)] if mutant else []
    require_outputs(json, html)
    if script and (len(recipes), len(candidates)) != (1, 1):
        raise UsageError("--script takes one case and one kernel")
    if script:
        require_writable(script, SCRIPT)
    if sanitize:
        find_sanitizer()
    checkpoint = _open(weights, allow_offline=False)
    rows = []
    for candidate in candidates or map(named_candidate, all_backends()):
        with Runner(candidate.on(gpu), options.limits(timeout, memory_limit), checkpoint) as runner:
            rows += [checking.replay(runner, spec_of(recipe.op), recipe, sanitize) for recipe in recipes]
    show_checks(rows, [each.name for each in candidates])
    if script and rows[0].failed:
        limits = options.limits(timeout, memory_limit)
        _save_script(script, script_of(candidates[0].on(gpu), spec_of(recipes[0].op), recipes[0], limits, checkpoint))
    elif script:
        say(f"The case does not fail, so {script} was not written.", "yellow")
    ops = list(dict.fromkeys(recipe.op for recipe in recipes))
    finish(rows, json, html, asked=asked_for(ops, [each.name for each in candidates]))


def _save_script(path: Path, script: Script | None) -> None:
    if script is None:
        return say(f"No call of this case fails here, so {path} was not written.", "yellow")
    write_text(path, script.text, SCRIPT)
    outcome = "shows the failure" if script.shows_the_failure() else "does not show the failure, and may need a GPU"
    return say(f"Wrote {path}. Run alone on this machine, it {outcome}.")


def check_all(
    check_one: Check,
    checks: Sequence[tuple[Candidate, str]],
    settings: checking.Settings,
    limits: Limits,
    checkpoint: Checkpoint | None,
    jobs: int | None,
) -> list[CheckRow]:
    runners = {each: Runner(each, limits, checkpoint) for each in dict.fromkeys(candidate for candidate, _ in checks)}
    pairs = [(runners[candidate], op) for candidate, op in checks]
    jobs = how_many(jobs, len(pairs))
    rows: list[CheckRow] = []
    with progress(len(pairs)) as update, ExitStack() as stack:
        for runner in runners.values():
            stack.enter_context(runner)

        def advance(doing: str = "", share: float = 0.0) -> None:
            if len(rows) < len(pairs):
                runner, op = pairs[len(rows)]
                update(f"{op} on {runner.candidate.name}{doing and ': '}{doing}", len(rows) + share)

        def task(index: int) -> CheckRow:
            # A worker serves one op of its candidate after another, and ends when the next candidate's turn comes.
            runner, op = pairs[index]
            for other in runners.values():
                if other is not runner:
                    other.stop()
            return check_one(runner, spec_of(op), replace(settings, progress=advance) if jobs == 1 else settings)

        advance()
        for row in in_order(task, len(pairs), jobs):
            rows.append(row)
            advance()
    return rows


def _announce(row: CheckRow) -> None:
    """At once, since the search for a smaller case and a cause takes a while."""
    for failure in row.failures:
        interrupt(f"{row.status.upper()} {row.op} on {row.backend}, in {failure.case}: {failure.what}. Shrinking...")


def _in_words(
    checks: Sequence[tuple[Candidate, str]],
    settings: checking.Settings,
    known: Sequence[Path],
    checkpoint: Checkpoint | None,
) -> dict[str, str]:
    """Folders may differ between machines, so a checkpoint counts by its tensors, and a file by its text."""
    return {
        "ops and kernels": digest([(candidate.flags, op) for candidate, op in checks]),
        "profile": settings.profile,
        "seed": str(settings.seed),
        **({} if settings.budget is None else {"budget": str(settings.budget)}),
        "known failures": digest([path.read_text("utf-8-sig") for path in known]) if known else "",
        "weights": digest(list(checkpoint.slabs(2**62, None))) if checkpoint else "",
    }


def _versions(candidates: Sequence[Candidate], ops: Sequence[str], limits: Limits) -> dict[str, str]:
    """Of the kernels that are not ours, whichever shard checks them."""
    specs = [spec_of(op) for op in ops]
    theirs = [each for each in candidates if not each.is_peer and not is_ours(each.name)]
    files = [
        Path(name) for each in specs if each.source for name in (each.source.rpartition(":")[0], each.reference_code[0])
    ]
    of_ops = {"the ops' files": digest([each.read_bytes().hex() for each in files if each.is_file()])} if files else {}
    of_kernels = digest([source_hashes(each, specs, limits) for each in theirs]) if theirs else ""
    return {"the kernels' files": of_kernels} | of_ops


def _open(weights: str | None, allow_offline: bool) -> Checkpoint | None:
    try:
        return None if weights is None else Checkpoint(weights)
    except Offline as error:
        if not allow_offline:
            raise
        say(f"No network: {error}. Checking the generated cases only.", "yellow")
        return None
