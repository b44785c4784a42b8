"""The op of the MoE layers."""

from collections.abc import Callable
from typing import Any

import torch

from kernproof._schema import (
    FLOATS,
    INDICES,
    ArgumentError,
    Between,
    Call,
    Convention,
    Flag,
    Integer,
    OneOf,
    Result,
    Tensor,
    op,
    register,
)
from kernproof.reference.formats import E4M3FN, FORMATS
from kernproof.reference.formulas.decoder import activations
from kernproof.reference.formulas.decoder.activations import gated
from kernproof.reference.formulas.quant.dequantize import exact_values
from kernproof.reference.formulas.quant.groups import Groups
from kernproof.reference.formulas.quant.schemes import SCHEMES
from kernproof.reference.formulas.quant.symmetric import AMAX_FLOOR, SCALE_FLOOR, quantize

CODES = (torch.int8, torch.float8_e4m3fn, torch.uint8)
ACTIVATIONS = {name: activations.ACTIVATIONS[name] for name in ("silu", "gelu", "gelu_tanh")}
_FP4_BLOCKS = {SCHEMES[name].scales_dtype: SCHEMES[name].block for name in ("mxfp4", "nvfp4")}


def mix_experts(
    x: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    run: Callable[[int, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """The weighted sum of `run(expert, its rows of x)` over the experts that have tokens, in at least float32."""
    total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        tokens, choice = torch.where(topk_ids == expert)
        total.index_add_(0, tokens, run(expert, x[tokens]) * topk_weights[tokens, choice, None].to(total.dtype))
    return total.to(x.dtype)


def _columns(size: str) -> Callable[[Call], str]:
    return lambda call: f"{size}/2" if call.w13.dtype == torch.uint8 else size


def _w13_shape(call: Call) -> str:
    return f"E rows {_columns('H')(call)}"


def _w2_shape(call: Call) -> str:
    if call.rows % 2:
        raise ArgumentError(f"w13 must have as many up rows as gate rows, but has {call.rows} in all")
    call.I = call.rows // 2
    return f"E H {_columns('I')(call)}"


def _scale(weight: str, rows: str) -> Tensor:
    def shape(call: Call) -> str:
        setattr(call, f"{weight}_row_groups", (getattr(call, rows) + call.group_rows - 1) // call.group_rows)
        return f"E {weight}_row_groups {weight}_groups"

    def dtypes(call: Call) -> tuple[torch.dtype, ...]:
        if weight == "w2" and call.w13_scale is not None:
            return (call.w13_scale.dtype,)
        return (torch.float32, *(_FP4_BLOCKS if call.w13.dtype == torch.uint8 else ()))

    return Tensor(shape, dtypes)


def _check_fp4(call: Call, name: str, width: int) -> None:
    scale, global_scale = getattr(call, f"{name}_scale"), getattr(call, f"{name}_global_scale")
    is_nvfp4 = scale is not None and scale.dtype == E4M3FN.dtype
    if is_nvfp4 != (global_scale is not None):
        raise ArgumentError(f"NVFP4 experts, and no others, need {name}_global_scale")
    block = None if scale is None else _FP4_BLOCKS.get(scale.dtype)
    if block and (scale.shape[2] * block != width or call.group_rows != 1):
        raise ArgumentError(f"{name}_scale must have a scale for each {block} of a row's {width}, and no group_rows")


def _x_scale_shape(call: Call) -> str:
    return "T w13_groups" if call.group_inputs and call.w13_scale is not None else "T 1"


def _out_dtype(call: Call) -> torch.dtype:
    if call.x.dtype in FLOATS:
        if call.x_scale is not None or call.out_dtype is not None:
            raise ArgumentError(f"x_scale and out_dtype are for an x of codes, and x is {call.x.dtype}")
        return call.x.dtype
    if call.x_scale is None or call.input_format is None or FORMATS[call.input_format].dtype != call.x.dtype:
        raise ArgumentError(f"an x of {call.x.dtype} codes needs x_scale, and the input_format of those codes")
    return call.out_dtype or torch.bfloat16


def _result(call: Call) -> list[Result]:
    is_quantized = call.w13.dtype in CODES
    for name, width in (("w13_scale", call.H), ("w2_scale", call.I)):
        if is_quantized != ((scale := getattr(call, name)) is not None):
            raise ArgumentError(f"quantized experts need {name}" if is_quantized else f"plain experts take no {name}")
        if is_quantized and (width % scale.shape[2] if scale.shape[2] else width):
            raise ArgumentError(f"{name} has {scale.shape[2]} groups per row, which do not divide the width {width}")
        _check_fp4(call, name.removesuffix("_scale"), width)
    if call.group_rows != 1 and not is_quantized:
        raise ArgumentError("plain experts take no group_rows")
    if call.input_format is not None and not is_quantized:
        raise ArgumentError("plain experts take no input_format")
    if call.group_inputs and call.input_format is None:
        raise ArgumentError("group_inputs needs an input_format")
    return [Result((call.T, call.H), _out_dtype(call))]


def expert_weight(
    weights: torch.Tensor,
    scales: torch.Tensor | None,
    expert: int,
    group_rows: int,
    global_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """In float64."""
    if scales is None:
        return weights[expert].double()
    global_scale = None if global_scales is None else global_scales[expert]
    return exact_values(weights[expert], scales[expert], None, global_scale, group_rows, "linear")


def input_values(x: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """In float64. Codes have `scales` for equal groups along each row."""
    if scales is None or x.numel() == 0:
        return x.double()
    return x.double() * scales.repeat_interleave(x.shape[1] // scales.shape[1], dim=1)


def input_groups(rows: torch.Tensor, weight_scales: torch.Tensor, group_inputs: bool) -> Groups:
    return Groups.of(rows.shape, rows.shape[1] // weight_scales.shape[2] if group_inputs and rows.numel() else None)


@register
@op(
    {
        "x": Tensor("T H", (*FLOATS, torch.int8, torch.float8_e4m3fn)),
        "w13": Tensor(_w13_shape, lambda call: CODES if call.x.dtype in CODES else (call.x.dtype, *CODES)),
        "w2": Tensor(_w2_shape, lambda call: (call.w13.dtype,)),
        "topk_weights": Tensor("T K", FLOATS),
        "topk_ids": Tensor("T K", INDICES, values=Between(-1, lambda call: call.E - 1)),
        "activation": OneOf(*ACTIVATIONS),
        "w13_scale": _scale("w13", "rows"),
        "w2_scale": _scale("w2", "H"),
        "group_rows": Integer(min=1, max=2**31),
        "w13_global_scale": Tensor("E", (torch.float32,)),
        "w2_global_scale": Tensor("E", (torch.float32,)),
        "input_format": OneOf("int8", "e4m3fn"),
        "group_inputs": Flag(),
        "x_scale": Tensor(_x_scale_shape, (torch.float32,)),
        "out_dtype": OneOf(*FLOATS),
    },
    results=("y",),
    infer=_result,
    weights=("w13", "w2", "w13_scale", "w2_scale", "w13_global_scale", "w2_global_scale"),
    conventions=(
        Convention("intermediates", ("input", "f32"), "the precision of what passes between the steps of an expert"),
        Convention("expert_sum", ("f32", "input"), "what a token's experts are summed in"),
        Convention("dequantized", ("f32", "input"), "the precision of a dequantized weight: float32, or that of x"),
        Convention("products", ("f32", "tf32"), "the precision in which float32 operands are multiplied"),
        Convention("subnormals", ("keep", "flush"), "whether a factor below 2^-126 may count as zero"),
        SCALE_FLOOR,
        AMAX_FLOOR,
    ),
    # An expert with few tokens and one with many sum in different orders.
    properties=("deterministic", "thread_invariant", "shows_nonfinite"),
)
def fused_moe(
    x: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    activation: str = "silu",
    w13_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    group_rows: int = 1,
    w13_global_scale: torch.Tensor | None = None,
    w2_global_scale: torch.Tensor | None = None,
    input_format: str | None = None,
    group_inputs: bool = False,
    x_scale: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """y[t] = the sum over k of topk_weights[t, k] * w2[e] @ (activation(w1[e] @ x[t]) * (w3[e] @ x[t])), in x's dtype.

    e is topk_ids[t, k], and -1 adds nothing. x is [T, H], w13 is [E, 2 * I, H] with w1's rows first, and w2 is
    [E, H, I]. Experts have the dtype of x, or are codes: int8, e4m3fn, or uint8 with two int4 in a byte, low nibble
    first and zero at 8. Codes have float32 scales [E, groups of `group_rows` rows, groups along a row]. Under e8m0
    scales uint8 codes are MXFP4, and under e4m3fn scales NVFP4, with a float32 global scale for each expert.

    With an `input_format`, x and the hidden values are quantized before their products with the codes, as in W8A8.
    They get a dynamic scale for each row or, with `group_inputs`, for each of the weights' groups along it.
    x may also be such codes already, with their `x_scale`. y is then in `out_dtype`, or bfloat16.
    """

    def quantized(rows: torch.Tensor, weight_scales: Any) -> torch.Tensor:
        if input_format is None:
            return rows
        return input_values(
            *quantize(rows, FORMATS[input_format], input_groups(rows, weight_scales, group_inputs), None)
        )

    def run(expert: int, rows: torch.Tensor) -> torch.Tensor:
        rows = quantized(rows, w13_scale) if x_scale is None else rows
        hidden = gated(rows @ expert_weight(w13, w13_scale, expert, group_rows, w13_global_scale).T, activation)
        return quantized(hidden, w2_scale) @ expert_weight(w2, w2_scale, expert, group_rows, w2_global_scale).T

    y = mix_experts(input_values(x, x_scale), topk_weights, topk_ids, run)
    return y.to(x.dtype if x_scale is None else out_dtype or torch.bfloat16)
