"""Which token has which adapter, and the numbers that are multiplied."""

import math

import torch

from kernproof._harness import Draw, Recipe
from kernproof.conformance.specs.lora_contract import sums_of

ID_ORDERS = ("shuffled", "holes", "sorted", "runs", "padded", "same", "stray", "in_turn", "one_token", "none")
VALUES = ("normal", "integers", "counts", "ties", "sparse", "cancelling", "outliers", "scaled", "subnormal", "zeros")
WHOLE = ("integers", "counts", "ties")
"""The patterns that have only small whole numbers."""

_JUNK = (math.nan, math.inf, -math.inf, 6e4, -3.0)


def draw_ids(recipe: Recipe, draw: Draw) -> torch.Tensor:
    """Some token always has the last adapter, where narrow ids and 32-bit offsets fail, unless none has any."""
    count, last = recipe.T, recipe.L - 1
    places = torch.arange(count)
    ids = draw.integers(0, last, (count,))
    if count == 0 or recipe.ids == "none":
        return ids.fill_(-1)
    chosen = draw.integer(0, count - 1)
    match recipe.ids:
        case "holes" | "sorted":
            ids.masked_fill_(draw.chance(0.3, ids.shape), -1)
        case "runs" | "padded":  # requests of any length, whose adapters may come back later in the batch
            request = draw.chance(min(6 / count, 0.5), ids.shape).cumsum(0)
            ids = draw.integers(-1, last, (count + 1,))[request].masked_fill(request == request[chosen], last)
            if recipe.ids == "padded":
                ids[chosen + 1 :] = -1
        case "same":
            ids.fill_(last)
        case "stray":  # a tile's first and last id say nothing of those in between
            others = draw.integers(-1, last, (2,))
            ids.fill_(last).scatter_(0, draw.integers(0, count - 1, (2,)), others)
        case "in_turn":
            ids = (last + chosen - places) % recipe.L
        case "one_token":
            ids, chosen = ids.fill_(-1), int(draw.places(count, (1,)))
    ids[chosen] = last
    return ids.sort().values if recipe.ids == "sorted" else ids


def draw_factors(
    recipe: Recipe, draw: Draw, rows_shape: tuple[int, ...], rows_dtype: torch.dtype, weights_shape: tuple[int, ...]
) -> tuple[torch.Tensor, torch.Tensor]:
    """(rows, weights), which are multiplied along their last axes. No order of adding overflows float32."""
    dtype, pattern = recipe.torch_dtype(), recipe.values
    special = draw.integer(0, 1)  # the factor that has the pattern, where one is enough
    if pattern == "weights" or (pattern == "subnormal" and rows_dtype.itemsize > dtype.itemsize == 2):
        special = 1
    reach = 12 if dtype == torch.float16 else 48

    def factor(side: int, shape: tuple[int, ...], to: torch.dtype) -> torch.Tensor:
        per_row = (*shape[:-1], 1)
        match pattern:
            case "integers" | "ties" | "counts":  # never zero, so that every term that is dropped shows
                bits = draw.bits(shape, torch.int8)
                return ((bits & 3) + 1) * (1 if pattern == "counts" else (bits >> 7) | 1)
            case "sparse" if side == special:  # a few terms have a tight bound at any length
                places = draw.places(shape[-1], (*shape[:-1], 3))
                return torch.zeros(shape).scatter_(-1, places, draw.normal(places.shape))
            case "scaled":
                return draw.normal(shape) * draw.powers_of_two(-reach, reach, per_row).float()
            case "subnormal":
                return draw.floats(shape, to, "tiny") if side == special else draw.normal(shape) * 2.0**reach
            case "outliers" | "zeros" | "nonfinite" | "weights" if side == special:
                return draw.floats(shape, to, pattern)
        return draw.normal(shape)

    return factor(0, rows_shape, rows_dtype).to(rows_dtype), factor(1, weights_shape, dtype).to(dtype)


def pad_ranks(recipe: Recipe, draw: Draw, by_rank: torch.Tensor) -> None:
    """Adapters of any rank up to the slots', with zeros behind it. `by_rank` is a view [L, ..., R] of the weights."""
    if recipe.ranks == "mixed":
        ranks = draw.integers(0, recipe.R, (recipe.L, *[1] * (by_rank.ndim - 1)))
        ranks[-1] = draw.integer((recipe.R + 1) // 2, recipe.R)
        by_rank.masked_fill_(torch.arange(recipe.R) >= ranks, 0.0)


def spoil(recipe: Recipe, draw: Draw, tensor: torch.Tensor, is_idle: torch.Tensor) -> None:
    """A padding token's row and an unused slot may hold anything, and a product with a mask of 0 lets NaN through."""
    if recipe.idle == "junk":
        tensor[is_idle] = draw.among(_JUNK, (int(is_idle.sum()), *[1] * (tensor.ndim - is_idle.ndim))).to(tensor.dtype)


def unused_slots(recipe: Recipe, ids: torch.Tensor) -> torch.Tensor:
    return torch.ones(recipe.L, dtype=torch.bool).index_fill_(0, ids[ids >= 0], False)


def draw_y(recipe: Recipe, draw: Draw, h: torch.Tensor, b: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Of about the size of what will be added to it, since a much larger y would hide that."""
    shape, dtype = (recipe.T, b.shape[1]), recipe.torch_dtype()
    limits = torch.finfo(dtype)
    match recipe.values:
        case "integers" | "counts":
            return draw.integers(-4, 4, shape).to(dtype)
        case "ties":  # where neighbours are two apart, so that every odd sum is a tie
            return (draw.signs(shape) * (min(2 / limits.eps, 4096) + 2 * draw.integers(0, 100, shape))).to(dtype)
        case "cancelling" | "scaled" | "subnormal":
            added = sums_of(h, b, ids, {}).true.float()
            y = -added if recipe.values == "cancelling" else added * draw.normal(shape)
            return torch.where(ids[:, None] < 0, draw.normal(shape), y).clamp(limits.min, limits.max).to(dtype)
        case "weights":
            return torch.zeros(shape, dtype=dtype)
    return draw.floats(shape, dtype, recipe.values if recipe.values in ("zeros", "nonfinite") else "normal")
