import math

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import kernproof
from kernproof._harness import Draw
from kernproof.reference.logits import Logprob, Sampler, SamplingError, SamplingParams

INF = math.inf
WIDTH = 12


def alone(row, params, prompt=(), output=(), **options):
    sampler = Sampler(len(row), **options)
    sampler.add("only", params, prompt, output)
    return sampler.step(torch.as_tensor(row)[None])["only"]


def test_raw_logprobs_do_not_show_a_ban_and_processed_ones_do():
    params, logits = SamplingParams(bad_words_ids=[[0]], logprobs=-1), torch.zeros(2)
    raw = alone(logits, params)
    assert raw.token_id == 1
    assert [raw.logprobs[token].logprob for token in (0, 1)] == pytest.approx([-math.log(2)] * 2)
    processed = alone(logits, params, logprobs_mode="processed_logprobs", decode=str)
    assert processed.logprobs == {1: Logprob(0.0, 1, "1"), 0: Logprob(-INF, 2, "0")}
    assert logits.tolist() == [0, 0]


def test_the_steps_run_in_the_documented_order():
    params = SamplingParams(
        logits_processors=[lambda prompt, output, x: x * 2 * len(prompt), lambda output, x: x + len(output)],
        logit_bias={0: 3.0, 4: 100.0},
        min_tokens=2,
        stop_token_ids=[4],
        repetition_penalty=2.0,
        presence_penalty=0.5,
        temperature=2.0,
        min_p=0.3,
        top_p=0.8,
        logprobs=-1,
    )
    # Before the temperature the logits are 3, 2, 1, -9 and -inf. Min-p keeps three, and 0.814 of those is two.
    result = alone([1.0, 2.0, 0.0, -5.0, 0.0], params, [0], [1], logprobs_mode="processed_logprobs")
    probabilities = [math.exp(result.logprobs[token].logprob) for token in range(5)]
    assert probabilities == pytest.approx([1 / (1 + math.exp(-0.5)), 1 / (1 + math.exp(0.5)), 0, 0, 0])


def test_tokens_follow_the_truncated_distribution(ops):
    """By Hoeffding's inequality a right sampler fails this with a chance below 1e-9."""
    draws, sampler = 1500, Sampler(4, ops=ops)
    for seed in range(draws):
        sampler.add(seed, SamplingParams(seed=seed, top_k=3, temperature=0.5))
    results = sampler.step(torch.tensor([1.0, 3.0, 0.9, 2.0]).log().expand(draws, -1))
    shares = torch.tensor([each.token_id for each in results.values()]).bincount(minlength=4) / draws
    assert shares[2] == 0
    assert shares.tolist() == pytest.approx([1 / 14, 9 / 14, 0, 4 / 14], abs=math.sqrt(math.log(6e9) / (2 * draws)))


@pytest.mark.parametrize("temperature", [0, 1e-60, 1e-44, 1e-30])
def test_a_tiny_temperature_does_not_overflow(temperature):
    assert alone([1e20, 3e20, 2e20], SamplingParams(temperature=temperature)).token_id == 1


def test_unseeded_requests_differ_and_follow_the_seed_of_torch():
    def tokens():
        torch.manual_seed(0)
        return [alone(torch.zeros(1000), SamplingParams()).token_id for _ in range(4)]

    with torch.random.fork_rng():
        assert tokens() == tokens()
        assert len(set(tokens())) > 1


@pytest.mark.parametrize(
    ("row", "params", "cause"),
    [
        ([0.0, 0.0], {"allowed_token_ids": [1], "bad_words_ids": [[1]]}, "no allowed token is left"),
        ([0.0, 0.0], {"logit_bias": {1: -INF}, "min_tokens": 1, "stop_token_ids": [0]}, "no allowed token is left"),
        ([-INF, -INF], {"temperature": 0}, "no allowed token is left"),
        ([math.nan, 0.0], {"logprobs": 1}, "its logits contain nan"),
        ([INF, 0.0], {"temperature": 0.5}, "its logits contain inf"),
        ([0.0, 0.0], {"logits_processors": [lambda output, x: output[0]]}, "a logits processor raised IndexError"),
        ([0.0, 0.0], {"logits_processors": [lambda output, x: None]}, "must return a tensor"),
    ],
)
def test_a_request_that_cannot_be_sampled_is_named_and_the_others_go_on(row, params, cause):
    sampler = Sampler(2, ops=kernproof.ops)
    sampler.add("bad", SamplingParams(**params))
    sampler.add("good", SamplingParams(temperature=0))
    with pytest.raises(SamplingError, match=f"^request 'bad': .*{cause}") as caught:
        sampler.step(torch.tensor([row, [0.0, 1.0]]))
    assert (list(caught.value.failed), caught.value.sampled["good"].token_id) == (["bad"], 1)
    assert (sampler.output_ids("bad"), sampler.output_ids("good")) == ([], [1])


