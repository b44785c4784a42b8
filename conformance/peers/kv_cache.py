"""Peers of kv_write, kv_gather and paged_attention. Whatever a peer needs in a layout of its own is made untimed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kernproof._backends import declare
from kernproof.conformance.peers import peer
from kernproof.conformance.peers.libraries import vllm_cpp, vllm_module
from kernproof.reference.kv_cache import kv_gather

Values = dict[str, Any]
_DENSE_HEADS = ["contiguous", "spaced", "far", "fenced", "unaligned"]
_SMALL = {"cache": ["small"]}
_VLLM_CPU_HEADS = [32, 64, 80, 96, 112, 128, 192, 256]


@peer("torch", "kv_write", package="torch")
def torch_write() -> Callable[..., Any]:
    @declare(only={"slots": ["shuffled", "ordered", "ends"]})
    def run(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        places = slots // key_cache.shape[1], slots % key_cache.shape[1]
        key_cache[places], value_cache[places] = key, value

    return run


@peer("vllm-triton", "kv_write", package="vllm")
def vllm_triton_write() -> Callable[..., Any]:
    kernels = vllm_module("v1.attention.ops.triton_reshape_and_cache_flash")

    @declare(dtypes=["f32", "f16", "bf16"], only={"layout": _DENSE_HEADS})
    def run(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        one = torch.ones((), device=key.device)
        kernels.triton_reshape_and_cache_flash(key, value, key_cache, value_cache, slots, "auto", one, one)

    return run


@peer("vllm-cpp", "kv_write", package="vllm-cpu", is_mark=True)
def vllm_cpp_write() -> Callable[..., Any]:
    """A mark, since it orders each page in its own way."""
    write = vllm_cpp().cpu_attn_reshape_and_cache.default

    @declare(only={"key_cache.layout": ["contiguous"], "value_cache.layout": ["contiguous"]})
    def run(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        blocks, size, heads, width = key_cache.shape
        caches = (cache.view(blocks, heads, size, width) for cache in (key_cache, value_cache))
        write(key, value, *caches, slots, "vec16", 1.0, 1.0, "auto")

    return run


@peer("torch", "kv_gather", package="torch")
def torch_gather() -> Callable[..., Any]:
    @declare(contiguous=True, only={"lengths": ["equal"], "spare": [0], **_SMALL})
    def run(key_cache: Tensor, value_cache: Tensor, block_table: Tensor, seq_lens: Tensor, out: Any) -> None:
        for cache, result in zip((key_cache, value_cache), out, strict=True):
            torch.index_select(cache, 0, block_table.flatten(), out=result.view(block_table.numel(), *cache.shape[1:]))
            result[:, int(seq_lens[0]) if len(seq_lens) else 0 :] = 0

    return run


def _starts(values: Values) -> Tensor:
    given = values["query_start_loc"]
    return torch.arange(len(values["seq_lens"]) + 1).to(values["seq_lens"]) if given is None else given


def _gathered(values: Values) -> tuple[Tensor, ...]:
    return kv_gather(*(values[name] for name in ("key_cache", "value_cache", "block_table", "seq_lens")))


def _sdpa(dtype: torch.dtype | None) -> Callable[..., Any]:
    """On keys and values that are already gathered. A KV head's query heads count as more queries, which is faster."""

    def prepare(values: Values) -> Values:
        length, count = int(values["seq_lens"][0]), int(_starts(values)[1])
        key, value = (
            each[:, :length].transpose(1, 2).to(dtype or each.dtype).contiguous() for each in _gathered(values)
        )
        is_seen = torch.arange(length) <= torch.arange(length - count, length)[:, None]
        mask = is_seen.repeat(values["query"].shape[1] // key.shape[1], 1) if count > 1 else None
        return values | {"key_cache": key, "value_cache": value, "block_table": mask}

    @declare(only={"lengths": ["equal"], "phase": ["decode", "prefill"], **_SMALL}, prepare=prepare)
    def run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, seq_lens: Tensor, query_start_loc: Any) -> Tensor:
        sequences, heads, _, width = key.shape
        rows = query.view(sequences, len(query) // sequences, heads, -1, width).permute(0, 2, 3, 1, 4)
        result = scaled_dot_product_attention(rows.flatten(2, 3).to(key.dtype), key, value, mask)
        return result.view(rows.shape).permute(0, 3, 1, 2, 4).reshape(query.shape).to(query.dtype)

    return run


peer("torch-sdpa", "paged_attention", package="torch", timed_only=True)(partial(_sdpa, None))
peer("torch-sdpa-f32", "paged_attention", package="torch", timed_only=True)(partial(_sdpa, torch.float32))


def _vllm_cpp_attention(repage: bool) -> Callable[..., Any]:
    """With `repage` it gets blocks of 32 tokens, which its wider kernel needs."""
    ops = vllm_cpp()

    def prepare(values: Values) -> Values:
        key, value, table = values["key_cache"], values["value_cache"], values["block_table"]
        if repage:
            key, value = (each.view(-1, 32, *each.shape[2:]) for each in _gathered(values))
            table = torch.arange(len(key)).view(len(table), -1)
        (blocks, size, heads, width), isa = key.shape, "vec" if repage else "vec16"
        slots = torch.arange(blocks * size)
        caches = [key.new_empty(blocks, heads, size, width) for _ in range(2)]
        tokens = (each.flatten(0, 1).contiguous() for each in (key, value))
        ops.cpu_attn_reshape_and_cache(*tokens, *caches, slots, isa, 1.0, 1.0, "auto")
        lengths, starts, window = values["seq_lens"].int(), _starts(values).int(), values["sliding_window"] or -1
        sizes = (len(lengths), values["query"].shape[1], heads, width)
        plan = ops.get_scheduler_metadata(*sizes, lengths, key.dtype, starts, True, window, isa, True, None, "auto")
        indices = {"block_table": table.int(), "seq_lens": (lengths, plan), "query_start_loc": starts}
        return values | {"key_cache": caches[0], "value_cache": caches[1], "sliding_window": window, **indices}

    only = {"D": _VLLM_CPU_HEADS, "size": [16, 32, 64], "unused": ["zero", "stale"], **_SMALL}

    @declare(contiguous=True, only=only, prepare=prepare)
    def run(
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        block_table: Tensor,
        seq_lens: tuple[Tensor, Tensor],
        query_start_loc: Tensor,
        sliding_window: int,
        out: Tensor,
    ) -> None:
        lengths, plan = seq_lens
        ops.cpu_attention_with_kv_cache(
            *(query, key_cache, value_cache, out, query_start_loc, lengths, query.shape[2] ** -0.5, True, None),
            *(sliding_window, block_table, 0.0, plan, None, None, 1.0, 1.0, "auto"),
        )

    return run


peer("vllm-cpp", "paged_attention", package="vllm-cpu")(partial(_vllm_cpp_attention, False))
peer("vllm-cpp-blocks-of-32", "paged_attention", package="vllm-cpu", timed_only=True)(
    partial(_vllm_cpp_attention, True)
)


@peer("vllm-triton", "paged_attention", package="vllm")
def vllm_triton_attention() -> Callable[..., Any]:
    kernels = vllm_module("v1.attention.ops.triton_unified_attention")

    @declare(contiguous=True, only={"unused": ["zero", "stale"]}, conventions={"products": "tf32"})
    def run(
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        query_start_loc: Tensor | None,
        sliding_window: int | None,
        out: Tensor,
    ) -> None:
        starts = _starts({"query_start_loc": query_start_loc, "seq_lens": seq_lens})
        kernels.unified_attention(
            *(query, key_cache, value_cache, out, starts, 1 if query_start_loc is None else len(query), seq_lens),
            *(block_table.shape[1] * key_cache.shape[1], query.shape[2] ** -0.5, True),
            *((sliding_window - 1, 0) if sliding_window else (-1, -1), block_table, 0.0, None, None, None),
        )

    return run
