"""Random caches and NVFP4 pages. Codes are decoded by ml_dtypes, and views are held against byte addresses."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernproof.reference.kv_cache import (
    STR_DTYPE_TO_TORCH_DTYPE,
    create_kv_caches_with_random,
    create_kv_caches_with_random_flash,
    get_kv_cache_torch_dtype,
    nvfp4_kv_cache_full_dim,
    nvfp4_split_data_scale,
)

NVFP4 = [name for name in STR_DTYPE_TO_TORCH_DTYPE if name.startswith("nvfp4")]
INTEGERS = ["int8", "int8_per_token_head", "int4_per_token_head", torch.int8]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8]
DTYPES += [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]
FLOATS = [name for name in STR_DTYPE_TO_TORCH_DTYPE if name not in NVFP4 + INTEGERS] + DTYPES + ["auto", "FP8_E5M2"]
BOTH = [create_kv_caches_with_random, create_kv_caches_with_random_flash]


def read(codes, dtype):
    return codes.contiguous().view(torch.uint8).numpy().view(dtype).astype(np.float64)


def values_of(cache, kind):
    if kind in NVFP4:
        data, scales = nvfp4_split_data_scale(cache)
        codes = read(torch.stack([data & 15, data >> 4], dim=-1).flatten(-2), ml_dtypes.float4_e2m1fn)
        return codes * read(scales, ml_dtypes.float8_e4m3fn).repeat(16, axis=-1)
    if cache.dtype == torch.uint8:
        return read(cache, ml_dtypes.float8_e5m2 if "e5m2" in str(kind).lower() else ml_dtypes.float8_e4m3fn)
    return cache.double().numpy()


def as_bytes(caches):
    return torch.cat([cache.contiguous().view(torch.uint8).flatten() for side in caches for cache in side])


def addresses(tensor):
    return torch.arange(tensor.untyped_storage().nbytes()).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


@pytest.mark.parametrize("kind", FLOATS + NVFP4, ids=str)
def test_values_are_finite_and_spread_within_the_bound(kind):
    for create in BOTH[kind in NVFP4 :]:
        for head_size in (16, 48, 80, 128, 576, 8192):
            keys, values = create(2, 8, 1, 2, head_size, kind, "bfloat16", seed=head_size)
            for cache in keys + values:
                assert cache.dtype == get_kv_cache_torch_dtype(kind, "bfloat16")
                scaled = values_of(cache, kind) * head_size**0.5
                assert np.abs(values_of(cache, kind)).max() <= head_size**-0.5
                assert scaled.min() < -0.5 < 0.5 < scaled.max()
                assert len(np.unique(scaled)) > 8


@pytest.mark.parametrize("create", BOTH)
@pytest.mark.parametrize("kind", INTEGERS, ids=str)
def test_integer_codes_cover_their_range(create, kind):
    assert len(as_bytes(create(4, 16, 1, 2, 64, kind, seed=0)).unique()) == 256


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.tuples(*(st.integers(least, 3) for least in (0, 1, 0, 1, 1))), st.sampled_from(FLOATS + INTEGERS + NVFP4))
def test_shapes_strides_and_sharing(sizes, kind):
    blocks, size, layers, heads, head_size = *sizes[:4], 32 * sizes[4]
    stored = head_size * 9 // 16 if kind in NVFP4 else head_size // 2 if kind == "int4_per_token_head" else head_size
    for layout, order in (("NHD", (0, 1, 2, 3)), ("hnd", (0, 2, 1, 3))):
        keys, values = create_kv_caches_with_random_flash(
            blocks, size, layers, heads, head_size, kind, "half", cache_layout=layout
        )
        assert len(keys) == len(values) == layers
        assert blocks == 0 or len({key.untyped_storage().data_ptr() for key in keys}) == layers
        for key, value in zip(keys, values, strict=True):
            assert key.shape == value.shape == (blocks, size, heads, stored)
            assert key.untyped_storage().data_ptr() == value.untyped_storage().data_ptr()
            in_memory_order = torch.stack([addresses(side).permute(order) for side in (key, value)], dim=1)
            assert in_memory_order.flatten().tolist() == list(range(2 * key.numel()))

    if kind not in NVFP4:
        keys, values = create_kv_caches_with_random(blocks, size, layers, heads, head_size, kind, "half")
        x = 16 // get_kv_cache_torch_dtype(kind, "half").itemsize
        assert [key.shape for key in keys] == [(blocks, heads, stored // x, size, x)] * layers
        assert [value.shape for value in values] == [(blocks, heads, stored, size)] * layers
        assert all(cache.is_contiguous() for cache in keys + values)


@pytest.mark.parametrize("create", BOTH)
@pytest.mark.parametrize("kind", ["float", "bfloat16", "fp8", "int8"])
def test_a_seed_fixes_the_bytes_and_leaves_torchs_generator_alone(create, kind):
    state = torch.get_rng_state()
    keys, values = create(2, 4, 2, 2, 32, kind, seed=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(as_bytes([keys, values]), as_bytes(create(2, 4, 2, 2, 32, kind, seed=0)))
    assert not torch.equal(as_bytes([keys, values]), as_bytes(create(2, 4, 2, 2, 32, kind, seed=1)))
    assert len({as_bytes([[cache]]).numpy().tobytes() for cache in keys + values}) == 4


def test_every_block_of_a_large_cache_is_filled_afresh():
    [keys], _ = create_kv_caches_with_random_flash(70, 16, 1, 8, 128, "half", seed=0)
    assert len(keys[:, -1, -1].unique(dim=0)) == 70
    assert keys.flatten(1).float().std(dim=1).min() > 0.5 * 128**-0.5


@pytest.mark.parametrize("create", BOTH)
def test_the_device_is_the_one_named_or_torchs_default(create):
    assert create(1, 2, 1, 1, 16, "fp8", seed=0, device="meta")[0][0].is_meta
    with torch.device("meta"):
        assert create(1, 2, 1, 1, 16, "fp8", seed=0)[0][0].is_meta
        on_cpu = create(1, 2, 1, 1, 16, "fp8", seed=0, device="cpu")
    assert torch.equal(as_bytes(on_cpu), as_bytes(create(1, 2, 1, 1, 16, "fp8", seed=0)))


@pytest.mark.parametrize(
    ("create", "change", "message"),
    [
        (BOTH[0], {"head_size": 20}, "multiple of 8, got 20"),
        (BOTH[0], {"head_size": 6, "cache_dtype": "float"}, "multiple of 4, got 6"),
        (BOTH[0], {"head_size": 24, "cache_dtype": "fp8_e5m2"}, "multiple of 16, got 24"),
        (BOTH[0], {"head_size": 48, "cache_dtype": "int4_per_token_head"}, "multiple of 32, got 48"),
        (BOTH[0], {"cache_dtype": "nvfp4"}, "use create_kv_caches_with_random_flash"),
        (BOTH[0], {"num_blocks": -1}, "num_blocks must be at least 0"),
        (BOTH[1], {"head_size": 24, "cache_dtype": "nvfp4"}, "multiple of 16, got 24"),
        (BOTH[1], {"head_size": 3, "cache_dtype": "int4_per_token_head"}, "multiple of 2, got 3"),
        (BOTH[1], {"head_size": 0}, "head_size must be at least 1"),
        (BOTH[1], {"cache_layout": "NDH"}, "NHD, HND"),
        (BOTH[1], {"cache_dtype": "fp7"}, "known ones are auto, float"),
        (BOTH[1], {"cache_dtype": torch.int32}, "not torch.int32"),
    ],
)
def test_bad_arguments_are_refused(create, change, message):
    good = {"num_blocks": 1, "block_size": 2, "num_layers": 1, "num_heads": 1, "head_size": 32, "cache_dtype": "half"}
    with pytest.raises(ValueError, match=message):
        create(**good | change)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 3), st.tuples(*[st.integers(1, 3)] * 3), st.booleans(), st.integers(0, 5), st.integers(0, 40))
def test_a_page_is_all_its_data_then_all_its_scales(blocks, sizes, transposed, offset, gap):
    outer, inner, groups = sizes
    full_dim = nvfp4_kv_cache_full_dim(16 * groups)
    page = outer * inner * full_dim
    # An axis of size 1 may have any stride.
    strides = (page + gap, inner * full_dim if outer > 1 else 1, full_dim if inner > 1 else 7, 1)
    memory = torch.zeros(offset + 3 * (page + gap), dtype=torch.uint8)
    order = (0, 2, 1, 3) if transposed else (0, 1, 2, 3)
    side = memory.as_strided((blocks, outer, inner, full_dim), strides, offset).permute(order)

    data, scales = nvfp4_split_data_scale(side)
    assert (data.dtype, data.shape) == (torch.uint8, (*side.shape[:3], 8 * groups))
    assert (scales.dtype, scales.shape) == (torch.float8_e4m3fn, (*side.shape[:3], groups))
    assert data.untyped_storage().data_ptr() == scales.untyped_storage().data_ptr() == memory.data_ptr()
    found = torch.cat([addresses(part).permute(order).flatten(1) for part in (data, scales)], dim=1)
    assert torch.equal(found, addresses(side).permute(order).flatten(1))


def test_page_offsets_pass_32_bits():
    values = torch.empty(2**16 + 1, 2, 16, 32, 72, dtype=torch.uint8, device="meta")[:, 1]
    _, scales = nvfp4_split_data_scale(values)
    assert scales[-1].storage_offset() == values[-1].storage_offset() + 16 * 32 * 64 > 2**32


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda side: side[0], "is uint8"),
        (lambda side: side.view(torch.int8), "is uint8"),
        (lambda side: side[..., :16], "multiple of 9"),
        (lambda side: side[..., :9], "one run of bytes"),
        (lambda side: side[..., ::2], "one run of bytes"),
        (lambda side: side[:, :, :2], "one run of bytes"),
        (lambda side: side[:, :1].expand(2, 4, 4, 18), "one run of bytes"),
    ],
)
def test_what_is_no_nvfp4_cache_is_refused(spoil, message):
    with pytest.raises(ValueError, match=message):
        nvfp4_split_data_scale(spoil(torch.zeros(2, 4, 4, 18, dtype=torch.uint8)))
