"""The cases and the contract of a plain op."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from kernproof._bound import Carry, NoRule, Undecided
from kernproof._errors import ArgumentError, UsageError
from kernproof._harness import derived
from kernproof._harness.candidates import reference_to
from kernproof._harness.contracts import Violation, note_error, same_bits
from kernproof._harness.draw import Draw
from kernproof._harness.finding import Failed
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import Case, Spec, Traffic
from kernproof._harness.spreading import Axis
from kernproof._plain import cases
from kernproof._plain.bounds import admits, bound_of, by_name, carried, planted_faults
from kernproof._plain.reference import PlainOp, blamed_on, fresh, outputs_of, shape_depends_on_values
from kernproof._plain.rows import works_row_by_row
from kernproof._schema import FLOATS, Call, Op, Result

FIRST_PROBE_SEED = 10000  # drawn cases have lower ones
PROBE_PATTERNS = ("normal", "positive", "sparse", "spikes")
_PROBE_WORK, _LONG_WORK, _SERVING_WORK, _TIMED_WORK = 2**13, 2**17, 2**22, 2**24
_STEPS_OF_A_JUDGE = 4
_RUN_TWICE_UP_TO = 2**12
_SUPPLY = "Write the reference with other operations, or give kernproof.op a function as `bound`"


class PlainSpec(Spec):
    """Bounded. The error is carried through each torch operation of the reference, with float32 sums in any order, and
    a rounding wherever the reference rounds.
    """

    op: PlainOp

    def __init__(self, op: Op) -> None:
        if not isinstance(op, PlainOp):
            raise UsageError(f"the op of a kernproof.Spec must be made by kernproof.op, got {op!r}")
        if not hasattr(self, "fields"):
            self.fields = cases.fields(op)
        super().__init__(op)
        self.source = reference_to(op.formula)
        # The user's own inputs may have to be sorted, distinct or triangular.
        self.may_rearrange = not op.inputs and type(self).build is PlainSpec.build
        self._row_by_row: dict[Recipe, bool] = {}

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        op, plain = self.op, cases.drawn_as(self._with_every_setting(recipe))
        arguments = cases.patterned(op, recipe, derived.build(op, plain, draw), draw)
        if op.inputs:
            with blamed_on("inputs", op.name, arguments), torch.random.fork_rng([]):
                torch.default_generator.manual_seed(recipe.seed)
                replaced = (
                    by_name(op.inputs, {name: recipe[name] for name in self.sizes} | op.defaults | arguments) or {}
                )
                if not isinstance(replaced, Mapping) or not replaced.keys() <= op.arguments.keys():
                    raise TypeError(f"it must return a dict with some of {', '.join(op.arguments)}")
                arguments |= fresh(replaced, lambda each: each.detach().clone(memory_format=torch.contiguous_format))
        try:
            op.bind(arguments)
        except ArgumentError as error:
            raise UsageError(f"the inputs of {op.name} contradict its shapes: {error}") from None
        return arguments

    def settle(self, recipe: Recipe) -> Recipe:
        nearest = {
            name: allowed[min(bisect_left(allowed, recipe[name]), len(allowed) - 1)]
            for name, allowed in self.op.sizes.items()
        }
        settled = derived.settle(self.op, self._with_every_setting(recipe.but(**nearest)))
        return recipe.but(**{name: settled[name] for name in self.sizes})

    def judge(self, case: Case) -> None:
        arguments = {name: getattr(case.given, name) for name in self.op.arguments}
        own = self._own_results(arguments) if self.work(case.recipe) <= _RUN_TWICE_UP_TO else None
        try:
            nears = bound_of(self.op, arguments, case.conventions["products"] == "tf32")
        except NoRule as error:
            self._own_results(arguments)
            raise Failed("inconclusive", f"no rule carries an error through {error}. {_SUPPLY}") from None
        except Undecided as error:
            left_out = f"cases in which {error} has several right answers"
            raise Failed(
                "no room", f"the reference's {error} has several right answers in this case", left_out
            ) from None
        for name, near in nears.items():
            got = getattr(case.got, name)
            if got.shape != near.value.shape:
                raise shape_depends_on_values(self.name)
            if (right := admits(near, got)).all():
                if got.is_floating_point():
                    note_error(got, near.value, near.error)
                continue
            # torch's own kernel may round where its formula does not, and a kernel that agrees with it is right.
            own = own or self._own_results(arguments)
            if not (right := right | (got.double() == own[name].double())).all():
                allowed = near.error.expand_as(right)[~right][0]
                rule = f"must be within its error bound of the true value (+-{allowed:.3g})"
                if near.choices:
                    raise Violation(
                        name, "must name distinct elements that can have those ranks", ~right, got, own[name]
                    )
                raise Violation(name, rule, ~right, got, near.value)

    def doubt(self, recipes: Sequence[Recipe], conventions: Mapping[str, Any]) -> str | None:
        """Each group of probes has one case in several patterns, and one of them must catch each planted fault."""
        groups = defaultdict(list)
        for recipe in recipes:
            groups[recipe.seed].append(recipe)
        for group in groups.values():
            caught: dict[str, bool] = {}
            for recipe in group:
                arguments = self.build(recipe, Draw(recipe.seed))
                with suppress(Undecided, NoRule):
                    for fault, is_refused in planted_faults(self.op, arguments, conventions["products"] == "tf32"):
                        # Without cancellation a bound is at its best, which says little of the other cases.
                        if recipe.values != "positive" or "lost term" in fault:
                            caught[fault] = caught.get(fault, False) or is_refused
            if missed := [fault for fault, is_caught in caught.items() if not is_caught] or ["any result"] * (
                not caught
            ):
                advice = "Compute the reference in float32, or give kernproof.op smaller sizes, `inputs` or a `bound`"
                advice = advice if self.op.bound is None else "The `bound` must be tighter"
                return f"the bound admits {missed[0]}, planted in {self.line(group[0])}. {advice}"
        return None if groups else "the kernel's declared support leaves none of the cases that test the bound"

    def probes(self, recipes: Sequence[Recipe]) -> list[Recipe] | None:
        if type(self).judge is not PlainSpec.judge:
            return None
        return [each for each in recipes if each.seed >= FIRST_PROBE_SEED]

    def accept(self, given: Call, results: Sequence[torch.Tensor], wanted: Sequence[Result]) -> Sequence[torch.Tensor]:
        """A result may be left in float32, and indices in int32."""
        wider = {(torch.float32, dtype) for dtype in FLOATS} | {(torch.int32, torch.int64)}
        pairs = zip(results, wanted, strict=True)
        return [each.to(kind.dtype) if (each.dtype, kind.dtype) in wider else each for each, kind in pairs]

    def rows_are_independent(self, recipe: Recipe) -> bool:
        """A softmax over the batch has the same shapes as one over each row, and an option may choose between them."""
        choices = {name: recipe[name] for name in self.fields.keys() - {*self.sizes, "dtype", "values"}}
        if not self.batched:
            return False
        if (probe := self.settle(self.small.but(**choices))) not in self._row_by_row:
            arguments, others = (self.build(probe, Draw(seed)) for seed in (0, 1))
            self._row_by_row[probe] = works_row_by_row(self.op, self.batched, arguments, others)
        return self._row_by_row[probe]

    def axes(self, recipe: Recipe) -> dict[str, Axis]:
        """Only a batch that may have any size, and that is no other axis too."""
        uses = sum(cases.axes_of(self.op, name).count(self.batch_size or "") for name in self.op.tensors)
        return super().axes(recipe) if uses == len(self.batched) and self.batch_size not in self.op.sizes else {}

    def work(self, recipe: Recipe) -> int:
        return int(self._growth[0].at(recipe) / _STEPS_OF_A_JUDGE) + 1

    def traffic(self, recipe: Recipe) -> Traffic:
        return Traffic(super().traffic(recipe).bytes, 2 * round(self._growth[1].at(recipe)))

    def from_weights(self, rows: int, columns: int, dtype: str) -> str | None:
        return None

    @cached_property
    def small(self) -> Recipe:
        """With sizes that all differ, so that a reference that mixes two of them up raises at once."""
        return self.settle(self.plain.but(**dict(zip(self.sizes, (6, 20, 12, 8, 10, 14, 18, 16), strict=False))))

    @cached_property
    def fixed(self) -> Sequence[str]:  # type: ignore[override]
        """Probes at small sizes and with each size long, and then every size large at once."""
        dtypes = [{"dtype": each} for each in self.op.dtypes] if "dtype" in self.fields else [{}]
        small = self._grown(self.small, [], _PROBE_WORK)
        groups = [small.but(**dtype) for dtype in dtypes]
        for index, name in enumerate(self.sizes):
            for turn, work in enumerate((_PROBE_WORK, _LONG_WORK), index):
                groups.append(self._grown(small, [name], work).but(**dtypes[-1 - turn % len(dtypes)]))
        probes = [
            recipe.but(values=values, seed=FIRST_PROBE_SEED + index)
            for index, recipe in enumerate(dict.fromkeys(groups))
            for values in PROBE_PATTERNS
        ]
        large = self._grown(small, list(self.sizes), _SERVING_WORK, interpreted=False)
        serving = [large.but(values=values, **dtypes[-1]) for values in ("fan_in", "positive")]
        return [self.line(each).partition(":")[2] for each in (*probes, *serving)]

    def _grown(self, recipe: Recipe, names: Sequence[str], work: int, interpreted: bool = True) -> Recipe:
        """Halved until it is within that work, and then with those sizes doubled in turn while it stays so."""
        while self.work(recipe) > work:
            halves = [self.settle(recipe.but(**{name: (recipe[name] + 1) // 2})) for name in self.sizes]
            if not (smaller := [each for each in halves if self.work(each) < self.work(recipe)]):
                return recipe
            recipe = min(smaller, key=lambda each: sum(each[name] for name in self.sizes))
        for name in [*names] * 18:
            size = self.sizes[name]
            most = (interpreted and size.interpreted) or size.largest
            larger = self.settle(recipe.but(**{name: min(2 * recipe[name] + 1, most)}))
            recipe = larger if self.work(larger) <= work and larger[name] <= most else recipe
        return recipe

    @cached_property
    def benchmarks(self) -> Mapping[str, str]:  # type: ignore[override]
        dtype = {"dtype": self.op.dtypes[-1]} if "dtype" in self.fields else {}
        batch, width = derived.batch_axis(self.op), 4096 if len(self.sizes) < 4 else 64
        found = {}
        for name, rows in (("decode", 16), ("prefill", 2048)):
            sizes = {each: rows if each == batch and len(self.sizes) > 1 else width for each in self.sizes}
            sizes = sizes if len(sizes) > 1 else dict.fromkeys(sizes, rows * width // 64)
            recipe = self._grown(self.settle(self.small.but(**sizes, **dtype, values="fan_in")), [], _TIMED_WORK)
            found[name] = self.line(recipe).partition(":")[2]
        return found

    @cached_property
    def _growth(self) -> tuple[cases.Growth, cases.Growth]:
        """Of the judge's work, and of the reference's multiplications."""
        doubled = {name: self.settle(self.small.but(**{name: 2 * self.small[name]})) for name in self.sizes}
        costs, products = self._costs(self.small)
        larger = {
            name: (each[name], self._costs(each)) for name, each in doubled.items() if each[name] > self.small[name]
        }
        sizes = {name: self.small[name] for name in self.sizes}
        return (
            cases.Growth(sizes, costs, {name: (size, found[0]) for name, (size, found) in larger.items()}),
            cases.Growth(sizes, products, {name: (size, found[1]) for name, (size, found) in larger.items()}),
        )

    def _costs(self, recipe: Recipe) -> tuple[list[float], list[float]]:
        arguments, carry = self.build(recipe, Draw(0)), Carry()
        with suppress(NoRule, Undecided):
            carried(self.op, arguments, carry)
        with blamed_on("reference", self.name, arguments):
            tensors = [*arguments.values(), *outputs_of(self.op, fresh(arguments)).values()]
        return [*carry.costs, *(each.numel() for each in tensors if isinstance(each, torch.Tensor))], carry.products

    def _own_results(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        with blamed_on("reference", self.name, arguments):
            first, second = (outputs_of(self.op, fresh(arguments)) for _ in range(2))
        for name in first:
            if first[name].shape != second[name].shape or not same_bits(first[name].clone(), second[name].clone()):
                raise UsageError(f"the reference of {self.name} is not deterministic: two calls give another {name}")
        return first

    def _with_every_setting(self, recipe: Recipe) -> Recipe:
        """The schema's own fields: a dtype for each tensor, and the options that have only one value."""
        shared = [name for name, kind in self.op.tensors.items() if kind.dtypes == FLOATS]
        dtypes = {f"{name}.dtype": recipe["dtype"] for name in shared}
        return Recipe(recipe.op, self._single_values | dtypes | dict(recipe.settings))

    @cached_property
    def _single_values(self) -> dict[str, Any]:
        return {name: field.default for name, field in derived.fields(self.op).items() if name not in self.fields}
