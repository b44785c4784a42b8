"""Measures the suite on kernels whose verdict is known, beside the usual test with `randn` and `allclose`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from kernproof._backends import find_backend
from kernproof._backends.triton import interpret_if_needed
from kernproof._errors import ArgumentError
from kernproof._harness.buffers import blamed_on_kernel
from kernproof._harness.candidates import Candidate, function_candidate
from kernproof._harness.check import Settings, check
from kernproof._harness.draw import Draw
from kernproof._harness.finding import Failed
from kernproof._harness.host import Host, Request
from kernproof._harness.recipe import Recipe
from kernproof._harness.results import CheckRow
from kernproof._harness.runner import Limits, Runner
from kernproof._harness.support import Narrower
from kernproof._harness.worker import Crashed
from kernproof._interpreter import watch
from kernproof._schema import Call
from kernproof._schema.op import as_tuple
from kernproof.conformance.mutants import Variant
from kernproof.conformance.specs import spec_of


@dataclass(frozen=True)
class Outcome:
    op: str
    name: str
    is_right: bool
    rows: list[CheckRow]
    """One per seed."""
    allclose_passes: bool

    @property
    def is_as_it_should_be(self) -> bool:
        return all(row.status == "pass" if self.is_right else row.failed for row in self.rows)


def variant_candidate(variant: Variant) -> Candidate:
    interpret_if_needed()  # once, rather than in the process of each of hundreds of variants
    return function_candidate(variant.name, lambda: variant.function, {}, ("--mutant", variant.name))


def check_variant(variant: Variant, profile: str, seed: int, first: Recipe | None = None) -> CheckRow:
    with Runner(variant_candidate(variant), Limits()) as runner:
        settings = Settings(profile, seed, first=first, compiles=profile != "quick" or not variant.is_right)
        return check(runner, spec_of(variant.op), settings if variant.is_right else replace(settings, on_failure=None))


def measure(variant: Variant, profile: str, seeds: Sequence[int]) -> Outcome:
    rows = [check_variant(variant, profile, seed) for seed in seeds]
    return Outcome(variant.op, variant.name, variant.is_right, rows, variant.is_right or _allclose_passes(variant))


def _allclose_passes(variant: Variant) -> bool:
    spec = spec_of(variant.op)
    with Runner(variant_candidate(variant), Limits(), host=_UsualTest) as runner:
        support = runner.load(spec)
        assert not isinstance(support, str), support
        recipes = [Narrower(spec, support).fit(spec.parse(line))[0] for line in spec.typical]
        try:
            return all(runner.ask_host(variant.op, 60, "allclose", recipe) for recipe in recipes if recipe)
        except Crashed:
            return False


class _UsualTest(Host):
    def allclose(self, recipe: Recipe) -> bool:
        """The candidate first, then the reference on the same tensors: within 1 for integer codes, else 1e-2."""
        spec = self.specs[recipe.op]
        self.fill(Request(recipe, spec.build(recipe, Draw(recipe.seed)), poison=0))
        buffers = self.buffers
        before = {
            name: buffers.passed[name].clone() for name in spec.op.mutated if buffers.passed.get(name) is not None
        }
        try:
            with watch.using(poison=0), blamed_on_kernel(), buffers.surroundings():
                buffers.returned = buffers.bind()()
            results = buffers.results()
        except Failed:
            return False
        given = Call(**(buffers.kernel.defaults | buffers.given))
        accepted = spec.accept(given, results, buffers.wanted) if results else ()
        if [(each.shape, each.dtype) for each in accepted] != list(buffers.wanted):
            return False
        got = [*accepted, *(buffers.passed[name] for name in before)]
        try:
            returned = find_backend("reference").dispatcher(spec.op)(**(buffers.passed | before))
        except ArgumentError:  # the candidate spoiled an input, so the usual test fails too
            return False
        return all(map(_close, got, [*as_tuple(returned), *before.values()]))


def _close(got: torch.Tensor, expected: torch.Tensor) -> bool:
    if not got.is_floating_point():
        tolerance = {"rtol": 0.0, "atol": float(got.itemsize == 1)}
    else:
        tolerance = {"rtol": 0.125 if got.itemsize == 1 else 1e-2, "atol": 1e-2}
    return torch.allclose(got.cpu().double(), expected.cpu().double(), equal_nan=False, **tolerance)
