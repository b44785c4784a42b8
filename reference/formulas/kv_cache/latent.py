"""Multi-head latent attention, in its absorbed form: all heads share one cached vector for each token."""

import math

import torch

from kernproof._schema import FLOATS, INDICES, ArgumentError, Call, Integer, OneOf, Real, Result, Tensor, op, register
from kernproof._schema.values import positive_scale
from kernproof.reference.formats import E4M3FN, decode
from kernproof.reference.formulas.kv_cache.attention import ROUNDING_POINTS, attend, check_sequences, spans
from kernproof.reference.formulas.kv_cache.pages import Pages
from kernproof.reference.formulas.kv_cache.schema import TABLE_ARGUMENTS
from kernproof.reference.formulas.kv_cache.storage import STORAGES
from kernproof.reference.formulas.ragged import check_bounds

MIXED = "fp8_ds_mla"
"""A token is C e4m3 codes, a float32 scale for each MIXED_GROUP of them, and then R bfloat16 numbers."""
MIXED_GROUP = 128


def mixed_bytes(width: int, value_size: int) -> int:
    return value_size + 4 * (value_size // MIXED_GROUP) + 2 * (width - value_size)


def read_latents(
    cache: torch.Tensor,
    block: torch.Tensor,
    place: torch.Tensor,
    value_size: int,
    kv_cache_dtype: str,
    k_scale: torch.Tensor | None,
) -> torch.Tensor:
    """[tokens, 1, C + R]: floats as they are, and codes times their scales in float64."""
    if kv_cache_dtype != MIXED:
        return Pages.of(cache[:, :, None], kv_cache_dtype, scale=k_scale).read(block, place)
    stored, scales_end = cache[block, place], mixed_bytes(value_size, value_size)
    scales = _bytes_as(stored[:, value_size:scales_end], torch.float32).repeat_interleave(MIXED_GROUP, 1)
    latent = decode(stored[:, :value_size], E4M3FN).double() * scales
    return torch.cat([latent, _bytes_as(stored[:, scales_end:], torch.bfloat16).double()], 1)[:, None]


def _bytes_as(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    numbers = rows.new_empty(len(rows) * rows.shape[1] // dtype.itemsize, dtype=dtype)
    numbers.view(torch.uint8).copy_(rows.flatten())
    return numbers.view(len(rows), rows.shape[1] // dtype.itemsize)


def own_positions(seq_lens: torch.Tensor, query_start_loc: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query's sequence, and its position there."""
    starts = torch.arange(len(seq_lens) + 1, device=seq_lens.device) if query_start_loc is None else query_start_loc
    sequence = torch.repeat_interleave(starts.diff().long())
    return sequence, (seq_lens - starts[1:])[sequence] + torch.arange(len(sequence), device=seq_lens.device)


def _cache_dtypes(call: Call) -> tuple[torch.dtype, ...]:
    return (
        (torch.uint8,) if call.kv_cache_dtype == MIXED else STORAGES[call.kv_cache_dtype].dtypes or (call.query.dtype,)
    )


def _results(call: Call) -> tuple[Result]:
    check_bounds(call)
    if call.value_size > call.D:
        raise ArgumentError(f"value_size={call.value_size} is more than the query's last size, {call.D}")
    if call.k_scale is not None and call.kv_cache_dtype in ("auto", MIXED):
        raise ArgumentError(f"kv_cache_dtype={call.kv_cache_dtype!r} takes no k_scale")
    if call.kv_cache_dtype == MIXED and (
        call.value_size % MIXED_GROUP or call.bytes != mixed_bytes(call.D, call.value_size)
    ):
        raise ArgumentError(
            f"{MIXED} needs value_size={call.value_size} to be a multiple of {MIXED_GROUP}, and a cache with "
            f"{mixed_bytes(call.D, call.value_size)} bytes a token, got {call.bytes}"
        )
    return (Result((call.T, call.heads, call.value_size), call.query.dtype),)


def _check_values(call: Call) -> None:
    check_sequences(call)
    if call.token_indices is not None:
        last = own_positions(call.seq_lens, call.query_start_loc)[1].clamp(min=-1)
        listed = call.token_indices[: len(last)]
        for row, column in ((listed < -1) | (listed > last[:, None])).nonzero()[:1].tolist():
            raise ArgumentError(
                f"token_indices[{row}, {column}] is {int(listed[row, column])}, but must be from -1 to "
                f"{int(last[row])}, the position of its query"
            )


@register
@op(
    {
        "query": Tensor("T heads D", FLOATS),
        "cache": Tensor(lambda call: f"blocks size {'bytes' if call.kv_cache_dtype == MIXED else 'D'}", _cache_dtypes),
        **TABLE_ARGUMENTS,
        "scale": Real(),
        "value_size": Integer(min=1, max=2**31 - 1),
        "query_start_loc": Tensor("bounds", INDICES),
        "token_indices": Tensor("T topk", INDICES),
        "kv_cache_dtype": OneOf("auto", "fp8", "fp8_e4m3", "fp8_e5m2", MIXED),
        "k_scale": Tensor("| 1", (torch.float32,), values=positive_scale, number=True),
        "lse": Tensor("T heads", (torch.float32,), mutated=True),
    },
    results=("output",),
    infer=_results,
    check_values=_check_values,
    conventions=ROUNDING_POINTS,
)
def mla_attention(
    query: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float,
    *,
    value_size: int = 512,
    query_start_loc: torch.Tensor | None = None,
    token_indices: torch.Tensor | None = None,
    kv_cache_dtype: str = "auto",
    k_scale: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
) -> torch.Tensor:
    """softmax(scale * query[T, heads, C + R] . cache) . cache[..., :C], where C is `value_size`.

    A token's C + R cached numbers are every head's key, and the first C of them its value. Sequences, causal masking,
    padding and `lse` are as for `paged_attention`. With `token_indices[T, topk]` a query sees only the positions of its
    sequence that its row lists, in any order, none after its own. -1 pads a row, anywhere, and a row of only -1 gives
    zeros. An fp8 cache holds codes, which `k_scale` multiplies. In "fp8_ds_mla" a token is C e4m3 codes, a float32
    scale for each 128 of them, and R bfloat16 numbers.
    """
    output, size = query.new_zeros(*query.shape[:2], value_size), cache.shape[1]
    logs = torch.full(query.shape[:2], -math.inf, device=query.device)

    def over(rows: slice, sequence: int, tokens: torch.Tensor, hidden: torch.Tensor | None) -> None:
        block = block_table[sequence, tokens // size]
        latents = read_latents(cache, block, tokens % size, value_size, kv_cache_dtype, k_scale)
        output[rows], logs[rows] = attend(query[rows], latents, latents[..., :value_size], scale, hidden)

    for span in spans(seq_lens, query_start_loc, True, None) if query.numel() else ():
        if token_indices is None:
            over(span.queries, span.sequence, torch.arange(span.end, device=query.device), span.hidden)
            continue
        for row in range(span.queries.start, span.queries.stop):
            if len(tokens := token_indices[row][token_indices[row] >= 0].long()):
                over(slice(row, row + 1), span.sequence, tokens, None)
    if lse is not None:
        lse.copy_(logs)
    return output
