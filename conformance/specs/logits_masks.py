"""apply_token_bitmask and ban_bad_words."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from kernproof._harness import Choice, Draw, Recipe, Size, Traffic
from kernproof._integers import ceil_div
from kernproof.conformance.specs.logits_rows import ONE_ROW, LogitsSpec, draw_logits, logits_fields, on_full_batch
from kernproof.reference.formulas.logits.masks import apply_token_bitmask, ban_bad_words

_FIELDS = logits_fields("normal", "masked", "zeros", "tiny", "bits", "nonfinite", "dead_rows")


class ApplyTokenBitmask(LogitsSpec):
    """Exact."""

    op = apply_token_bitmask
    fields = {**_FIELDS, "mask": Choice("random", "words", "few_allowed", "few_banned", "rows")}
    fixed = ("B=8,V=128256,dtype=f32,mask=words,then=threads", "B=3,V=50257,dtype=bf16,mask=few_allowed")
    benchmarks = {"32x128256": on_full_batch(), "32x128256-few-allowed": on_full_batch("mask=few_allowed")}
    batched = ("logits", "bitmask")

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        shape = (recipe.B, ceil_div(recipe.V, 32))
        bitmask = draw.bits(shape, torch.int32)
        if recipe.mask in ("words", "rows"):  # what a kernel may have a shortcut for
            chosen = shape if recipe.mask == "words" else (recipe.B, 1)
            special = draw.among(torch.tensor([0, -1, 0, -1, 1, -(2**31), 2**31 - 1, 0xFFFF]).int(), chosen)
            bitmask = torch.where(draw.chance(0.7, chosen), special, bitmask)
        elif recipe.mask != "random":
            tokens = draw.places(recipe.V, (recipe.B, 1))
            few = torch.zeros_like(bitmask).scatter(1, tokens // 32, (1 << tokens % 32).int())
            few |= bitmask * draw.chance(0.02, shape)
            bitmask = few if recipe.mask == "few_allowed" else ~few
        return {"logits": draw_logits(recipe, draw), "bitmask": bitmask}


class BanBadWords(LogitsSpec):
    """Exact."""

    op = ban_bad_words
    fields = {
        **_FIELDS,
        "B": Size(1025, usual=6, interpreted=17),
        "T": Size(131072, usual=12),
        "W": Size(1025, usual=9),
        "L": Size(129, usual=5, interpreted=17),
        "words": Choice("near_misses", "suffixes", "random"),
        "lengths": Choice("any", "full", "drafts"),
        "index": Choice("int64", "int32"),
    }
    fixed = ("B=8,V=128256,T=256,W=64,L=4,dtype=f32,lengths=drafts,then=threads",)
    typical = tuple(f"{case},T=20,W=4,L=3,words=suffixes,lengths=full" for case in LogitsSpec.typical)
    benchmarks = {"32x128256": on_full_batch("T=256,W=64,L=4,lengths=full")}
    idempotent = True

    def work(self, recipe: Recipe) -> int:
        return max(recipe.B, 1) * (min(recipe.V + recipe.T + 32 + recipe.W * (recipe.L + 16), ONE_ROW))

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        rows, shape = recipe.B, (recipe.B, recipe.W, recipe.L)
        alphabet = draw.places(recipe.V, (draw.pick([2, 4, 30]),))  # few tokens, so that words share prefixes
        output = draw.among(alphabet, (rows, recipe.T + 1))
        lengths = torch.full((rows,), recipe.T) if recipe.lengths == "full" else draw.integers(0, recipe.T, (rows,))
        if recipe.lengths == "drafts":
            output, lengths = output[:1].repeat(rows, 1), (recipe.T - torch.arange(rows).flip(0) % 5).clamp(min=0)

        place, size = torch.arange(recipe.L), draw.integers(0, recipe.L, (rows, recipe.W, 1))
        words = draw.among(alphabet, shape)
        if recipe.words != "random":
            # A word that is longer than the output wraps round, as a negative index does.
            sources = (lengths[:, None, None] - (size - 1) + place) % max(recipe.T, 1)
            suffixes = output.gather(1, sources.flatten(1)).view(shape)
            spoiled = draw.integers(0, 2 * recipe.L, size.shape) if recipe.words == "near_misses" else -1
            words = torch.where(place == spoiled, words, suffixes)
        last = torch.where(draw.chance(0.2, shape), words, draw.integers(0, recipe.V - 1, shape))
        words = torch.where(place == size - 1, last, words)
        words = words.masked_fill((place == size) | ((place > size) & draw.chance(0.8, size.shape)), -1)
        ids = {"output_ids": output[:, : recipe.T].contiguous(), "lengths": lengths, "words": words}
        dtype = getattr(torch, recipe.index)
        return {"logits": draw_logits(recipe, draw), **{name: each.to(dtype) for name, each in ids.items()}}

    def shortest(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor | int]:
        return {"lengths": 0}

    def shortening(self, only: Mapping[str, tuple[str, ...]]) -> Literal["each", "never"]:
        return "never" if only.get("lengths") == ("full",) else "each"

    def from_weights(self, rows: int, columns: int, dtype: str) -> str:
        return f"{super().from_weights(rows, columns, dtype)},T=8,W=4,L=3"

    def traffic(self, recipe: Recipe) -> Traffic:
        return Traffic(recipe.B * (recipe.W + 1) * recipe.L * getattr(torch, recipe.index).itemsize)
