"""kv_write."""

from typing import Any, ClassVar

import torch

from kernproof._harness import Case, Choice, Draw, FloatType, Recipe, Size, Sparse, Spec, Traffic, exact
from kernproof.reference.kv_cache import kv_write


class KvWrite(Spec):
    name = "kv_write"
    fields: ClassVar = {
        "T": Size(16385, usual=12, interpreted=65),
        "H": Size(128, least=1, usual=5, interpreted=33),
        "D": Size(576, least=1, usual=70),
        "size": Size(256, least=1, usual=17),
        "spare": Size(64, usual=3, default=0),
        "dtype": FloatType(),
        "values": Choice("normal", "bits", "zeros", "tiny", "nonfinite", "weights"),
        "slots": Choice("shuffled", "ordered", "padded", "holes", "ends"),
        "index": Choice("int64", "int32"),
        "cache": Choice("small", "huge", rare=True),
    }
    fixed = (
        "T=512,H=8,D=128,size=16,dtype=bf16,slots=holes,key.layout=spaced,value.layout=spaced,then=threads",
        "T=3,H=32,D=128,size=16,dtype=f16,cache=huge",
    )
    typical = tuple(f"T=42,H=8,D=64,size=16,spare=5,dtype={dtype}" for dtype in ("f32", "f16", "bf16"))
    benchmarks: ClassVar = {
        "4096x8x128": "T=4096,H=8,D=128,size=16,dtype=bf16,slots=ordered,key.layout=spaced,value.layout=spaced",
        "16x8x128": "T=16,H=8,D=128,size=16,spare=15,dtype=bf16,key.layout=spaced,value.layout=spaced",
    }
    idempotent = True

    def settle(self, recipe: Recipe) -> Recipe:
        # Slot numbers of a huge cache with narrow heads would not fit 32 bits, and its rows cost a few pages each.
        is_possible = recipe.H * recipe.D >= 8 and _blocks(recipe) <= 64
        return recipe if is_possible else recipe.but(cache="small")

    def work(self, recipe: Recipe) -> int:
        return _blocks(recipe) * recipe.size * recipe.H * recipe.D // 2

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        dtype, blocks, block = recipe.torch_dtype(), _blocks(recipe), (recipe.size, recipe.H, recipe.D)
        key, value = draw.floats((2, recipe.T, recipe.H * recipe.D), dtype, recipe.values).unflatten(2, block[1:])
        caches: list[Any] = list(draw.floats((2, blocks, *block), dtype))
        slots = _slots(recipe, draw, blocks * recipe.size)
        if recipe.cache == "huge":
            rows = torch.tensor(_huge_rows(recipe))
            caches = [Sparse(cache, rows.tolist(), int(rows[-1]) + 1) for cache in caches]
            slots = torch.where(slots < 0, slots, rows[slots // recipe.size] * recipe.size + slots % recipe.size)
        slots = slots.to(getattr(torch, recipe.index))
        return {"key": key, "value": value, "key_cache": caches[0], "value_cache": caches[1], "slots": slots}

    def judge(self, case: Case) -> None:
        given, size, slots = case.given, case.recipe.size, case.given.slots.long()
        if case.recipe.cache == "huge":
            block = torch.searchsorted(torch.tensor(_huge_rows(case.recipe)), slots // size)
            slots = torch.where(slots < 0, slots, block * size + slots % size)
        key_cache, value_cache = given.key_cache.clone(), given.value_cache.clone()
        kv_write(given.key, given.value, key_cache, value_cache, slots)
        exact("key_cache", case.got.key_cache, key_cache)
        exact("value_cache", case.got.value_cache, value_cache)

    def from_weights(self, rows: int, columns: int, dtype: str) -> str:
        return f"T={max(rows // 2, 1)},H={max(columns // 64, 1)},D=64,size=16,dtype={dtype},values=weights"

    def traffic(self, recipe: Recipe) -> Traffic:
        return Traffic(4 * recipe.T * recipe.H * recipe.D * recipe.torch_dtype().itemsize)


def _blocks(recipe: Recipe) -> int:
    return max(-(-recipe.T // recipe.size) + recipe.spare, 1)


def _huge_rows(recipe: Recipe) -> list[int]:
    """Blocks on both sides of element 2^31, or of 2^32 for an odd number of tokens."""
    first_past = -(-(2 ** (31 + recipe.T % 2)) // (recipe.size * recipe.H * recipe.D))
    return [first_past + index - _blocks(recipe) // 3 for index in range(_blocks(recipe))]


def _slots(recipe: Recipe, draw: Draw, capacity: int) -> torch.Tensor:
    tokens = torch.arange(recipe.T)
    match recipe.slots:
        case "ordered":
            return tokens + draw.integer(0, capacity - recipe.T)
        case "ends":
            return torch.where(tokens % 2 == 0, capacity - 1 - tokens // 2, tokens // 2)
    slots = draw.permutation(capacity)[: recipe.T]
    if recipe.slots == "padded":
        return slots.masked_fill(tokens >= draw.integer(0, max(recipe.T - 1, 0)), -1)
    return slots.masked_fill(draw.chance(0.4, slots.shape), -1) if recipe.slots == "holes" else slots
