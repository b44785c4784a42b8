"""scaled_mm_int8 and scaled_mm_fp8 in plain torch, with one fault switched on at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernproof._backends import declare
from kernproof._integers import ceil_div
from kernproof.conformance.mutants import right, slips, wrong

Matmul = Callable[[Tensor, Tensor], Tensor]


def whole(a: Tensor, b: Tensor) -> Tensor:
    return a @ b.T


def split_in_three(a: Tensor, b: Tensor) -> Tensor:
    parts = [whole(*pair) for pair in zip(a.tensor_split(3, dim=1), b.tensor_split(3, dim=1), strict=True)]
    return parts[2] + parts[1] + parts[0]


def _up_to(depth: Callable[[int], int]) -> Matmul:
    return lambda a, b: whole(a[:, : depth(a.shape[1])], b[:, : depth(a.shape[1])])


def _loses_a_term_of_long_rows(a: Tensor, b: Tensor) -> Tensor:
    return whole(a, b) - whole(a[:, 4096:4097], b[:, 4096:4097])


def _repeats_a_row_of_large_batches(a: Tensor, b: Tensor) -> Tensor:
    return whole(a[torch.arange(len(a)).clamp(max=1023)], b)


def _sums_tiles_in(dtype: torch.dtype) -> Matmul:
    return lambda a, b: sum(
        (whole(*pair).to(dtype).to(a.dtype) for pair in zip(a.split(1024, 1), b.split(1024, 1), strict=True)),
        start=a.new_zeros(()),
    )


SUM_FAULTS: dict[str, Matmul] = {
    "skips_the_tail": _up_to(lambda depth: depth // 64 * 64 or depth),
    "rows_of_at_most_32768": _up_to(lambda depth: 32768),
    "loses_a_term_of_long_rows": _loses_a_term_of_long_rows,
    "repeats_a_row_of_large_batches": _repeats_a_row_of_large_batches,
    "column_index_in_16_bits": lambda a, b: whole(a, b[torch.arange(len(b)) % 65536]),
    "partial_sums_in_bfloat16": _sums_tiles_in(torch.bfloat16),
}
"""Faults of any matrix product."""


def finish(product: Tensor, bias: Tensor | None, dtype: torch.dtype, fault: str) -> Tensor:
    if bias is not None:
        if fault == "rounds_before_the_bias":
            product = product.to(dtype).float()
        product = product + (slips.as_if_contiguous(bias) if fault == "ignores_the_bias_stride" else bias)
    if fault == "truncates" and dtype == torch.bfloat16:
        return (product.float().view(torch.int32) & -65536).view(torch.float32).to(dtype)
    return product.to(dtype)


FINISH_FAULTS = ("rounds_before_the_bias", "ignores_the_bias_stride", "truncates")


def _saturating_pairs(a: Tensor, b: Tensor) -> Tensor:
    """AVX2's multiply-add of unsigned and signed bytes. Only the first pair is acted out, which is harder to find."""
    first_pair = whole(a[:, :2] + 128, b[:, :2])
    return whole(a, b) - first_pair + first_pair.clamp(-32768, 32767)


def _sign_trick(a: Tensor, b: Tensor) -> Tensor:
    """|a| * (b with the sign of a) cannot saturate, but -128 has no negative."""
    return whole(a, b) - 2 * whole(a.clamp(max=0), b * (b == -128))


def _in_float32(a: Tensor, b: Tensor) -> Tensor:
    return whole(a.float(), b.float())


