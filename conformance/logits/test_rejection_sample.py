"""rejection_sample's output has the target's distribution, and the acceptance rate of transformers."""

import math

import pytest
import torch

from kernproof._backends.triton import launchers
from kernproof.conformance.calls import arguments_of
from kernproof.conformance.specs import parse_line
from kernproof.reference import ops
from kernproof.reference.formulas import find_op

TARGET = torch.tensor([[0.5, 0.3, 0.2, 0.0], [0.1, 0.2, 0.3, 0.4], [0.0, 0.7, 0.1, 0.2]])
DRAFT = torch.tensor([[0.2, 0.2, 0.4, 0.2], [0.4, 0.3, 0.2, 0.1]])


def sampled(draft, ids):
    seeds = torch.arange(len(ids))
    return ops.rejection_sample(TARGET.expand(len(ids), 3, 4), draft.expand(len(ids), 2, 4), ids, seeds, seeds * 0)


def assert_shares(tokens, expected, draws):
    """Within five standard deviations."""
    assert (torch.bincount(tokens, minlength=len(expected)) / len(tokens) - expected).abs().max() < 2.5 / math.sqrt(
        draws
    )


@pytest.mark.parametrize("draft", [DRAFT, TARGET[:2], torch.eye(4)[[2, 0]]], ids=["other", "same", "one-hot"])
def test_each_token_has_the_targets_distribution(draft):
    ids = draft.multinomial(100_000, replacement=True, generator=torch.Generator().manual_seed(0)).T

    for place, tokens in enumerate(sampled(draft, ids).T):
        assert_shares(tokens[tokens >= 0], TARGET[place], (tokens >= 0).sum())


def test_outcomes_are_as_frequent_as_in_transformers():
    verify = pytest.importorskip("transformers.generation.utils")._speculative_sampling
    ids, draws = torch.tensor([[2, 1]]), 2000
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        theirs = [verify(ids, DRAFT.log()[None], 2, TARGET.log()[None])[0][0] for _ in range(draws)]

    tokens = sampled(DRAFT, ids.expand(100_000, 2))

    last = (tokens >= 0).sum(1) - 1
    shares = torch.bincount(4 * last + tokens[torch.arange(len(last)), last]) / len(last)
    assert_shares(torch.tensor([4 * (len(each) - 1) + each[-1] for each in theirs]), shares, draws)


def test_every_backend_draws_the_references_tokens(own_backend):
    recipe = parse_line("rejection_sample:B=60,N=3,V=1100,values=peaked,lengths=ragged,greedy=some,stale=nan")

    tokens = own_backend.dispatcher(find_op("rejection_sample"))(**arguments_of(recipe, own_backend.device))

    assert torch.equal(tokens.cpu(), ops.rejection_sample(**arguments_of(recipe)))


@pytest.mark.parametrize("greedy", [False, True])
def test_rows_that_are_no_distributions(own_backend, greedy):
    target = torch.tensor([[0.0, 0.5, 0.0], [0.0, 0.0, 0.0], [math.nan, 0.5, 0.5]])[:, None].expand(3, 2, 3)
    tensors = target, torch.ones(3, 1, 3), torch.full((3, 1), 2), torch.arange(3), torch.arange(3)
    tensors[1][2, 0, 2] = 1e30
    options = {"greedy": torch.full((3,), greedy, device=own_backend.device)}

    tokens = own_backend.dispatcher(find_op("rejection_sample"))(
        *(each.to(own_backend.device) for each in tensors), **options
    )

    assert tokens.tolist() == [[1, -1], [-1, -1], [-1, -1]]


def test_triton_ends_the_drafts_at_an_id_out_of_range():
    pytest.importorskip("triton")
    given = arguments_of(
        parse_line("rejection_sample:B=2,N=2,V=9,draft=same"), "cuda" if torch.cuda.is_available() else "cpu"
    )
    given["draft_ids"][:, 1] = -1
    expected = ops.rejection_sample(**given)
    given["draft_ids"][:, 1] = torch.tensor([9, -7])

    launchers()["rejection_sample"](*given.values(), None, got := torch.empty_like(expected))

    assert torch.equal(got, expected)
