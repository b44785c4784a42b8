"""Attention's variants against transformers and torch, and their bad input."""

import math
import struct
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kernproof import ArgumentError
from kernproof._backends.triton import launchers
from kernproof._harness import Draw
from kernproof.conformance.calls import arguments_of
from kernproof.conformance.specs import parse_line
from kernproof.reference import ops
from kernproof.reference.formulas import find_op

LENGTH, QUERIES = 24, 10
SEQUENCE = {
    "block_table": torch.arange(3)[None],
    "seq_lens": torch.tensor([LENGTH]),
    "query_start_loc": torch.tensor([0, QUERIES]),
}
IS_SEEN = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()[-QUERIES:]
MASK = torch.zeros(1, 1, QUERIES, LENGTH).masked_fill(~IS_SEEN, -math.inf)
QUERY, KEY, VALUE = (
    Draw(rows + size).normal((1, heads, rows, size)) * 2
    for heads, rows, size in ((4, QUERIES, 12), (2, LENGTH, 12), (2, LENGTH, 8))
)


def model(name):
    return pytest.importorskip(f"transformers.models.{name}.modeling_{name}")


def ours(**options):
    caches = (each[0].transpose(0, 1).unflatten(0, (3, 8)) for each in (KEY, VALUE))
    return ops.paged_attention(QUERY[0].transpose(0, 1), *caches, **SEQUENCE, value_size=8, **options)


def sdpa(mask):
    return scaled_dot_product_attention(QUERY, KEY, VALUE, mask, enable_gqa=True)[0].transpose(0, 1)


def test_sinks_are_those_of_gpt_oss():
    layer = SimpleNamespace(num_key_value_groups=2, sinks=torch.tensor([5.0, -1.0, 9.0, 7.0]), training=False)

    expected, _ = model("gpt_oss").eager_attention_forward(layer, QUERY, KEY, VALUE, MASK, scaling=0.3)

    torch.testing.assert_close(ours(sinks=layer.sinks, scale=0.3), expected[0])


def test_the_soft_cap_is_that_of_gemma_2():
    layer = SimpleNamespace(num_key_value_groups=2, training=False)

    expected, _ = model("gemma2").eager_attention_forward(layer, QUERY, KEY, VALUE, MASK, scaling=0.3, softcap=4.0)

    torch.testing.assert_close(ours(soft_cap=4.0, scale=0.3), expected[0])


def test_alibi_is_that_of_bloom():
    bias = model("bloom").build_alibi_tensor(torch.ones(1, LENGTH), 4, torch.float32)

    torch.testing.assert_close(ours(alibi_slopes=bias[:, 0, 1]), sdpa(MASK + bias))


def test_chunks_are_those_of_llama_4():
    is_seen = pytest.importorskip("transformers.masking_utils").chunked_causal_mask_function(
        5, torch.zeros(1, dtype=torch.long)
    )

    expected = sdpa(is_seen(0, 0, torch.arange(LENGTH - QUERIES, LENGTH)[:, None], torch.arange(LENGTH)))

    torch.testing.assert_close(ours(chunk_size=5), expected)


def test_torchs_parts_merge_into_the_whole():
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    key = KEY.repeat_interleave(2, 1)
    parts = [flash(QUERY, each, each.flip(3)) for each in (*key.split([5, 19], 2), key)]
    outputs, lses = (torch.cat(each).transpose(1, 2) for each in zip(*parts, strict=True))
    ours(causal=False, lse=(lse := torch.empty(QUERIES, 4)))

    torch.testing.assert_close(ops.merge_attention(outputs[:2], lses[:2]), (outputs[2], lses[2]))
    torch.testing.assert_close(lse, lses[2])


