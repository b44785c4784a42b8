"""What the specs of paged_attention and mla_attention share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kernproof._harness import Case, Choice, Recipe, Spec, bounded, require
from kernproof._schema import Call, Result
from kernproof.conformance.specs import kv_caches
from kernproof.conformance.specs.attention_bound import Bound

LSE = Choice("no", "yes", option="lse", rare=True, telling=("no", "no", "yes"))


class AttentionSpec(Spec):
    idempotent = True
    shortening = staticmethod(kv_caches.shortening)

    def settle(self, recipe: Recipe) -> Recipe:
        if recipe.values == "subnormal" and recipe.kv_cache_dtype.startswith(("fp8", "int", "nvfp4")):
            recipe = recipe.but(values="needles")  # ordinary numbers reach a format's subnormal codes
        if recipe.phase == "decode":
            recipe = recipe.but(Q=1, padding="none")
        if recipe.values == "counts" and recipe.L:
            recipe = recipe.but(L=2 ** (recipe.L.bit_length() - 1))
        return recipe

    def shortest(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor | int]:
        starts = arguments.get("query_start_loc")
        return {"seq_lens": 1 if starts is None else starts.diff()}

    def needless(self, recipe: Recipe) -> str | None:
        return "more queries than query_start_loc names" if recipe.padding == "rows" else None

    def accept(self, given: Call, results: Sequence[torch.Tensor], wanted: Sequence[Result]) -> Sequence[torch.Tensor]:
        """Rows of padding may hold anything."""
        if given.query_start_loc is not None and results[0].ndim:
            results[0][int(given.query_start_loc[-1]) :] = 0
        return results

    def rows_are_independent(self, recipe: Recipe) -> bool:
        return recipe.phase == "decode"

    def loops(self, recipe: Recipe) -> int:
        return recipe.B


def unwritten_lse(recipe: Recipe, query: torch.Tensor) -> torch.Tensor | None:
    return torch.full(query.shape[:2], (math.nan, 1e30)[recipe.seed % 2]) if recipe.lse == "yes" else None


class Expected:
    """Of a whole call. A row that is never `put` sees nothing."""

    def __init__(self, case: Case) -> None:
        self.case, shape = case, case.got.output.shape
        true, error = torch.zeros(2, *shape, dtype=torch.float64)
        lse_error = torch.zeros(shape[:2], dtype=torch.float64)
        self.bound = Bound(true, error, lse_error - math.inf, lse_error)
        self.is_free = torch.zeros(shape[:2], dtype=torch.bool)

    def put(self, rows: torch.Tensor, bound: Bound) -> None:
        """`rows` is [queries, sequences], whose heads `bound` has side by side."""
        for whole, part in zip(self.bound, bound, strict=True):
            whole[rows] = part.unflatten(1, (rows.shape[1], -1))

    def hold(self) -> None:
        case, (true, error, lse, lse_error) = self.case, self.bound
        self._hold("output", true, error, self.is_free[..., None])
        if case.given.lse is not None:
            if case.given.query_start_loc is not None:
                padding = slice(int(case.given.query_start_loc[-1]), None)
                self.is_free[padding], lse[padding] = True, 0.0
            self._hold("lse", lse, lse_error, self.is_free)

    def _hold(self, name: str, true: torch.Tensor, error: torch.Tensor, is_free: torch.Tensor) -> None:
        got = getattr(self.case.got, name)
        if "shows_nonfinite" in self.case.properties:
            require(name, "must show a NaN that its query sees", ~(true.isnan() & got.isfinite()), got)
        bounded(name, got, torch.where(is_free, got.double(), true), error.masked_fill(is_free, 0.0))
