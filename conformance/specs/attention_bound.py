"""How far a right attention kernel can be from the true result."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from kernproof.conformance.specs.product_contract import lost_of_subnormals
from kernproof.conformance.specs.roundings import EXP, F32, TF32, TINY

_TANH = 32 * F32  # absolute, as 2 * sigmoid(2x) - 1 has it
_APPROXIMATE_TANH = 2.0**-11


class Bound(NamedTuple):
    """float64 results [queries, heads, D] and [queries, heads], each with its error before the last rounding."""

    output: torch.Tensor
    output_error: torch.Tensor
    lse: torch.Tensor
    lse_error: torch.Tensor


class Alibi(NamedTuple):
    slopes: torch.Tensor
    behind: torch.Tensor
    """[queries, keys]: each key's distance."""
    length: int


def true_and_error(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    hidden: torch.Tensor,
    conventions: Mapping[str, Any],
    soft_cap: float | None = None,
    alibi: Alibi | None = None,
    sinks: torch.Tensor | None = None,
) -> Bound:
    """Of one sequence. `hidden` is [queries, keys], or that for each KV head.

    Sums are in float32, in any order and with any online rescaling. The other rounding points are conventions.
    The result is NaN where a query sees a NaN.
    """
    dtype, heads = query.dtype, key.shape[1]
    factor = TF32 if conventions["products"] == "tf32" and dtype == torch.float32 else 0.0

    def precision(point: str) -> tuple[float, float]:
        """The relative error of a rounding point, and the absolute one where it underflows."""
        limits = torch.finfo(dtype if conventions[point] == "query" else torch.float32)
        return limits.eps / 2 + factor, max(limits.tiny * limits.eps / 2, TINY)

    def laid_out(x: torch.Tensor) -> torch.Tensor:
        return x.transpose(0, 1).to(torch.float64, memory_format=torch.contiguous_format, copy=True)

    def converted(by: torch.Tensor, x: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        """by @ the error of keys or values: two products with scales, and what the query's dtype cannot hold."""
        error = (3 * F32 + factor) * (by @ sizes)
        return error + by @ (x.to(dtype).double() - x).abs() if is_narrowed else error

    def by_row(of_heads: torch.Tensor) -> torch.Tensor:
        return of_heads.double().view(heads, -1, 1).repeat_interleave(len(query), 1)

    group = query.shape[1] // heads
    is_narrowed = conventions["dequantized"] == "query" and key.dtype != dtype
    unscaled = query.double().unflatten(1, (heads, -1)).permute(1, 2, 0, 3).flatten(1, 2)
    q = unscaled * scale
    key, value, hidden = laid_out(key).mT, laid_out(value), hidden.tile(group, 1)
    sees_nan = sees_nan_key = None
    if (key.sum() + value.sum()).isnan():
        sees_nan = (~hidden).double() @ (value.isnan() | key.isnan().any(1)[:, :, None]).double() > 0
        sees_nan_key = (~hidden).double() @ key.isnan().any(1)[:, :, None].double() > 0
        key, value = key.nan_to_num(0.0), value.nan_to_num(0.0)
    key_sizes, value_sizes = key.abs(), value.abs()

    # A score's error: its dot product, the scale and log2(e), and subtracting the maximum, at once or in steps.
    relative, absolute = precision("scaled_query")
    q_error = q.abs() * (relative + (q.count_nonzero(2)[..., None] + 4) * F32) + absolute
    slip = q_error @ key_sizes + converted(q.abs() + q_error, key, key_sizes)
    slip += 2.0**-149 * unscaled.abs().sum(-1, keepdim=True)  # a key may underflow where it meets the scale first
    if (lost := lost_of_subnormals(key, conventions)) is not None:
        slip += (q.abs() + q_error) @ lost
    scores = q @ key
    if soft_cap is not None:
        steepest = ((scores.abs() - slip).clamp_(min=0) / soft_cap).cosh_() ** -2
        slip = steepest * (slip + 4 * F32 * scores.abs()) + _TANH * soft_cap
        scores = soft_cap * (scores / soft_cap).tanh_()
        slip += _APPROXIMATE_TANH * scores.abs() if conventions["tanh"] == "approximate" else 0.0
    if alibi is not None:  # a kernel may shift all of a row's scores alike, and round them there
        shift = alibi.length if conventions["alibi_origin"] == "start" else len(query)
        slopes, behind = by_row(alibi.slopes), alibi.behind.tile(group, 1)
        slip += 6 * F32 * (slopes.abs() * (behind.abs() + shift) + scores.abs())
        scores = scores - slopes * behind
    scores.masked_fill_(hidden, -math.inf)
    if sinks is not None:  # one more key, whose value is zero
        sink = by_row(sinks)
        scores, slip = torch.cat([scores, sink], 2), torch.cat([slip, 4 * F32 * sink.abs().nan_to_num(posinf=0.0)], 2)
        hidden, value, value_sizes = pad(hidden, (0, 1)), pad(value, (0, 0, 0, 1)), pad(value_sizes, (0, 0, 0, 1))

    weights, top = scores.softmax(-1), scores.amax(-1, keepdim=True)
    true = weights @ value
    terms = (scores > top + math.log(TINY) - 20).sum(-1, keepdim=True)
    if alibi is None and sinks is None and not q.any():
        # Weights of 1 or 1 / terms and whole values then sum exactly in any order, also where tensor cores truncate.
        # Only a kernel's rescalings round, and it has none for fewer than 16 tokens.
        is_whole = (value == value.round()).flatten(1).all(1) & (value_sizes.sum(1).amax(1) < 2**24)
        terms = terms.where((terms & (terms - 1) != 0) | ~is_whole[:, None, None], terms.minimum(terms // 16 + 16))

    slip += 4 * F32 * (top - scores).nan_to_num_(posinf=0.0) + 2 * F32 * top.abs()
    # Each later maximum rescales a term once more, and is a term itself.
    slip = (slip + terms * (EXP + F32)).clamp_(max=300)
    moved, least_total = weights * slip.expm1(), (weights * (-slip).exp()).sum(-1, keepdim=True)
    error = (moved @ value_sizes + moved.sum(-1, keepdim=True) * true.abs()) / least_total

    # Then the weights are rounded, summed with and without the values, and divided.
    relative, absolute = precision("weights")
    rounding = 2 * relative + (2 * terms + 6) * F32
    error += (
        rounding * ((weights + moved) @ value_sizes) + converted(weights + moved, value, value_sizes)
    ) / least_total
    error += absolute * ((~hidden).double() @ value_sizes + (~hidden).sum(-1, keepdim=True) * true.abs()) + TINY

    # The log of the total, which may be that of the rounded weights, and then the maximum in its own units.
    lse = top - weights.amax(-1, keepdim=True).log()
    lse_error = moved.sum(-1, keepdim=True).log1p().maximum(-least_total.log())
    lse_error += relative + absolute * terms + (terms + 8) * F32 + EXP * (lse - top) + 4 * F32 * (top.abs() + lse.abs())

    if sees_nan is not None and sees_nan_key is not None:
        true.masked_fill_(sees_nan, math.nan)
        lse.masked_fill_(sees_nan_key, math.nan)
    true, error, lse, lse_error = (
        each.unflatten(1, (-1, len(query))).permute(2, 0, 1, 3).flatten(1, 2) for each in (true, error, lse, lse_error)
    )
    return Bound(true, error, lse[..., 0], lse_error[..., 0])