def test_a_grammar_limits_its_own_row():
    sampler = Sampler(3)
    for name in "ab":
        sampler.add(name, SamplingParams(temperature=0))
    results = sampler.step(torch.tensor([[1.0, 0.0, 2.0]] * 2), bitmask=torch.tensor([[3], [-1]], dtype=torch.int32))
    assert [each.token_id for each in results.values()] == [0, 2]


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        *(("temperature", each) for each in (-0.1, math.nan, INF, "1")),
        *(("top_p", each) for each in (0, 1.01, math.nan, None)),
        *(("top_k", each) for each in (-2, 1.5, True)),
        *(("bad_words_ids", each) for each in ([[]], [[4]], [[-1, 0]], [1], ["word"], None)),
        *(("allowed_token_ids", each) for each in ([], [4], [0.5], 3)),
        *(("logit_bias", each) for each in ({4: 1.0}, {0: INF}, {"0": 1.0}, [1.0])),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("frequency_penalty", math.nan),
        ("presence_penalty", 1e300),
        ("seed", 2**64),
        ("min_tokens", -1),
        ("stop_token_ids", [4]),
        ("logprobs", 5),
        ("logits_processors", [3]),
    ],
)
def test_a_bad_setting_names_the_request_and_leaves_the_batch(setting, value):
    sampler = Sampler(4)
    with pytest.raises(ValueError, match=f"^request 'r7': {setting}"):
        sampler.add("r7", SamplingParams(**{setting: value}))
    assert sampler.request_ids == []


def test_misuse_is_refused():
    sampler = Sampler(4)
    assert sampler.step(torch.zeros(0, 4)) == {}
    sampler.add("a", SamplingParams(seed=2**64 - 1))
    for call, message in [
        (lambda: sampler.add("a", SamplingParams()), "'a' is already in the batch"),
        (lambda: sampler.add("b", SamplingParams(), [4]), r"'b': prompt_ids .* \[4\]"),
        (lambda: sampler.remove("b"), "'b' is not in the batch"),
        (lambda: sampler.move("a", 1), "'a': row must be"),
        (lambda: sampler.step(torch.zeros(2, 4)), r"shape \[1, 4\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert (sampler.request_ids, sampler.output_ids("a")) == (["a"], [])


TOKENS = st.integers(0, WIDTH - 1)
PARAMS = st.builds(
    SamplingParams,
    seed=st.integers(0, 3),
    temperature=st.sampled_from([1.0, 0.0, 0.5, 2.0]),
    top_k=st.sampled_from([0, 2, 5]),
    top_p=st.sampled_from([1.0, 0.7]),
    min_p=st.sampled_from([0.0, 0.2]),
    presence_penalty=st.sampled_from([0.0, 3.0]),
    frequency_penalty=st.sampled_from([0.0, -1.0]),
    repetition_penalty=st.sampled_from([1.0, 4.0]),
    logit_bias=st.none() | st.dictionaries(TOKENS, st.sampled_from([-5.0, 5.0]), max_size=2),
    allowed_token_ids=st.none() | st.lists(TOKENS, min_size=1, max_size=3),
    bad_words_ids=st.lists(st.lists(TOKENS, min_size=1, max_size=2), max_size=6),
    min_tokens=st.integers(0, 2),
    stop_token_ids=st.lists(TOKENS, max_size=2),
    logprobs=st.none() | st.integers(0, 3),
)


class Batch(RuleBasedStateMachine):
    """The model is a new sampler for each request and step, so no state of any kind can hide in it."""

    def __init__(self):
        super().__init__()
        self.options = {"logprobs_mode": "processed_logprobs", "ops": kernproof.ops}
        self.sampler, self.order, self.requests = Sampler(WIDTH, **self.options), [], {}

    @precondition(lambda self: len(self.order) < 5)
    @rule(params=PARAMS, prompt=st.lists(TOKENS, max_size=4))
    def join(self, params, prompt):
        name = min(set("abcde") - set(self.order))  # the name of one that left comes back
        self.sampler.add(name, params, prompt)
        self.order.append(name)
        self.requests[name] = (params, prompt, [])

    @precondition(lambda self: len(self.order) > 1)
    @rule(row=st.integers(0, 4), comes_back=st.booleans())
    def leave(self, row, comes_back):
        name = self.order.pop(row % len(self.order))
        assert self.sampler.remove(name) == self.requests[name][2]
        if comes_back:
            self.sampler.add(name, *self.requests[name])
            self.order.append(name)

    @precondition(lambda self: len(self.order) > 1)
    @rule(source=st.integers(0, 4), to=st.integers(0, 4))
    def move(self, source, to):
        name, row = self.order[source % len(self.order)], to % len(self.order)
        self.sampler.move(name, row)
        self.order.remove(name)
        self.order.insert(row, name)

    @precondition(lambda self: self.order)
    @rule(seed=st.integers(0, 99), has_nan=st.booleans())
    def step(self, seed, has_nan):
        logits = 2 * Draw(seed).normal((len(self.order), WIDTH))
        if has_nan:
            logits[seed % len(logits)] = math.nan
        try:
            results = self.sampler.step(logits)
        except SamplingError as error:
            results = error.sampled
        for name, row in zip(self.order, logits, strict=True):
            if name in results:
                assert results[name] == alone(row, *self.requests[name], **self.options)
                self.requests[name][2].append(results[name].token_id)
            else:
                with pytest.raises(SamplingError):
                    alone(row, *self.requests[name], **self.options)

    @invariant()
    def rows_and_outputs_agree(self):
        assert self.sampler.request_ids == self.order
        assert all(self.sampler.output_ids(name) == self.requests[name][2] for name in self.order)


TestBatch = Batch.TestCase
TestBatch.settings = settings(max_examples=25, stateful_step_count=25, derandomize=True, deadline=None, database=None)
