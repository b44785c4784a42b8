"""apply_penalties."""

from typing import Any

import torch

from kernproof._harness import Case, Choice, Draw, Recipe, Size, Traffic, Violation, bounded, require
from kernproof.conformance.specs.logits_rows import ONE_ROW, LogitsSpec, draw_logits, logits_fields, on_full_batch
from kernproof.conformance.specs.roundings import F32
from kernproof.reference.formulas.logits.penalties import apply_penalties, count_tokens


class ApplyPenalties(LogitsSpec):
    """Bounded: float32 arithmetic, and one rounding to the dtype. Tokens that were not seen keep their value."""

    op = apply_penalties
    fields = {
        **logits_fields("normal", "masked", "shifted", "zeros", "integers", "tiny", "huge", "nonfinite", "dead_rows"),
        "P": Size(131072, usual=40, works_at_zero=True),
        "T": Size(65537, usual=40),
        "tokens": Choice("anywhere", "edges", "repeated", "same"),
        "padding": Choice("none", "right", "holes"),
        "prompts": Choice("known", "beyond", rare=True),
        "penalties": Choice("mixed", "all", "dyadic"),
        "index": Choice("int64", "int32"),
    }
    fixed = (
        "B=8,V=128256,P=1024,T=256,dtype=f32,padding=right,then=threads",
        "B=1,V=7,P=3,T=65537,dtype=f32,values=integers,tokens=same,penalties=dyadic",
    )
    typical = tuple(f"{case},P=20,T=20,penalties=all" for case in LogitsSpec.typical)
    benchmarks = {"32x128256": on_full_batch("P=1024,T=256,penalties=all")}

    def work(self, recipe: Recipe) -> int:
        return max(recipe.B, 1) * min(recipe.V + recipe.P + recipe.T + 32, ONE_ROW)

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        few = draw.places(recipe.V, ({"repeated": 3, "same": 1}.get(recipe.tokens, 24),))

        def ids(width: int) -> torch.Tensor:
            shape = (recipe.B, width)
            tokens = draw.integers(0, recipe.V - 1, shape) if recipe.tokens == "anywhere" else draw.among(few, shape)
            if recipe.padding == "right":
                tokens.masked_fill_(torch.arange(width) >= draw.integers(0, width, (recipe.B, 1)), -1)
            elif recipe.padding == "holes":
                tokens.masked_fill_(draw.chance(0.4, shape), -1)
            return tokens.to(getattr(torch, recipe.index))

        def penalty(off: float, usual: list[float], dyadic: list[float]) -> torch.Tensor:
            values = draw.among(dyadic if recipe.penalties == "dyadic" else usual, (recipe.B,)).float()
            return values.masked_fill(draw.chance(0.5, values.shape), off) if recipe.penalties == "mixed" else values

        arguments = {
            "logits": draw_logits(recipe, draw),
            "prompt_ids": ids(recipe.P),
            "output_ids": ids(recipe.T),
            "presence": penalty(0.0, [-2.0, -0.3, 1e-3, 0.6, 1.5], [-1.0, 0.5, 2.0]),
            "frequency": penalty(0.0, [-2.0, -0.7, 1e-3, 0.1, 1.9], [-1.0, 0.5, 2.0]),
            "repetition": penalty(1.0, [0.6, 1.001, 1.1, 1.3, 2.0], [0.5, 2.0]),
        }
        if recipe.prompts == "beyond":  # placeholders of images, say. Some would be the next row's tokens
            prompt = arguments["prompt_ids"]
            beyond = draw.among(torch.tensor([0, 0, 1, recipe.V // 2, recipe.V - 1, 2**30]), prompt.shape) + recipe.V
            arguments["prompt_ids"] = prompt.where(draw.chance(0.7, prompt.shape), beyond.to(prompt.dtype))
        return arguments

    def needless(self, recipe: Recipe) -> str | None:
        return "prompt ids of V or more" if recipe.prompts == "beyond" else None

    def judge(self, case: Case) -> None:
        given, got = case.given, case.got.logits
        counts = count_tokens(given.output_ids, got.shape[1])
        seen = (counts + count_tokens(given.prompt_ids, got.shape[1])) > 0
        unchanged = (got == given.logits) | (got.isnan() & given.logits.isnan())
        require("logits", "must keep the value of a token that was not seen", seen | unchanged, got, given.logits)

        row, token = seen.nonzero(as_tuple=True)
        x, n = given.logits[row, token].double(), counts[row, token].double()
        scaled = torch.where(x > 0, x / given.repetition[row], x * given.repetition[row])
        frequency, presence = n * given.frequency[row], (n > 0) * given.presence[row].double()
        # In float32: an approximate quotient (4 roundings), two subtractions, a product or a sum per occurrence.
        error = (6 + n) * F32 * (scaled.abs() + frequency.abs() + presence.abs()) + 2.0**-149
        if case.recipe.values == "integers" and case.recipe.penalties == "dyadic":
            error = error * (frequency.abs() >= 2**22)  # below that every sum is exact in any order
        true = scaled - frequency - presence
        try:
            bounded("logits", got[row, token], true, error)
        except Violation:  # once more on whole rows, which is slow but names the token
            zeros = torch.zeros(got.shape, dtype=torch.float64)
            bounded("logits", got, got.double().index_put((row, token), true), zeros.index_put((row, token), error))
            raise

    def from_weights(self, rows: int, columns: int, dtype: str) -> str:
        return f"{super().from_weights(rows, columns, dtype)},P=64,T=64"

    def traffic(self, recipe: Recipe) -> Traffic:
        each = getattr(torch, recipe.index).itemsize + 2 * recipe.torch_dtype().itemsize
        return Traffic(recipe.B * (recipe.P + recipe.T) * each)
