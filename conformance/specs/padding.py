"""As an engine pads a batch to the size of a graph."""

import math

import torch
from torch.nn.functional import pad

from kernproof._harness import Recipe


def padded(recipe: Recipe, rows: torch.Tensor, filler: float = math.nan) -> torch.Tensor:
    if recipe.padding == "none":
        return rows
    return pad(rows, (*[0] * (2 * rows.ndim - 1), 8 - len(rows) % 8), value=filler)
