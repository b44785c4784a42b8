"""What the ops that end in a quantizer share."""

import torch

from kernproof._schema import Call, Flag, Integer, OneOf, Result
from kernproof._schema.arguments import Argument
from kernproof.reference.formats import format_of
from kernproof.reference.formulas.quant.groups import Groups
from kernproof.reference.formulas.quant.symmetric import (
    AMAX_FLOOR,
    FP8_DTYPES,
    INT8_CONVENTIONS,
    SCALE_FLOOR,
    quantize,
)

QUANT_ARGUMENTS: dict[str, Argument] = {
    "dtype": OneOf(*FP8_DTYPES, torch.int8),
    "group_size": Integer(min=1, max=2**31),
    "power_of_two": Flag(),
}
QUANT_CONVENTIONS = (SCALE_FLOOR, AMAX_FLOOR, *INT8_CONVENTIONS)


def codes_and_scales(call: Call, width: int) -> list[Result]:
    groups = Groups.of(torch.Size((call.M, width)), call.group_size)
    return [Result((call.M, width), call.dtype), Result(groups.shape, torch.float32)]


def quantized(
    y: torch.Tensor, dtype: torch.dtype, group_size: int | None, power_of_two: bool
) -> tuple[torch.Tensor, ...]:
    return quantize(y, format_of(dtype), Groups.of(y.shape, group_size), None, power_of_two)
