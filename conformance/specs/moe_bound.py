"""The error bound of fused_moe, carried step by step through each expert.

With `intermediates=input`, a kernel may round these to the dtype of y: gate and up, a sigmoid, the activation, its
product with up, the routing weight, the down product, and the product with the routing weight. Sums are in float32.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernproof._harness import Case, unit_roundoff
from kernproof.conformance.specs.activations import SQUASHING
from kernproof.conformance.specs.near import Near
from kernproof.conformance.specs.product_contract import lost_of_subnormals
from kernproof.conformance.specs.quant_contract import MIDPOINT_SLACK, true_scales
from kernproof.conformance.specs.roundings import F32, TF32, TINY, compound
from kernproof.reference.formats import FORMATS, IntFormat, round_to
from kernproof.reference.formulas.moe import ACTIVATIONS, expert_weight, input_groups, input_values

_STEEPEST, _MOST_CURVED = 1.13, 0.8
"""No activation has a first or a second derivative larger than these."""
_EXACT_BELOW = 2.0**22  # "cancelling" terms are multiples of 1/4


def true_and_error(case: Case) -> tuple[Tensor, Tensor]:
    """In float64. The error covers everything before the last rounding."""
    given, conventions, dtype = case.given, case.conventions, case.recipe.torch_dtype()
    between = dtype if conventions["intermediates"] == "input" else torch.float32
    roundings = F32 + (2 * TF32 if conventions["products"] == "tf32" and dtype == torch.float32 else 0)
    if given.w13_scale is not None:
        scaled = 2 + (given.w13_global_scale is not None) + 2 * (given.input_format is not None)
        roundings += scaled * (unit_roundoff(dtype) if conventions["dequantized"] == "input" else F32)

    x = input_values(given.x, given.x_scale)
    may_be_exact = case.recipe["values"] == "cancelling" and given.input_format is None
    true, error, magnitude = torch.zeros(3, *x.shape, dtype=torch.float64)
    for expert in given.topk_ids[given.topk_ids >= 0].unique().tolist():
        tokens, choice = torch.where(given.topk_ids == expert)
        w13 = expert_weight(given.w13, given.w13_scale, expert, given.group_rows, given.w13_global_scale)
        rows = Near(x[tokens], x.new_zeros(()))
        rows = _quantized(case, rows, given.w13_scale, x.new_ones(())) if given.x_scale is None else rows
        gate_up = _product(rows, w13, roundings, conventions, may_be_exact)
        hidden = _gated(gate_up.rounded(between), given.activation, between)
        w2 = expert_weight(given.w2, given.w2_scale, expert, given.group_rows, given.w2_global_scale)
        weight = given.topk_weights[tokens, choice, None].double()
        # The routing weight may be applied to the hidden values, which then underflow sooner.
        hidden = Near(hidden.value * weight, hidden.error * weight.abs()).rounded(between)
        part = _product(_quantized(case, hidden, given.w2_scale, weight), w2, roundings, conventions)
        part = Near(part.value, part.error + weight.abs() * torch.finfo(between).tiny * unit_roundoff(between))
        part = part.rounded(between, 3)
        for total, term in ((true, part.value), (error, part.error), (magnitude, part.size)):
            total.index_add_(0, tokens, term)
    summed_in = dtype if conventions["expert_sum"] == "input" else torch.float32
    terms = (given.topk_ids >= 0).sum(dim=1, keepdim=True)
    return true, error + compound(terms * unit_roundoff(summed_in)) * magnitude


def _quantized(case: Case, x: Near, weight_scales: Tensor, routing_weight: Tensor) -> Near:
    """Whatever code * scale a value within its error can get. Floors under a scale apply without the routing weight."""
    if case.given.input_format is None:
        return x
    to, groups = FORMATS[case.given.input_format], input_groups(x.value, weight_scales, case.given.group_inputs)
    unit = routing_weight.where(routing_weight != 0, 1.0)
    x = Near(x.value / unit, x.error / unit.abs())
    amaxes = groups.amax((x.value.abs() - x.error).clamp(min=0)), groups.amax(x.size)
    least, most = (groups.spread(true_scales(each, to.max, case.conventions)[0].clamp(min=TINY)) for each in amaxes)
    least, most = least * (1 - 4 * F32), most * (1 + 4 * F32)
    ends = []
    for side, end in zip((-1, 1), x.ends, strict=True):
        is_outer = end * side > 0  # the end that is further from zero gets the larger code and the larger scale
        quotient = end / least.where(is_outer, most)
        ends.append(round_to(quotient + side * MIDPOINT_SLACK * quotient.abs(), to) * most.where(is_outer, least))
    # Whichever the scale, a value moves by no more than half a step.
    half_step = (
        most / 2
        if isinstance(to, IntFormat)
        else (x.size + most * 2.0**to.min_exponent) * 2.0 ** -(to.mantissa_bits + 1)
    )
    reach = x.error + half_step + MIDPOINT_SLACK * x.size
    low, high = ends[0].maximum(x.value - reach), ends[1].minimum(x.value + reach)
    return Near((low + high) / 2 * unit, (high - low) / 2 * unit.abs())


def _product(
    x: Near, weight: Tensor, roundings: float, conventions: Mapping[str, Any], may_be_exact: bool = False
) -> Near:
    sizes = weight.abs().T
    magnitude = x.size @ sizes
    terms = torch.minimum(x.value.count_nonzero(dim=1)[:, None], weight.count_nonzero(dim=1))
    error = compound(terms * F32 + roundings) * magnitude + terms * 2.0**-126
    of_x, of_weight = (lost_of_subnormals(each, conventions) for each in (x.value, weight))
    if of_x is not None and of_weight is not None:
        error += of_x @ sizes + x.size @ of_weight.T
    if may_be_exact:
        error.masked_fill_(magnitude < _EXACT_BELOW, 0.0)
    return Near(x.value @ weight.T, error + x.error @ sizes if x.error.ndim else error)


def _gated(gate_up: Near, activation: str, between: torch.dtype) -> Near:
    gate, up = (Near(*pair) for pair in zip(*(each.chunk(2, dim=1) for each in gate_up), strict=True))
    function = ACTIVATIONS[activation]
    middle = function(gate.value)
    at_ends = torch.maximum(*((function(gate.value + side * gate.error) - middle).abs() for side in (-1, 1)))
    moved = torch.minimum(at_ends + _MOST_CURVED / 2 * gate.error**2, _STEEPEST * gate.error)
    squashing = SQUASHING + unit_roundoff(between) * torch.finfo(between).tiny
    active = Near(middle, moved + squashing * gate.size).rounded(between, 2)
    return Near(middle * up.value, active.error * up.size + middle.abs() * up.error).rounded(between)
