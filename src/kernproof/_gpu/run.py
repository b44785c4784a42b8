"""`make gpu`: checks the Triton kernels, then times them beside their peers. It needs nothing built."""

import subprocess
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from kernproof._backends.triton import has_gpu
from kernproof._cli import options
from kernproof._cli.finish import finish
from kernproof._cli.parallel import how_many, in_order
from kernproof._errors import UsageError
from kernproof._harness.check import Settings, check
from kernproof._harness.peers import PREFIX
from kernproof._harness.profiles import effort_of
from kernproof._harness.results import CheckRow
from kernproof._harness.session import Examiner, Limits
from kernproof._harness.subjects import backend_subject
from kernproof._report.terminal import say, show_checks

_PEERS = ("torch.compile", "vllm-triton", "torch", "vllm", "torchao-compiled")
# Most cases compile a kernel, and a GPU's libraries alone take gigabytes of the host's memory.
_SECONDS, _GIB = 120, 32


def _check(op: str, profile: str) -> CheckRow:
    with Examiner(backend_subject("triton"), Limits(_SECONDS, _GIB << 30)) as examiner:
        return check(examiner, op, Settings(profile))


def run(
    op: options.Ops = None,
    profile: Annotated[str, Option(metavar="NAME", help="quick, full or nightly.")] = "quick",
    case: Annotated[options.Words, Option(metavar="NAME|M=16,K=4096", help="The cases to time.")] = None,
    jobs: options.Jobs = None,
    results: Annotated[Path, Option(metavar="DIR", help="For the JSON and HTML files.")] = Path("build/gpu"),
    interpret: Annotated[bool, Option("--interpret", help="Without a GPU, rehearse on the interpreter.")] = False,
) -> None:
    """Check the Triton kernels, and time those that pass beside torch.compile and vLLM's."""
    ops = options.chosen_ops(op, None)
    effort_of(profile, "native")
    if not has_gpu() and not interpret:
        raise UsageError(f"torch {torch.__version__} finds no GPU, so nothing ran. ARGS=--interpret rehearses without")
    try:
        results.mkdir(parents=True, exist_ok=True)
        for name in ("check.json", "check.html", "bench.json", "bench.html"):
            (results / name).unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to {results}: {error.strerror}") from None

    rows = []
    for row in in_order(lambda index: _check(ops[index], profile), len(ops), how_many(jobs, len(ops))):
        rows.append(row)
        say(f"[{len(rows)}/{len(ops)}] {row.op}: {row.verdict}", "dim")
    show_checks(rows)
    try:
        finish(rows, results / "check.json", results / "check.html")
    except typer.Exit as checked:
        passed = [row.op for row in rows if row.status == "pass"]
        timed = _bench(passed, case, results) if passed else 0
        if not has_gpu():
            say("There is no GPU: the Triton kernels were interpreted, and none was timed.", "yellow")
        raise typer.Exit(checked.exit_code or timed) from None


def _bench(ops: list[str], cases: options.Words, results: Path) -> int:
    """In a new process, since this one has started the GPU to ask for its name, and can fork no workers now."""
    command = [sys.executable, "-m", "kernproof", "bench", "--backend=triton", *(f"--op={name}" for name in ops)]
    command += [*(f"--backend={PREFIX}{name}" for name in _PEERS), f"--device={'cuda' if has_gpu() else 'cpu'}"]
    command += [f"--timeout={_SECONDS}", f"--memory-limit={_GIB}", *(f"--case={each}" for each in cases or ())]
    command += [f"--{kind}={results}/bench.{kind}" for kind in ("json", "html")]
    code = subprocess.run(command, check=False).returncode
    found_nothing_to_time = code == 2 and (results / "bench.json").exists()
    return 0 if found_nothing_to_time and not has_gpu() else code


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(run)
    try:
        app(prog_name="make gpu ARGS=")
    except UsageError as error:
        print(f"kernproof: {error}", file=sys.stderr)
        sys.exit(2)