def _int8(matmul: Matmul = whole, fault: str = "") -> Callable[..., Tensor]:
    def candidate(
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        zero_points: Tensor | None = None,
        bias: Tensor | None = None,
        out_dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        if fault == "ignores_the_weights_strides":
            b = slips.as_if_contiguous(b)
        if fault == "zero_point_taken_off_in_8_bits" and zero_points is not None:
            a, zero_points = a - zero_points.to(torch.int8), None
        if fault == "scales_in_float16":
            scale_b = scale_b.half().float()
        sums, scale_b = matmul(a.double(), b.double()).float(), scale_b.reshape(1, -1)
        product = sums * (scale_a * scale_b)
        if zero_points is not None:
            totals = b.sum(dim=1, dtype=torch.int16 if fault == "weight_sums_in_16_bits" else torch.int32)
            if fault == "one_zero_point_for_all":
                zero_points = zero_points[:1]
            product -= (zero_points * scale_a) * (totals * scale_b)
        return finish(product, bias, out_dtype, fault)

    return candidate


@wrong("scaled_mm_int8")
def writes_a_row_of_an_empty_batch(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, zero_points: Tensor, bias: Tensor, out: Tensor
) -> None:
    out.copy_(_int8()(a, b, scale_a, scale_b, zero_points, bias))
    if len(a) == 0 and zero_points is not None:
        slips.past_the_end(out, 32).zero_()


def _fp8_values(codes: Tensor, fault: str) -> Tensor:
    if fault == "reads_every_format_as_e4m3fn":
        codes = codes.view(torch.float8_e4m3fn)
    values = codes.float()
    if fault == "flushes_subnormal_codes":
        return values * (values.abs() >= torch.finfo(codes.dtype).tiny)
    return values.nan_to_num(480.0, torch.inf, -torch.inf) if fault == "nan_is_480" else values


def _fp8(matmul: Matmul = whole, fault: str = "") -> Callable[..., Tensor]:
    @declare(properties=["shows_nonfinite"])
    def candidate(
        a: Tensor,
        b: Tensor,
        scale_a: Tensor,
        scale_b: Tensor,
        group_size: int | None = None,
        group_rows: int = 1,
        bias: Tensor | None = None,
        out_dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        size, blocks = group_size or a.shape[1], ceil_div(len(b), group_rows)
        groups, block = a.shape[1] // size, torch.arange(len(b)) // group_rows
        if fault == "short_last_block_takes_the_scale_before":
            block = block.clamp(max=max(len(b) // group_rows - 1, 0))
        if fault == "scales_of_a_are_column_major" and scale_a.ndim == 2:
            scale_a = scale_a.reshape(scale_a.shape[::-1]).T
        scale_b = scale_b.expand(blocks, groups)[block]
        if fault == "first_groups_scale_for_all":
            scale_b = scale_b[:, :1]
        x = _fp8_values(a, fault).unflatten(1, (groups, size)) * scale_a[..., None]
        weight = _fp8_values(b, fault).unflatten(1, (groups, size)) * scale_b[..., None]
        if fault == "dequantizes_to_bfloat16":
            weight = weight.bfloat16().float()
        if fault == "pads_with_the_next_row":
            x, weight = pad(x.flatten(1), (0, 1)), torch.cat([weight.flatten(1), weight.roll(-1, 0)[:, 0, :1]], dim=1)
        return finish(matmul(x.flatten(1), weight.flatten(1)), bias, out_dtype, fault)

    return candidate


_OWN_FAULTS = {
    "scaled_mm_int8": (
        "ignores_the_weights_strides",
        "zero_point_taken_off_in_8_bits",
        "weight_sums_in_16_bits",
        "one_zero_point_for_all",
        "scales_in_float16",
    ),
    "scaled_mm_fp8": (
        "reads_every_format_as_e4m3fn",
        "flushes_subnormal_codes",
        "nan_is_480",
        "short_last_block_takes_the_scale_before",
        "scales_of_a_are_column_major",
        "first_groups_scale_for_all",
        "dequantizes_to_bfloat16",
        "pads_with_the_next_row",
    ),
}

for _op, _make in (("scaled_mm_int8", _int8), ("scaled_mm_fp8", _fp8)):
    for _name, _matmul in SUM_FAULTS.items():
        wrong(_op, _name)(_make(_matmul))
    for _fault in (*FINISH_FAULTS, *_OWN_FAULTS[_op]):
        wrong(_op, _fault)(_make(fault=_fault))
    right(_op, "splits_the_sum_in_three")(_make(split_in_three))
    right(_op, "declares_a_separate_bias")(declare(conventions={"bias": "separate"})(_make(fault=FINISH_FAULTS[0])))

wrong("scaled_mm_int8", "sums_in_float32")(_int8(_in_float32))
right("scaled_mm_int8", "declares_float32_sums")(declare(conventions={"accumulator": "f32"})(_int8(_in_float32)))
wrong("scaled_mm_int8", "saturates_pairs_at_16_bits")(_int8(_saturating_pairs))
wrong("scaled_mm_int8", "negates_minus_128")(_int8(_sign_trick))
right("scaled_mm_fp8", "declares_bfloat16_weights")(
    declare(conventions={"dequantized": "bf16"})(_fp8(fault="dequantizes_to_bfloat16"))
)
