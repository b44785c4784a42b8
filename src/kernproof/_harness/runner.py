"""Runs one candidate: a `Host` in one process, a `Judge` in another, and the messages between them."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from kernproof._backends.triton import has_gpu, interpret_if_needed
from kernproof._errors import UsageError
from kernproof._harness.candidates import Candidate
from kernproof._harness.checkpoint import Checkpoint
from kernproof._harness.clock import Clock
from kernproof._harness.exploring import Visits, note_visits
from kernproof._harness.finding import Failed, Finding, needing_room
from kernproof._harness.float_mode import odd_float_mode
from kernproof._harness.heap import keep_freed_memory
from kernproof._harness.host import Host
from kernproof._harness.judge import Judge
from kernproof._harness.judge_process import JudgeProcess, unpacked_reply
from kernproof._harness.lines import Branch, Line
from kernproof._harness.recipe import Recipe
from kernproof._harness.shared_memory import Parcel, SharedMemory
from kernproof._harness.spec import Spec
from kernproof._harness.support import Support
from kernproof._harness.worker import Crashed, Worker
from kernproof._interpreter.watch import Seen, watch
from kernproof._virtual_gpu import choosing

_LOADING_ALLOWANCE = 4
_COPIES_IN_THE_HOST = 3  # of the arguments: as they came, in guarded memory, and read back


@dataclass(frozen=True)
class Limits:
    timeout: float = 20.0
    """Seconds for a small case. Larger ones get more, going by how long the kernel has taken so far."""
    memory: int = 4 * 2**30


class Runner:
    """`load` takes an op's spec. After that, its name stands for it."""

    def __init__(
        self,
        candidate: Candidate,
        limits: Limits,
        weights: Checkpoint | None = None,
        host: type[Host] = Host,
        judge: type[Judge] = Judge,
    ) -> None:
        self.candidate, self.limits, self.weights = candidate, limits, weights
        self.specs: dict[str, Spec] = {}
        self.worker = Worker(lambda: _Endpoint(host(candidate)), limits.memory)
        self.interpreted = False
        """Whether Triton's interpreter took part in the last case."""
        self.assumed: dict[str, Any] = {}
        """Conventions that cases are held to, over the declared ones."""
        self.measured: dict[str, float] = {}
        """In the last case that passed."""
        self.starts = 0
        """Of the candidate's process."""
        self.visits = defaultdict[str, dict[Branch, Visits]](dict)
        """By op, the branches that cases have taken and passed."""
        self.clock = Clock()
        self._seen = Seen()
        self._judge_class = judge
        self._judge: JudgeProcess | None = None
        self._supports: dict[str, Any] = {}
        self._slowest = (0.0, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Ends both processes. They start again when they are needed."""
        self.worker.stop()
        if self._judge:
            self._judge.stop()
            self._judge = None
        if shared := vars(self).pop("_shared", None):
            shared.close()

    def load(self, spec: Spec) -> Support | str:
        if not self.worker.is_running:
            self._supports.clear()
            self.starts += 1
        if spec.name not in self.specs:  # one op's work is no measure of another's
            self._slowest = (0.0, 1)
        self.specs[spec.name] = spec
        try:
            support = self._call_directly(self.limits.timeout * _LOADING_ALLOWANCE, "load", spec)
        except Crashed as crash:
            raise UsageError(f"{self.candidate.name} does not import: it {crash}") from None
        self._supports[spec.name] = support
        return support

    def ask(self, op: str, timeout: float, method: str, *arguments: Any) -> Any:
        """Call a method of the judge. `timeout` is for each of its calls of the host. Raises `Crashed`."""
        question = (self.specs[op], self._loaded(op).declaration, method, *arguments)
        self._judge = self._judge or JudgeProcess(self._judge_class, self.weights, self._shared, self.specs[op])
        try:
            answer, seconds = self._judge.ask(question, partial(self._call_host, timeout))
        except Crashed:
            raise
        except BaseException:  # the judge may be halfway through a case
            self.stop()
            raise
        self.clock.elsewhere += seconds
        return answer

    def ask_host(self, op: str, timeout: float, method: str, *arguments: Any) -> Any:
        """The same for the host, where no verdict depends on the answer."""
        self._loaded(op)
        return self._call_directly(timeout, method, *arguments)

    def attempt(
        self,
        recipe: Recipe,
        conventions: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **experiment: Any,
    ) -> Finding | None:
        """`experiment` has more fields of a `Request`."""
        experiment["conventions"] = {**self.assumed, **(conventions or {})}
        work = max(self.specs[recipe.op].work(recipe), 1)
        seconds, at_work = self._slowest
        patience = (timeout or self.limits.timeout) + work * 2e-6 + min(10 * seconds * work / at_work, 600)
        started, counted = time.monotonic(), self.clock()
        try:
            finding, self.measured = self.ask(recipe.op, patience, "attempt", recipe, experiment)
        except Crashed as crash:
            return Finding("crash", str(crash))
        if work >= max(at_work, 4096) and not finding:
            self._slowest = (time.monotonic() - started, work)
        if not finding and not self.specs[recipe.op].empty_sizes(recipe):
            branches = self._seen.branches | set(map(Branch, self._seen.specialisations))
            note_visits(self.visits[recipe.op], branches, recipe, self.clock() - counted)
        if finding:
            finding.seen = self._seen
            if finding.kind == "contract" and (mode := odd_float_mode()):
                finding.causes.append(f"ran under {mode}, which something had set in this process before the check")
            if self._spoils_the_process(finding):
                self.worker.stop()
        return finding

    def launches(self, recipe: Recipe) -> dict[str, Any]:
        """What a Triton launcher would launch in this case."""
        try:
            return self.ask(recipe.op, self.limits.timeout, "launches", recipe)
        except Crashed:
            return {"failure": "crash"}

    def unrun(self, op: str) -> list[Line]:
        """The candidate's lines that have not run since its process started."""
        return self.ask_host(op, self.limits.timeout, "unrun", op)

    def _spoils_the_process(self, finding: Finding) -> bool:
        """A stray write may have hit more than the guard band, and a GPU error lasts."""
        if finding.kind == "float mode":
            return True
        return not self.interpreted and (
            finding.kind in ("memory", "crash") or (finding.kind == "raised" and has_gpu())
        )

    @cached_property
    def _shared(self) -> SharedMemory:
        return SharedMemory.create()

    def _loaded(self, op: str) -> Support:
        if not self.worker.is_running or op not in self._supports:
            self.load(self.specs[op])
        return self._supports[op]

    def _call_directly(self, timeout: float, method: str, *arguments: Any) -> Any:
        value = unpacked_reply(self._shared, self._call_host(timeout, self._shared.pack((method, arguments))))
        if isinstance(value, Failed):
            raise UsageError(f"{self.candidate.name} cannot be run: {value}")
        return value

    def _call_host(self, timeout: float, request: Parcel) -> Parcel:
        self.worker.own_memory = _COPIES_IN_THE_HOST * request.tensor_bytes or self.worker.own_memory
        reply, self._seen, seconds = self.worker.call(timeout, "answer", self._shared, request)
        self.clock.elsewhere += seconds
        self.interpreted = self._seen.launches > 0
        return reply


class _Endpoint:
    """In the candidate's process, which has inherited the shared memory."""

    def __init__(self, host: Host) -> None:
        self._host = host
        if host.tunes_allocator:
            keep_freed_memory()

    def answer(self, shared: SharedMemory, request: Parcel) -> tuple[Parcel, Seen, float]:
        started = time.process_time()
        try:
            with needing_room(), choosing(self._host.candidate.gpu):
                reply = shared.pack(self._call(*shared.unpack(request)))
        except Failed as failure:
            reply = shared.pack(failure)
        return reply, watch.seen, time.process_time() - started

    def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return getattr(self._host, method)(*arguments)
        except Failed:
            if not interpret_if_needed():
                raise
        return getattr(self._host, method)(*arguments)  # it imported Triton during the call
