"""Caches of every dtype and layout, and block tables, for the specs of the ops that write and read them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch

from kernproof._harness import Case, Choice, Draw, Model, Recipe, Size, Sparse, Workload
from kernproof._harness.contracts import as_bits
from kernproof._integers import ceil_div
from kernproof.reference.formulas.kv_cache.nvfp4_pages import unswizzled
from kernproof.reference.formulas.kv_cache.pages import Pages
from kernproof.reference.formulas.kv_cache.storage import NVFP4_BLOCK, STORAGES, Storage

SIDES = (("key_cache", "k_scale"), ("value_cache", "v_scale"))
_QUANTIZED = ("fp8", "fp8_e5m2", "fp8_inc", "int8", "int8_per_token_head", "fp8_per_token_head", "int4_per_token_head")
BLOCK_SIZE = Size(2080, least=1, usual=17)
_BLOCK_SIZES = (32, 64, 400, 128, 256, 1, 32, 528, 64, 784, 1072)
"""A hybrid model's pages are as large as a recurrent layer's state, and no power of two."""
VALUE_SIZES = {"same": (1, 1), "two_thirds": (2, 3), "half": (1, 2), "double": (2, 1), "eight_ninths": (8, 9)}
"""As shares of D."""
CACHE_FIELDS = {
    "index": Choice("int64", "int32"),
    "cache": Choice("small", "huge", rare=True, telling=("small",)),
    "kv_cache_dtype": Choice(
        *("auto", *_QUANTIZED, "nvfp4", "float32", "float16", "bfloat16"),
        option="kv_cache_dtype",
        telling=(*["auto"] * 6, "fp8", "fp8", "fp8_e5m2", "int8_per_token_head", "nvfp4"),
    ),
    "cache_layout": Choice("flash", "split", option="cache_layout", rare=True),
    "scales": Choice("none", "scalar", "power_of_two", "per_head", option="k_scale"),
}
DENSE = {"only": {"cache": ["small"]}}
TABLE_FIELDS = {
    "lengths": Choice("ragged", "equal", "edges", "empty", "close", telling=("ragged", "close", "equal", "edges")),
    "blocks": Choice("shuffled", "ordered", "shared", "same", "nearly_ordered", telling=("shuffled", "same", "shared")),
    "unused": Choice("zero", "stale", "minus_one", "wild"),
    "stale": Choice("finite", "nan", "huge"),
}
"""`unused` is what the table holds where nothing is read, and `stale` what the cache holds there."""


def shortening(only: Mapping[str, tuple[str, ...]]) -> Literal["each", "together"]:
    return "together" if only.get("lengths") == ("equal",) else "each"


def served_pages(model: Model, workload: Workload) -> list[dict[str, int]]:
    """With vLLM's default block size, and one of the others."""
    other = _BLOCK_SIZES[(model.head_size // 16 + workload.sequences + workload.context // 10) % len(_BLOCK_SIZES)]
    return [{"H": model.kv_heads, "D": model.head_size, "size": size} for size in (16, other)]


def storage(recipe: Recipe) -> Storage:
    return STORAGES[recipe.kv_cache_dtype]


def cache_dtype(recipe: Recipe) -> torch.dtype:
    dtypes = storage(recipe).dtypes or (recipe.torch_dtype(),)
    return dtypes[-1 if recipe.kv_cache_dtype == "fp8_inc" else 0]


def stored_width(recipe: Recipe) -> int:
    """The cache's elements for one head of one token."""
    scales = recipe.D // NVFP4_BLOCK if storage(recipe).scaling == "block" else 0
    return (recipe.D // 2 if storage(recipe).is_packed else recipe.D) + scales


def of_values(recipe: Recipe) -> Recipe:
    """With D as the size of a value's head. That differs only in attention."""
    numerator, denominator = VALUE_SIZES[str(recipe.settings.get("value_size", "same"))]
    multiple = NVFP4_BLOCK if storage(recipe).scaling == "block" else 2 if storage(recipe).is_packed else 1
    return recipe.but(D=math.ceil(recipe.D * numerator / denominator / multiple) * multiple)


def token_bytes(recipe: Recipe) -> int:
    """Of the keys and values together."""
    own_scale = 4 * (storage(recipe).scaling == "token_head")
    widths = stored_width(recipe) + stored_width(of_values(recipe))
    return recipe.H * (widths * cache_dtype(recipe).itemsize + 2 * own_scale)


def settle_cache(recipe: Recipe, blocks: int) -> Recipe:
    kind = storage(recipe)
    if kind.scaling not in ("static", "block"):
        recipe = recipe.but(scales="none")
    multiple = 2 if kind.is_packed else 1
    if kind.scaling == "block":  # each page is one run of bytes
        multiple, whole_pages = NVFP4_BLOCK, {"sliced": "spaced", "strided": "swapped", "permuted": "swapped"}
        layouts = {f"{name}.layout": recipe[f"{name}.layout"] for name, _ in SIDES}
        recipe = recipe.but(cache_layout="flash", **{name: whole_pages.get(of, of) for name, of in layouts.items()})
    elif recipe.cache_layout == "split":
        multiple *= 16 // cache_dtype(recipe).itemsize
    recipe = recipe.rounded_up(D=multiple)
    # Slot numbers of a huge cache with narrow heads would not fit 32 bits, and its rows cost a few pages each.
    if recipe.cache == "small" or recipe.H * stored_width(recipe) < 8 or blocks > 64:
        return recipe.but(cache="small")
    # Those rows must also stay whole, and scales have no axis between the blocks and the two that would swap.
    of_scales = (f"{scale}_cache.layout" for _, scale in SIDES)
    return recipe.but(**{name: "sliced" for name in of_scales if recipe[name] == "swapped"})


def new_caches(recipe: Recipe, draw: Draw, blocks: int) -> dict[str, Any]:
    """The arguments that describe a cache. Plain floats are ordinary numbers, and codes are any bytes."""
    dtype, width, kind = cache_dtype(recipe), stored_width(recipe), storage(recipe)
    shape = (2, blocks, recipe.size, recipe.H, width)

    def drawn(*shape: int) -> torch.Tensor:
        return draw.bits(shape, torch.uint8).view(dtype) if kind.format else draw.floats(shape, dtype)

    key_cache, value_cache = drawn(*shape)
    if (value_width := stored_width(of_values(recipe))) != width:
        value_cache = drawn(*shape[1:4], value_width)
    arguments: dict[str, Any] = {"key_cache": key_cache, "value_cache": value_cache}
    if recipe.cache_layout == "split":
        x = 16 // dtype.itemsize
        arguments["key_cache"] = key_cache.view(blocks, recipe.H, width // x, recipe.size, x)
        arguments["value_cache"] = value_cache.view(blocks, recipe.H, value_width, recipe.size)
    for name, scale in SIDES:
        if kind.scaling == "block":
            arguments[name] = _as_placed(recipe, name, arguments[name])
        if kind.scaling == "token_head":
            arguments[f"{scale}_cache"] = (draw.uniform(shape[1:4]) + 0.5).float() * 2.0 ** draw.integer(-8, 0)
        if recipe.scales != "none":
            each = (recipe.H,) if recipe.scales == "per_head" else draw.pick([(), (1,)])
            mantissa = 1.0 if recipe.scales == "power_of_two" else 1 + draw.uniform(each)
            arguments[scale] = (mantissa * draw.powers_of_two(-6, -1, each)).float()
    options = ("kv_cache_dtype", "cache_layout")
    return arguments | {name: recipe[name] for name in options if recipe[name] != CACHE_FIELDS[name].default}


def both_pages(recipe: Recipe, tensors: dict[str, Any]) -> list[Pages]:
    """Of the keys and the values, among the arguments or what a call left of them."""
    described = (recipe.kv_cache_dtype, recipe.cache_layout)
    return [
        Pages.of(_as_placed(recipe, name, tensors[name]), *described, tensors.get(scale), tensors.get(f"{scale}_cache"))
        for name, scale in SIDES
    ]


def judged_pages(case: Case, tensors: dict[str, Any]) -> list[Pages]:
    """`both_pages`, with each token's scales taken from where the kernel's convention has them."""
    keys, values = both_pages(case.recipe, tensors)
    if is_swizzled(case) and values.own_scales is not None:
        values = replace(values, own_scales=unswizzled(values.own_scales))
    return [keys, values]


def is_swizzled(case: Case) -> bool:
    return storage(case.recipe).scaling == "block" and case.conventions["value_scales"] == "swizzled"


def _as_placed(recipe: Recipe, name: str, cache: torch.Tensor) -> torch.Tensor:
    """Where an NVFP4 page has its scales depends on the order of its axes in memory, which copies lose."""
    if storage(recipe).scaling == "block" and recipe[f"{name}.layout"] == "swapped":
        return cache.transpose(1, 2).contiguous().transpose(1, 2)
    return cache


def block_numbers(recipe: Recipe, blocks: int, odd: int) -> torch.Tensor:
    """What the kernel knows the blocks as. In a huge cache they lie around element 2^31, or 2^32 if `odd` is."""
    first_past = ceil_div(2 ** (31 + odd % 2), recipe.size * recipe.H * stored_width(recipe))
    return torch.arange(blocks) + (first_past - blocks // 3 if recipe.cache == "huge" else 0)


def spread_out(recipe: Recipe, arguments: dict[str, Any], numbers: torch.Tensor) -> dict[str, Any]:
    if recipe.cache == "small":
        return arguments
    rows = numbers.tolist()
    return {name: Sparse(of, rows, rows[-1] + 1) if name.endswith("_cache") else of for name, of in arguments.items()}


def table_width(recipe: Recipe) -> int:
    return ceil_div(recipe.L, recipe.size) + recipe.spare


def table_blocks(recipe: Recipe) -> int:
    """Enough for every sequence at full length, and one that holds nothing."""
    return recipe.B * ceil_div(recipe.L, recipe.size) + 1


def draw_lengths(recipe: Recipe, draw: Draw) -> torch.Tensor:
    """One sequence has L tokens."""
    lengths = draw.integers(min(1, recipe.L), recipe.L, (recipe.B,))
    if recipe.lengths == "equal":
        lengths.fill_(recipe.L)
    elif recipe.lengths == "edges":
        at_block = lengths // recipe.size * recipe.size + draw.integers(-1, 1, lengths.shape)
        lengths = torch.where(draw.chance(0.5, lengths.shape), at_block, draw.places(recipe.L, lengths.shape) + 1)
        lengths = lengths.clamp(min(1, recipe.L), recipe.L)
    elif recipe.lengths == "close":  # as those of a request's drafts
        lengths = (recipe.L - lengths % 8).clamp(min=min(1, recipe.L))
    elif recipe.lengths == "empty":
        lengths *= draw.chance(0.5, lengths.shape)
    lengths[draw.integer(0, max(recipe.B - 1, 0)) :][:1] = recipe.L
    return lengths


def draw_table(recipe: Recipe, draw: Draw) -> torch.Tensor:
    """A block for every token up to L, and then the block that holds nothing."""
    blocks, each = table_blocks(recipe), ceil_div(recipe.L, recipe.size)
    order = torch.arange(blocks) if recipe.blocks.endswith("ordered") else draw.permutation(blocks)
    table = order[:-1].view(recipe.B, each).clone()
    if recipe.blocks == "nearly_ordered":  # its ends are those of one run
        table[:, 1:3] = table[:, 1:3].flip(1)
    if recipe.blocks == "same":  # as when a request's drafts are rows of their own
        table[1:] = table[:1]
    if recipe.blocks == "shared":  # a common prefix
        table[1:, : (each + 1) // 2] = table[:1, : (each + 1) // 2]
    return torch.cat([table, order[-1].expand(recipe.B, recipe.spare)], dim=1)


def leave_only(
    recipe: Recipe, draw: Draw, caches: dict[str, Any], table: torch.Tensor, first: torch.Tensor, end: torch.Tensor
) -> dict[str, Any]:
    """All the arguments of a reader, with nothing usable but each sequence's tokens from `first` up to `end`."""
    blocks, tokens = table_blocks(recipe), torch.arange(table.shape[1] * recipe.size).view(-1, recipe.size)
    is_read = (tokens >= first[:, None, None]) & (tokens < end[:, None, None])
    is_stale = torch.ones(blocks * recipe.size, dtype=torch.bool)
    is_stale[(table[:, :, None] * recipe.size + torch.arange(recipe.size))[is_read]] = False
    for pages in both_pages(recipe, caches) if recipe.stale != "finite" or recipe.values == "nonfinite" else ():
        for part in (pages.data, pages.own_scales):
            if part is not None:
                _spoil(part, is_stale.view(blocks, recipe.size), recipe.stale)
    numbers = block_numbers(recipe, blocks, recipe.L)
    wild = draw.among(torch.tensor([2**31 - 1, -(2**31), int(numbers[-1]) + 1, -2]), table.shape)
    unused = {"zero": numbers[0], "stale": numbers[table], "minus_one": torch.tensor(-1), "wild": wild}[recipe.unused]
    table = torch.where(is_read.any(2), numbers[table], unused)
    return spread_out(recipe, caches, numbers) | {"block_table": table.to(getattr(torch, recipe.index))}


def _spoil(part: torch.Tensor, where: torch.Tensor, stale: str) -> None:
    if stale != "huge":  # "finite" gets here only where NaN was scattered over the whole cache
        as_bits(part)[where] = -1 if stale == "nan" else 0
    else:
        part[where] = math.inf if part.is_floating_point() else 0x7C


def judged_table(case: Case) -> torch.Tensor:
    """The block table for the caches that a judge gets, which lack a huge cache's empty blocks."""
    return case.given.block_table.long() - block_numbers(case.recipe, table_blocks(case.recipe), case.recipe.L)[0]
