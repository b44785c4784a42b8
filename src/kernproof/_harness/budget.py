"""Runs large cases for as long as the time budget lasts.

They wait in queues, by where they come from and what they cost. Each queue gets its share of the time, so cheap cases
come first and many, and the largest still get their turn. Only the variations along a kernel's branches
depend on timing for their order.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from kernproof._harness.cases import CaseList, served_cases
from kernproof._harness.coverage import FLOAT32_LIMIT, GRID_LIMIT, Plan
from kernproof._harness.draw import Draw
from kernproof._harness.exploring import variations
from kernproof._harness.finding import Finding
from kernproof._harness.following import thresholds
from kernproof._harness.generate import Chooser
from kernproof._harness.profiles import Effort
from kernproof._harness.recipe import Recipe
from kernproof._harness.runner import Runner

Item = TypeVar("Item")
Attempt = Callable[[Recipe], Finding | None]

_SMALLEST_LEVEL = 2**17
_TURNS = 3
_FIRST_GUESS = 1e-7  # seconds for a unit of work
_MERELY_SLOW = 0.3


class _Allowance(NamedTuple):
    share: float
    """Of the time, against the other queues."""
    interpreted_share: float
    patience: float = 0.01
    """The share of the budget that one interpreted case may take."""


_LONG = 0.12
_LISTED = _Allowance(12, 6, patience=0.2)  # the spec's own large cases, and its benchmarks' shapes
_THIN = _Allowance(1, 4, patience=0.05)
_PAST_A_LIMIT = _Allowance(1, 1, patience=_LONG)
_ALONG_BRANCHES = _Allowance(7, 7, patience=0.03)
_AT_THRESHOLDS = _Allowance(5, 5, patience=0.05)
_CHEAPEST_PAIRS = _Allowance(3, 3)
_EACH_LEVEL = _Allowance(1, 1)  # of the other pairs, and of the served models' calls
_SECOND_TRIES = _Allowance(3, 3, patience=_LONG)  # of cases that were too slow


@dataclass(eq=False)
class _Queue:
    recipes: Iterator[Recipe]
    share: float
    patience: float
    spent: float = 0.0
    head: Recipe | None = None


class Budget:
    def __init__(self, runner: Runner, plan: Plan, effort: Effort, seconds: float, is_interpreted: bool) -> None:
        self.runner, self.plan, self.effort, self.seconds = runner, plan, effort, seconds
        self.spec, self.is_interpreted = plan.spec, is_interpreted
        self._timed = (_FIRST_GUESS * _SMALLEST_LEVEL, _SMALLEST_LEVEL)
        self._slow: deque[Recipe] = deque()
        self._deadline = self.runner.clock() + seconds

    @property
    def share_spent(self) -> float:
        return min(1 - (self._deadline - self.runner.clock()) / self.seconds, 0.999)

    def spend(self, cases: CaseList, run: Callable[[Recipe, Attempt], None]) -> None:
        """`run` decides whether to attempt a case, and keeps the outcome."""
        queues = self._queues(cases)
        slow = self._queue((), _SECOND_TRIES)
        while (left := self._deadline - self.runner.clock()) > 0:
            if self._slow and slow not in queues:
                slow.recipes = _drained(self._slow)
                queues.append(slow)
            if not queues:
                return
            queue = min(queues, key=lambda each: (each.spent + self._expected(each.head) / 2) / each.share)
            started, recipe = self.runner.clock(), queue.head
            if recipe is not None and self._expected(recipe) < left:
                run(recipe, partial(self._attempt, queue))
            queue.head = next(queue.recipes, None)
            queue.spent += self.runner.clock() - started
            if queue.head is None:
                queues.remove(queue)

    def _queues(self, cases: CaseList) -> list[_Queue]:
        plan, spec = self.plan, self.spec
        past_limits = sorted([*plan.past(GRID_LIMIT), *plan.past(FLOAT32_LIMIT)], key=spec.work)
        queues = [
            self._queue(cases.large, _LISTED),
            self._queue(cases.long, _THIN),
            self._queue(self._affordable(past_limits), _PAST_A_LIMIT),
            self._queue(self._affordable(variations(plan, self.runner.visits[spec.name])), _ALONG_BRANCHES),
        ]
        if self.is_interpreted:
            queues.append(self._queue(self._affordable(thresholds(self.runner, plan)), _AT_THRESHOLDS))
        for level, goals in self._by_level(plan.goals, lambda goal: goal.cheapest):
            turns = itertools.chain.from_iterable(map(partial(plan.covering, goals), range(_TURNS if level else 1)))
            queues.append(self._queue(self._affordable(turns), _EACH_LEVEL if level else _CHEAPEST_PAIRS))
        for level, served in self._by_level(served_cases(spec), lambda settings: spec.plain.but(**settings)):
            chooser = Chooser(plan.narrower, Draw(plan.seed + level))
            completed = map(chooser.completed, chooser.draw.shuffled(served) * _TURNS)
            queues.append(self._queue(self._affordable(completed), _EACH_LEVEL))
        return queues

    def _queue(self, recipes: Iterable[Recipe], allowed: _Allowance) -> _Queue:
        return _Queue(
            iter(recipes), allowed.interpreted_share if self.is_interpreted else allowed.share, allowed.patience
        )

    def _by_level(self, items: Iterable[Item], recipe_of: Callable[[Item], Recipe]) -> list[tuple[int, list[Item]]]:
        """Each level costs four times as much as the one before."""
        levels = defaultdict(list)
        for item in items:
            if self.spec.work(recipe := recipe_of(item)) <= self.effort.most_work:
                levels[((max(self.spec.cost(recipe) - 1, 0) // _SMALLEST_LEVEL).bit_length() + 1) // 2].append(item)
        return sorted(levels.items())

    def _affordable(self, recipes: Iterable[Recipe | None]) -> Iterator[Recipe]:
        for recipe in recipes:
            if recipe and self.spec.work(recipe) <= self.effort.most_work:
                yield recipe.but(then="nothing") if self.is_interpreted and recipe.then == "threads" else recipe

    def _expected(self, recipe: Recipe | None) -> float:
        """The interpreter's time follows a kernel's tiles and not the work, so there it is found by trying."""
        seconds, cost = self._timed
        return self.spec.cost(recipe) * (_FIRST_GUESS if self.is_interpreted else seconds / cost) if recipe else 0.0

    def _attempt(self, queue: _Queue, recipe: Recipe) -> Finding | None:
        started = self.runner.clock()
        allowed = max(min(queue.patience * self.seconds, self._deadline - started), 0.05)
        finding = self.runner.attempt(recipe, timeout=self.runner.limits.timeout + allowed, seconds=allowed)
        if finding is None and self.spec.cost(recipe) > _SMALLEST_LEVEL:
            self._timed = (self._timed[0] + self.runner.clock() - started, self._timed[1] + self.spec.cost(recipe))
        elif finding and finding.kind == "too slow" and queue.patience < _LONG:
            self._slow.extend([recipe] * (finding.seen.needed < _LONG * self.seconds))
        elif finding and finding.is_over_memory_limit:
            return Finding("no room", finding.what, ["large cases that need more than --memory-limit"])
        elif finding and finding.is_hang and self._is_merely_slow(recipe):
            return Finding("too slow", finding.what)
        return finding

    def _is_merely_slow(self, recipe: Recipe) -> bool:
        """Then a sixteenth of the case takes a while too."""
        smaller: Recipe | None = recipe
        for _ in range(4):
            name = max(self.spec.sizes, key=(smaller or recipe).__getitem__)
            smaller = smaller and self.plan.narrower.fit(smaller.but(**{name: (smaller[name] + 1) // 2}))[0]
        started = self.runner.clock()
        finding = smaller and self.runner.attempt(smaller)
        return finding is None and self.runner.clock() - started > _MERELY_SLOW


def _drained(waiting: deque[Recipe]) -> Iterator[Recipe]:
    while waiting:
        yield waiting.popleft()
