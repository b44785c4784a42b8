"""The reference beside the processors of transformers, on SmolLM2's logits. docs/logits.md lists the differences."""

import math

import pytest
import torch

from kernproof.reference import logits as ours

theirs = pytest.importorskip("transformers")


def truncated(logits, k=0, p=1.0):
    result, rows = logits.clone(), (len(logits),)
    ours.top_k_top_p(result, torch.full(rows, k), torch.full(rows, p))
    return result


@pytest.mark.parametrize(("k", "p"), [(1, 1.0), (50, 1.0), (50, 0.9), (0, 0.5), (0, 0.9)])
def test_top_k_and_top_p(smollm2, k, p):
    # In float64, so that their sums do not move the boundary.
    expected = theirs.TopKLogitsWarper(k or 2**20)(None, smollm2.logits.double())
    expected = theirs.TopPLogitsWarper(torch.tensor(p).item())(None, expected) if p < 1 else expected
    assert torch.equal(truncated(smollm2.logits, k, p), expected.float())


def test_min_p(smollm2):
    result = smollm2.logits.clone()
    ours.min_p(result, torch.full((len(result),), 0.0625))
    assert torch.equal(result, theirs.MinPLogitsWarper(0.0625)(None, smollm2.logits.double()).float())


def test_repetition_penalty(smollm2):
    result, rows = smollm2.logits.clone(), len(smollm2.ids)
    ids, zeros = torch.tensor(smollm2.ids).expand(rows, -1), torch.zeros(rows)
    ours.apply_penalties(result, ids[:, :4], ids[:, 4:], zeros, zeros, torch.full((rows,), 1.25))
    assert torch.equal(result, theirs.RepetitionPenaltyLogitsProcessor(1.25)(ids, smollm2.logits))


def test_processors(smollm2):
    ids, logits = smollm2.ids, smollm2.logits[-1:]
    words = [[*ids[-2:], 7], [ids[0], 8], [9]]
    pairs = [
        (ours.NoBadWordsLogitsProcessor(words), theirs.NoBadWordsLogitsProcessor(words)),
        (ours.LogitBiasLogitsProcessor({3: 2.5}), theirs.SequenceBiasLogitsProcessor([[[3], 2.5]])),
        (
            ours.MinTokensLogitsProcessor(len(ids) - 3, [2]),
            theirs.MinNewTokensLengthLogitsProcessor(4, len(ids) - 3, 2),
        ),
        (
            ours.MinTokensLogitsProcessor(len(ids) - 4, [2]),
            theirs.MinNewTokensLengthLogitsProcessor(4, len(ids) - 4, 2),
        ),
        (ours.TemperatureLogitsProcessor(0.75), theirs.TemperatureLogitsWarper(0.75)),
        (ours.AllowedTokenIdsLogitsProcessor([5, 6]), theirs.PrefixConstrainedLogitsProcessor(lambda *_: [5, 6], 1)),
    ]
    for processor, expected in pairs:
        result = ours.TransformersLogitsProcessor([processor], 4)(torch.tensor([ids]), logits)
        assert torch.equal(result, expected(torch.tensor([ids]), logits)), processor


def test_prompt_logprobs_are_the_loss(smollm2):
    positions = ours.build_prompt_logprobs(smollm2.logits, smollm2.ids, 3, decode=smollm2.tokenizer.decode)
    chosen = [entries[token] for entries, token in zip(positions[1:], smollm2.ids[1:], strict=True)]
    loss = smollm2.model.loss_function(smollm2.logits[None], torch.tensor([smollm2.ids]), smollm2.logits.shape[1])
    assert positions[0] is None
    assert -sum(each.logprob for each in chosen) / len(chosen) == pytest.approx(float(loss), rel=1e-5)
    assert "".join(each.decoded_token for each in chosen) == " cat sat on the mat, and the cat"
    for entries, row in zip(positions[1:], smollm2.logits, strict=False):
        assert all(entry.rank == (row >= row[token]).sum() for token, entry in entries.items())
        assert {1, 2, 3} <= {entry.rank for entry in entries.values()}


def test_our_processors_plug_into_generate(smollm2):
    length = smollm2.prompts.input_ids.shape[1]

    def generated(**options):
        return smollm2.model.generate(**smollm2.prompts, max_new_tokens=2, do_sample=False, **options)[:, length:]

    processors = ours.get_bad_words_logits_processors(["Paris"], smollm2.tokenizer)
    result = generated(logits_processor=[ours.TransformersLogitsProcessor(processors, length)])
    assert "Paris" in smollm2.tokenizer.decode(generated()[1])
    assert "Paris" not in smollm2.tokenizer.decode(result[1])
    assert torch.equal(result, generated(bad_words_ids=processors[0].bad_words_ids))


def test_they_differ_on_a_word_that_starts_in_the_prompt():
    ids, logits, words = torch.tensor([[0, 1]]), torch.zeros(1, 3), [[1, 2]]
    assert theirs.NoBadWordsLogitsProcessor(words)(ids, logits)[0, 2] == -math.inf
    assert ours.TransformersLogitsProcessor([ours.NoBadWordsLogitsProcessor(words)], 2)(ids, logits)[0, 2] == 0


def test_they_differ_on_a_banned_infinity():
    logits = torch.tensor([[0.0, math.inf]])
    assert theirs.NoBadWordsLogitsProcessor([[1]])(torch.tensor([[0]]), logits)[0, 1].isnan()
    assert ours.NoBadWordsLogitsProcessor([[1]])([0], logits)[0, 1] == -math.inf


def test_they_differ_on_which_tied_tokens_stay():
    logits = torch.zeros(1, 4)
    assert theirs.TopPLogitsWarper(0.5)(None, logits).isfinite().tolist() == [[False, False, True, True]]
    assert truncated(logits, p=0.5).isfinite().tolist() == [[True, True, False, False]]


def test_they_differ_on_top_p_in_bfloat16(smollm2):
    logits = smollm2.logits.bfloat16()
    counts = [each.isfinite().sum(1) for each in (truncated(logits, p=0.9), theirs.TopPLogitsWarper(0.9)(None, logits))]
    assert not torch.equal(*counts)
