"""The judge's side of one case: build, have the host call, judge, and the follow-up call that the recipe asks for."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch

from kernproof._backends import Declaration
from kernproof._errors import UsageError
from kernproof._harness.buffers import Outputs, explain
from kernproof._harness.checkpoint import Checkpoint
from kernproof._harness.contracts import Violation, as_bits, same_bits
from kernproof._harness.draw import Draw
from kernproof._harness.finding import Failed, describe, is_out_of_memory
from kernproof._harness.host import Host, Request
from kernproof._harness.placement import POISONS, without_gaps
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import Case, Spec
from kernproof._harness.spreading import Spread, maps_for
from kernproof._harness.support import Narrower, Support
from kernproof._schema import FLOATS, Call, dtype_name

Got = dict[str, torch.Tensor]

_RACE = "needs an atomic there, or a program of its own for each element: a GPU runs programs at the same time"


class CaseRun:
    """Its methods raise `Failed`. `experiment` goes into each `Request`."""

    def __init__(
        self,
        spec: Spec,
        declaration: Declaration,
        recipe: Recipe,
        host: Host,
        weights: Checkpoint | None = None,
        **experiment: Any,
    ) -> None:
        if recipe.tensor and weights is None:
            raise UsageError(f"this case takes {recipe.tensor} from a checkpoint: name it with --weights")
        if recipe.settings.get("values") == "weights" and not recipe.tensor:
            raise UsageError("a case on real weights needs tensor=NAME")
        self.spec, self.recipe, self.host, self._experiment = spec, recipe, host, experiment
        self._weights = partial(weights.read, recipe.tensor, recipe.row) if weights else None
        declaration = declaration.updated({"conventions": experiment.get("conventions") or {}})
        self.conventions, self._defaults = declaration.settings_for(spec.op)
        self.declaration, self.properties = declaration, declaration.properties
        self._sent: Mapping[str, Any] | None = None

    def build(self, seed: int) -> Spread:
        few, maps = maps_for(self.recipe, self.spec.axes(self.recipe))
        return Spread(few, self.spec.build(few.but(seed=seed), Draw(seed, self._weights)), maps)

    def run(self) -> None:
        seed = self.recipe.seed
        arguments = self.build(seed)
        for share in (0.4, 0.999) if self.recipe.then == "grow" else ():
            self._call_and_judge(self._shortened(arguments, share))
        first = self.call(arguments, seed)
        self._judge_with_races(arguments, first)
        try:
            self.spec.follow_up(self._case(self._given, first), partial(self._call_changed, arguments))
        except Violation as violation:
            raise self._failure("contract", violation, {}) from None
        match self.recipe.then:
            case "again":
                again = self.call(arguments, seed + 1, order="backwards", served="late")
                self._compare(first, again, "deterministic", "on a second call")
            case "threads":
                for count in (1, 3):
                    again = self.call(arguments, seed + 1, threads=count)
                    self._compare(first, again, "thread_invariant", f"with {count} thread(s)")
            case "refill":
                self._refill()
            case "alone" if "batch_invariant" in self.properties and self.spec.rows_are_independent(self.recipe):
                self._alone(arguments, first)
            case "new_thread" | "matmul" as how:
                again = self.call(arguments, seed + 1, on_new_thread=how == "new_thread", after_matmul=how == "matmul")
                self._compare(first, again, "deterministic", "on a second call")
            case "weights":
                for name in (each for each in reversed(self.spec.op.weights) if each in arguments):
                    arguments = arguments.with_few(**{name: _rolled(arguments.few[name])})
                    self._call_and_judge(arguments)
            case "row":
                for (name, axis), swaps in product(self.spec.axes(self.recipe).items(), (True, False)):
                    changed = arguments.with_one_row_changed(axis, self.recipe[name], Draw(seed + swaps), swaps)
                    self._call_and_judge(arguments := changed or arguments)
            case "options":
                limited = {self.spec.all_fields[each].option for each in self.declaration.only if each != "layout"}
                for name, value in self.spec.other_options(arguments).items():
                    if name not in limited:
                        self._call_and_judge(arguments := arguments.with_few(**{name: value}))
            case "grow":  # new requests take over all rows but the longest
                self._call_and_judge(self._shortened(arguments, 0.03, spares_longest=True))
            case "alternate":
                self._alternate(arguments, first)

    def request(self, arguments: Mapping[str, Any], poison: int, **options: Any) -> Request:
        """What the host answers next is judged against these arguments."""
        before, self._sent = self._sent, arguments
        self._given, self._poison = Call(**(self._defaults | without_gaps(arguments))), poison
        changed = None if arguments is before else dict(arguments)
        return Request(self.recipe, changed, poison, before is None, **self._experiment, **options)

    def call(self, arguments: Mapping[str, Any], parity: int, **options: Any) -> Got:
        outputs = self.host.call(self.request(arguments, POISONS[parity % 2], **options))
        self._race = outputs.race
        if outputs.race and outputs.race.is_certain:
            raise Failed("race", f"has a race: {outputs.race.what}", _RACE)
        return self.accept(outputs)

    def _judge_with_races(self, arguments: Mapping[str, Any], first: Got) -> None:
        """Where a race is only suspected, other orders of the programs must show it."""
        if (race := self._race) is None:
            return self.judge(first)
        others = {order: self.call(arguments, self.recipe.seed, order=order) for order in ("backwards", "shuffled")}
        differing = {
            order: got for order, got in others.items() if not all(map(same_bits, got.values(), first.values()))
        }
        if differing and not race.has_atomics:
            raise Failed("race", f"has a race, and the order of its programs changes the result: {race.what}", _RACE)
        try:
            for got in (first, *differing.values()):
                self.judge(got)
        except Failed as failure:
            if differing:
                raise Failed("race", f"is wrong in some order of its programs: {race.what}", str(failure)) from None
            raise
        return None

    def accept(self, outputs: Outputs) -> Got:
        """The results, in the schema's shapes and dtypes, and the mutated arguments."""
        names = self.spec.op.results
        results = self.spec.accept(self._given, outputs.results, outputs.wanted) if names else ()
        for name, result, (shape, dtype) in zip(names, results, outputs.wanted, strict=True):
            if (result.shape, result.dtype) != (shape, dtype):
                found = f"{dtype_name(result.dtype)} of shape {list(result.shape)}"
                raise Failed("result", f"{name} must be {dtype_name(dtype)} of shape {list(shape)}, got {found}")
        return dict(zip(names, results, strict=True)) | outputs.mutated

    def judge(self, got: Got) -> None:
        with _to_the_end():
            try:
                self._judge_distinct_rows(got)
            except Violation as violation:
                raise self._failure("contract", violation, got) from None
            except AssertionError as error:
                if type(self.spec).__module__.startswith("kernproof."):
                    raise
                raise Failed("contract", f"fails an assertion of its spec: {explain(error)}") from None

    def _judge_distinct_rows(self, got: Got) -> None:
        if not isinstance(self._sent, Spread) or not self._sent.maps:
            return self.spec.judge(self._case(self._given, got))
        distinct, recipe = self._sent.to_judge(got), self._sent.recipe
        try:
            return self.spec.judge(
                self._case(Call(**self._defaults | without_gaps(distinct.given)), distinct.got, recipe)
            )
        except Violation as violation:
            if not distinct.placed(violation):  # so the whole case must say where
                self.spec.judge(self._case(self._given, got, recipe))
            raise

    def _case(self, given: Call, got: Got, recipe: Recipe | None = None) -> Case:
        return Case(recipe or self.recipe, given, Call(**got), self.conventions, self.properties)

    def _call_and_judge(self, arguments: Mapping[str, Any]) -> Got:
        self.judge(got := self.call(arguments, self.recipe.seed + 1))
        return got

    def _shortened(self, arguments: Spread, share: float, spares_longest: bool = False) -> Spread:
        changes, how = {}, self.spec.shortening(self.declaration.only)
        for name, least in self.spec.shortest(arguments.few).items() if how != "never" else ():
            lengths = arguments.few[name]
            changes[name] = (lengths * share).to(lengths.dtype).clamp(min=least).minimum(lengths)
            if spares_longest and how == "each" and len(lengths) > 1:
                changes[name][lengths.argmax()] = lengths.max()
        return arguments.with_few(**changes)

    def _call_changed(self, arguments: Mapping[str, Any], **changes: Any) -> Case:
        got = self.call({**arguments, **changes}, self.recipe.seed + 1)
        return self._case(self._given, got)

    def _alternate(self, arguments: Spread, first: Got) -> None:
        """A call of about half the sizes, and then the first again."""
        spec, recipe = self.spec, self.recipe
        halves = {name: (recipe[name] + 1) // 2 for name, size in spec.sizes.items() if not size.option}
        support = Support(self.declaration, frozenset(spec.op.defaults), True, "")
        other, _ = Narrower(spec, support).fit(recipe.but(**halves, then="nothing"))
        if other is not None and not recipe.tensor:
            CaseRun(spec, self.declaration, other, self.host, None, **self._experiment).run()
        self._sent = None
        self._compare(first, self.call(arguments, recipe.seed + 1), "deterministic", "after a call of another shape")

    def _failure(self, kind: str, violation: Violation, got: Got) -> Failed:
        stored = got.get(violation.name)
        unwritten = None if stored is None else self._unwritten(violation.name, stored)
        failure = Failed(kind, str(violation))
        failure.finding = describe(violation, kind, stored, unwritten)
        return failure

    def _unwritten(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """What the tensor `name` holds if the kernel never writes to it."""
        if name in self.spec.op.mutated:
            return getattr(self._given, name)
        return torch.full((like.itemsize,), self._poison, dtype=torch.uint8).view(like.dtype)

    def _compare(self, first: Got, second: Got, promise: str, when: str) -> None:
        for name, tensor in second.items():
            if not same_bits(tensor, first[name]):
                if promise not in self.properties:
                    return self.judge(second)
                rule = f"must have the same bits {when}, as the kernel declares {promise}"
                differs = as_bits(tensor) != as_bits(first[name])
                if tensor.dtype in FLOATS:  # a NaN's sign and payload depend on the instruction that made it
                    differs &= ~(tensor.isnan() & first[name].isnan())
                if differs.any():
                    raise self._failure("property", Violation(name, rule, differs, tensor, first[name]), {})
        return None

    def _refill(self) -> None:
        """Other values at the same addresses."""
        seed = self.recipe.seed + 1
        outputs = self.host.call(
            self.request(self.build(seed), POISONS[seed % 2], watches_results=True, served="graph")
        )
        self.judge(self.accept(outputs))
        if outputs.overwritten:
            raise Failed("memory", f"the next call overwrote the {outputs.overwritten[0]} that this one had returned")

    def _alone(self, arguments: Mapping[str, Any], first: Got) -> None:
        batch = len(arguments[self.spec.batched[0]])
        if batch < 2 or any(each.shape[:1] != (batch,) for each in first.values()):
            return
        rows = slice(row := self.recipe.seed % batch, row + 1)
        single = {
            name: value[rows] if name in self.spec.batched and value.ndim and len(value) == batch else value
            for name, value in arguments.items()
        }
        in_batch = {name: tensor[rows] for name, tensor in first.items()}
        self._compare(in_batch, self.call(single, self.recipe.seed), "batch_invariant", f"for row {row} alone")


def _rolled(tensor: torch.Tensor) -> torch.Tensor:
    """Other contents of the same kind: each row moves on by one."""
    return as_bits(tensor).roll(1, 0).view(tensor.dtype) if tensor.ndim else tensor * 2


@contextmanager
def _to_the_end() -> Iterator[None]:
    """Results that could not be judged may be wrong, so their case must not be left out of a pass."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError("the judge ran out of memory, so there is no verdict") from None
