"""The embedding and the logits against whole matrices with the adapter merged in, added tokens included."""

import math

import pytest
import torch

import kernproof
from kernproof.conformance.layers.samples import whole_numbers
from kernproof.conformance.lora.samples import use_slots, whole_pair
from kernproof.conformance.ranks import run_on_ranks
from kernproof.reference.layers import LogitsProcessor, ParallelLMHead, VocabParallelEmbedding
from kernproof.reference.lora import LogitsProcessorWithLoRA, LoRAConfig, from_layer

VOCABULARY, HIDDEN = 70, 12
CONFIG = LoRAConfig(max_lora_rank=4, lora_extra_vocab_size=3)
ADDED = {0: 3, 1: 0, 2: 1}
"""The number of tokens that the adapter in each slot adds."""


def with_adapters(layer, is_head):
    """Each slot's merged matrix. Every slot has held a larger adapter before."""
    merged = {-1: whole_numbers(VOCABULARY, HIDDEN)}
    for slot, count in ADDED.items():
        for rank, added in ((4, 3), (slot + 1, count)):
            rows, (a, b) = whole_numbers(added, HIDDEN, seed=slot), whole_pair(VOCABULARY + added, rank, HIDDEN, slot)
            layer.set_lora(slot, *((b.T, a.T) if is_head else (a, b)), rows if added else None)
        merged[slot] = torch.cat([merged[-1], rows]) + a @ b
    return merged


def embedding(ops=None):
    base = VocabParallelEmbedding(VOCABULARY, HIDDEN, ops=ops)
    base.weight_loader(base.weight, whole_numbers(VOCABULARY, HIDDEN))
    layer = from_layer(base, 3, CONFIG, [])
    return layer, with_adapters(layer, is_head=False)


def check_embedding_and_logits(on_kernels):
    ops = kernproof.ops if on_kernels else None
    slots, tokens = [0, 0, -1, 2, 1, 2, -1, 0], [72, 3, 69, 70, 69, 0, 5, 70]
    layer, merged = embedding(ops)
    use_slots(layer, slots)
    expected = torch.stack([merged[slot][token] for slot, token in zip(slots, tokens, strict=True)])
    assert torch.equal(layer(torch.tensor(tokens).view(2, 4)), expected.view(2, 4, HIDDEN))

    head, hidden = ParallelLMHead(VOCABULARY, HIDDEN, ops=ops), whole_numbers(8, HIDDEN)
    head.weight_loader(head.weight, whole_numbers(VOCABULARY, HIDDEN))
    for scale, cap in ((1.0, None), (0.5, 256.0)):
        layer = LogitsProcessorWithLoRA(LogitsProcessor(VOCABULARY, scale=scale, soft_cap=cap), HIDDEN)
        layer.create_lora_weights(3, CONFIG)
        merged = with_adapters(layer, is_head=True)
        for batch in (slots, [-1] * 8):
            use_slots(layer, batch)
            logits = layer(head, hidden.view(2, 4, HIDDEN))
            assert logits.shape == (2, 4, VOCABULARY + 3)
            for got, row, slot in zip(logits.flatten(0, 1), hidden, batch, strict=True):
                raw = merged[slot] @ row
                torch.testing.assert_close(got[: len(raw)], scale * (cap * (raw / cap).tanh() if cap else raw))
                assert (got[len(raw) :] == -math.inf).all()


@pytest.mark.parametrize(("tp", "on_kernels"), [(1, False), (2, True), (3, False)])
def test_they_equal_merged_weights(tp, on_kernels):
    run_on_ranks(check_embedding_and_logits, on_kernels, tp=tp) if tp > 1 else check_embedding_and_logits(on_kernels)


@pytest.mark.parametrize(("slot", "token"), [(2, 71), (1, 70), (-1, 70), (0, 73), (0, -1)])
def test_a_token_that_its_own_adapter_lacks_is_refused(slot, token):
    layer, _ = embedding()
    use_slots(layer, [0, slot])

    with pytest.raises(ValueError, match=f"token {token} is outside its vocabulary"):
        layer(torch.tensor([72, token]))


def test_more_added_tokens_than_there_is_room_for_are_refused():
    layer, _ = embedding()

    with pytest.raises(ValueError, match="adds 4 tokens, but lora_extra_vocab_size is 3"):
        layer.set_lora(0, *whole_pair(VOCABULARY, 1, HIDDEN, 0), torch.ones(4, HIDDEN))
