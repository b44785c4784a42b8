"""kv_write."""

from dataclasses import replace
from typing import Any

import torch

from kernproof._harness import (
    Case,
    Choice,
    Draw,
    FloatType,
    Model,
    Recipe,
    Size,
    Spec,
    Traffic,
    Workload,
    exact,
    require,
)
from kernproof._harness.contracts import as_bits
from kernproof._integers import ceil_div
from kernproof.conformance.specs import kv_caches as caches
from kernproof.conformance.specs.kv_codes import check_written, on_cache_boundaries
from kernproof.conformance.specs.padding import padded
from kernproof.reference.formulas.kv_cache.write import kv_write

_FROM_QKV = "H=8,D=128,size=16,dtype=bf16,key.layout=spaced,value.layout=spaced"


class KvWrite(Spec):
    """Exact into a plain cache. Into a quantized one it follows the rules of scales and codes."""

    op = kv_write
    fields = {
        "T": Size(16385, usual=12, interpreted=65),
        "H": Size(128, least=1, usual=5, interpreted=33),
        "D": Size(576, least=1, usual=70),
        "size": caches.BLOCK_SIZE,
        "spare": Size(64, usual=3, default=0),
        "dtype": FloatType(),
        "values": Choice(
            *("normal", "bits", "zeros", "tiny", "nonfinite", "weights"),
            *("outliers", "negative", "scaled", "ties", "near_ties"),
            telling=("normal", "outliers", "ties"),
        ),
        "slots": Choice("shuffled", "ordered", "padded", "holes", "ends"),
        "padding": Choice("none", "rows", rare=True),
        **caches.CACHE_FIELDS,
    }
    fixed = (
        f"T=512,{_FROM_QKV},slots=holes,then=threads",
        "T=3,H=32,D=128,size=16,dtype=f16,cache=huge",
        f"T=100,{_FROM_QKV},slots=padded,kv_cache_dtype=fp8,scales=scalar,cache_layout=split,then=threads",
        f"T=100,{_FROM_QKV},kv_cache_dtype=nvfp4,scales=power_of_two,values=ties,key_cache.layout=swapped",
    )
    typical = tuple(f"T=42,H=8,D=64,size=16,spare=5,dtype={dtype}" for dtype in ("f32", "f16", "bf16"))
    benchmarks = {
        "4096x8x128": f"T=4096,slots=ordered,{_FROM_QKV}",
        "16x8x128": f"T=16,spare=15,{_FROM_QKV}",
        "4096x8x128-hnd": f"T=4096,slots=ordered,{_FROM_QKV},key_cache.layout=swapped,value_cache.layout=swapped",
        "4096x8x128-split": f"T=4096,slots=ordered,{_FROM_QKV},cache_layout=split",
        "4096x8x128-fp8": f"T=4096,slots=ordered,{_FROM_QKV},kv_cache_dtype=fp8,scales=scalar",
        "4096x8x128-int8": f"T=4096,slots=ordered,{_FROM_QKV},kv_cache_dtype=int8_per_token_head",
        "4096x8x128-nvfp4": f"T=4096,slots=ordered,{_FROM_QKV},kv_cache_dtype=nvfp4,scales=scalar",
    }
    without_sparse = caches.DENSE
    idempotent = True

    def settle(self, recipe: Recipe) -> Recipe:
        return caches.settle_cache(recipe, _blocks(recipe))

    def served(self, model: Model, workload: Workload) -> list[dict[str, int]]:
        return [{"T": workload.tokens, "spare": 3, **each} for each in caches.served_pages(model, workload)]

    def needless(self, recipe: Recipe) -> str | None:
        return "more keys than slots" if recipe.padding == "rows" else None

    def work(self, recipe: Recipe) -> int:
        quantized = recipe.T if caches.storage(recipe).format else 0
        return (_blocks(recipe) * recipe.size // 2 + quantized) * recipe.H * recipe.D

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        dtype, blocks, shape = recipe.torch_dtype(), _blocks(recipe), (2, recipe.T, recipe.H, recipe.D)
        on_boundaries = recipe.values in ("ties", "near_ties")
        # A pattern varies along rows, and a quantized cache takes each head by itself.
        rows = shape if caches.storage(recipe).format else (2, recipe.T, recipe.H * recipe.D)
        key, value = draw.floats(rows, dtype, "normal" if on_boundaries else recipe.values).view(shape)
        arguments = caches.new_caches(recipe, draw, blocks)
        if on_boundaries:
            key, value = (on_cache_boundaries(recipe, draw, each) for each in caches.both_pages(recipe, arguments))
        slots, numbers = _slots(recipe, draw, blocks * recipe.size), caches.block_numbers(recipe, blocks, recipe.T)
        slots = torch.where(slots < 0, slots, slots + numbers[0] * recipe.size).to(getattr(torch, recipe.index))
        key, value = padded(recipe, key), padded(recipe, value)
        return {"key": key, "value": value, **caches.spread_out(recipe, arguments, numbers), "slots": slots}

    def judge(self, case: Case) -> None:
        recipe, given = case.recipe, case.given
        is_written = given.slots >= 0
        slots = (
            given.slots[is_written].long() - caches.block_numbers(recipe, _blocks(recipe), recipe.T)[0] * recipe.size
        )
        block, place = slots // recipe.size, slots % recipe.size
        before, after = (caches.judged_pages(case, vars(given) | each) for each in ({}, vars(case.got)))
        sources = given.key[: len(is_written)], given.value[: len(is_written)]
        for (name, scale), source, old, new in zip(caches.SIDES, sources, before, after, strict=True):
            if not new.storage.format:
                expected = replace(old, data=old.data.clone())
                expected.write(block, place, source[is_written])
                as_given = expected.data.movedim(1, 3) if recipe.cache_layout == "split" else expected.data
                exact(name, getattr(case.got, name), as_given)
                continue
            scales_name = f"{scale}_cache" if new.storage.scaling == "token_head" else f"{name}'s scales"
            for label, was, now in ((name, old.data, new.data), (scales_name, old.own_scales, new.own_scales)):
                if was is not None and now is not None:
                    is_kept = as_bits(now) == as_bits(was)
                    is_kept[block, place] = True
                    require(label, "must keep its bytes in the slots that are not named", is_kept, now, was)
            check_written(f"{name} at the slots", source[is_written], new, block, place, case)

    def from_weights(self, rows: int, columns: int, dtype: str) -> str:
        return f"T={max(rows // 2, 1)},H={max(columns // 64, 1)},D=64,size=16,dtype={dtype},values=weights"

    def traffic(self, recipe: Recipe) -> Traffic:
        read = 2 * recipe.H * recipe.D * recipe.torch_dtype().itemsize
        return Traffic(recipe.T * (read + caches.token_bytes(recipe)))


def _blocks(recipe: Recipe) -> int:
    return max(ceil_div(recipe.T, recipe.size) + recipe.spare, 1)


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
