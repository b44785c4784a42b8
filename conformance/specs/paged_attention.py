"""paged_attention."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import torch

from kernproof._backends.declaration import DTYPES
from kernproof._harness import Case, Choice, Draw, FloatType, Model, Recipe, Size, Traffic, Workload
from kernproof.conformance.specs import attention_values as aimed
from kernproof.conformance.specs import kv_caches as caches
from kernproof.conformance.specs.attention_bound import Alibi, true_and_error
from kernproof.conformance.specs.attention_contract import LSE, AttentionSpec, Expected, unwritten_lse
from kernproof.conformance.specs.padding import padded
from kernproof.reference.formulas.kv_cache.attention import attend, paged_attention, spans
from kernproof.reference.formulas.kv_cache.pages import Pages

_MODEL = "H=8,group=4,D=128,size=16,lengths=equal,dtype=bf16,index=int32"
_VARIANTS = ("sinks=matched", "soft_cap=30", "alibi=gentle", "chunk=500", "value_size=two_thirds", "lse=yes")
_OLDER = ("window=512", "kv_cache_dtype=fp8,scales=scalar")


def _variants_at_scale() -> Iterator[str]:
    """Every two options in a long decode and in a padded prefill. Then each alone, and all, on the other paths."""

    def line(shape: str, *options: str) -> str:
        values = "edges" if any(each.startswith(("chunk", "window")) for each in options) else "pairs"
        return ",".join([shape, *options, f"values={values},size=16"])

    for pair in combinations((*_VARIANTS, *_OLDER), 2):
        yield line("B=3,L=2300,H=2,group=4,D=48,dtype=bf16", *pair)
        yield line("B=3,L=700,Q=140,H=2,group=2,D=24,dtype=f16,phase=mixed,padding=rows", *pair)
    unmasked = [each for each in _VARIANTS if not each.startswith("chunk")]
    for options in (*zip(_VARIANTS), unmasked, (*_VARIANTS, *_OLDER)):
        yield line("B=1,L=70001,group=8,D=24,dtype=f16", *options)
        yield line("B=70,L=130,H=8,group=8,D=48,dtype=bf16,lengths=empty", *options)
        yield line("B=4,L=4200,Q=4,group=8,D=192,dtype=bf16,phase=prefill", *options)
    for phase in ("B=3,values=edges", "Q=150,phase=prefill,values=edges", "B=2,values=pairs,then=grow"):
        yield f"L=8260,group=5,D=32,size=16,dtype=bf16,chunk=8192,{phase}"


class PagedAttention(AttentionSpec):
    """Bounded. The bound allows float32 sums in any order, any online rescaling, an `exp` within 4 ulp, and the
    rounding points of the conventions. It is loose for a long average, so most cases aim each query at one or two
    keys: at the ends of what it sees, just outside, or at a tile's edge. One lost or leaked token then fails at any
    length. Others give a power of two of tokens equal scores and whole values, which float32 sums exactly: there the
    bound counts one rounding for 16 tokens, so a 16-bit accumulator fails. Others have a sink with a faint tail, or
    scores below -50,000.

    NaN in a token that some query sees may spread to that sequence's other queries of the same KV head, and no
    further.

    A soft cap's tanh may be off by 2^-19 of the cap. Sinks are drawn near a row's log-sum-exp, and ALiBi's slopes also
    so gentle that the farthest key counts. `lse` has the bound of the softmax's total, and the error of a log.
    """

    op = paged_attention
    fields = {
        "B": Size(1025, usual=4, interpreted=9),
        "L": Size(131073, usual=100, interpreted=1025),
        "Q": Size(2049, least=1, usual=80, interpreted=129),
        "H": Size(128, least=1, usual=3, interpreted=9),
        "group": Size(128, least=1, usual=6),
        "D": Size(576, least=1, usual=48),
        "size": caches.BLOCK_SIZE,
        "spare": Size(64, usual=2, default=0),
        "dtype": FloatType(),
        "phase": Choice(
            *("decode", "prefill", "mixed", "drafts", "chunk"),
            option="query_start_loc",
            telling=("decode", "prefill", "mixed", "chunk"),
        ),
        "mask": Choice("causal", "none", option="causal", rare=True),
        "window": Choice(
            *(0, 1, 2, 7, 16, 33, 128, 4096, 512, 1024, 2047),
            option="sliding_window",
            telling=(0, 0, 0, 0, 128, 512, 1024),
        ),
        "scale": Choice(
            "default", "one", "small", "zero", "negative", option="scale", telling=("default", "default", "small")
        ),
        "values": Choice(
            *aimed.PATTERNS,
            telling=("needles", "needles", "needles", "pairs", "edges", "tail", "shifted"),
        ),
        "padding": Choice("none", "rows", option="query_start_loc", rare=True),
        **caches.TABLE_FIELDS,
        **caches.CACHE_FIELDS,
        "chunk": Choice(
            *(0, 1, 5, 16, 24, 64, 500, 1024, 8192),
            option="chunk_size",
            rare=True,
            telling=(*[0] * 12, 64, 500, 1024, 8192),
        ),
        "soft_cap": Choice(0, 50, 30, 5, 1, option="soft_cap", rare=True, telling=(*[0] * 6, 50, 30)),
        "alibi": Choice(
            *("none", "usual", "gentle"),
            option="alibi_slopes",
            rare=True,
            telling=(*["none"] * 7, "usual", "gentle", "gentle"),
        ),
        "sinks": Choice(
            *("none", "matched", "query_dtype", "extreme"),
            option="sinks",
            rare=True,
            telling=(*["none"] * 8, "matched", "query_dtype", "extreme"),
        ),
        "value_size": Choice(*caches.VALUE_SIZES, option="value_size", rare=True),
        "lse": LSE,
    }
    fixed = (
        "B=2,L=1100,H=8,group=4,D=128,size=16,dtype=bf16,values=needles,stale=nan,query.layout=spaced,then=threads",
        "B=2,L=300,Q=150,H=2,group=4,D=128,size=16,dtype=f16,phase=mixed,window=128,values=edges,stale=nan",
        "B=1,L=9000,H=1,group=8,D=64,size=16,dtype=bf16,window=4096,values=edges,kv_cache_dtype=fp8,scales=scalar",
        "B=2,L=20,H=32,D=128,size=16,dtype=f16,cache=huge",
        "B=4,L=140,Q=129,H=1,group=1,D=16,size=16,dtype=f16,phase=chunk,values=edges",
        *(
            f"B=2,L=40,H=2,group=4,D=128,size=16,dtype={dtype},values=subnormal{phase}"
            for dtype in ("bf16", "f16")
            for phase in ("", ",phase=prefill,Q=16")
        ),
    )
    large = (
        "B=9,L=523,group=2,D=16,size=16,dtype=f16,values=edges,lengths=close,blocks=same",
        "B=1,L=1300,Q=700,group=2,D=16,size=16,dtype=f16,phase=prefill,window=512,values=edges",
        "B=1,L=70001,group=8,D=16,size=256,dtype=bf16,values=needles",
        "B=1,L=131072,group=2,D=16,size=128,dtype=bf16,values=counts",
        "B=1,L=100003,group=8,D=16,size=64,dtype=bf16,values=tail",
        "B=1,L=16384,group=4,D=64,size=16,dtype=f16,values=counts",
        "B=1,L=8192,Q=8,group=4,D=64,size=16,dtype=bf16,values=counts,phase=prefill",
        "B=3,L=9000,group=4,D=64,size=16,dtype=f16,values=needles,then=grow",
        "B=2,L=2100,group=2,D=16,size=16,dtype=bf16,values=needles,lengths=equal,then=grow",
        *_variants_at_scale(),
    )
    typical = tuple(f"B=3,L=100,H=2,group=4,D=64,size=16,dtype={dtype}" for dtype in DTYPES)
    benchmarks = {
        "decode-16x2048": f"B=16,L=2048,{_MODEL}",
        "decode-1x2048": f"B=1,L=2048,{_MODEL}",
        "decode-16x2048-fp8": f"B=16,L=2048,{_MODEL},kv_cache_dtype=fp8,scales=scalar",
        "prefill-256of2048": f"B=1,L=2048,Q=256,phase=prefill,{_MODEL}",
        "decode-16x2048-sinks": f"B=16,L=2048,{_MODEL},sinks=query_dtype",
        "prefill-256of2048-capped": f"B=1,L=2048,Q=256,phase=prefill,{_MODEL},soft_cap=50",
    }
    batched = ("query", "lse", "block_table", "seq_lens")
    without_sparse = caches.DENSE

    def settle(self, recipe: Recipe) -> Recipe:
        recipe = super().settle(recipe)
        if recipe.then == "grow" and (
            recipe.window or recipe.chunk
        ):  # an earlier window lies where this one reads nothing
            recipe = recipe.but(unused="stale", stale="finite")
        if recipe.mask == "none":
            recipe = recipe.but(window=0, chunk=0, alibi="none")
        elif recipe.L:
            recipe = recipe.but(L=max(recipe.L, recipe.Q))
        return caches.settle_cache(recipe, caches.table_blocks(recipe))

    def served(self, model: Model, workload: Workload) -> list[dict[str, Any]]:
        batch = {"B": workload.sequences, "L": workload.context, "Q": workload.queries, "spare": workload.sequences % 3}
        phase = "decode" if workload.queries == 1 else "mixed" if workload.sequences % 3 == 0 else "prefill"
        heads = {"group": model.heads // model.kv_heads, "phase": phase}
        heads |= {"window": model.window, "mask": "causal"} if 0 < model.window < workload.context else {}
        calls = [batch | heads | each for each in caches.served_pages(model, workload)]
        if model.head_size == 576:  # a prompt's latents are expanded to whole heads, and its parts merged
            expanded = {"H": model.heads, "group": 1, "D": 192, "value_size": "two_thirds", "lse": "yes"}
            return [*calls, calls[0] | expanded]
        return [*calls, calls[0] | {"sinks": "query_dtype"}] if model.window == 128 else calls  # gpt-oss

    def other_options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """As the layers of one step differ. A smaller window reads nothing new."""
        changes = {"sliding_window": lambda window: window // 3 + 1, "scale": lambda scale: scale / 2}
        changes |= {
            "soft_cap": lambda cap: cap / 2,
            "chunk_size": lambda size: max(size // 2, 1) if size % 2 == 0 else 1,
        }
        return {name: change(arguments[name]) for name, change in changes.items() if arguments.get(name)}

    def work(self, recipe: Recipe) -> int:
        cached = caches.table_blocks(recipe) * recipe.size * recipe.H * recipe.D
        rows = recipe.B * recipe.Q * recipe.H * recipe.group
        return cached + rows * (recipe.D + recipe.L * max(1 + recipe.D // 64, 2)) + 300 * recipe.B

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        arguments = caches.new_caches(recipe, draw, caches.table_blocks(recipe))
        keys, values = caches.both_pages(recipe, arguments)
        aimed.fill(recipe, draw, keys, is_keys=True, is_values=False)
        aimed.fill(caches.of_values(recipe), draw, values, is_keys=False, is_values=True)
        lengths, table = caches.draw_lengths(recipe, draw), caches.draw_table(recipe, draw)
        lengths = lengths.clamp(min=min(recipe.Q, recipe.L)) if recipe.phase == "drafts" else lengths
        counts = aimed.query_counts(recipe, draw, lengths)
        query = aimed.aimed_queries(recipe, draw, keys, table, lengths, counts)
        first = aimed.first_key(recipe, lengths - counts)
        if recipe.values == "tail" and recipe.L:
            aimed.plant_sinks(recipe, keys, values, table, aimed.first_key(recipe, lengths - 1))
        slopes = _slopes(recipe, draw)
        sinks = _sinks(recipe, draw, query.to(recipe.torch_dtype()), keys, table, lengths, counts, slopes)
        query = padded(recipe, query)
        index = getattr(torch, recipe.index)
        options = {
            "query_start_loc": None if recipe.phase == "decode" else aimed.starts_of(counts).to(index),
            "scale": aimed.SCALES[recipe.scale],
            "causal": False if recipe.mask == "none" else None,
            "sliding_window": recipe.window or None,
            "chunk_size": recipe.chunk or None,
            "soft_cap": float(recipe.soft_cap) or None,
            "alibi_slopes": slopes,
            "sinks": sinks,
            "value_size": None if recipe.value_size == "same" else caches.of_values(recipe).D,
            "lse": unwritten_lse(recipe, query),
        }
        return (
            {"query": query.to(recipe.torch_dtype()), "seq_lens": lengths.to(index)}
            | caches.leave_only(recipe, draw, arguments, table, first, lengths * (counts > 0))
            | {name: value for name, value in options.items() if value is not None}
        )

    def judge(self, case: Case) -> None:
        given, table, expected = case.given, caches.judged_table(case), Expected(case)
        pages = caches.judged_pages(case, vars(given))
        # Read as swizzled, a stale token's scales belong to its three neighbours too.
        may_see_nan = case.recipe.values == "nonfinite" or (caches.is_swizzled(case) and case.recipe.stale == "nan")
        scale = case.recipe.D**-0.5 if given.scale is None else given.scale
        if given.sinks is not None:  # all that an empty sequence has
            expected.bound.lse[:], expected.bound.lse_error[:] = given.sinks, given.sinks.abs() * 2.0**-22
        alike = defaultdict(list)
        for span in spans(given.seq_lens, given.query_start_loc, given.causal, given.sliding_window, given.chunk_size):
            alike[len(span.hidden), span.end, span.sequence * span.end * case.recipe.H * case.recipe.D >> 18].append(
                span
            )
        for (count, end, _), same in alike.items():  # short ones are judged at once, as more heads of one sequence
            rows = torch.tensor([span.queries.start for span in same]) + torch.arange(count)[:, None]
            tokens, size = torch.arange(same[0].first, end)[:, None], case.recipe.size
            block = table[torch.tensor([span.sequence for span in same]), tokens // size]
            slots = block.flatten(), (tokens % size).expand_as(block).flatten()
            key, value = (each.read(*slots).unflatten(0, block.shape).flatten(1, 2) for each in pages)
            slopes, sinks = (
                None if each is None else each.repeat(len(same)) for each in (given.alibi_slopes, given.sinks)
            )
            alibi = None if slopes is None else Alibi(slopes, same[0].behind, end)
            query, hidden = given.query[rows].flatten(1, 2), same[0].hidden
            expected.put(
                rows, true_and_error(query, key, value, scale, hidden, case.conventions, given.soft_cap, alibi, sinks)
            )
            if may_see_nan:  # 0 * NaN spreads it to the queries that it is hidden from
                is_spoiled = (key.isnan().any(2) | value.isnan().any(2)).any(0).repeat_interleave(case.recipe.group)
                expected.is_free[rows] = is_spoiled.view(len(same), -1)
        expected.hold()

    def traffic(self, recipe: Recipe) -> Traffic:
        """By each sequence's own length and queries, which only building a ragged case tells."""
        lengths, counts = [recipe.L] * recipe.B, [recipe.Q] * recipe.B
        if recipe.lengths != "equal" or recipe.phase in ("mixed", "chunk"):
            arguments = self.build(recipe, Draw(recipe.seed))
            lengths, starts = arguments["seq_lens"].tolist(), arguments.get("query_start_loc")
            counts = counts if starts is None else starts.diff().tolist()
        pairs = tokens = 0
        for length, count in zip(lengths, counts, strict=True):
            own = torch.arange(length - count, length)
            ends = (own + 1).clamp(min=0) if recipe.mask == "causal" else own * 0 + length
            pairs += int((ends - aimed.first_key(recipe, own)).sum())
            tokens += length - int(aimed.first_key(recipe, own[0])) if count else 0
        widths = recipe.H * recipe.group * (recipe.D + caches.of_values(recipe).D)
        moved = tokens * caches.token_bytes(recipe) + sum(counts) * widths * recipe.torch_dtype().itemsize
        return Traffic(moved, 2 * widths * pairs)


