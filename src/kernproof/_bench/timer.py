"""The part of a benchmark that runs in a candidate's own process."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from kernproof._bench.device_clock import DeviceClock
from kernproof._bench.guards import Glimpse, Seal, erase_outputs
from kernproof._bench.memory import peak_growth
from kernproof._harness.buffers import Buffers, Outputs, blamed_on_kernel, require_computed
from kernproof._harness.candidates import Candidate
from kernproof._harness.host import Host, Request
from kernproof._harness.placement import POISONS

_WARM_UP = 0.01
MAX_CALLS = 2000


class Turn(NamedTuple):
    seconds: list[float]
    on_other_data: float
    """One more call, whose inputs had just been replaced at the same addresses."""
    host_seconds: float | None = None
    waits: bool = False
    """On a GPU, whether a call waits for it, and so was timed outside a graph."""
    by_judge: float = 0.0
    """The least that a call can have taken by the judge's clock, which the candidate cannot reach."""
    pack_seconds: float | None = None


def time_calls(call: Callable[[], Any], restore: Callable[[], None], duration: float) -> list[float]:
    """Each call is timed by itself, so that mutated inputs are restored outside the timer."""
    seconds: list[float] = []
    started = perf_counter()
    while not seconds or (perf_counter() < started + _WARM_UP + duration and len(seconds) < MAX_CALLS):
        restore()
        before = perf_counter()
        call()
        after = perf_counter()
        if after > started + _WARM_UP:
            seconds.append(after - before)
    return seconds


def timed_parts(buffers: Buffers) -> tuple[Callable[[], None], Callable[[], None]]:
    """The call to time, and what must come before each one."""
    launch, restore = _launch_and_restore(buffers)

    def launch_and_wait() -> None:
        launch()
        buffers.synchronize()

    def restore_and_wait() -> None:
        restore()
        buffers.synchronize()

    return (launch, restore) if buffers.device.type == "cpu" else (launch_and_wait, restore_and_wait)


def _launch_and_restore(buffers: Buffers) -> tuple[Callable[[], None], Callable[[], None]]:
    bound = buffers.bind()
    originals = [
        (buffers.inputs[name], buffers.given[name].to(buffers.device))
        for name in buffers.spec.restored
        if name in buffers.inputs
    ]

    def launch() -> None:
        buffers.returned = bound()

    def restore() -> None:
        for placed, values in originals:
            placed.write(values)

    return launch, restore


class Timer(Host):
    tunes_allocator = False  # a kernel that allocates is timed as it comes
    clock: DeviceClock | None = None
    _glimpse: Glimpse | None = None
    _pack_seconds: float | None = None

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(candidate)
        self._seal = Seal()

    def fill(self, request: Request) -> bool:
        self._glimpse = None
        return super().fill(request)

    def collect(self) -> Outputs:
        if glimpse := self._glimpse:
            self._glimpse = None  # the search for stray writes overwrites the tensors
            glimpse.require_unchanged()
        return super().collect()

    def once(self, request: Request) -> float:
        self.clock = None
        self.fill(request)
        with blamed_on_kernel():
            started = perf_counter()
            self.buffers.pack()
            self.buffers.synchronize()
            self._pack_seconds = perf_counter() - started if self.buffers.kernel.declaration.pack else None
            call, _ = timed_parts(self.buffers)
            started = perf_counter()
            call()
            seconds = perf_counter() - started
        self._look()
        return seconds

    def turn(self, duration: float, is_judged: bool) -> Turn:
        self._glimpse = None
        turn = self._time(duration, is_judged)
        self._seal.require_unbroken()
        return turn._replace(pack_seconds=self._pack_seconds)

    def repeat(self, count: int, with_calls: bool) -> None:
        """At least `count` rounds of a turn, or all of them but the calls, for the judge to time."""
        self._glimpse = None
        with blamed_on_kernel():
            if self.clock:
                return self.clock.repeat(count, with_calls)
            launch, restore = _launch_and_restore(self.buffers)
            for _ in range(count):
                restore()
                if with_calls:
                    launch()

    def _look(self) -> None:
        self._glimpse = Glimpse(self.buffers)
        require_computed(self.buffers.returned)

    def _time(self, duration: float, is_judged: bool) -> Turn:
        buffers = self.buffers
        with blamed_on_kernel():
            if buffers.device.type == "cpu":
                launch, restore = _launch_and_restore(buffers)
                seconds = time_calls(launch, restore, duration)
                if is_judged:  # one more call like the others, which cannot pass on what those left behind
                    restore()
                    erase_outputs(buffers)
                    launch()
                    self._look()
                return Turn(seconds, 0.0)
            if self.clock is None:
                self.clock = clock = DeviceClock(*_launch_and_restore(buffers), buffers.device)
                in_graph = buffers.returned
                self.host_seconds = clock.host_seconds()
                if clock.in_graph and is_judged:  # the graph's own work is judged next
                    buffers.returned = in_graph
                    buffers.load(buffers.given, POISONS[1])
            return Turn(self.clock.time_calls(duration), 0.0, self.host_seconds, not self.clock.in_graph)

    def extra_bytes(self) -> int | None:
        call, restore = timed_parts(self.buffers)
        self._glimpse = None
        restore()
        self.buffers.returned = None
        with blamed_on_kernel():
            return peak_growth(call, self.buffers.device)

    def release(self) -> None:
        self.clock = self._glimpse = None
        super().release()
