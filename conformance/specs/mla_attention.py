"""mla_attention. Its cases are those of paged_attention with one KV head, whose keys are also its values."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from kernproof._harness import Case, Choice, Draw, FloatType, Model, Recipe, Size, Sparse, Traffic, Workload
from kernproof.conformance.specs import attention_values as aimed
from kernproof.conformance.specs import kv_caches as caches
from kernproof.conformance.specs.attention_bound import true_and_error
from kernproof.conformance.specs.attention_contract import LSE, AttentionSpec, Expected, unwritten_lse
from kernproof.conformance.specs.padding import padded
from kernproof.reference.formats import E4M3FN, encode
from kernproof.reference.formulas.kv_cache.attention import spans
from kernproof.reference.formulas.kv_cache.latent import (
    MIXED,
    MIXED_GROUP,
    mixed_bytes,
    mla_attention,
    own_positions,
    read_latents,
)

_MODEL = "size=16,lengths=equal,dtype=bf16,index=int32"
_FP8 = "kv_cache_dtype=fp8,scales=scalar"
_PRIME = 1_000_003
_JUDGED_AT_ONCE = 2**21


def _options_at_scale() -> Iterator[str]:
    """Each kind of cache, with and without lists and `lse`, on each path that a kernel is likely to have."""
    shapes = (
        "B=1,L=2300,H=16,size=64",
        "B=2,L=600,H=128,size=64",
        "B=3,L=600,Q=4,H=16,size=16,phase=mixed,padding=rows",
        "B=2,L=300,Q=2,H=128,size=64,phase=prefill",
        "B=70,L=30,H=16,size=16,lengths=empty",
    )
    for turn, shape in enumerate(shapes):
        for step, cache in enumerate(("kv_cache_dtype=auto", _FP8, f"kv_cache_dtype={MIXED}")):
            lists = f"tokens={('packed', 'holes', 'late')[(turn + step) % 3]},topk={(2048, 300, 300, 300, 64)[turn]}"
            for seen in ("values=pairs", f"values=pairs,{lists}", *["values=edges"] * ("Q=" in shape)):
                yield f"{shape},{cache},{seen},dtype=bf16,lse={('yes', 'yes', 'no')[(turn + 2 * step) % 3]}"


class MlaAttention(AttentionSpec):
    """Bounded, as `paged_attention` is, and with the same kinds of values. A kernel that does not take `value_size`
    gets only DeepSeek's 512 + 64.

    Lists of tokens have their padding at the end, at the start, or anywhere, and some have nothing else. No token is
    listed twice.
    """

    op = mla_attention
    fields = {
        "B": Size(513, usual=3, interpreted=5),
        "L": Size(131073, usual=70, interpreted=513),
        "Q": Size(257, least=1, usual=5, interpreted=9),
        "H": Size(128, least=1, usual=20),
        "size": Size(256, least=1, usual=17),
        "spare": Size(64, usual=2, default=0),
        "topk": Size(4097, least=1, usual=70, interpreted=257, option="token_indices"),
        "C": Choice(512, 256, 128, 64, 32, 20, 1, option="value_size", telling=(512, 512, 512, 256, 128)),
        "R": Choice(64, 32, 16, 5, 0, option="value_size", telling=(64, 64, 64, 64, 32, 0)),
        "dtype": FloatType(),
        "phase": Choice(
            *("decode", "prefill", "mixed", "drafts", "chunk"),
            option="query_start_loc",
            telling=("decode", "prefill", "mixed", "chunk"),
        ),
        "tokens": Choice(
            *("all", "packed", "holes", "late", "some_empty"),
            option="token_indices",
            telling=(*["all"] * 4, "packed", "holes", "late", "some_empty"),
        ),
        "scale": Choice("deepseek", "one", "small", "zero", "negative", telling=("deepseek", "deepseek", "small")),
        "values": Choice(*aimed.PATTERNS, telling=("pairs", "needles", "pairs", "needles", "edges", "tail", "shifted")),
        "padding": Choice("none", "rows", option="query_start_loc", rare=True),
        **caches.TABLE_FIELDS,
        "index": caches.CACHE_FIELDS["index"],
        "pool": caches.CACHE_FIELDS["cache"],
        "kv_cache_dtype": Choice("auto", "fp8", "fp8_e5m2", MIXED, option="kv_cache_dtype"),
        "scales": Choice("none", "scalar", "power_of_two", option="k_scale", telling=("scalar",)),
        "lse": LSE,
    }
    fixed = (
        "B=2,L=300,H=128,size=64,dtype=bf16,values=pairs,stale=nan,query.layout=spaced,then=threads",
        "B=2,L=130,Q=3,H=16,size=64,dtype=f16,phase=prefill,values=edges,stale=nan",
        *(
            f"B=2,L=20,H=16,size=16,dtype=bf16,pool=huge,{each}"
            for each in ("tokens=all", "tokens=holes,topk=16", _FP8)
        ),
    )
    large = (
        *_options_at_scale(),
        "B=1,L=4200,H=128,size=64,dtype=bf16,values=needles",
        "B=1,L=34000,H=16,size=64,dtype=bf16,values=needles",
        "B=1,L=70001,H=16,C=32,R=16,size=64,dtype=bf16,values=needles,lse=yes",
        "B=1,L=70001,H=16,C=32,R=16,size=64,dtype=bf16,values=needles,tokens=packed,topk=2048",
        "B=1,L=8192,H=8,size=64,dtype=bf16,values=counts",
        "B=1,L=4300,Q=4,H=32,size=64,dtype=bf16,values=edges,phase=prefill",
        "B=2,L=2100,H=16,size=64,dtype=bf16,values=needles,then=grow",
        "B=2,L=2100,H=16,size=64,dtype=bf16,values=needles,then=refill,tokens=packed,topk=2048",
    )
    typical = tuple(f"B=3,L=100,H=16,size=16,dtype={dtype}" for dtype in ("f16", "bf16"))
    benchmarks = {
        "decode-8x2048x16": f"B=8,L=2048,H=16,{_MODEL}",
        "decode-1x2048x128": f"B=1,L=2048,H=128,{_MODEL}",
        "decode-8x2048x16-fp8": f"B=8,L=2048,H=16,{_MODEL},{_FP8}",
        "drafts-4x4of2048x16": f"B=4,L=2048,Q=4,H=16,phase=prefill,{_MODEL}",
        "sparse-4x2048of8192x16": f"B=4,L=8192,H=16,tokens=packed,topk=2048,{_MODEL}",
    }
    batched = ("query", "token_indices", "lse", "block_table", "seq_lens")
    without_sparse = {"only": {"pool": ["small"]}}

    def settle(self, recipe: Recipe) -> Recipe:
        recipe = super().settle(recipe)
        if recipe.tokens == "all":
            recipe = recipe.but(topk=1)
        elif recipe.then == "grow":  # a shorter sequence would lack the tokens of its list
            recipe = recipe.but(then="refill")
        if recipe.kv_cache_dtype == MIXED:
            recipe = recipe.but(C=max(recipe.C, MIXED_GROUP))
        if recipe.kv_cache_dtype in ("auto", MIXED):
            recipe = recipe.but(scales="none")
        recipe = recipe.but(L=max(recipe.L, recipe.Q)) if recipe.L else recipe
        return recipe.but(pool="small") if recipe.C + recipe.R < 8 or caches.table_blocks(recipe) > 64 else recipe

    def served(self, model: Model, workload: Workload) -> list[dict[str, Any]]:
        if model.head_size != 576:
            return []
        phase = "decode" if workload.queries == 1 else "mixed" if workload.sequences % 3 == 0 else "prefill"
        call = {"B": workload.sequences, "L": workload.context, "Q": workload.queries, "H": model.heads, "phase": phase}
        call |= {"C": 512, "R": 64}
        return [
            *(call | {"size": size, "tokens": "all"} for size in (64, 16, 1)),
            call | {"size": 64, "tokens": "packed", "topk": 2048},
        ]

    def other_options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """As the layers of one step differ."""
        return {"scale": arguments["scale"] / 2}

    def loops(self, recipe: Recipe) -> int:
        return recipe.B * (1 if recipe.tokens == "all" else recipe.Q)

    def work(self, recipe: Recipe) -> int:
        width, queries = recipe.C + recipe.R, recipe.B * recipe.Q
        seen, gathered = (recipe.L, 0) if recipe.tokens == "all" else (recipe.topk, queries * recipe.topk)
        tokens = caches.table_blocks(recipe) * recipe.size + gathered + queries * recipe.H
        return tokens * width // 2 + queries * recipe.H * seen * (2 + width // 128) + 300 * recipe.B

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        paged, index = _as_paged(recipe), getattr(torch, recipe.index)
        blocks = caches.table_blocks(paged)
        made = caches.new_caches(paged, draw, (blocks + 1) // 2)
        made["key_cache"] = made["value_cache"] = torch.cat([made["key_cache"], made["value_cache"]])[:blocks]
        latents, _ = caches.both_pages(paged, made)
        aimed.fill(paged, draw, latents, is_keys=True, is_values=True)
        lengths, table = caches.draw_lengths(paged, draw), caches.draw_table(paged, draw)
        lengths = lengths.clamp(min=min(recipe.Q, recipe.L)) if recipe.phase == "drafts" else lengths
        counts = aimed.query_counts(paged, draw, lengths)
        starts = aimed.starts_of(counts)
        listed = None if recipe.tokens == "all" else _lists(recipe, draw, own_positions(lengths, starts)[1])
        query = padded(recipe, aimed.aimed_queries(paged, draw, latents, table, lengths, counts, listed))
        if recipe.values == "tail" and recipe.L:
            aimed.plant_sinks(paged, latents, latents, table, lengths * 0)
        made = caches.leave_only(paged, draw, made, table, lengths * 0, lengths * (counts > 0))
        cache = made["key_cache"]
        stored = (cache.values if isinstance(cache, Sparse) else cache)[:, :, 0]
        stored = _mixed(stored, recipe.C, draw) if recipe.kv_cache_dtype == MIXED else stored
        options = {
            "value_size": None if recipe.C == 512 else recipe.C,
            "query_start_loc": None if recipe.phase == "decode" else starts.to(index),
            "token_indices": None if listed is None else padded(recipe, listed, -1).to(index),
            "k_scale": made.get("k_scale"),
            "lse": unwritten_lse(recipe, query),
        }
        return {
            "query": query.to(recipe.torch_dtype()),
            "cache": replace(cache, values=stored) if isinstance(cache, Sparse) else stored,
            "block_table": made["block_table"],
            "seq_lens": lengths.to(index),
            "scale": aimed.SCALES[recipe.scale],
            **self.options(recipe, "kv_cache_dtype"),
            **{name: value for name, value in options.items() if value is not None},
        }

    def judge(self, case: Case) -> None:
        given, expected, size = case.given, Expected(case), case.recipe.size
        table = caches.judged_table(replace(case, recipe=_as_paged(case.recipe)))

        def put(rows: torch.Tensor, sequences: torch.Tensor | int, tokens: torch.Tensor, hidden: torch.Tensor) -> None:
            """`rows` and `tokens` have a column for each sequence or list."""
            slots = table[sequences, tokens // size].flatten(), (tokens % size).flatten()
            key = read_latents(given.cache, *slots, given.value_size, given.kv_cache_dtype, given.k_scale)
            key = key.view(*tokens.shape, -1)
            query, value = given.query[rows].flatten(1, 2), key[..., : given.value_size]
            expected.put(rows, true_and_error(query, key, value, given.scale, hidden, case.conventions))
            if case.recipe.values == "nonfinite":  # 0 * NaN spreads it to the queries that it is hidden from
                expected.is_free[rows] = key.isnan().any(2).any(0)[:, None]

        if given.token_indices is None:
            for span in spans(given.seq_lens, given.query_start_loc, True, None):
                rows = torch.arange(span.queries.start, span.queries.stop)[:, None]
                put(rows, span.sequence, torch.arange(span.end)[:, None], span.hidden)
            return expected.hold()
        sequence, _ = own_positions(given.seq_lens, given.query_start_loc)
        listed = given.token_indices[: len(sequence)].long()
        greatest = listed.amax(1, keepdim=True)
        step = max(_JUDGED_AT_ONCE // (listed.shape[1] * given.query.shape[2]), 1)
        for rows in filter(len, (greatest >= 0).nonzero()[:, 0].split(step)):
            is_padding = listed[rows] < 0
            put(rows[None], sequence[rows], listed[rows].where(~is_padding, greatest[rows]).T, is_padding[:, None])
        return expected.hold()

    def traffic(self, recipe: Recipe) -> Traffic:
        """As if every sequence had L tokens and Q queries."""
        width, itemsize, queries = recipe.C + recipe.R, recipe.torch_dtype().itemsize, recipe.B * recipe.Q
        token = {"auto": width * itemsize, MIXED: mixed_bytes(width, recipe.C)}.get(recipe.kv_cache_dtype, width)
        seen = recipe.L - recipe.Q // 2 if recipe.tokens == "all" else min(recipe.topk, recipe.L)
        moved = recipe.B * min(recipe.L, recipe.Q * seen) * token + queries * recipe.H * (width + recipe.C) * itemsize
        return Traffic(moved, 2 * queries * recipe.H * seen * (width + recipe.C))


def _as_paged(recipe: Recipe) -> Recipe:
    """With the fields that the builders of paged_attention ask for."""
    stored_as = "float32" if recipe.kv_cache_dtype == MIXED else recipe.kv_cache_dtype
    return recipe.but(
        **{"H": 1, "group": recipe.H, "D": recipe.C + recipe.R, "mask": "causal", "window": 0, "chunk": 0},
        **{"cache": recipe.pool, "kv_cache_dtype": stored_as, "cache_layout": "flash"},
    )


def _lists(recipe: Recipe, draw: Draw, positions: torch.Tensor) -> torch.Tensor:
    """[queries, topk]: distinct positions up to each query's own, which is often the first of them."""
    rows, seen = (len(positions), 1), (positions + 1).clamp(min=0)[:, None]
    place = torch.arange(recipe.topk)
    start = torch.where(draw.chance(0.5, rows), seen - 1, draw.integers(0, recipe.L, rows))
    listed = ((start + place * _PRIME) % seen.clamp(min=1)).where(place < seen, -1)
    if recipe.tokens == "holes":
        return listed[:, draw.permutation(recipe.topk)].masked_fill(draw.chance(0.3, listed.shape), -1)
    if recipe.tokens == "late":  # whole tiles and splits are empty
        return listed.where(place <= draw.places(recipe.topk, rows), -1).flip(1)
    return listed.masked_fill(draw.chance(0.4, rows), -1) if recipe.tokens == "some_empty" else listed


def _mixed(latents: torch.Tensor, value_size: int, draw: Draw) -> torch.Tensor:
    """The bytes of fp8_ds_mla. Neighbouring scales are far apart, so that a wrong one shows."""
    groups = latents[..., :value_size].unflatten(2, (-1, MIXED_GROUP))
    each = (*groups.shape[:3], 1)
    scales = (groups.abs().amax(3, keepdim=True).clamp(min=2.0**-10) * (1 + 7 * draw.uniform(each)) / 448).float()
    codes = encode(groups / scales, E4M3FN).view(torch.uint8).flatten(2)
    stored = torch.cat([codes, scales[..., 0].contiguous().view(torch.uint8)], 2)
    rotary = latents[..., value_size:].bfloat16().contiguous()
    return torch.cat([stored, rotary.view(torch.uint8)], 2) if rotary.numel() else stored
