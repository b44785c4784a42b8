"""Every op's reference, under the names of `kernproof.ops`. Listing an op here is what adds it to kernproof."""

from kernproof.reference.kv_cache import kv_write
from kernproof.reference.quant import quant_fp8, quant_int8

__all__ = [
    "kv_write",
    "quant_fp8",
    "quant_int8",
]