def test_latent_attention_is_that_of_deepseek_v3():
    deepseek, draw = model("deepseek_v3"), Draw(0)
    sizes = {"kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 5, "q_lora_rank": None}
    config = deepseek.DeepseekV3Config(
        hidden_size=32, num_attention_heads=4, num_key_value_heads=4, **sizes, attn_implementation="eager"
    )
    layer, x = deepseek.DeepseekV3Attention(config, 0).requires_grad_(False), draw.normal((LENGTH, 32))
    for parameter in layer.parameters():
        parameter.copy_(draw.normal(parameter.shape) / 3)
    unrotated = torch.ones(1, LENGTH, 4), torch.zeros(1, LENGTH, 4)
    expected = layer(x[None], unrotated, torch.full((1, 1, LENGTH, LENGTH), -math.inf).triu(1))[0][0, -QUERIES:]

    to_keys, to_values = layer.kv_b_proj.weight.view(4, 11, 16).split([6, 5], 1)
    plain, rotary = layer.q_proj(x[-QUERIES:]).view(QUERIES, 4, 10).split([6, 4], 2)
    query = torch.cat([torch.einsum("thd,hdc->thc", plain, to_keys), rotary], 2)
    latent, rotary = layer.kv_a_proj_with_mqa(x).split([16, 4], 1)
    cache = torch.cat([layer.kv_a_layernorm(latent), rotary], 1).view(3, 8, 20)
    output = ops.mla_attention(query, cache, **SEQUENCE, scale=layer.scaling, value_size=16)

    torch.testing.assert_close(layer.o_proj(torch.einsum("thc,hvc->thv", output, to_values).flatten(1)), expected)


def test_a_token_of_fp8_ds_mla_has_656_bytes(own_backend):
    token = bytes([0x38] * 512) + struct.pack("<4f", 1, 2, 3, 4) + bytes([0xC0, 0x3F] * 64)  # ones, scales, and 1.5
    tensors = (
        torch.ones(1, 1, 576),
        torch.tensor([[list(token)]], dtype=torch.uint8),
        torch.tensor([[0]]),
        torch.tensor([1]),
    )
    lse = torch.empty(1, 1, device=own_backend.device)
    attend = own_backend.dispatcher(find_op("mla_attention"))

    output = attend(*(each.to(own_backend.device) for each in tensors), 0.5, kv_cache_dtype="fp8_ds_mla", lse=lse)

    assert output.flatten().tolist() == [scale for scale in (1, 2, 3, 4) for _ in range(128)]
    assert lse.item() == pytest.approx(0.5 * (128 * 10 + 64 * 1.5))


@pytest.mark.parametrize("index", [-2, 8, 2**40])
def test_a_listed_token_out_of_range_is_refused(own_backend, index):
    given = arguments_of(
        parse_line("mla_attention:B=1,L=9,Q=2,phase=prefill,tokens=packed,topk=3,lse=yes,seed=1"), own_backend.device
    )
    given["token_indices"][0, 1], before = index, given["lse"].clone()

    with pytest.raises(ArgumentError, match=rf"token_indices\[0, 1\] is {index}, but must be from -1 to 7"):
        own_backend.dispatcher(find_op("mla_attention"))(**given, validate=True)
    assert torch.equal(given["lse"], before)


def test_triton_takes_a_listed_token_out_of_range_as_padding():
    pytest.importorskip("triton")
    op, device = find_op("mla_attention"), "cuda" if torch.cuda.is_available() else "cpu"
    given = arguments_of(parse_line("mla_attention:B=1,L=9,H=2,C=32,size=4,tokens=packed,topk=6"), device)
    given["token_indices"][0, :4] = -1
    expected = op(**given)
    given["token_indices"][0, :4] = torch.tensor([9, -5, 2**32 + 1, 10**6])

    launchers()[op.name](*((op.defaults | given)[name] for name in op.arguments), got := torch.empty_like(expected))

    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("option", [{"chunk_size": 4}, {"alibi_slopes": torch.ones(4)}])
def test_positions_need_a_causal_mask(option):
    with pytest.raises(ArgumentError, match="needs causal=True"):
        ours(causal=False, **option)
