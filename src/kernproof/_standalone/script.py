"""Runs a case, has its calls written as a script if it fails, and tries that script."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from kernproof._files import Kind
from kernproof._harness.buffers import Outputs
from kernproof._harness.candidates import Candidate
from kernproof._harness.checkpoint import Checkpoint
from kernproof._harness.finding import Finding
from kernproof._harness.host import Request
from kernproof._harness.judge import Judge
from kernproof._harness.recipe import Recipe
from kernproof._harness.runner import Limits, Runner
from kernproof._harness.spec import Spec
from kernproof._standalone.writing import MARK, MAX_BYTES, ScriptHost

SCRIPT = Kind(
    "a script of kernproof's",
    lambda path: path.stat().st_size <= 2 * MAX_BYTES and b"\n# Found by kernproof, as " in path.read_bytes(),
)
_SECONDS_TO_RUN = 180
_MESSAGE_START = 40


class Script(NamedTuple):
    text: str
    finding: Finding

    def shows_the_failure(self) -> bool:
        """In a new interpreter, where Triton runs as it comes. An error of another kind does not count."""
        with TemporaryDirectory() as folder:
            (path := Path(folder, "reproduce.py")).write_text(self.text)
            try:
                ran = subprocess.run([sys.executable, path], capture_output=True, timeout=_SECONDS_TO_RUN)
            except subprocess.TimeoutExpired:
                return self.finding.is_hang
        errors, kind = " ".join(ran.stderr.decode(errors="replace").split()), self.finding.kind
        if kind == "raised":
            error, _, message = self.finding.what.removeprefix("raised ").partition(": ")
            return ran.returncode == 1 and error.split()[0] in errors and message[:_MESSAGE_START] in errors
        return f"AssertionError: {MARK}" in errors or (ran.returncode < 0 and kind in ("memory", "crash", "contract"))


class _Recorder:
    """Stands for the host, in the judge's process, which outlives a crash."""

    def __init__(self, host: Any) -> None:
        self._host = host
        self.calls: list[Request] = []
        self.last: Outputs | None = None

    def call(self, request: Request) -> Outputs:
        self.calls.append(request)
        self.last = None
        self.last = outputs = self._host.call(request)
        return outputs

    def __getattr__(self, method: str) -> Any:
        return getattr(self._host, method)


class _ScriptJudge(Judge):
    def __init__(self, host: Any, weights: Checkpoint | None) -> None:
        recorder: Any = _Recorder(host)
        super().__init__(recorder, weights)
        self._recorder = recorder

    def script(self, finding: Finding, case: str) -> str:
        return str(self._recorder.script(self._recorder.calls, self._recorder.last, finding, case))


def script_of(
    candidate: Candidate,
    spec: Spec,
    recipe: Recipe,
    limits: Limits,
    weights: Checkpoint | None = None,
    conventions: dict[str, Any] | None = None,
) -> Script | None:
    """None if the case does not fail in a call, as when the kernel only fails to compile for a GPU."""
    with Runner(candidate, limits, weights, ScriptHost, _ScriptJudge) as runner:
        runner.load(spec)
        finding = runner.attempt(recipe, conventions)
        if finding is None or not finding.is_verdict:
            return None
        return Script(runner.ask(spec.name, limits.timeout, "script", finding, spec.line(recipe)), finding)
