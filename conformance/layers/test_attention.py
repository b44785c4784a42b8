"""The attention layers against torch's own attention, with and without the paged cache."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from kernproof.conformance.layers.samples import uniform
from kernproof.reference.layers import (
    Attention,
    AttentionMetadata,
    ColumnParallelLinear,
    CrossAttention,
    EncoderOnlyAttention,
    MLAAttention,
    PagedSequences,
    allocate_kv_caches,
)

LENGTHS = [9, 1, 6]
STEPS = [[5, 1, 0], [3, 0, 5], [1, 0, 1]]
HEADS, KV_HEADS, SIZE, SCALE = 4, 2, 16, 0.7


def sequences(width, seed, lengths=LENGTHS):
    return [uniform(length, width, seed=seed) for length in lengths]


def by_torch(query, key, value, mask=None, heads=(HEADS, KV_HEADS, KV_HEADS)):
    by_head = (x.unflatten(1, (count, -1)).transpose(0, 1) for x, count in zip((query, key, value), heads, strict=True))
    return scaled_dot_product_attention(*by_head, mask, scale=SCALE, enable_gqa=True).transpose(0, 1).flatten(1)


def paged(layer, lengths=LENGTHS):
    pages = PagedSequences(lengths, block_size=4)
    allocate_kv_caches(layer, pages.num_blocks, 4, torch.float32)
    layer.kv_cache.fill_(torch.nan)
    return pages


def assert_whole_and_stepwise(layer, inputs, expected):
    whole = layer(*map(torch.cat, inputs), AttentionMetadata.packed(LENGTHS))
    torch.testing.assert_close(whole, torch.cat(expected))
    torch.testing.assert_close(layer(*(each[0] for each in inputs)), expected[0])
    pages = paged(layer)
    for counts in STEPS:
        new = [slice(start, start + count) for start, count in zip(pages.lengths, counts, strict=True)]
        *step, wanted = (torch.cat([x[rows] for x, rows in zip(xs, new, strict=True)]) for xs in (*inputs, expected))
        torch.testing.assert_close(layer(*step, pages.extend(counts)[1]), wanted)


QKV = [sequences(HEADS * SIZE, "q"), sequences(KV_HEADS * SIZE, "k"), sequences(KV_HEADS * SIZE, "v")]


@pytest.mark.parametrize("window", [None, 1, 3])
def test_causal_attention(window):
    masks = [torch.ones(length, length).bool().tril().triu(1 - (window or length)) for length in LENGTHS]
    layer = Attention(HEADS, SIZE, SCALE, KV_HEADS, per_layer_sliding_window=window)
    assert_whole_and_stepwise(layer, QKV, list(map(by_torch, *QKV, masks)))


@pytest.mark.parametrize("window", [None, 3])
def test_encoder_attention_looks_both_ways(window):
    masks = [torch.ones(n, n).bool().tril((window or n) - 1).triu(1 - (window or n)) for n in LENGTHS]
    layer = EncoderOnlyAttention(HEADS, SIZE, SCALE, KV_HEADS, per_layer_sliding_window=window)
    output = layer(*map(torch.cat, QKV), AttentionMetadata.packed(LENGTHS))
    torch.testing.assert_close(output, torch.cat(list(map(by_torch, *QKV, masks))))


def test_cross_attention_reads_the_encoder_from_its_cache():
    queries = sequences(HEADS * SIZE, "decoder", [2, 3, 1])
    query, key, value = map(torch.cat, (queries, *QKV[1:]))
    expected = torch.cat(list(map(by_torch, queries, *QKV[1:])))
    layer, starts = CrossAttention(HEADS, SIZE, SCALE, KV_HEADS), AttentionMetadata.packed([2, 3, 1]).query_start_loc
    torch.testing.assert_close(layer(query, key, value, AttentionMetadata(starts, torch.tensor(LENGTHS))), expected)
    with pytest.raises(ValueError, match="needs both keys and values"):
        layer(query, None, None)
    encoder = paged(layer).extend(LENGTHS)[1]
    metadata = AttentionMetadata(starts, encoder.seq_lens, encoder.block_table, encoder.slot_mapping)
    torch.testing.assert_close(layer(query, key, value, metadata), expected)
    torch.testing.assert_close(layer(query, None, None, metadata), expected)


def test_latent_attention_equals_its_absorbed_form():
    nope, rope, value_size, rank = 8, 4, 6, 10
    projection = ColumnParallelLinear(rank, HEADS * (nope + value_size), bias=False)
    projection.weight.copy_(uniform(*projection.weight.shape))
    to_key, to_value = projection.weight.view(HEADS, -1, rank).split([nope, value_size], dim=1)

    def absorbed(q, latent, k_pe):
        q_nope, q_pe = q.unflatten(1, (HEADS, -1)).split([nope, rope], dim=2)
        query = torch.cat([torch.einsum("thn,hnr->thr", q_nope, to_key), q_pe], 2).flatten(1)
        mask = torch.ones(len(q), len(q)).bool().tril()
        mixed = by_torch(query, torch.cat([latent, k_pe], 1), latent, mask, (HEADS, 1, 1))
        return torch.einsum("thr,hvr->thv", mixed.unflatten(1, (HEADS, rank)), to_value).flatten(1)

    inputs = [sequences(HEADS * (nope + rope), "q"), sequences(rank, "c"), sequences(rope, "pe")]
    layer = MLAAttention(HEADS, SCALE, nope, rope, value_size, None, rank, projection)
    assert_whole_and_stepwise(layer, inputs, list(map(absorbed, *inputs)))


def test_misuse_is_named():
    pages, layer = PagedSequences([2]), Attention(1, 2, 1.0, prefix="attn")
    x = torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="attn has no cache"):
        layer(x, x, x, pages.extend([2])[1])
    with pytest.raises(ValueError, match=r"\[2\] cannot grow by \[1\]"):
        pages.extend([1])
    with pytest.raises(ValueError, match=r"takes \[tokens, 1 \* 2\], got \[2, 4\]"):
        layer(torch.ones(2, 4), x, x)
