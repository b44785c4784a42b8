"""Gated activations."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import gelu, silu

from kernproof._schema import FLOATS, Convention, Flag, OneOf, Real, Result, Tensor, op, register
from kernproof._schema.arguments import Argument
from kernproof.reference.formulas.decoder.quantized import (
    QUANT_ARGUMENTS,
    QUANT_CONVENTIONS,
    codes_and_scales,
    quantized,
)

OAI_ALPHA, OAI_LIMIT = 1.702, 7.0

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "swigluoai": lambda gate: gate * torch.sigmoid(OAI_ALPHA * gate),
}

_ARGUMENTS: dict[str, Argument] = {
    "x": Tensor("M N*2", FLOATS),
    "activation": OneOf(*ACTIVATIONS),
    "limit": Real(min=0.0),
    "interleaved": Flag(),
}
_CONVENTIONS = (
    Convention("intermediates", ("f32", "input"), "the precision of a sigmoid, the activation and what is quantized"),
    Convention("tanh", ("f32", "approximate"), "whether a GPU's tanh instruction, good to 2^-11, may be used"),
)


def limit_of(activation: str, limit: float | None) -> float | None:
    return OAI_LIMIT if limit is None and activation == "swigluoai" else limit


def gate_and_up(
    x: torch.Tensor, activation: str, limit: float | None, interleaved: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else x.tensor_split(2, dim=-1)
    if (limit := limit_of(activation, limit)) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate, up + 1 if activation == "swigluoai" else up


def gated(x: torch.Tensor, activation: str, limit: float | None = None, interleaved: bool = False) -> torch.Tensor:
    gate, up = gate_and_up(x, activation, limit, interleaved)
    return ACTIVATIONS[activation](gate) * up


@register
@op(_ARGUMENTS, results=("y",), infer=lambda call: [Result((call.M, call.N), call.x.dtype)], conventions=_CONVENTIONS)
def act_and_mul(
    x: torch.Tensor, *, activation: str = "silu", limit: float | None = None, interleaved: bool = False
) -> torch.Tensor:
    """y[M, N] = activation(gate) * up, where x[M, 2 * N] holds gate and then up, or the two `interleaved`.

    With a `limit`, gate is first clamped from above and up from both sides. "swigluoai" is that of gpt-oss:
    gate * sigmoid(1.702 * gate) * (up + 1), with a limit of 7 unless another is given.
    """
    return gated(x.double(), activation, limit, interleaved).to(x.dtype)


@register
@op(
    _ARGUMENTS | QUANT_ARGUMENTS,
    results=("codes", "scales"),
    infer=lambda call: codes_and_scales(call, call.N),
    conventions=(*_CONVENTIONS, *QUANT_CONVENTIONS),
)
def act_and_mul_quant(
    x: torch.Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    interleaved: bool = False,
    dtype: torch.dtype = torch.float8_e4m3fn,
    group_size: int | None = None,
    power_of_two: bool = False,
) -> tuple[torch.Tensor, ...]:
    """`act_and_mul`, and then `quant_fp8` or `quant_int8` with a dynamic scale for each row or group.

    Nothing is rounded between the two.
    """
    return quantized(gated(x.double(), activation, limit, interleaved), dtype, group_size, power_of_two)
