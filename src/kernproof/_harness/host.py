"""The candidate's side of a check: it places arguments and calls. It builds no case and knows no right answer."""

import math
import time
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch

from kernproof._backends import Kernel
from kernproof._backends.registry import is_ours
from kernproof._backends.triton import interpret_if_needed
from kernproof._harness.buffers import Buffers, Outputs
from kernproof._harness.candidates import Candidate, Loaded, Unavailable
from kernproof._harness.finding import Compilation, Failed
from kernproof._harness.float_mode import odd_float_mode
from kernproof._harness.lines import Line, Lines
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import Spec
from kernproof._harness.streams import run_in_graph, run_late
from kernproof._harness.support import Support
from kernproof._harness.watched import Watched
from kernproof._interpreter import without_kernels
from kernproof._interpreter.watch import Seen, watch


class Request(NamedTuple):
    """One call of a case."""

    recipe: Recipe
    arguments: Mapping[str, Any] | None
    """None for those of the request before."""
    poison: int
    is_first: bool = True
    """Later calls of a case get the same memory, where their shapes allow it."""
    conventions: Mapping[str, Any] | None = None
    """To try in place of the declared ones."""
    refill: tuple[str, float] | None = None
    """As in the interpreter's `Watch`, and so are the next two."""
    without_tf32: bool = False
    order: str = "forwards"
    served: str = ""
    """On a real GPU: "late" on a side stream, or in a "graph" if the kernel declares that it can be."""
    threads: int | None = None
    seconds: float | None = None
    """For the whole case under the interpreter, which gives up once it sees that it would take longer."""
    on_new_thread: bool = False
    after_matmul: bool = False
    watches_results: bool = False
    """Whether to look if this call changes what the one before returned."""


