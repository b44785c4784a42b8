"""`kernproof check` and `kernproof replay`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernproof._backends import all_backends
from kernproof._cli import model as model_options
from kernproof._cli import options
from kernproof._cli.finish import finish
from kernproof._cli.progress import progress
from kernproof._errors import UsageError
from kernproof._harness import check as checking
from kernproof._harness.checkpoint import Checkpoint, Offline
from kernproof._harness.known import read_known
from kernproof._harness.peers import PREFIX, named_subject
from kernproof._harness.profiles import effort_of
from kernproof._harness.results import CheckRow
from kernproof._harness.session import Examiner, Limits
from kernproof._harness.spec import parse_line
from kernproof._report.store import require_writable
from kernproof._report.terminal import say, show_checks
from kernproof.conformance.peers import all_peers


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
    seed: Annotated[int, Option(min=0, max=2**32, metavar="N", help="Another seed gives other cases.")] = 0,
    known: Annotated[list[Path] | None, Option(metavar="FILE", help="A file of known failures.")] = None,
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
    timeout: options.Timeout = Limits.timeout,
    memory_limit: options.Memory = options.MEMORY_GIB,
) -> None:
    """Check kernels against the reference. The profile is full with --op, and quick without."""
    ops = options.chosen_ops(op, impl)
    declared = options.declared(dtype, multiple_of, at_most, only, contiguous, device, convention, property)
    subjects = options.chosen_subjects(backend, impl, declared) or list(
        map(named_subject, [] if peers else all_backends())
    )
    jobs = [(subject, ops) for subject in subjects]
    for each in all_peers() if peers else ():
        if each.op in ops and not each.timed_only:
            jobs.append((named_subject(PREFIX + each.name), [each.op]))
    profile = profile or ("full" if op else "quick")
    effort_of(profile, "native")
    entries = [entry for path in known or () for entry in read_known(path)]
    require_writable(json)
    require_writable(html)
    if model is not None:
        model_options.refuse({"--weights": weights, "--known": known, "--seed": seed, "--allow-offline": allow_offline})
        limits = options.limits(timeout, memory_limit)
        finish(model_options.check(model, quantize, prompt, jobs, ops if op else [], profile, limits), json, html)
    if quantize is not None or prompt is not None:
        raise UsageError("--quantize and --prompt need --model")
    checkpoint = _open(weights, allow_offline)

    rows: list[CheckRow] = []
    with progress(sum(len(names) for _, names in jobs)) as update:
        for subject, names in jobs:
            with Examiner(subject, options.limits(timeout, memory_limit), checkpoint) as examiner:
                for name in names:

                    def advance(done: int, total: int, doing: str = f"{name} on {subject.name}") -> None:
                        update(doing, len(rows) + done / total)

                    advance(0, 1)
                    rows.append(
                        checking.check(examiner, name, checking.Settings(profile, seed, entries, progress=advance))
                    )
    show_checks(sorted(rows, key=lambda row: ops.index(row.op)))
    finish(rows, json, html)


def replay(
    case: Annotated[list[str], Argument(metavar="CASE...", help="As a failure printed it.")],
    backend: options.Backends = None,
    impl: options.Impls = None,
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
    timeout: options.Timeout = Limits.timeout,
    memory_limit: options.Memory = options.MEMORY_GIB,
) -> None:
    """Run single cases again: on the kernel named, or on every backend."""
    recipes = [parse_line(line) for line in case]
    declared = options.declared(dtype, multiple_of, at_most, only, contiguous, device, convention, property)
    subjects = options.chosen_subjects(backend, impl, declared)
    subjects += [options.mutant_subject(recipes[0].op, mutant)] if mutant else []
    require_writable(json)
    require_writable(html)
    checkpoint = _open(weights, allow_offline=False)
    rows = []
    for subject in subjects or map(named_subject, all_backends()):
        with Examiner(subject, options.limits(timeout, memory_limit), checkpoint) as examiner:
            rows += [checking.replay(examiner, recipe) for recipe in recipes]
    show_checks(rows)
    finish(rows, json, html)


def _open(weights: str | None, allow_offline: bool) -> Checkpoint | None:
    try:
        return None if weights is None else Checkpoint(weights)
    except Offline as error:
        if not allow_offline:
            raise
        say(f"No network: {error}. Checking the generated cases only.", "yellow")
        return None
