"""The quantizer at the end of a fused op, with its faults."""

import torch
from torch import Tensor

QUANTIZER_FAULTS = """zero_scale eps_added_to_the_scale amax_ignores_the_sign amax_of_the_first_4096 truncates
    scales_are_column_major scale_in_the_dtype exponent_rounds_to_nearest fnuz_has_the_range_of_fn"""


def quantize(
    way: str,
    y: Tensor,
    source: torch.dtype,
    dtype: torch.dtype,
    group_size: int | None,
    power_of_two: bool,
    measured: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    size = group_size or y.shape[1]
    y = y.to(source).float() if way == "rounds_before_it_quantizes" else y
    groups, seen = (each.reshape(len(y), y.shape[1] // size, size) for each in (y, y if measured is None else measured))
    seen = seen.clamp(min=0) if way == "amax_ignores_the_sign" else seen.abs()
    largest = 127.0 if dtype == torch.int8 else torch.finfo(dtype).max
    largest = 448.0 if way == "fnuz_has_the_range_of_fn" and largest == 240 else largest
    scales = seen[..., : 4096 if way == "amax_of_the_first_4096" else None].amax(2, keepdim=True) / largest
    scales = scales.to(source).float() if way == "scale_in_the_dtype" else scales
    scales = scales if way == "zero_scale" else scales.clamp(min=2.0**-126)
    if power_of_two:
        exponents = scales.double().log2()
        scales = (exponents.round() if way == "exponent_rounds_to_nearest" else exponents.ceil()).exp2().float()
    steps = (groups / (scales + 1e-10 if way == "eps_added_to_the_scale" else scales)).clamp(-largest, largest)
    if dtype == torch.int8 and way != "truncates":
        steps = steps.round()
    scales = scales[..., 0]
    return steps.flatten(1).to(dtype), scales.T.reshape(scales.shape) if way == "scales_are_column_major" else scales
