"""The vocabulary-parallel embedding and head against whole tables."""

import pytest
import torch

from kernproof.conformance.layers.samples import whole_numbers
from kernproof.conformance.ranks import run_on_ranks
from kernproof.reference.layers import LogitsProcessor, ParallelLMHead, VocabParallelEmbedding


def check_vocabulary():
    for original, added, padding in [(100, 0, 64), (5, 0, 64), (64, 7, 64), (11, 3, 1), (192, 0, 64)]:
        table, bias, hidden = whole_numbers(original + added, 6), whole_numbers(original), whole_numbers(4, 6)
        options = {"org_num_embeddings": original, "padding_size": padding}
        embedding = VocabParallelEmbedding(original + added, 6, **options)
        head = ParallelLMHead(original + added, 6, bias=True, **options).tie_weights(embedding)
        embedding.weight.fill_(torch.nan)
        embedding.weight.weight_loader(embedding.weight, table[:original])
        head.bias.weight_loader(head.bias, bias)
        assert embedding.weight.isfinite().all()
        span = embedding.added_span
        embedding.weight[span.offset :][: span.length] = table[original + span.start :][: span.length]

        tokens = torch.arange(original + added).flip(0)[None]
        assert torch.equal(embedding(tokens), table[tokens])
        gathered = embedding.tp_group.all_gather(embedding.weight, dim=0)[embedding.get_sharded_to_full_mapping()]
        assert torch.equal(gathered[: len(table)], table)
        assert not gathered[len(table) :].any()

        expected = hidden @ table[:original].T + bias
        assert torch.equal(LogitsProcessor(original + added, original)(head, hidden), expected)
        capped = LogitsProcessor(original, scale=2.0, soft_cap=32.0)(head, hidden)
        assert torch.equal(capped, 64 * torch.tanh(expected / 32))

        for unknown in (-1, original + added):
            with pytest.raises(ValueError, match=f"token {unknown} is outside"):
                embedding(torch.tensor([0, unknown]))


@pytest.mark.parametrize("tp", [1, 2, 3])
def test_ranks_together_hold_the_whole_vocabulary(tp):
    run_on_ranks(check_vocabulary, tp=tp)


def test_a_table_of_another_size_is_refused():
    embedding = VocabParallelEmbedding(10, 4)
    with pytest.raises(ValueError, match=r"expected shape \[10, 4\], got \[12, 4\]"):
        embedding.weight_loader(embedding.weight, torch.ones(12, 4))
    with pytest.raises(ValueError, match="cut differently"):
        ParallelLMHead(12, 4).tie_weights(embedding)
