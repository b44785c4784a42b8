"""mm_w4a8 in plain torch, with one fault switched on at a time."""

import torch
from torch import Tensor

from kernproof.conformance.mutants import slips
from kernproof.conformance.mutants.scaled_mm import FINISH_FAULTS, finish
from kernproof.conformance.mutants.switches import register, register_conventions


def _group_sums(a: Tensor, codes: Tensor, zeros: Tensor, fault: str) -> Tensor:
    """[G, M, N] in float32, from a[G, M, size], codes[G, size, N] and zeros[G, 1, N]."""
    if fault == "factors_the_zero_point":
        return (a @ codes).float() - a.sum(dim=2, keepdim=True).float() * zeros.float()
    if fault == "sums_in_float32":
        parts = zip(a.split(4096, dim=2), (codes - zeros).split(4096, dim=1), strict=True)
        return sum((left @ right_).float() for left, right_ in parts)  # type: ignore[return-value]
    raw, total = a @ codes, a.sum(dim=2, keepdim=True)
    if fault == "activation_sums_in_16_bits":
        total = total.long().short()
    if fault == "negates_minus_128":  # |weight| * (a with the weight's sign)
        raw -= 2 * (a * (a == -128)) @ (codes - zeros).clamp(max=0)
    if fault == "nine_pairs_in_16_bits":  # AVX2's multiply-add of bytes has room for eight
        first = a[:, :, :18] @ codes[:, :18]
        raw += first.long().short() - first
    return (raw - total * zeros).float()


def _w4a8(
    fault: str,
    a: Tensor,
    scale_a: Tensor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    (M, K), (N, groups) = a.shape, scales.shape
    a = (slips.as_if_contiguous(a) if fault == "ignores_the_row_stride_of_a" else a).double()
    if fault == "skips_the_tail":
        a[:, K // 32 * 32 or K :] = 0
    nibbles = [weight % 16, weight // 16]
    codes = torch.stack(nibbles[::-1] if fault == "high_nibble_first" else nibbles, dim=2).double()
    is_symmetric = zero_points is None or fault == "ignores_the_zero_points"
    zeros = torch.full((N, groups), 8) if zero_points is None or is_symmetric else zero_points
    if fault == "scales_of_a_are_column_major" and scale_a.ndim == 2:
        scale_a = scale_a.reshape(scale_a.shape[::-1]).T
    scale_a = torch.atleast_2d(scale_a)[:, : 1 if fault == "first_groups_scale_of_a_for_all" else None]
    scale_a = scale_a.half().float() if fault == "scales_of_a_in_float16" else scale_a
    scales = scales.abs() if fault == "scales_are_positive" else scales
    left, right_ = a.reshape(M, groups, K // groups).transpose(0, 1), codes.reshape(N, groups, -1).permute(1, 2, 0)
    sums = _group_sums(left, right_, zeros.T[:, None].double(), fault)
    if fault == "group_sums_in_bfloat16":
        sums = sums.bfloat16().float()
    terms = sums * (scale_a.T[:, :, None] * scales.T[:, None].float())
    if fault == "dequantizes_first":
        weights = (right_ - zeros.T[:, None]).float() * scales.T[:, None].float()
        terms = (left.float() * scale_a.T[:, :, None]) @ weights
    return finish((terms.flip(0) if fault == "adds_the_groups_backwards" else terms).sum(dim=0), bias, out_dtype, fault)


register(
    "mm_w4a8",
    _w4a8,
    ways="adds_the_groups_backwards",
    faults=" ".join(FINISH_FAULTS)
    + """ ignores_the_row_stride_of_a skips_the_tail high_nibble_first ignores_the_zero_points
    scales_of_a_are_column_major first_groups_scale_of_a_for_all scales_of_a_in_float16 scales_are_positive
    activation_sums_in_16_bits negates_minus_128 nine_pairs_in_16_bits group_sums_in_bfloat16""",
)
register_conventions(
    "mm_w4a8",
    _w4a8,
    dequantizes_first={"accumulator": "f32"},
    sums_in_float32={"accumulator": "f32"},
    factors_the_zero_point={"zero_point": "factored"},
)
