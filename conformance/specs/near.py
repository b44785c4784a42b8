"""A true value with the error that a right kernel may have gathered so far."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernproof._harness import unit_roundoff
from kernproof.conformance.specs.roundings import compound, underflow


class Near(NamedTuple):
    value: Tensor
    error: Tensor

    @property
    def size(self) -> Tensor:
        return self.value.abs() + self.error

    @property
    def ends(self) -> tuple[Tensor, Tensor]:
        return self.value - self.error, self.value + self.error

    def rounded(self, to: torch.dtype, times: int = 1) -> "Near":
        return Near(self.value, self.error + compound(times * unit_roundoff(to)) * self.size + times * underflow(to))

    def times(self, other: "Near") -> "Near":
        return Near(self.value * other.value, self.error * other.size + self.value.abs() * other.error)

    def exact_where(self, is_exact: Tensor) -> "Near":
        return Near(self.value, self.error.masked_fill(is_exact, 0.0))

    def free_where(self, is_free: Tensor) -> "Near":
        return Near(self.value, self.error.masked_fill(is_free, torch.inf))
