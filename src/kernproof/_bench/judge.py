"""The part of a benchmark that runs in the judge's process: it checks what the timed calls compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from statistics import fmean
from time import perf_counter
from typing import Any

import torch

from kernproof._bench.device_clock import ROUNDS
from kernproof._bench.timer import MAX_CALLS, Timer, Turn
from kernproof._harness.case_run import Got
from kernproof._harness.contracts import same_bits
from kernproof._harness.finding import Failed, Finding, needing_room
from kernproof._harness.judge import Judge
from kernproof._harness.placement import POISONS
from kernproof._harness.recipe import Recipe

_FRESH_CALLS = 5
_TRIES = 3
CLOCKS_APART = 4
_LONG_ENOUGH, _SECONDS_FOR_MESSAGES = 0.04, 0.02


class Verify(IntEnum):
    """When a candidate's results are judged."""

    NONE = 0  # a mark, which does only part of the job
    BEFORE = 1  # a peer
    BEFORE_AND_AFTER = 2  # our own kernels
    EVERY_TURN = 3  # anybody's kernel


class BenchJudge(Judge):
    """`finding` keeps the first thing that went wrong. A peer is timed all the same, unless it cannot run at all."""

    host: Timer

    def enter(self, recipe: Recipe, verify: Verify) -> None:
        self.finding: Finding | None = None
        self.verify, self.run = verify, self.case_run(recipe)
        self.verified: dict[int, Got] = {}
        self.data: dict[int, dict[str, Any]] = {}
        with self._noting_failure():
            self._once(0)
        if not self.finding or self.finding.kind != "no room":
            with self._noting_failure():
                self.host.fill(self.run.request(self.data[0], POISONS[1]))

    def turn(self, duration: float) -> Turn | None:
        with self._noting_failure():
            if self.verify < Verify.EVERY_TURN:
                return self.host.turn(duration, False)
            return self._turn_by_both_clocks(duration)
        return None

    def on_fresh_inputs(self) -> list[float]:
        """Single calls, each on values that the kernel has never seen, and each judged."""
        seconds = []
        with self._noting_failure():
            for which in range(3, 3 + _FRESH_CALLS):
                seconds.append(self._once(which))
                del self.data[which]
                self.verified.pop(which, None)
            self._refill()
        return seconds

    def _refill(self) -> None:
        """Judging a call overwrites its tensors."""
        self.host.fill(self.run.request(self.data[0], POISONS[0]))

    def _turn_by_both_clocks(self, duration: float) -> Turn:
        """The candidate's process can say what it likes of its time. A busy machine does not delay every try."""
        for _ in range(_TRIES):
            turn = self.host.turn(duration, True)
            self._verify(0)
            self._refill()
            claimed, seen = fmean(turn.seconds), self._seconds_of_a_call(1 if turn.host_seconds is None else ROUNDS)
            on_other_data = self._once(1)
            self._refill()
            if seen < CLOCKS_APART * claimed:
                return turn._replace(by_judge=seen, on_other_data=on_other_data)
        raise Failed("property", f"reports {claimed:.2g} s for a call that takes {seen:.2g} s by the judge's clock")

    def _seconds_of_a_call(self, count: int) -> float:
        """At least. The judge chooses how many calls, and takes off the same rounds without them."""
        while (seconds := self._seconds_of(count, True)) < _LONG_ENOUGH and count < MAX_CALLS:
            count *= 4
        return (seconds - self._seconds_of(count, False) - _SECONDS_FOR_MESSAGES) / count

    def _seconds_of(self, count: int, with_calls: bool) -> float:
        started = perf_counter()
        self.host.repeat(count, with_calls)
        return perf_counter() - started

    def extra_bytes(self) -> int | None:
        with self._noting_failure():
            return self.host.extra_bytes()
        return None

    def leave(self) -> None:
        """What the timed calls left behind, and then data that it has never seen."""
        if self.verify == Verify.BEFORE_AND_AFTER:
            self._verify(0)
        if self.verify >= Verify.BEFORE_AND_AFTER:
            with self._noting_failure():
                self._once(2)
        self.host.release()
        del self.run, self.data, self.verified

    def verdict(self) -> Finding | None:
        return self.finding

    def _once(self, which: int) -> float:
        if which not in self.data:
            fresh, first = self.run.build(self.run.recipe.seed + which), self.data.get(0, {})
            self.data[which] = {name: _shaped_like(first.get(name), value) for name, value in fresh.items()}
        seconds = self.host.once(self.run.request(self.data[which], POISONS[which % 2]))
        self._verify(which)
        return seconds

    def _verify(self, which: int) -> None:
        """The timed calls' own output is what gets judged, unless it has the bits of one that passed."""
        if self.verify == Verify.NONE or self.finding:
            return
        with self._noting_failure():
            got, passed = self.run.accept(self.host.collect()), self.verified.get(which)
            if passed is None or not all(same_bits(got[name], passed[name]) for name in got):
                self.run.judge(got)
                self.verified[which] = got

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            with needing_room():
                yield
        except Failed as failure:
            self.finding = self.finding or failure.finding


def _shaped_like(first: Any, value: Any) -> Any:
    """Seeds also choose between the shapes of a lone scale, which should stay at its address all the same."""
    is_lone = all(isinstance(each, torch.Tensor) and each.numel() == 1 for each in (first, value))
    return value.reshape(first.shape) if is_lone else value
