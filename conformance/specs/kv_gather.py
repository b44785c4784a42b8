"""kv_gather."""

from collections.abc import Mapping
from typing import Any

import torch

from kernproof._backends.declaration import DTYPES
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
    bounded,
    exact,
    require,
)
from kernproof.conformance.specs import kv_caches as caches
from kernproof.reference.formulas.kv_cache.gather import kv_gather

_MODEL = "B=16,L=2048,H=8,D=128,size=16,lengths=equal,dtype=bf16"


class KvGather(Spec):
    """Exact from a plain cache. From a quantized one it is bounded: two float32 products, then the rounding to the
    result. Zeros past a sequence's end may have either sign.
    """

    op = kv_gather
    fields = {
        "B": Size(1025, usual=4, interpreted=17),
        "L": Size(131073, usual=40, interpreted=1025),
        "H": Size(128, least=1, usual=4, interpreted=33),
        "D": Size(576, least=1, usual=70),
        "size": caches.BLOCK_SIZE,
        "spare": Size(64, usual=2, default=0),
        "dtype": FloatType(),
        "to": Choice("default", *DTYPES, option="dtype"),
        "values": Choice("normal", "bits"),
        **caches.TABLE_FIELDS,
        **caches.CACHE_FIELDS,
    }
    fixed = (
        "B=4,L=300,H=8,D=128,size=16,dtype=bf16,unused=wild,stale=nan,key_cache.layout=spaced,then=threads",
        "B=2,L=20,H=32,D=128,size=16,dtype=f16,cache=huge",
    )
    typical = tuple(f"B=3,L=42,H=8,D=64,size=16,dtype={dtype}" for dtype in DTYPES)
    benchmarks = {
        "16x2048x8x128": _MODEL,
        "1x2048x8x128": _MODEL.replace("B=16", "B=1"),
        "16x2048x8x128-fp8": f"{_MODEL},kv_cache_dtype=fp8,scales=scalar,to=bf16",
    }
    batched = ("block_table", "seq_lens")
    without_sparse = caches.DENSE
    shortening = staticmethod(caches.shortening)

    def settle(self, recipe: Recipe) -> Recipe:
        return caches.settle_cache(recipe, caches.table_blocks(recipe))

    def served(self, model: Model, workload: Workload) -> list[dict[str, int]]:
        return [
            {"B": workload.sequences, "L": workload.context, **each} for each in caches.served_pages(model, workload)
        ]

    def shortest(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor | int]:
        return {"seq_lens": 1}

    def loops(self, recipe: Recipe) -> int:
        return recipe.B // 2

    def work(self, recipe: Recipe) -> int:
        return (recipe.B * caches.table_width(recipe) + 1) * recipe.size * recipe.H * recipe.D + 100 * recipe.B

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        arguments = caches.new_caches(recipe, draw, caches.table_blocks(recipe))
        for pages in caches.both_pages(recipe, arguments):
            if recipe.values == "bits" and not pages.storage.format:
                pages.data.copy_(draw.bits(pages.data.shape, pages.data.dtype))
            elif recipe.values == "normal" and pages.storage.format:  # no code is NaN or inf
                for part in (pages.data, pages.own_scales):
                    if part is not None and part.dtype == torch.uint8:
                        part &= 0xBF
            if pages.storage.scaling == "block" and pages.own_scales is not None:
                pages.own_scales.bitwise_and_(0x7F)
        lengths = caches.draw_lengths(recipe, draw)
        arguments = caches.leave_only(recipe, draw, arguments, caches.draw_table(recipe, draw), lengths * 0, lengths)
        arguments["seq_lens"] = lengths.to(getattr(torch, recipe.index))
        return arguments if recipe.to == "default" else arguments | {"dtype": recipe.torch_dtype("to")}

    def judge(self, case: Case) -> None:
        size, got = case.recipe.size, case.got
        is_read = torch.arange(got.key.shape[1]) < case.given.seq_lens[:, None]
        sequence, token = is_read.nonzero().T
        block = caches.judged_table(case)[sequence, token // size]
        for name, pages in zip(self.op.results, caches.judged_pages(case, vars(case.given)), strict=True):
            result, stored = getattr(got, name), pages.read(block, token % size)
            is_zero = is_read[:, :, None, None] | (result == 0)
            require(name, "must be zero past the end of its sequence", is_zero, result)
            true = torch.where(is_read[:, :, None, None], 0, result).to(stored.dtype)
            true[is_read] = stored
            if pages.storage.format:  # at most two float32 products: code, own scale and the caller's
                bounded(name, result, true, true.abs() * 2.0**-23 + 2.0**-149)
            else:
                exact(name, result, true.to(result.dtype))

    def traffic(self, recipe: Recipe) -> Traffic:
        plain = torch.float32 if caches.storage(recipe).format else caches.cache_dtype(recipe)
        written = 2 * recipe.H * recipe.D * (plain if recipe.to == "default" else recipe.torch_dtype("to")).itemsize
        return Traffic(recipe.B * recipe.L * (caches.token_bytes(recipe) + written))
