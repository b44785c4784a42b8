"""fused_moe in plain torch. Each fault replaces one step of a right kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from kernproof._backends import declare
from kernproof.conformance.mutants import right, slips, wrong
from kernproof.reference.formulas.moe import ACTIVATIONS

Pair = tuple[Tensor, Tensor]


def _values(codes: Tensor) -> Tensor:
    if codes.dtype != torch.uint8:
        return codes.float()
    return torch.stack([codes & 15, codes >> 4], dim=2).flatten(1).float() - 8


def _e2m1(codes: Tensor) -> Tensor:
    nibbles = (_values(codes) + 8).long()
    return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles % 8] * (1 - nibbles // 8 * 2)


def _rounded(x: Tensor, format: str, groups: int) -> Tensor:
    largest, grouped = 127 if format == "int8" else 448, x.unflatten(1, (groups, -1))
    scales = (grouped.abs().amax(2, keepdim=True) / largest).clamp(min=2.0**-126)
    steps = (grouped / scales).clamp(-largest, largest)
    return ((steps.round() if format == "int8" else steps.to(torch.float8_e4m3fn).float()) * scales).flatten(1)


def _dequantized(codes: Tensor, scales: Tensor, format: str) -> Tensor:
    return (codes.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


@dataclass(frozen=True)
class Steps:
    inputs: Callable[[Tensor], Tensor] = lambda x: x
    routing: Callable[[Tensor, Tensor, int], Pair] = lambda weights, ids, experts: (weights, ids)
    rows: Callable[[Tensor], Tensor] = lambda pairs: pairs
    expert: Callable[[Tensor, int], Tensor] = lambda weights, index: weights[index]
    scales: Callable[[Tensor, int], Tensor] = lambda scales, index: scales[index]
    values: Callable[[Tensor], Tensor] = _values
    fp4_values: Callable[[Tensor], Tensor] = _e2m1
    global_scale: Callable[[Tensor, int], Tensor] = lambda scales, index: scales[index]
    quantize_x: Callable[[Tensor, str, int], Tensor] = _rounded
    dequantize_x: Callable[[Tensor, Tensor, str], Tensor] = _dequantized
    quantize_hidden: Callable[[Tensor, str, int], Tensor] = _rounded
    first: Callable[[Tensor, Tensor], Tensor] = _product
    halves: Callable[[Tensor], Any] = lambda gate_up: gate_up.chunk(2, dim=1)
    activation: Callable[[str], Any] = ACTIVATIONS.__getitem__
    second: Callable[[Tensor, Tensor], Tensor] = _product
    add: Callable[[Tensor, Tensor, Tensor], Any] = lambda total, tokens, part: total.index_add_(0, tokens, part)

    def weight(
        self, weights: Tensor, scales: Tensor | None, index: int, group_rows: int, global_scales: Tensor | None
    ) -> Tensor:
        is_fp4 = scales is not None and scales.dtype != torch.float32
        values = (self.fp4_values if is_fp4 else self.values)(self.expert(weights, index))
        if scales is None:
            return values
        steps = self.scales(scales, index).float()[torch.arange(len(values)) // group_rows]
        steps = steps if global_scales is None else steps * self.global_scale(global_scales, index)
        return values * steps.repeat_interleave(values.shape[1] // steps.shape[1], dim=1)


def _kernel(steps: Steps) -> Callable[..., Tensor]:
    def run(
        x: Tensor,
        w13: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: str = "silu",
        w13_scale: Tensor | None = None,
        w2_scale: Tensor | None = None,
        group_rows: int = 1,
        w13_global_scale: Tensor | None = None,
        w2_global_scale: Tensor | None = None,
        input_format: str | None = None,
        group_inputs: bool = False,
        x_scale: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        def quantized(step: Callable[[Tensor, str, int], Tensor], rows: Tensor, scales: Any) -> Tensor:
            return step(rows, input_format, scales.shape[2] if group_inputs else 1) if input_format else rows

        weights, ids = steps.routing(topk_weights.float(), topk_ids.long(), len(w13))
        inputs = steps.inputs(x).float() if x_scale is None else steps.dequantize_x(x, x_scale, str(input_format))
        total = torch.zeros(x.shape)
        for expert in ids[ids >= 0].unique().tolist():
            tokens, choice = steps.rows((ids == expert).nonzero()).T
            rows = quantized(steps.quantize_x, inputs[tokens], w13_scale) if x_scale is None else inputs[tokens]
            gate, up = steps.halves(
                steps.first(rows, steps.weight(w13, w13_scale, expert, group_rows, w13_global_scale))
            )
            hidden = quantized(steps.quantize_hidden, steps.activation(activation)(gate) * up, w2_scale)
            part = steps.second(hidden, steps.weight(w2, w2_scale, expert, group_rows, w2_global_scale))
            steps.add(total, tokens, part * weights[tokens, choice, None])
        return total.to(x.dtype if x_scale is None else out_dtype or torch.bfloat16)

    return run


def _up_to(depth: Callable[[int], int]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, weight: x[:, : depth(x.shape[1])] @ weight[:, : depth(x.shape[1])].T


def _summed_in_bfloat16(x: Tensor, weight: Tensor) -> Tensor:
    total = torch.zeros(len(x), len(weight))
    for left, right_part in zip(x.split(64, dim=1), weight.split(64, dim=1), strict=True):
        total = (total + left @ right_part.T).bfloat16().float()
    return total


def _flushing_product(x: Tensor, weight: Tensor) -> Tensor:
    return slips.flushed(x) @ slips.flushed(weight).T


def _overflowing_silu(gate: Tensor) -> Tensor:
    return gate * gate.exp() / (1 + gate.exp())


_FAULTS = {
    "minus_one_is_the_last_expert": Steps(routing=lambda weights, ids, experts: (weights, ids % experts)),
    "stops_at_the_first_minus_one": Steps(
        routing=lambda weights, ids, _: (weights, ids.masked_fill((ids < 0).cumsum(1) > 0, -1))
    ),
    "renormalizes_the_weights": Steps(routing=lambda weights, ids, _: (weights / weights.sum(1, keepdim=True), ids)),
    "skips_small_weights": Steps(routing=lambda weights, ids, _: (weights * (weights.abs() > 0.01), ids)),
    "expert_ids_in_a_byte": Steps(routing=lambda weights, ids, _: (weights, ids.where(ids < 0, ids % 256))),
    "at_most_8_experts_a_token": Steps(routing=lambda weights, ids, _: (weights[:, :8], ids[:, :8])),
    "idle_experts_shift_the_rest": Steps(
        routing=lambda weights, ids, _: (
            weights,
            ids.where(ids < 0, torch.searchsorted(ids[ids >= 0].unique(), ids.contiguous())),
        )
    ),
    "an_expert_holds_256_tokens": Steps(rows=lambda pairs: pairs[:256]),
    "repeated_experts_count_once": Steps(
        add=lambda total, tokens, part: total.index_put_((tokens,), total[tokens] + part)
    ),
    "ignores_the_token_stride": Steps(inputs=slips.as_if_contiguous),
    "ignores_the_expert_stride": Steps(expert=lambda weights, index: slips.as_if_contiguous(weights)[index]),
    "offsets_in_32_bits": Steps(expert=slips.row_by_32_bit_offset),
    "first_product_skips_the_tail": Steps(first=_up_to(lambda depth: depth // 8 * 8)),
    "second_product_stops_at_8192": Steps(second=_up_to(lambda depth: 8192)),
    "sums_in_bfloat16": Steps(first=_summed_in_bfloat16),
    "flushes_subnormal_tokens": Steps(inputs=slips.flushed),
    "flushes_subnormal_gates": Steps(first=lambda x, weight: x @ slips.flushed(weight).T),
    "flushes_subnormal_downs": Steps(second=lambda x, weight: x @ slips.flushed(weight).T),
    "widens_float16_without_subnormals": Steps(
        values=lambda codes: _values(slips.flushed(codes) if codes.dtype == torch.float16 else codes)
    ),
    "gate_and_up_swapped": Steps(halves=lambda gate_up: gate_up.chunk(2, dim=1)[::-1]),
    "gelu_is_always_approximate": Steps(
        activation=lambda name: partial(gelu, approximate="tanh") if name == "gelu" else ACTIVATIONS[name]
    ),
    "silu_overflows": Steps(activation=lambda name: _overflowing_silu if name == "silu" else ACTIVATIONS[name]),
    "one_token_s_nan_spreads": Steps(
        add=lambda total, tokens, part: total.index_add_(0, tokens, part + 0 * part.sum(0))
    ),
    "scales_of_expert_zero": Steps(scales=lambda scales, index: scales[0]),
    "scale_of_the_first_group": Steps(scales=lambda scales, index: scales[index, :, :1]),
    "fp4_is_read_as_int4": Steps(fp4_values=_values),
    "fp4_has_no_subnormal": Steps(fp4_values=lambda codes: _e2m1(codes) * (_e2m1(codes).abs() > 0.5)),
    "global_scale_of_expert_zero": Steps(global_scale=lambda scales, index: scales[0]),
    "divides_by_the_global_scale": Steps(global_scale=lambda scales, index: 1 / scales[index]),
    "flushes_subnormal_block_scales": Steps(
        scales=lambda scales, index: slips.flushed(scales[index].float(), scales.dtype)
    ),
    "leaves_x_unquantized": Steps(quantize_x=lambda x, format, groups: x),
    "leaves_hidden_values_unquantized": Steps(quantize_hidden=lambda x, format, groups: x),
    "hidden_values_have_one_scale_a_row": Steps(quantize_hidden=lambda x, format, groups: _rounded(x, format, 1)),
    "an_expert_s_tokens_share_a_scale": Steps(
        quantize_x=lambda x, format, groups: _rounded(x.reshape(1, -1), format, 1).view(x.shape)
    ),
    "codes_of_x_have_their_row_s_first_scale": Steps(
        dequantize_x=lambda codes, scales, _: codes.float() * scales[:, :1]
    ),
    "quantizes_codes_of_x_again": Steps(
        dequantize_x=lambda codes, scales, format: _rounded(
            _dequantized(codes, scales, format), format, scales.shape[1]
        )
    ),
    "ignores_the_strides_of_x_scale": Steps(
        dequantize_x=lambda codes, scales, format: _dequantized(codes, slips.as_if_contiguous(scales), format)
    ),
    "high_nibble_first": Steps(
        values=lambda codes: _values(codes >> 4 | codes << 4 if codes.dtype == torch.uint8 else codes)
    ),
}

for _name, _steps in _FAULTS.items():
    wrong("fused_moe", _name)(_kernel(_steps))
right("fused_moe", "in_float32")(declare(conventions={"intermediates": "f32"})(_kernel(Steps())))
right("fused_moe", "flushes_and_says_so")(
    declare(conventions={"subnormals": "flush"})(_kernel(Steps(first=_flushing_product, second=_flushing_product)))
)


@right("fused_moe")
def rounds_at_every_step(x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    def product(rows: Tensor, weight: Tensor) -> Tensor:
        return linear(rows.float(), weight.float()).to(x.dtype)

    parts = x.new_zeros(*topk_ids.shape, x.shape[1])
    for expert in set(topk_ids.flatten().tolist()) - {-1}:
        tokens, choice = torch.where(topk_ids == expert)
        gate, up = product(x[tokens], w13[expert]).chunk(2, dim=1)
        parts[tokens, choice] = product(gate * gate.sigmoid() * up, w2[expert])
    return (parts * topk_weights.to(x.dtype)[..., None]).sum(dim=1)


@right("fused_moe")
@declare(conventions={"expert_sum": "input"})
def weighs_the_hidden_values(x: Tensor, w13: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    y = x.new_zeros(x.shape)
    for weights, ids in zip(topk_weights.T, topk_ids.T, strict=True):
        for expert in set(ids.tolist()) - {-1}:
            chosen = ids == expert
            gate, up = linear(x[chosen].float(), w13[expert].float()).chunk(2, dim=1)
            hidden = (gate / (1 + (-gate).exp()) * up * weights[chosen, None]).to(x.dtype)
            y[chosen] += linear(hidden.float(), w2[expert].float()).to(x.dtype)
    return y
