"""The two ends of a worker that checks one subject: `Session` lives inside it, and `Examiner` outside."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from kernproof import _interpreter
from kernproof._backends import Kernel
from kernproof._backends.triton import has_gpu
from kernproof._errors import UsageError
from kernproof._harness.checkpoint import Checkpoint
from kernproof._harness.finding import Finding
from kernproof._harness.heap import keep_freed_memory
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import spec_of
from kernproof._harness.subjects import Loaded, Subject, Unavailable
from kernproof._harness.support import Support
from kernproof._harness.trial import attempt
from kernproof._harness.worker import Crashed, Worker
from kernproof._interpreter import watch

_LOADING_ALLOWANCE = 4


@dataclass(frozen=True)
class Limits:
    timeout: float = 20.0
    """Seconds for a small case. Larger ones get more, going by how long the kernel has taken so far."""
    memory: int = 4 * 2**30


class Session:
    tunes_allocator = True

    def __init__(self, subject: Subject, weights: Checkpoint | None) -> None:
        self.subject, self.weights = subject, weights
        self.loaded: dict[str, Loaded] = {}
        if self.tunes_allocator:
            keep_freed_memory()

    def load(self, op: str) -> Support | str:
        """What the kernel supports, or why there is none."""
        try:
            loaded = self.loaded[op] = self.loaded.get(op) or self.subject.load(spec_of(op).op)
        except Unavailable as reason:
            return str(reason)
        _interpreter.enable_if_needed()
        kernel = loaded.kernel
        declaration = replace(kernel.declaration, prepare=None)
        conventions = {name: kernel.conventions[name] for name in declaration.conventions}
        return Support(declaration, kernel.options, kernel.takes_out, loaded.how, conventions, loaded.version)

    def attempt(
        self, recipe: Recipe, conventions: Mapping[str, Any], refill: tuple[str, float] | None
    ) -> tuple[Finding | None, bool]:
        """Also says whether Triton's interpreter took part."""
        kernel = self.loaded[recipe.op].kernel
        if conventions:
            kernel = Kernel(kernel.op, kernel.function, kernel.declaration.updated({"conventions": conventions}))
        watch.refill, watch.launches = refill, 0
        finding = attempt(spec_of(recipe.op), kernel, recipe, self.weights)
        if finding and _interpreter.enable_if_needed():  # it imported Triton during the call
            finding = attempt(spec_of(recipe.op), kernel, recipe, self.weights)
        return finding, watch.launches > 0


class Examiner:
    def __init__(
        self, subject: Subject, limits: Limits, weights: Checkpoint | None = None, session: type[Session] = Session
    ) -> None:
        self.subject, self.limits, self.weights = subject, limits, weights
        self.worker = Worker(lambda: session(subject, weights), limits.memory)
        self.interpreted = False
        self._loaded: set[str] = set()
        self._slowest = (0.0, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.worker.stop()

    def load(self, op: str) -> Support | str:
        if not self.worker.is_running:
            self._loaded.clear()
        try:
            support = self.worker.call(self.limits.timeout * _LOADING_ALLOWANCE, "load", op)
        except Crashed as crash:
            raise UsageError(f"{self.subject.name} does not import: it {crash}") from None
        self._loaded.add(op)
        return support

    def ask(self, op: str, timeout: float, method: str, *arguments: Any) -> Any:
        """Call a method of the session, with the op loaded. Raises `Crashed`."""
        if not self.worker.is_running or op not in self._loaded:
            self.load(op)
        return self.worker.call(timeout, method, *arguments)

    def attempt(
        self,
        recipe: Recipe,
        conventions: Mapping[str, Any] | None = None,
        refill: tuple[str, float] | None = None,
        timeout: float | None = None,
    ) -> Finding | None:
        work = max(spec_of(recipe.op).work(recipe), 1)
        seconds, at_work = self._slowest
        patience = (timeout or self.limits.timeout) + work * 2e-6 + min(10 * seconds * work / at_work, 600)
        started = time.monotonic()
        try:
            finding, self.interpreted = self.ask(recipe.op, patience, "attempt", recipe, conventions or {}, refill)
        except Crashed as crash:
            return Finding("crash", str(crash))
        if work >= max(at_work, 4096):
            self._slowest = (time.monotonic() - started, work)
        if finding and finding.kind in ("memory", "crash", "raised") and not self.interpreted:
            self._distrust(finding)
        return finding

    def _distrust(self, finding: Finding) -> None:
        """A stray write may have hit more than the guard band, and a GPU error spoils the whole process."""
        if finding.kind != "raised" or has_gpu():
            self.worker.stop()
