"""mm_w4a16 and repack_int4 in plain torch, with one fault switched on at a time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kernproof._backends import declare
from kernproof.conformance.mutants import right, slips, wrong
from kernproof.conformance.mutants.scaled_mm import FINISH_FAULTS, SUM_FAULTS, Matmul, finish, split_in_three, whole


def _as_tf32(x: Tensor) -> Tensor:
    return (x.contiguous().view(torch.int32) & -8192).view(torch.float32)


def _w4a16(matmul: Matmul = whole, fault: str = "") -> Callable[..., Tensor]:
    def candidate(
        x: Tensor, weight: Tensor, scales: Tensor, zero_points: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        width, dtype = x.shape[1], x.dtype
        if fault == "ignores_the_row_stride_of_x":
            x = slips.as_if_contiguous(x)
        nibbles = [weight % 16, weight // 16]
        codes = torch.stack(nibbles[::-1] if fault == "high_nibble_first" else nibbles, dim=2).flatten(1).float()
        size = width // scales.shape[1]
        if fault == "group_size_is_a_power_of_two" and size < width:
            size = 1 << (size - 1).bit_length()
        group = torch.arange(width) // size
        if fault == "scales_are_positive":
            scales = scales.abs()
        scale, zero = scales.float()[:, group], torch.tensor(8.0) if zero_points is None else zero_points[:, group]
        if zero_points is not None and fault == "zero_point_plus_one":
            zero = zero + 1
        if zero_points is not None and fault == "zero_point_of_0_wraps_to_16":
            zero = (zero - 1 & 15) + 1
        if fault == "factors_the_zero_point":
            product = matmul(x.float(), codes * scale) - matmul(x.float(), zero * scale)
            return finish(product, bias, dtype, fault)
        x, dequantized = x.float(), (codes - zero) * scale
        if fault == "dequantizes_to_16_bits":
            dequantized = dequantized.to(dtype).float()
        if fault == "multiplies_in_tf32" and dtype == torch.float32:
            x, dequantized = _as_tf32(x), _as_tf32(dequantized)
        if fault == "flushes_subnormals":
            x = x * (x.abs() >= 2.0**-126)
        if fault == "x_through_float16":
            x = x.half().float()
        if fault == "x_as_16_bit_integers":
            step = (x.abs().amax(dim=1, keepdim=True) / 32767).clamp(min=2.0**-126)
            x = (x / step).round() * step
        return finish(matmul(x, dequantized), bias, dtype, fault)

    return candidate


_CONVENTIONS = {
    "dequantizes_to_16_bits": {"dequantized": "input"},
    "factors_the_zero_point": {"zero_point": "factored"},
    "multiplies_in_tf32": {"products": "tf32"},
    "flushes_subnormals": {"subnormals": "flush"},
}
_W4A16_FAULTS = (
    "ignores_the_row_stride_of_x",
    "high_nibble_first",
    "group_size_is_a_power_of_two",
    "scales_are_positive",
    "zero_point_plus_one",
    "zero_point_of_0_wraps_to_16",
    "x_through_float16",
    "x_as_16_bit_integers",
)

for _name, _matmul in SUM_FAULTS.items():
    wrong("mm_w4a16", _name)(_w4a16(_matmul))
for _fault in (*FINISH_FAULTS, *_W4A16_FAULTS, *_CONVENTIONS):
    wrong("mm_w4a16", _fault)(_w4a16(fault=_fault))
for _fault, _declared in _CONVENTIONS.items():
    right("mm_w4a16", f"declares_that_it_{_fault}")(declare(conventions=_declared)(_w4a16(fault=_fault)))
right("mm_w4a16", "splits_the_sum_in_three")(_w4a16(split_in_three))


def _repack(fault: str) -> Callable[..., Tensor]:
    def candidate(packed: Tensor, source: str = "gptq", perm: Tensor | None = None) -> Tensor:
        if fault == "ignores_the_strides":
            packed = slips.as_if_contiguous(packed)
        words = (packed.T if source == "gptq" else packed).long()
        if fault == "words_through_float32":
            words = words.float().long()
        order = [0, 1, 2, 3, 4, 5, 6, 7]
        if source == "awq" and fault != "awq_in_plain_order":
            order = [0, 2, 4, 6, 1, 3, 5, 7] if fault == "awq_order_inverted" else [0, 4, 1, 5, 2, 6, 3, 7]
        words = words.abs() if fault == "divides_signed_words" else words % 2**32
        codes = (words[:, :, None] // 16 ** torch.tensor(order) % 16).flatten(1)
        codes = codes.T if source == "awq" else codes
        if perm is not None:
            perm = slips.as_if_contiguous(perm) if fault == "ignores_the_stride_of_perm" else perm
            codes = codes[:, perm.argsort() if fault == "inverts_perm" else perm]
        if fault == "skips_the_tail":
            codes[:, codes.shape[1] // 32 * 32 or codes.shape[1] :] = 0
        if fault == "flips_the_sign_bit":
            codes ^= 8
        low, high = (1, 16) if fault != "high_nibble_first" else (16, 1)
        return (codes[:, 0::2] * low + codes[:, 1::2] * high).to(torch.uint8)

    return candidate


_REPACK_FAULTS = (
    "ignores_the_strides",
    "words_through_float32",
    "awq_in_plain_order",
    "awq_order_inverted",
    "divides_signed_words",
    "ignores_the_stride_of_perm",
    "inverts_perm",
    "skips_the_tail",
    "flips_the_sign_bit",
    "high_nibble_first",
)

for _fault in _REPACK_FAULTS:
    wrong("repack_int4", _fault)(_repack(_fault))
right("repack_int4", "divides_by_powers_of_16")(_repack(""))


@right("repack_int4")
def transposes_and_reads_the_bytes(packed: Tensor) -> Tensor:
    words = np.ascontiguousarray(packed.numpy().T, dtype="<i4")
    return torch.from_numpy(np.frombuffer(words.tobytes(), np.uint8).reshape(len(words), 4 * len(packed)).copy())
