"""Peers of kv_write, kv_gather and paged_attention. Whatever a peer needs in a layout of its own is made untimed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from kernproof._backends import declare
from kernproof._integers import ceil_div
from kernproof.conformance.peers import peer, translated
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
    only = {f"{name}.layout": _DENSE_HEADS for name in ("key", "value", "slots")}
    # It takes the key cache's strides for both caches.
    only |= {f"{name}.layout": ["contiguous", "fenced", "unaligned"] for name in ("key_cache", "value_cache")}

    @declare(only=only)
    def run(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        one = torch.ones((), device=key.device)
        kernels.triton_reshape_and_cache_flash(key, value, key_cache, value_cache, slots, "auto", one, one)

    return run


@peer("vllm-cpp", "kv_write", package="vllm-cpu", is_mark=True)
def vllm_cpp_write() -> Callable[..., Any]:
    """A mark, since it orders each page in its own way."""
    write = vllm_cpp().cpu_attn_reshape_and_cache.default
    writes_fp8 = torch.backends.cpu.get_cpu_capability() == "AVX512"

    def translate(values: Values) -> Values:
        blocks, size, heads, width = values["key_cache"].shape
        size, blocks = (size, blocks) if values["kv_cache_dtype"] == "auto" else (32, blocks * size // 32)
        caches = {name: values[name].view(blocks, heads, size, width) for name in ("key_cache", "value_cache")}
        return values | caches | _scales(values)

    only = {"key_cache.layout": ["contiguous"], "value_cache.layout": ["contiguous"], "scales": ["none", "scalar"]}

    @translated(translate)
    @declare(only=only | {"kv_cache_dtype": ["auto", "fp8"] if writes_fp8 else ["auto"]})
    def run(*tensors: Tensor, kv_cache_dtype: str, k_scale: float, v_scale: float) -> None:
        write(*tensors, "vec16" if kv_cache_dtype == "auto" else "vec", k_scale, v_scale, kv_cache_dtype)

    return run


def _scales(values: Values) -> dict[str, float]:
    return {name: 1.0 if values[name] is None else float(values[name]) for name in ("k_scale", "v_scale")}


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
    """fp8 codes come without their scales, so that writing them again rounds nothing."""
    tensors = (values[name] for name in ("key_cache", "value_cache", "block_table", "seq_lens"))
    return kv_gather(*tensors, dtype=values["query"].dtype, kv_cache_dtype=values["kv_cache_dtype"])


def _sdpa(dtype: torch.dtype | None) -> Callable[..., Any]:
    """On keys and values that are already gathered. A KV head's query heads count as more queries, which is faster."""

    def translate(values: Values) -> Values:
        length, count = int(values["seq_lens"][0]), int(_starts(values)[1])
        key, value = (
            each[:, :length].transpose(1, 2).to(dtype or each.dtype).contiguous() for each in _gathered(values)
        )
        is_seen = torch.arange(length) <= torch.arange(length - count, length)[:, None]
        mask = is_seen.repeat(values["query"].shape[1] // key.shape[1], 1) if count > 1 else None
        return values | {"key_cache": key, "value_cache": value, "block_table": mask}

    @translated(translate)
    @declare(only={"lengths": ["equal"], "phase": ["decode", "prefill"], **_SMALL})
    def run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, seq_lens: Tensor, query_start_loc: Any) -> Tensor:
        sequences, heads, _, width = key.shape
        rows = query.view(sequences, len(query) // sequences, heads, -1, width).permute(0, 2, 3, 1, 4)
        result = scaled_dot_product_attention(rows.flatten(2, 3).to(key.dtype), key, value, mask)
        return result.view(rows.shape).permute(0, 3, 1, 2, 4).reshape(query.shape).to(query.dtype)

    return run


peer("torch-sdpa", "paged_attention", package="torch", timed_only=True)(partial(_sdpa, None))
peer("torch-sdpa-f32", "paged_attention", package="torch", timed_only=True)(partial(_sdpa, torch.float32))


def _vllm_cpp_attention(repage: bool) -> Callable[..., Any]:
    """With `repage` it gets blocks of 32 tokens, which its wider kernel needs. On AVX-512 that one also reads fp8."""
    ops = vllm_cpp()

    def translate(values: Values) -> Values:
        key, value, table = values["key_cache"], values["value_cache"], values["block_table"]
        if repage:
            key, value = (each.view(-1, 32, *each.shape[2:]) for each in _gathered(values))
            table = torch.arange(len(key)).view(len(table), -1)
        (blocks, size, heads, width), isa = key.shape, "vec" if repage else "vec16"
        slots, scales, stored_as = torch.arange(blocks * size), _scales(values), values["kv_cache_dtype"]
        caches = [values["key_cache"].new_empty(blocks, heads, size, width) for _ in range(2)]
        tokens = (each.flatten(0, 1).contiguous() for each in (key, value))
        ops.cpu_attn_reshape_and_cache(*tokens, *caches, slots, isa, 1.0, 1.0, stored_as)
        lengths, starts, window = values["seq_lens"].int(), _starts(values).int(), values["sliding_window"] or -1
        sizes = (len(lengths), values["query"].shape[1], heads, width)
        mask = (values["causal"], window)
        plan = ops.get_scheduler_metadata(*sizes, lengths, key.dtype, starts, *mask, isa, True, None, stored_as)
        indices = {"block_table": table.int(), "seq_lens": (lengths, plan), "query_start_loc": starts}
        return values | scales | indices | {"key_cache": caches[0], "value_cache": caches[1], "sliding_window": window}

    reads_fp8 = repage and torch.backends.cpu.get_cpu_capability() == "AVX512"
    only = {"D": _VLLM_CPU_HEADS, "size": [16, 32, 64], "unused": ["zero", "stale"], **_SMALL}
    only |= {"kv_cache_dtype": ["auto", "fp8"] if reads_fp8 else ["auto"], "scales": ["none", "scalar"]}
    only |= {"sinks": ["none", "query_dtype"]}

    @translated(translate)
    @declare(contiguous=True, only=only)
    def run(
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        block_table: Tensor,
        seq_lens: tuple[Tensor, Tensor],
        query_start_loc: Tensor,
        scale: float | None,
        causal: bool,
        sliding_window: int,
        soft_cap: float | None,
        alibi_slopes: Tensor | None,
        sinks: Tensor | None,
        kv_cache_dtype: str,
        k_scale: float,
        v_scale: float,
        out: Tensor,
    ) -> None:
        (lengths, plan), scale = seq_lens, query.shape[2] ** -0.5 if scale is None else scale
        ops.cpu_attention_with_kv_cache(
            *(query, key_cache, value_cache, out, query_start_loc, lengths, scale, causal, alibi_slopes),
            *(sliding_window, block_table, soft_cap or 0.0, plan, sinks, None, k_scale, v_scale, kv_cache_dtype),
        )

    return run


peer("vllm-cpp", "paged_attention", package="vllm-cpu")(partial(_vllm_cpp_attention, False))
peer("vllm-cpp-blocks-of-32", "paged_attention", package="vllm-cpu", timed_only=True)(
    partial(_vllm_cpp_attention, True)
)


@peer("vllm-cpp-sgl", "paged_attention", package="vllm-cpu")
def sglang_attention() -> Callable[..., Any]:
    """SGLang's kernels, which vLLM ships for latent attention. They take our cache as it is, and a slot per token."""
    ops = vllm_cpp("decode_attention_cpu", "extend_attention_cpu")

    def translate(values: Values) -> Values:
        query, table, size = values["query"], values["block_table"], values["key_cache"].shape[1]
        key, value = (values[name].flatten(0, 1) for name in ("key_cache", "value_cache"))
        slots, lengths = (table[:, :, None] * size + torch.arange(size)).flatten(1), values["seq_lens"].long()
        batch, options = (slots, torch.arange(len(table)), lengths), (query.shape[2] ** -0.5, 0.0, False, 0, None, None)
        call: tuple[Any, ...]
        if values["query_start_loc"] is None:
            splits = ceil_div(torch.get_num_threads(), max(len(table), 1))
            partial_sums = torch.empty(*query.shape[:2], splits, query.shape[2] + 1)
            call = ops.decode_attention_cpu, (key, value), (None, None, None, partial_sums, *batch, *options)
        else:
            starts = values["query_start_loc"].long()
            counts, position = starts.diff(), torch.arange(slots.shape[1])
            new = slots[(position >= (lengths - counts)[:, None]) & (position < lengths[:, None])]
            chunks = (counts, starts[:-1], max(counts.tolist(), default=0))
            call = ops.extend_attention_cpu, (key[new], value[new]), (key, value, *batch, *chunks, *options)
        return values | {"block_table": call}

    only = {"lengths": ["ragged", "equal", "edges"], **_SMALL}
    flushes = {"subnormals": "flush"}

    @translated(translate)
    @declare(dtypes="bf16", contiguous=True, multiple_of={"D": 32}, only=only, conventions=flushes)
    def run(
        query: Tensor, keys: Tensor, values: Tensor, call: Any, seq_lens: Tensor, query_start_loc: Any, out: Tensor
    ) -> None:
        attend, leading, trailing = call
        attend(query, *leading, out, *trailing)

    return run


@peer("vllm-triton", "paged_attention", package="vllm")
def vllm_triton_attention() -> Callable[..., Any]:
    kernels = vllm_module("v1.attention.ops.triton_unified_attention")

    def translate(values: Values) -> Values:
        """It reads the table a whole tile at a time, so the rows are padded. Few decodes are split into 16 segments."""
        query, table, (_, size, heads, width) = values["query"], values["block_table"], values["key_cache"].shape
        most_split = 128 // heads
        sums = query.new_empty(most_split, query.shape[1], 16, 1 << (width - 1).bit_length(), dtype=torch.float32)
        segments = (most_split, 16, sums, *sums.new_empty(2, *sums.shape[:3]))
        starts = _starts(values)
        return values | {
            "block_table": pad(table, (0, ceil_div(128, size))),
            "seq_lens": (values["seq_lens"], table.shape[1] * size, segments),
            "query_start_loc": (starts, max(starts.diff().tolist(), default=0)),
        }

    @translated(translate)
    @declare(contiguous=True, conventions={"products": "tf32"})
    def run(
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        block_table: Tensor,
        seq_lens: tuple[Tensor, int, tuple[Any, ...]],
        query_start_loc: tuple[Tensor, int],
        scale: float | None,
        causal: bool,
        sliding_window: int | None,
        out: Tensor,
    ) -> None:
        lengths, longest, segments = seq_lens
        kernels.unified_attention(
            *(query, key_cache, value_cache, out, *query_start_loc, lengths, longest),
            *(query.shape[2] ** -0.5 if scale is None else scale, causal),
            *((sliding_window - 1, 0) if sliding_window else (-1, -1), block_table, 0.0, None, None, None, *segments),
        )

    return run