class Host:
    tunes_allocator = True

    def __init__(self, candidate: Candidate) -> None:
        self.candidate = candidate
        self.specs: dict[str, Spec] = {}
        self.loaded: dict[str, Loaded] = {}
        self._float_mode = odd_float_mode()
        self._unguarded: set[str] = set()
        """The ops whose kernels cannot run with guards behind their own allocations."""
        watch.launched, watch.seen = {}, Seen()  # a fork inherits those of another kernel
        self._lines = defaultdict[str, Lines](Lines)

    @classmethod
    def holding(cls, spec: Spec, kernel: Kernel) -> Self:
        """For a kernel that is trusted to run in this process."""
        host = cls(Candidate(spec.name, lambda op: Loaded(kernel)))
        host.load(spec)
        return host

    def load(self, spec: Spec) -> Support | str:
        """What the kernel supports, or why there is none."""
        try:
            loaded = self.loaded[spec.name] = self.loaded.get(spec.name) or self.candidate.load(spec.op)
        except Unavailable as reason:
            return str(reason)
        interpret_if_needed()
        self.specs[spec.name], kernel = spec, loaded.kernel
        declaration = replace(kernel.declaration, pack=None)
        conventions = {name: kernel.conventions[name] for name in declaration.conventions}
        return Support(declaration, kernel.options, kernel.takes_out, loaded.how, conventions, loaded.version)

    def call(self, request: Request) -> Outputs:
        overwritten = self.buffers.watch_results() if request.watches_results else list
        is_same_memory = self.fill(request)
        watch.seen.race = None
        with watch.using(order=request.order, case=request.recipe, **self._of_the_case):
            if request.after_matmul:
                _multiply_with_torch()
            if request.on_new_thread:
                with ThreadPoolExecutor(1) as pool:
                    on_thread = request._replace(threads=torch.get_num_threads())
                    pool.submit(copy_context().run, self._run, on_thread).result()
            else:
                self._run(request)
        return self.collect()._replace(overwritten=overwritten() if is_same_memory else (), race=watch.seen.race)

    def launches(self, request: Request) -> dict[str, Any]:
        """What the launcher would launch, with none of it run."""
        self.fill(request)
        launched: dict[str, Any] = {}
        with without_kernels() as planned:
            try:
                self.buffers.run()
            except Failed as failure:  # perhaps only because its kernels wrote nothing; a real call will show
                launched["failure"] = failure.finding.kind
        for specialisation, grid in planned:
            traits = {**specialisation.constants, "grid": tuple(size > 1 for size in grid[1:])}
            launched |= {f"{specialisation.kernel.__name__} {name}": repr(value) for name, value in traits.items()}
        return launched

    def unrun(self, op: str) -> list[Line]:
        return self._lines[op].unrun()

    def workers(self, op: str) -> set[str]:
        """Who has computed a watched kernel's results since this was last called."""
        watched = self.loaded[op].kernel.function
        assert isinstance(watched, Watched)
        found, watched.workers = watched.workers, set()
        return found or set()

    def _run(self, request: Request) -> None:
        op, is_followed = request.recipe.op, not is_ours(self.candidate.name)
        self.buffers.guards_allocations = is_followed and op not in self._unguarded
        with (
            _threads(request.threads),
            self._lines[op].followed(watch.seen.branches) if is_followed else nullcontext(),
        ):
            try:
                return self._run_as_served(request)
            except Failed as failure:  # torch.compile cannot trace every function through the guards
                if op in self._unguarded or not type(failure.__context__).__module__.startswith("torch._dynamo"):
                    raise
            self._unguarded.add(op)
            self.buffers.guards_allocations = False
            self.buffers.load(self._arguments, request.poison)
            return self._run_as_served(request)

    def _run_as_served(self, request: Request) -> None:
        buffers, is_graph_safe = self.buffers, "graph_safe" in self.buffers.kernel.declaration.properties
        if buffers.device.type == "cuda" and request.served == "late":
            return run_late(buffers)
        if buffers.device.type == "cuda" and request.served == "graph" and is_graph_safe:
            return run_in_graph(buffers)
        if buffers.run() and is_graph_safe:
            # An engine warms a kernel up before it captures it, so what happens only once does no harm.
            buffers.load(self._arguments, request.poison)
            if wait := buffers.run(is_capturing=True):
                raise Failed("property", f"{wait}, which a CUDA graph cannot hold, and it declares graph_safe")
        return None

    def compile(self, seconds: float) -> Compilation | None:
        """What has been launched under the interpreter since this was last called."""
        launched, watch.launched = watch.launched, {}
        if not launched or not seconds:
            return None
        from kernproof._harness.compilation import compile_launched  # which imports Triton

        return compile_launched(launched, seconds)

    def fill(self, request: Request) -> bool:
        """Says whether the tensors lie where those of the request before did."""
        if request.is_first:
            self.release()
            watch.seen, limit = Seen(), {"started": time.process_time(), "seconds": request.seconds or math.inf}
            self._of_the_case = {"refill": request.refill, "without_tf32": request.without_tf32, **limit}
        arguments = self._arguments if request.arguments is None else request.arguments
        loose = self.specs[request.recipe.op].other_options(arguments)
        is_same_memory = not request.is_first and _geometry(arguments, loose) == _geometry(self._arguments, loose)
        if not is_same_memory:
            kernel = self.loaded[request.recipe.op].kernel
            if request.conventions:
                kernel = kernel.under(request.conventions)
            self.buffers: Buffers = Buffers(self.specs[request.recipe.op], kernel, request.recipe, arguments)
        self._arguments: Mapping[str, Any] = arguments
        self.buffers.load(arguments, request.poison, is_new=request.arguments is not None)
        return is_same_memory

    def collect(self) -> Outputs:
        if (mode := odd_float_mode()) != self._float_mode:
            what = f"changed the thread's floating-point mode to {mode or 'the default'}, for all code that runs after"
            cause = "does not restore the mode, or sets it as it loads, as a library linked with -ffast-math may"
            raise Failed("float mode", what, cause)
        return self.buffers.collect()

    def release(self) -> None:
        """Frees the last case's tensors."""
        for name in ("buffers", "_arguments"):
            vars(self).pop(name, None)


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count:
            torch.set_num_threads(before)


def _multiply_with_torch() -> None:
    """Large enough for oneDNN and all threads. With AMX it loads a tile config of its own, and then releases it."""
    for dtype in (torch.bfloat16, torch.float32):
        torch.nn.functional.linear(*torch.ones((2, 128, 128), dtype=dtype, device="cpu"))


def _geometry(arguments: Mapping[str, Any], loose: Container[str]) -> dict[str, Any]:
    """All but the tensors' contents, and the options that change no shape."""
    return {
        name: (value.shape, value.dtype) if isinstance(value, torch.Tensor) else getattr(value, "rows", value)
        for name, value in arguments.items()
        if name not in loose
    }
