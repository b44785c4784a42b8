"""How far a right attention kernel can be from the true result."""

import math
from collections.abc import Mapping
from typing import Any

import torch

_U = 2.0**-24
_TF32 = 2.0**-10  # tensor cores truncate
_EXP = 8 * _U  # 4 ulp, which covers libm, vector libraries and a GPU's ex2
_SMALLEST = 2.0**-126


def true_and_error(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    hidden: torch.Tensor,
    conventions: Mapping[str, Any],
) -> tuple[torch.Tensor, torch.Tensor]:
    """One sequence's float64 result [queries, heads, D], and its error before the last rounding.

    Sums are in float32, in any order and with any online rescaling. The other rounding points are conventions.
    The result is NaN where a query sees a NaN.
    """
    dtype, (_, heads, width) = query.dtype, key.shape
    factor = _TF32 if conventions["products"] == "tf32" and dtype == torch.float32 else 0.0

    def precision(point: str) -> tuple[float, float]:
        """The relative error of a rounding point, and the absolute one where it underflows."""
        limits = torch.finfo(dtype if conventions[point] == "query" else torch.float32)
        return limits.eps / 2 + factor, max(limits.tiny * limits.eps / 2, _SMALLEST)

    def conversion_error(x: torch.Tensor) -> torch.Tensor:
        """Of a key or a value: two products with scales, and what its dtype cannot hold of it."""
        error = x.abs() * (3 * _U + factor)
        return error + (x.to(dtype).double() - x).abs() if conventions["dequantized"] == "query" else error

    q = query.double().unflatten(1, (heads, -1)).permute(1, 2, 0, 3).flatten(1, 2) * scale
    key, value = key.permute(1, 2, 0), value.transpose(0, 1)
    hidden = hidden.repeat(query.shape[1] // heads, 1)
    is_nan = value.isnan() | key.isnan().any(1)[:, :, None]
    sees_nan = (~hidden).double() @ is_nan.double() > 0 if is_nan.any() else None
    if sees_nan is not None:
        key, value = key.nan_to_num(0.0), value.nan_to_num(0.0)

    scores = (q @ key).masked_fill_(hidden, -math.inf)
    weights, top = scores.softmax(-1), scores.amax(-1, keepdim=True)
    true = weights @ value
    terms = (scores > top + math.log(_SMALLEST) - 20).sum(-1, keepdim=True)

    # A score's error: its dot product, the scale and log2(e), and subtracting the maximum, at once or in steps.
    relative, absolute = precision("scaled_query")
    q_error = q.abs() * (relative + (width + 4) * _U) + absolute
    slip = q_error @ key.abs() + (q.abs() + q_error) @ conversion_error(key)
    slip += 4 * _U * (top - scores).masked_fill_(hidden, 0.0) + 2 * _U * top.abs()
    # Each later maximum rescales a term once more, and is a term itself.
    slip = (slip + terms * (_EXP + _U)).clamp_(max=300)
    moved, least_total = weights * slip.expm1(), (weights * (-slip).exp()).sum(-1, keepdim=True)
    error = (moved @ value.abs() + moved.sum(-1, keepdim=True) * true.abs()) / least_total

    # Then the weights are rounded, summed with and without the values, and divided.
    relative, absolute = precision("weights")
    rounding = 2 * relative + (2 * terms + 6) * _U
    error += (rounding * ((weights + moved) @ value.abs()) + (weights + moved) @ conversion_error(value)) / least_total
    error += absolute * ((~hidden).double() @ value.abs() + (~hidden).sum(-1, keepdim=True) * true.abs()) + _SMALLEST

    if sees_nan is not None:
        true.masked_fill_(sees_nan, math.nan)
    true, error = (each.unflatten(1, (-1, len(query))).permute(2, 0, 1, 3).flatten(1, 2) for each in (true, error))
    return true, error
