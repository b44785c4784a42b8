"""Attention over the paged cache."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kernproof._schema import (
    FLOATS,
    INDICES,
    ArgumentError,
    Call,
    Convention,
    Flag,
    Integer,
    Real,
    Result,
    Tensor,
    op,
    register,
)
from kernproof.reference.formulas.kv_cache.nvfp4_pages import VALUE_SCALES
from kernproof.reference.formulas.kv_cache.pages import Pages
from kernproof.reference.formulas.kv_cache.schema import TABLE_ARGUMENTS, cache_arguments, check_blocks, check_caches
from kernproof.reference.formulas.ragged import check_bounds, checked_starts

ROUNDING_POINTS = (
    Convention("weights", ("query", "f32"), "the dtype in which attention weights meet the values"),
    Convention("dequantized", ("query", "f32"), "the dtype to which keys and values are converted"),
    Convention("scaled_query", ("f32", "query"), "the dtype of query * scale, if the query is scaled first"),
    Convention("products", ("f32", "tf32"), "the precision of float32 factors"),
    Convention("subnormals", ("keep", "flush"), "whether a factor below 2^-126 may count as zero"),
)


class Span(NamedTuple):
    """One sequence's part of a call."""

    sequence: int
    queries: slice
    first: int
    end: int
    hidden: torch.Tensor
    """[queries, end - first]: which of the keys from `first` up to `end` each query does not see."""

    @property
    def behind(self) -> torch.Tensor:
        """[queries, end - first]: how far each key lies before each query."""
        keys = torch.arange(self.first, self.end, device=self.hidden.device)
        return keys[-len(self.hidden) :, None] - keys


def first_seen(position: Any, sliding_window: int | None, chunk_size: int | None) -> Any:
    """The first key that a causal query sees. Positions are ints or tensors."""
    reach = position
    for limit in (sliding_window and sliding_window - 1, chunk_size and position % chunk_size):
        if limit is not None:
            reach = reach.clamp(max=limit) if isinstance(reach, torch.Tensor) else min(reach, limit)
    return position - reach


def spans(
    seq_lens: torch.Tensor,
    query_start_loc: torch.Tensor | None,
    causal: bool,
    sliding_window: int | None,
    chunk_size: int | None = None,
) -> Iterator[Span]:
    """Of the sequences that have both queries and keys."""
    starts = range(len(seq_lens) + 1) if query_start_loc is None else query_start_loc.tolist()
    for sequence, end in enumerate(seq_lens.tolist()):
        if end and (count := starts[sequence + 1] - starts[sequence]):
            first = first_seen(end - count, sliding_window, chunk_size)
            keys = torch.arange(first, end, device=seq_lens.device)
            own = torch.arange(end - count, end, device=seq_lens.device)[:, None]
            hidden = ((keys > own) | (keys < first_seen(own, sliding_window, chunk_size))) & causal
            yield Span(sequence, slice(starts[sequence], starts[sequence + 1]), first, end, hidden)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    hidden: torch.Tensor | None,
    soft_cap: float | None = None,
    bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """One sequence's output [queries, heads, D] and log-sum-exp, in float64. `bias` is [heads, queries, keys]."""
    grouped = query.double().unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key.double()).flatten(0, 1) * scale
    if soft_cap is not None:
        scores = soft_cap * (scores / soft_cap).tanh()
    if bias is not None:
        scores = scores + bias
    if hidden is not None:
        scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(query), 1)], 2)
    weights = scores.softmax(-1)[..., : len(key)].unflatten(0, (key.shape[1], -1))
    return torch.einsum("hgqk,khd->qhgd", weights, value.double()).flatten(1, 2), scores.logsumexp(-1).T


def _results(call: Call) -> tuple[Result]:
    check_caches(call)
    if call.heads % call.H if call.H else call.heads:
        raise ArgumentError(f"{call.heads} query heads cannot share {call.H} KV heads evenly")
    check_bounds(call)
    for name in ("sliding_window", "chunk_size", "alibi_slopes"):
        if getattr(call, name) is not None and not call.causal:
            raise ArgumentError(f"{name} needs causal=True")
    for name in ("value_size", "lse"):
        if getattr(call, name) is not None and call.D == 0:
            raise ArgumentError(f"{name} needs a query whose heads are not empty")
    return (Result((call.T, call.heads, call.value_size or call.D), call.query.dtype),)


