"""What single operations may lose, as shares of their result."""

import torch

from kernproof._harness import unit_roundoff

F32 = unit_roundoff(torch.float32)
TF32 = 2.0**-10  # tensor cores truncate
EXP = 8 * F32  # 4 ulp, which covers libm, vector libraries and a GPU's ex2
TINY = 2.0**-126
"""What is smaller than this in float32 may be lost."""


def compound(first_order: torch.Tensor | float) -> torch.Tensor:
    """Roundings that add up to `first_order` compound to no more than this."""
    return torch.as_tensor(first_order, dtype=torch.float64).expm1()


def underflow(dtype: torch.dtype) -> float:
    """The absolute error of a rounding to a subnormal number."""
    return max(unit_roundoff(dtype) * torch.finfo(dtype).tiny, TINY)
