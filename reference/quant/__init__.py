"""Quantization: from floats to codes and scales."""

from kernproof.reference.quant.symmetric import quant_fp8, quant_int8

__all__ = [
    "quant_fp8",
    "quant_int8",
]
