"""paged_attention."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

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
    require,
)
from kernproof._schema import Call, Result
from kernproof.conformance.specs import kv_caches as caches
from kernproof.conformance.specs.attention_bound import true_and_error
from kernproof.conformance.specs.product_values import tiny_and_huge
from kernproof.reference.formulas.kv_cache.attention import paged_attention, spans
from kernproof.reference.formulas.kv_cache.pages import Pages

_MODEL = "H=8,group=4,D=128,size=16,lengths=equal,dtype=bf16,index=int32"
_FIRST_OF_KEYS = {"shifted": 4.0, "sink": 0.0, "tail": 0.0, "sunken": 64.0}
_SCALES = {"default": None, "one": 1.0, "small": 0.03, "zero": 0.0, "negative": -0.2}


class PagedAttention(Spec):
    """Bounded. The bound allows float32 sums in any order, any online rescaling, an `exp` within 4 ulp, and the
    rounding points of the conventions. It is loose for a long average, so most cases aim each query at one or two
    keys: at the ends of what it sees, just outside, or at a tile's edge. One lost or leaked token then fails at any
    length. Others give a power of two of tokens equal scores and whole values, which float32 sums exactly: there the
    bound counts one rounding for 16 tokens, so a 16-bit accumulator fails. Others have a sink with a faint tail, or
    scores below -50,000.

    NaN in a token that some query sees may spread to that sequence's other queries of the same KV head, and no
    further.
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
            0,
            1,
            2,
            7,
            16,
            33,
            128,
            4096,
            512,
            1024,
            2047,
            option="sliding_window",
            telling=(0, 0, 0, 0, 128, 512, 1024),
        ),
        "scale": Choice(*_SCALES, option="scale", telling=("default", "default", "small")),
        "values": Choice(
            *("normal", "needles", "edges", "pairs", "peaked", "shifted", "flat", "subnormal", "nonfinite"),
            *("sink", "counts", "tail", "sunken"),
            telling=("needles", "needles", "needles", "pairs", "edges", "tail", "shifted"),
        ),
        "padding": Choice("none", "rows", option="query_start_loc", rare=True),
        **caches.TABLE_FIELDS,
        **caches.CACHE_FIELDS,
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
    )
    typical = tuple(f"B=3,L=100,H=2,group=4,D=64,size=16,dtype={dtype}" for dtype in DTYPES)
    benchmarks = {
        "decode-16x2048": f"B=16,L=2048,{_MODEL}",
        "decode-1x2048": f"B=1,L=2048,{_MODEL}",
        "decode-16x2048-fp8": f"B=16,L=2048,{_MODEL},kv_cache_dtype=fp8,scales=scalar",
        "prefill-256of2048": f"B=1,L=2048,Q=256,phase=prefill,{_MODEL}",
    }
    batched = ("query", "block_table", "seq_lens")

    def settle(self, recipe: Recipe) -> Recipe:
        if recipe.values == "subnormal" and caches.storage(recipe).format:
            recipe = recipe.but(values="needles")  # ordinary numbers reach a format's subnormal codes
        if recipe.phase == "decode":
            recipe = recipe.but(Q=1, padding="none")
        if recipe.values == "counts" and recipe.L:
            recipe = recipe.but(L=2 ** (recipe.L.bit_length() - 1))
        if recipe.then == "grow" and recipe.window:  # an earlier window lies where this one reads nothing
            recipe = recipe.but(unused="stale", stale="finite")
        if recipe.mask == "none":
            recipe = recipe.but(window=0)
        elif recipe.L:
            recipe = recipe.but(L=max(recipe.L, recipe.Q))
        return caches.settle_cache(recipe, caches.table_blocks(recipe))

    def served(self, model: Model, workload: Workload) -> list[dict[str, Any]]:
        batch = {"B": workload.sequences, "L": workload.context, "Q": workload.queries, "spare": workload.sequences % 3}
        phase = "decode" if workload.queries == 1 else "mixed" if workload.sequences % 3 == 0 else "prefill"
        heads = {"group": model.heads // model.kv_heads, "phase": phase}
        heads |= {"window": model.window, "mask": "causal"} if 0 < model.window < workload.context else {}
        return [batch | heads | each for each in caches.served_pages(model, workload)]

    def shortest(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor | int]:
        starts = arguments.get("query_start_loc")
        return {"seq_lens": 1 if starts is None else starts.diff()}

    def other_options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """As the layers of one step differ. A smaller window reads nothing new."""
        changes = {"sliding_window": lambda window: window // 3 + 1, "scale": lambda scale: scale / 2}
        return {name: change(arguments[name]) for name, change in changes.items() if arguments.get(name)}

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

    def work(self, recipe: Recipe) -> int:
        cached = caches.table_blocks(recipe) * recipe.size * recipe.H * recipe.D
        rows = recipe.B * recipe.Q * recipe.H * recipe.group
        return cached + rows * (recipe.D + recipe.L * max(1 + recipe.D // 64, 2)) + 300 * recipe.B

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        arguments = caches.new_caches(recipe, draw, caches.table_blocks(recipe))
        keys, values = caches.both_pages(recipe, arguments)
        for pages in (keys, values):
            _fill(recipe, draw, pages, is_keys=pages is keys)
        lengths, table = caches.draw_lengths(recipe, draw), caches.draw_table(recipe, draw)
        lengths = lengths.clamp(min=min(recipe.Q, recipe.L)) if recipe.phase == "drafts" else lengths
        counts = _query_counts(recipe, draw, lengths)
        query = _queries(recipe, draw, keys, table, lengths, counts)
        first = (lengths - counts + 1 - recipe.window).clamp(min=0) if recipe.window else lengths * 0
        if recipe.values == "tail" and recipe.L:
            _plant_sinks(recipe, keys, values, table, (lengths - (recipe.window or recipe.L)).clamp(min=0))
        if recipe.padding == "rows":  # as an engine pads a batch to the size of a graph
            query = pad(query, (0, 0, 0, 0, 0, 8 - len(query) % 8), value=math.nan)
        index = getattr(torch, recipe.index)
        options = {
            "query_start_loc": None if recipe.phase == "decode" else _starts(counts).to(index),
            "scale": _SCALES[recipe.scale],
            "causal": False if recipe.mask == "none" else None,
            "sliding_window": recipe.window or None,
        }
        return (
            {"query": query.to(recipe.torch_dtype()), "seq_lens": lengths.to(index)}
            | caches.leave_only(recipe, draw, arguments, table, first, lengths * (counts > 0))
            | {name: value for name, value in options.items() if value is not None}
        )

    def judge(self, case: Case) -> None:
        given, got, table = case.given, case.got.output, caches.judged_table(case)
        pages = caches.judged_pages(case, vars(given))
        # Read as swizzled, a stale token's scales belong to its three neighbours too.
        may_see_nan = case.recipe.values == "nonfinite" or (caches.is_swizzled(case) and case.recipe.stale == "nan")
        scale = case.recipe.D**-0.5 if given.scale is None else given.scale
        true, error = torch.zeros(2, *got.shape, dtype=torch.float64)
        is_free = torch.zeros(got.shape, dtype=torch.bool)
        alike = defaultdict(list)
        for span in spans(given.seq_lens, given.query_start_loc, given.causal, given.sliding_window):
            alike[len(span.hidden), span.end, span.sequence * span.end * case.recipe.H * case.recipe.D >> 18].append(
                span
            )
        for (count, end, _), same in alike.items():  # short ones are judged at once, as more heads of one sequence
            rows = torch.tensor([span.queries.start for span in same]) + torch.arange(count)[:, None]
            tokens, size = torch.arange(same[0].first, end)[:, None], case.recipe.size
            block = table[torch.tensor([span.sequence for span in same]), tokens // size]
            slots = block.flatten(), (tokens % size).expand_as(block).flatten()
            key, value = (each.read(*slots).reshape(len(tokens), -1, case.recipe.D) for each in pages)
            both = true_and_error(given.query[rows].flatten(1, 2), key, value, scale, same[0].hidden, case.conventions)
            true[rows], error[rows] = (each.unflatten(1, (len(same), -1)) for each in both)
            if may_see_nan:  # 0 * NaN spreads it to the queries that it is hidden from
                is_spoiled = (key.isnan() | value.isnan()).any(2).any(0).repeat_interleave(case.recipe.group)
                is_free[rows] = is_spoiled.view(len(same), -1, 1)
        if "shows_nonfinite" in case.properties:
            require("output", "must show a NaN that its query sees", ~(true.isnan() & got.isfinite()), got)
        bounded("output", got, torch.where(is_free, got.double(), true), error.masked_fill(is_free, 0.0))

    def traffic(self, recipe: Recipe) -> Traffic:
        """By each sequence's own length and queries, which only building a ragged case tells."""
        lengths, counts = [recipe.L] * recipe.B, [recipe.Q] * recipe.B
        if recipe.lengths != "equal" or recipe.phase in ("mixed", "chunk"):
            arguments = self.build(recipe, Draw(recipe.seed))
            lengths, starts = arguments["seq_lens"].tolist(), arguments.get("query_start_loc")
            counts = counts if starts is None else starts.diff().tolist()
        pairs = tokens = 0
        for length, count in zip(lengths, counts, strict=True):
            window = recipe.window or length
            ends = range(length - count + 1, length + 1) if recipe.mask == "causal" else [length] * count
            pairs += sum(min(max(end, 0), window) for end in ends)
            tokens += min(length, window + count - 1) if count else 0
        width = recipe.H * recipe.group * recipe.D
        moved = tokens * caches.token_bytes(recipe) + 2 * sum(counts) * width * recipe.torch_dtype().itemsize
        return Traffic(moved, 4 * width * pairs)


def _starts(counts: torch.Tensor) -> torch.Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


def _tiny_and_huge(recipe: Recipe) -> tuple[float, float]:
    """Both the query and the cache must hold them."""
    return tiny_and_huge(torch.float16 if caches.cache_dtype(recipe) == torch.float16 else recipe.torch_dtype())


def _fill(recipe: Recipe, draw: Draw, pages: Pages, is_keys: bool) -> None:
    """Ordinary numbers in every slot. A cache of plain floats has them already."""
    if not pages.storage.format and recipe.values not in (*_FIRST_OF_KEYS, "subnormal", "nonfinite", "counts"):
        return
    blocks, size = pages.data.shape[:2]
    step = max(2**20 // (size * recipe.H * recipe.D), 1)
    for slots in torch.arange(blocks * size).split(step * size):
        x = draw.normal((len(slots), recipe.H, recipe.D))
        if is_keys and recipe.values in _FIRST_OF_KEYS:
            x[:, :, 0] = _FIRST_OF_KEYS[recipe.values]
        if not is_keys and recipe.values in ("counts", "tail", "sunken"):  # whole, and with a mean that is not zero
            x = x.round_().add_(4.0)
        if recipe.values == "subnormal":  # all keys, and every other element of a value
            x[:, :, :: 1 if is_keys else 2] *= _tiny_and_huge(recipe)[0]
        if recipe.values == "nonfinite":
            x[:, :, draw.integer(0, recipe.D - 1)][draw.chance(0.4 / max(recipe.L, 2), x.shape[:2])] = math.nan
        pages.write(slots // size, slots % size, x)


def _plant_sinks(recipe: Recipe, keys: Pages, values: Pages, table: torch.Tensor, tokens: torch.Tensor) -> None:
    """One token takes most of each sequence's weight. Its value is 0, so the result is all the faint tail's."""
    block = table.gather(1, (tokens // recipe.size)[:, None])[:, 0]
    sink = torch.zeros(recipe.B, recipe.H, recipe.D)
    values.write(block, tokens % recipe.size, sink)
    sink[:, :, 0] = 4.0
    keys.write(block, tokens % recipe.size, sink)


def _query_counts(recipe: Recipe, draw: Draw, lengths: torch.Tensor) -> torch.Tensor:
    counts = torch.full_like(lengths, recipe.Q)
    if recipe.phase == "mixed":  # chunks, decodes and sequences that sit out. The longest sequence keeps all Q
        kinds = torch.stack([counts * 0, counts * 0 + 1, draw.integers(1, recipe.Q, counts.shape), counts])
        counts = torch.where(lengths == recipe.L, counts, kinds.gather(0, draw.integers(0, 3, (1, recipe.B)))[0])
    if recipe.phase == "chunk" and recipe.B:  # one chunk of a prompt among decodes, so the mean says little
        counts = torch.ones_like(lengths).index_fill_(0, lengths.argmax(), recipe.Q)
    if recipe.phase == "drafts":  # and as many empty sequences as make it one query for each, on average
        counts = (recipe.B - torch.arange(recipe.B) * recipe.Q).clamp(0, recipe.Q)
    return counts if recipe.mask == "none" else torch.where(lengths > 0, counts.minimum(lengths), counts)


def _queries(
    recipe: Recipe, draw: Draw, keys: Pages, table: torch.Tensor, lengths: torch.Tensor, counts: torch.Tensor
) -> torch.Tensor:
    """A bound is loose for a long average, so most patterns give a few keys all the weight."""
    shape = (int(counts.sum()), recipe.H * recipe.group)
    query, scale = draw.normal((*shape, recipe.D)).double(), _SCALES[recipe.scale] or recipe.D**-0.5
    match recipe.values:
        case "flat" | "counts":
            return query * 0
        case "tail":
            query *= 0.125 / abs(scale) / math.sqrt(recipe.D)
            query[:, :, 0] = (
                draw.among([max(recipe.L, 4).bit_length() // 2 + 1, 11.0, 13.0, 16.0, 21.0], shape) / 4 / scale
            )
            return query
        case "sunken":  # every score is below the finite numbers that kernels start their maximum at
            query *= 0
            query[:, :, 0] = draw.among([-6e4, -6e4, -1.3e5, -2e6], shape) / _FIRST_OF_KEYS["sunken"] / scale
            return query.clamp(-60000, 60000)
        case "peaked":
            return query * 8
        case "shifted":  # all of a row's scores are beyond the range of exp, or below any stand-in for -inf
            query[:, :, 0] = draw.among([40.0, -40.0, -40.0, -4000.0 / max(1, recipe.D // 8)], shape) / scale
            return query.clamp(-60000, 60000)
        case "sink" if recipe.L and recipe.B:  # the first key scores 85 above the rest, whose weights are near 2^-126
            blocks = table[:, 0].unique()
            sinks = keys.read(blocks, blocks * 0).float().index_fill(2, torch.tensor(0), 4.0)
            keys.write(blocks, blocks * 0, sinks)
            query[:, :, 0] = 85 / 4 / scale
        case "needles" | "edges" | "pairs" | "subnormal" if recipe.L:
            sequence = torch.repeat_interleave(counts)[:, None]
            end = lengths[sequence]
            own = end - (_starts(counts)[sequence + 1] - torch.arange(shape[0])[:, None])
            own = end - 1 if recipe.mask == "none" else own
            first = (own + 1 - recipe.window).clamp(min=0) if recipe.window else own * 0
            head = torch.arange(shape[1]) // recipe.group

            def needle() -> torch.Tensor:
                """For each row, a key: one of those at the ends of its view, just outside it, or anywhere in it."""
                token = first + draw.places(recipe.L, shape) % (own - first + 1).clamp(min=1)
                if recipe.values == "edges":
                    token = torch.where(draw.chance(0.5, shape), own + 1, first) - draw.integers(0, 1, shape)
                token = token.clamp(0, recipe.L - 1)
                slots, inverse = (table[sequence, token // keys.size] * keys.size + token % keys.size).unique(
                    return_inverse=True
                )
                return keys.read(slots // keys.size, slots % keys.size)[inverse, head].double()

            if recipe.values == "subnormal":
                return needle().sign() * math.copysign(_tiny_and_huge(recipe)[1], scale)
            aimed = needle() + needle() if recipe.values == "pairs" else needle()
            return aimed * math.copysign(2.0 ** round(math.log2(32 / abs(scale) / recipe.D)), scale)
    return query
