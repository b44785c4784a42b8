"""An op's cases as a hypothesis strategy, for a user's own `@given` tests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from kernproof._backends import Declaration
from kernproof._harness.candidates import fitted
from kernproof._harness.draw import Draw
from kernproof._harness.judge import attempt
from kernproof._harness.recipe import Recipe
from kernproof._harness.search import recipes
from kernproof._harness.spec import Spec
from kernproof._harness.support import Narrower, Support
from kernproof._schema import Op
from kernproof.conformance.specs import spec_of

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


@dataclass(frozen=True, repr=False)
class Example:
    _spec: Spec
    _recipe: Recipe
    _declared: Mapping[str, Any]

    def __repr__(self) -> str:
        """Its replay line."""
        return self._spec.line(self._recipe)

    def arguments(self) -> dict[str, Any]:
        """Fresh, contiguous tensors on the CPU, and the options that are not at their defaults."""
        built = self._spec.build(self._recipe, Draw(self._recipe.seed))
        return {
            name: value.clone(memory_format=torch.contiguous_format) if torch.is_tensor(value) else value
            for name, value in built.items()
        }

    def check(self, candidate: Callable[..., Any]) -> None:
        """Runs it in guarded memory, in this process, and raises AssertionError unless it meets the contract."""
        __tracebackhide__ = True
        kernel = fitted(self._spec.op, candidate, self._declared).kernel
        support = Support(kernel.declaration, kernel.options, kernel.takes_out, "")
        recipe, _ = Narrower(self._spec, support).fit(self._recipe)
        if recipe is not None and (finding := attempt(self._spec, kernel, recipe, None)) and finding.kind != "no room":
            raise AssertionError(f"{finding.what}\n  case: {self._spec.line(recipe)}")


def examples(op: str | Op, *, max_elements: int = 2**16, **declared: Any) -> "SearchStrategy[Example]":
    """The strategy that `kernproof check` searches with. `declared` are the arguments of `declare`."""
    spec = spec_of(op)
    declaration = Declaration().updated(declared)
    dense = Declaration().updated(spec.without_sparse)
    at_most = {name: min(most, declaration.at_most.get(name, most)) for name, most in dense.at_most.items()}
    declaration = declaration.updated({"only": dense.only, "at_most": at_most})
    narrower = Narrower(spec, Support(declaration, frozenset(spec.op.defaults), True, ""))
    return recipes(narrower, max_elements).map(lambda recipe: Example(spec, recipe.but(distinct="all"), declared))