def check_sequences(call: Call, causal: bool = True, window: int | None = None, chunk_size: int | None = None) -> None:
    """Each has its queries among its tokens, and a block for every token that they see."""
    if call.query_start_loc is None and window is None and chunk_size is None:
        return check_blocks(call, 0, call.seq_lens)
    end, counts = call.seq_lens.long(), 1
    if call.query_start_loc is not None:
        checked_starts(call)
        counts = call.query_start_loc.diff()
        for (row,) in ((counts > end) & (end > 0) & causal).nonzero()[:1].tolist():
            raise ArgumentError(f"seq_lens[{row}] is {int(end[row])}, but must count its {int(counts[row])} queries")
        end = end * (counts > 0)
    check_blocks(call, first_seen((end - counts).clamp(min=0), window, chunk_size) if window or chunk_size else 0, end)


@register
@op(
    {
        "query": Tensor("T heads D", FLOATS),
        **cache_arguments("query"),
        **TABLE_ARGUMENTS,
        "query_start_loc": Tensor("bounds", INDICES),
        "scale": Real(),
        "causal": Flag(),
        "sliding_window": Integer(min=1, max=2**31 - 1),
        "chunk_size": Integer(min=1, max=2**31 - 1),
        "soft_cap": Real(min=2.0**-20, max=2.0**20),
        "alibi_slopes": Tensor("heads", (torch.float32,)),
        "sinks": Tensor("heads", lambda call: tuple(dict.fromkeys((torch.float32, call.query.dtype)))),
        "value_size": Integer(min=1, max=2**31 - 1),
        "lse": Tensor("T heads", (torch.float32,), mutated=True),
    },
    results=("output",),
    infer=_results,
    check_values=lambda call: check_sequences(call, call.causal, call.sliding_window, call.chunk_size),
    conventions=(
        VALUE_SCALES,
        *ROUNDING_POINTS,
        Convention("tanh", ("f32", "approximate"), "whether the soft cap may use a GPU's tanh.approx, good to 2^-11"),
        Convention("alibi_origin", ("queries", "start"), "where positions count from when they meet ALiBi's slopes"),
    ),
)
def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    query_start_loc: torch.Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    sliding_window: int | None = None,
    chunk_size: int | None = None,
    soft_cap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    value_size: int | None = None,
    lse: torch.Tensor | None = None,
    kv_cache_dtype: str = "auto",
    cache_layout: str = "flash",
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
    k_scale_cache: torch.Tensor | None = None,
    v_scale_cache: torch.Tensor | None = None,
) -> torch.Tensor:
    """softmax(scale * query[T, heads, D] . keys) . values, where `scale` is D^-0.5 by default.

    Sequence b has `seq_lens[b]` cached tokens in the blocks `block_table[b]`. Its queries are its last tokens: those
    from `query_start_loc[b]` up to `query_start_loc[b + 1]`, or one each by default. A query sees itself and the tokens
    before it, at most `sliding_window` in all, or every token with `causal=False`. Query head h uses KV head
    h // (heads / H). An empty sequence gives zeros. Slots and table entries that no query sees can hold anything.
    Rows after `query_start_loc[B]` pad the batch, and can hold anything too. Their results are zeros here, and a
    check leaves them free.

    With `chunk_size`, the query at position p sees no key before p // chunk_size * chunk_size. A scaled score s becomes
    `soft_cap` * tanh(s / soft_cap), and then loses `alibi_slopes[h]` times the key's distance from the query.
    `sinks[h]` is one more score, taken as it is, whose value is zero. Values and results have heads of `value_size`,
    which is D by default. A tensor given as `lse` receives each row's log(sum(exp(scores))), with the sink: -inf if
    there is nothing to sum. The other options describe the cache, as for `kv_write`.
    """
    keys = Pages.of(key_cache, kv_cache_dtype, cache_layout, k_scale, k_scale_cache)
    values = Pages.of(value_cache, kv_cache_dtype, cache_layout, v_scale, v_scale_cache)
    scale = max(query.shape[2], 1) ** -0.5 if scale is None else scale
    output = query.new_zeros(*query.shape[:2], value_size or query.shape[2])
    logs = torch.full(query.shape[:2], -math.inf, device=query.device)
    if sinks is not None:
        logs[: len(query) if query_start_loc is None else int(query_start_loc[-1])] = sinks
    for span in spans(seq_lens, query_start_loc, causal, sliding_window, chunk_size) if query.numel() else ():
        key, value = (each.read_sequence(block_table[span.sequence], span.first, span.end) for each in (keys, values))
        bias = None if alibi_slopes is None else -alibi_slopes.double()[:, None, None] * span.behind
        both = attend(query[span.queries], key, value, scale, span.hidden, soft_cap, bias, sinks)
        output[span.queries], logs[span.queries] = both
    if lse is not None:
        lse.copy_(logs)
    return output