def _slopes(recipe: Recipe, draw: Draw) -> torch.Tensor | None:
    """Each head has its own. Under gentle ones the farthest key loses from 0.25 to 8."""
    if recipe.alibi == "none":
        return None
    heads = (recipe.H * recipe.group,)
    slopes = (1 + draw.uniform(heads)) * draw.powers_of_two(*((-8, -1) if recipe.alibi == "usual" else (-2, 2)), heads)
    reach = min(each for each in (recipe.L + 1, recipe.window, recipe.chunk) if each)
    return (slopes if recipe.alibi == "usual" else slopes / reach).float()


def _sinks(
    recipe: Recipe,
    draw: Draw,
    query: torch.Tensor,
    keys: Pages,
    table: torch.Tensor,
    lengths: torch.Tensor,
    counts: torch.Tensor,
    slopes: torch.Tensor | None,
) -> torch.Tensor | None:
    """Near the log-sum-exp of the longest sequence's last query. A sink that is far from it hides its own faults."""
    if recipe.sinks == "none":
        return None
    heads, near = (recipe.H * recipe.group,), torch.zeros(())
    if (lengths * counts).any():
        longest = int((lengths * (counts > 0)).argmax())
        end, row = int(lengths[longest]), int(counts[: longest + 1].sum()) - 1
        key = keys.read_sequence(table[longest], int(aimed.first_key(recipe, lengths[longest] - 1)), end)
        bias = None if slopes is None else slopes.double()[:, None, None] * torch.arange(1 - len(key), 1)
        scale = recipe.D**-0.5 if (given := aimed.SCALES[recipe.scale]) is None else given
        near = attend(query[row : row + 1], key, key[..., :0], scale, None, recipe.soft_cap or None, bias)[1][0]
    sinks = near.nan_to_num(0.0).clamp(-6e4, 6e4).round() + 2 * draw.uniform(heads) - 1
    if recipe.sinks == "extreme":
        sinks += draw.among([-math.inf, -200.0, 0.0, 12.0, 100.0, 1e4], heads)
    return sinks.to(recipe.torch_dtype() if recipe.sinks == "query_dtype" else torch.float32)
