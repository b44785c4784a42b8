"""Root-mean-square norms."""

import torch

from kernproof._schema import FLOATS, ArgumentError, Call, Convention, Integer, Real, Result, Tensor, op, register
from kernproof._schema.arguments import Argument
from kernproof.reference.formulas.decoder.quantized import (
    QUANT_ARGUMENTS,
    QUANT_CONVENTIONS,
    codes_and_scales,
    quantized,
)

_CONVENTIONS = (
    Convention("intermediates", ("f32", "input"), "the precision of x / rms, and of a result that is quantized"),
    Convention("offset_weight", ("f32", "weight"), "the precision of weight + weight_offset"),
)
_OF_THE_SUM = (
    Convention("sum", ("stored", "f32"), "whether the norm may take residual + x from before it was rounded"),
    Convention("subnormals", ("keep", "flush"), "whether a residual below 2^-126 may be stored as zero"),
)
_RESIDUAL = Tensor("M K", lambda call: (call.x.dtype,), mutated=True)


def _weight_dtypes(call: Call) -> tuple[torch.dtype, ...]:
    return tuple({call.x.dtype: None, torch.float32: None})


def _weight_shape(call: Call) -> str:
    if call.head_size is not None and call.K % call.head_size:
        raise ArgumentError(f"head_size={call.head_size} does not divide the width K={call.K}")
    return "K" if call.head_size is None else "head_size"


_ARGUMENTS: dict[str, Argument] = {
    "x": Tensor("M K", FLOATS),
    "weight": Tensor("K", _weight_dtypes),
    "eps": Real(min=0.0),
    "weight_offset": Real(),
}


def normalized(x: torch.Tensor, weight: torch.Tensor, eps: float, weight_offset: float) -> torch.Tensor:
    """Along the last axis, in float64."""
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (weight.double() + weight_offset)


@register
@op(
    _ARGUMENTS | {"weight": Tensor(_weight_shape, _weight_dtypes), "head_size": Integer(min=1, max=2**31)},
    results=("y",),
    infer=lambda call: [Result((call.M, call.K), call.x.dtype)],
    weights=("weight",),
    conventions=_CONVENTIONS,
)
def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    head_size: int | None = None,
) -> torch.Tensor:
    """y = x / sqrt(mean(x^2) + eps) * (weight + weight_offset) for each row of x[M, K], in the dtype of x.

    `weight` has the dtype of x, or float32. Gemma's `weight_offset` is 1. With `head_size`, each run of so many
    columns has its own mean, and they share a weight of that size.
    """
    heads = x if head_size is None else x.unflatten(1, (x.shape[1] // head_size, head_size))
    return normalized(heads, weight, eps, weight_offset).flatten(1).to(x.dtype)


@register
@op(
    _ARGUMENTS | {"x": Tensor("M K", FLOATS, mutated=True), "residual": _RESIDUAL},
    weights=("weight",),
    conventions=(*_CONVENTIONS, *_OF_THE_SUM),
)
def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, *, eps: float = 1e-6, weight_offset: float = 0.0
) -> None:
    """In place: residual += x, and then x = rms_norm(residual, weight). Both are [M, K], of one dtype."""
    residual += x
    x.copy_(normalized(residual, weight, eps, weight_offset))


@register
@op(
    _ARGUMENTS | {"residual": _RESIDUAL} | QUANT_ARGUMENTS,
    results=("codes", "scales"),
    infer=lambda call: codes_and_scales(call, call.K),
    weights=("weight",),
    conventions=(*_CONVENTIONS, *_OF_THE_SUM, *QUANT_CONVENTIONS),
)
def rms_norm_quant(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    group_size: int | None = None,
    power_of_two: bool = False,
) -> tuple[torch.Tensor, ...]:
    """`rms_norm`, and then `quant_fp8` or `quant_int8` with a dynamic scale for each row or group.

    Nothing is rounded between the two. With `residual`, x is first added to that in place, and the sum is normalized.
    """
    source = x if residual is None else residual.add_(x)
    return quantized(normalized(source, weight, eps, weight_offset), dtype, group_size, power_of_two)
