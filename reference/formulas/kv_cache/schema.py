"""The arguments that the cache's ops share, and the checks that span several of them."""

from typing import Any

import torch

from kernproof._schema import FLOATS, INDICES, ArgumentError, Between, Call, OneOf, Tensor, positive_scale
from kernproof._schema.arguments import Argument, shown
from kernproof._schema.values import extremes
from kernproof.reference.formulas.kv_cache.dtypes import cache_dtype_name
from kernproof.reference.formulas.kv_cache.nvfp4_pages import nvfp4_split_data_scale
from kernproof.reference.formulas.kv_cache.storage import NVFP4_BLOCK, STORAGES, storage_of


class _CacheDtype(OneOf):
    """In any letter case, as the helpers take it."""

    def bind(self, name: str, value: Any, call: Call) -> None:
        try:
            known = cache_dtype_name(value) in STORAGES
        except ValueError:
            known = False
        if not known:
            raise ArgumentError(f"{name} must be one of {', '.join(STORAGES)}, got {shown(value)}")
        if storage_of(value).scaling == "block" and call.cache_layout == "split":
            raise ArgumentError("the split layout has no place for the scales of nvfp4")


def _stored(call: Call) -> str:
    storage = storage_of(call.kv_cache_dtype)
    return "bytes" if storage.scaling == "block" else "D/2" if storage.is_packed else "D"


def _key_shape(call: Call) -> str:
    if call.cache_layout == "split":
        return f"blocks H tiles size {16 // call.key_cache.itemsize}"
    return f"blocks size H {_stored(call)}"


def _value_shape(call: Call) -> str:
    stored = _stored(call)
    if _has_value_size(call):
        stored = stored.replace("bytes", "value_bytes").replace("D", "value_size")
    return f"blocks H {stored} size" if call.cache_layout == "split" else f"blocks size H {stored}"


def _has_value_size(call: Call) -> bool:
    """Only attention has that option."""
    return getattr(call, "value_size", None) is not None


def cache_arguments(model: str | None, *, mutated: bool = False) -> dict[str, Argument]:
    """`model` names the argument whose dtype "auto" stands for."""

    def dtypes(call: Call) -> tuple[torch.dtype, ...]:
        return storage_of(call.kv_cache_dtype).dtypes or ((getattr(call, model).dtype,) if model else FLOATS)

    scale = Tensor("| 1 | H", (torch.float32,), values=positive_scale, number=True)
    scale_cache = Tensor("blocks size H", (torch.float32,), mutated=mutated)
    return {
        "key_cache": Tensor(_key_shape, dtypes, mutated=mutated),
        "value_cache": Tensor(_value_shape, lambda call: (call.key_cache.dtype,), mutated=mutated),
        "kv_cache_dtype": _CacheDtype(*STORAGES),
        "cache_layout": OneOf("flash", "split"),
        **{"k_scale": scale, "v_scale": scale, "k_scale_cache": scale_cache, "v_scale_cache": scale_cache},
    }


TABLE_ARGUMENTS: dict[str, Argument] = {
    "block_table": Tensor("B width", INDICES),
    "seq_lens": Tensor("B", INDICES, values=Between(0, lambda call: call.width * call.size)),
}


def check_caches(call: Call) -> tuple[()]:
    """What the shape patterns cannot say. It binds D where only the cache tells it."""
    scaling, described = storage_of(call.kv_cache_dtype).scaling, f"kv_cache_dtype={call.kv_cache_dtype!r}"
    for name in ("k_scale", "v_scale"):
        if getattr(call, name) is not None and scaling not in ("static", "block"):
            raise ArgumentError(f"{described} takes no {name}")
        if (getattr(call, f"{name}_cache") is None) == (scaling == "token_head"):
            raise ArgumentError(f"{described} {'needs' if scaling == 'token_head' else 'takes no'} {name}_cache")
    if call.cache_layout == "split" and _has_value_size(call):
        if call.tiles * call.key_cache.shape[4] * (2 if storage_of(call.kv_cache_dtype).is_packed else 1) != call.D:
            raise ArgumentError(f"key_cache must have heads of D={call.D}, got shape {list(call.key_cache.shape)}")
    elif call.cache_layout == "split" and call.tiles * call.key_cache.shape[4] != call.value_cache.shape[2]:
        shapes = f"{list(call.key_cache.shape)} and {list(call.value_cache.shape)}"
        raise ArgumentError(f"key_cache and value_cache must have heads of one size, got shapes {shapes}")
    if scaling == "block":
        for name in ("key_cache", "value_cache"):
            try:
                data, _ = nvfp4_split_data_scale(getattr(call, name))
            except ValueError as error:
                raise ArgumentError(f"{name}: {error}") from None
            size = "value_size" if name == "value_cache" and _has_value_size(call) else "D"
            if vars(call).setdefault(size, 2 * data.shape[3]) != 2 * data.shape[3]:
                raise ArgumentError(
                    f"an NVFP4 cache needs {size}={getattr(call, size)} to be a multiple of {NVFP4_BLOCK} and its own "
                    f"last size to be {size}/2 + {size}/16, got {getattr(call, name).shape[3]}"
                )
    return ()


def check_blocks(call: Call, first: torch.Tensor | int, end: torch.Tensor) -> None:
    """The blocks that hold each sequence's tokens from `first` up to `end` exist. Other entries can be anything."""
    table = call.block_table
    if table.numel() == 0:
        return
    low, high = extremes(table)
    if low >= 0 and high < call.blocks:
        return
    starts = torch.arange(call.width, device=table.device)[:, None] * call.size
    needed = ((starts < end) & (starts + call.size > first) & (end > first)).T
    for place in (needed & ((table < 0) | (table.long() >= call.blocks))).nonzero()[:1].tolist():
        raise ArgumentError(
            f"block_table{place} is {table[tuple(place)].item()}, but must be from 0 to {call.blocks - 1}"
        )
