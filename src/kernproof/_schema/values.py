"""Checks of a tensor's contents, for `Tensor(values=...)`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import torch

from kernproof._schema.arguments import Call, ValueCheck

_FLOAT32 = torch.finfo(torch.float32)
_FEW = 64  # up to here a Python loop is quicker than a torch reduction


def extremes(integers: torch.Tensor) -> tuple[int, int]:
    """The least and the greatest of one or more."""
    if integers.numel() > 2 * _FEW:
        low, high = torch.aminmax(integers)
        return int(low), int(high)
    elements = integers.tolist()
    for _ in range(integers.ndim - 1):
        elements = list(chain.from_iterable(elements))
    return min(elements), max(elements)


@dataclass(frozen=True)
class Between:
    """Every element lies from `low` to `high`, both included. Either may be a function of the call."""

    low: float | Callable[[Call], float]
    high: float | Callable[[Call], float]
    meaning: str = ""

    def limits(self, call: Call) -> tuple[float, float]:
        return (
            self.low(call) if callable(self.low) else self.low,
            self.high(call) if callable(self.high) else self.high,
        )

    def __call__(self, call: Call) -> ValueCheck:
        low, high = self.limits(call)

        def check(tensor: torch.Tensor) -> str | None:
            if tensor.numel() > _FEW:
                candidates = [extreme.item() for extreme in torch.aminmax(tensor)]
            else:
                candidates = (tensor if tensor.ndim == 1 else tensor.flatten()).tolist()
            for candidate in candidates:
                if not low <= candidate <= high:
                    exact = tensor if tensor.is_floating_point() else tensor.long()
                    place = ((exact >= low) & (exact <= high)).logical_not().nonzero()[0].tolist()
                    wanted = self.meaning or f"from {low} to {high}"
                    return f"{place or ''} is {tensor[tuple(place)].item()}, but must be {wanted}"
            return None

        return check


positive_scale = Between(_FLOAT32.tiny, _FLOAT32.max, "positive and finite (at least 2^-126)")
