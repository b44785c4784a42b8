"""Small Llamas and Qwens, saved by transformers, against transformers."""

import copy
import json

import pytest
import torch

import kernproof
from kernproof.conformance.layers.samples import tiny_llama, uniform
from kernproof.conformance.ranks import run_on_ranks
from kernproof.reference.loaders import load_model
from kernproof.reference.models import generate, prompt_logits

PROMPTS = [list(range(3, 40)), [7], [99, 0, 5, 5]]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
EXPERTS = {"family": "Qwen3Moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
VARIANTS = {
    "plain": {},
    "tied, with biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "one wide KV head": {"num_key_value_heads": 1, "head_dim": 32},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "llama3 rope": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "sliding window": {"family": "Mistral", "sliding_window": 5},
    "no sliding window": {"family": "Mistral", "sliding_window": None},
    "qwen2": {"family": "Qwen2", "tie_word_embeddings": True},
    "qwen2, window in the last layer": {"family": "Qwen2", **WINDOW, "max_window_layers": 2},
    "qwen3": {"family": "Qwen3", "head_dim": 32},
    "qwen3, with biases": {"family": "Qwen3", "head_dim": 8, "attention_bias": True},
    "qwen3-moe": {**EXPERTS, "norm_topk_prob": True},
    "qwen3-moe, dense layers": {
        **EXPERTS,
        **WINDOW,
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
}


def run(folder):
    model = load_model(folder)
    return prompt_logits(model, PROMPTS), generate(model, PROMPTS, 6)


def assert_like(theirs, logits, texts):
    for prompt, ours, text in zip(PROMPTS, logits, texts, strict=True):
        tokens = torch.tensor([prompt])
        torch.testing.assert_close(ours, theirs(tokens).logits[0], rtol=0, atol=1e-4)
        assert text == theirs.generate(tokens, max_new_tokens=6, do_sample=False)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_text_match(variant, tmp_path):
    theirs = tiny_llama(**VARIANTS[variant])
    theirs.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_like(theirs, *run(tmp_path))


@pytest.mark.parametrize(
    ("variant", "tp", "pp"),
    [("tied, with biases", 4, 1), ("tied, with biases", 2, 2), ("qwen3-moe", 2, 2), ("tied, with biases", 1, 4)],
)
def test_every_rank_gets_the_same_answer(variant, tp, pp, tmp_path):
    theirs = tiny_llama(**VARIANTS[variant])
    theirs.save_pretrained(tmp_path)
    first, *others = run_on_ranks(run, tmp_path, tp=tp, pp=pp)
    assert_like(theirs, *first)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("variant", ["qwen2, window in the last layer", "qwen3-moe"])
def test_a_qwen_of_transformers_4_runs_on_the_kernels(variant, tmp_path):
    theirs = tiny_llama(**VARIANTS[variant])
    theirs.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text().replace("num_local_experts", "num_experts"))
    config.pop("layer_types", None)
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load_model(tmp_path, ops=kernproof.ops)
    assert_like(theirs, prompt_logits(model, PROMPTS), generate(model, PROMPTS, 6))


def test_gradients_reach_the_embeddings_as_in_transformers(tmp_path):
    theirs = tiny_llama(**VARIANTS["qwen3-moe"])
    theirs.save_pretrained(tmp_path)
    x = uniform(9, 64).requires_grad_()
    ours = load_model(tmp_path)(None, torch.arange(9), inputs_embeds=x)
    expected = theirs.model(inputs_embeds=x[None]).last_hidden_state
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, expected)), rtol=1e-3, atol=1e-3)


def test_a_sequence_that_ends_leaves_the_others_running(tmp_path):
    tiny_llama(eos_token_id=None).save_pretrained(tmp_path)
    unended = run(tmp_path)[1]
    theirs = tiny_llama(eos_token_id=[unended[0][1]])
    theirs.save_pretrained(tmp_path)
    logits, texts = run(tmp_path)
    assert len(texts[0]) <= 2 < max(map(len, texts))
    assert_like(theirs, logits, texts)


def test_a_copy_runs_without_a_cache_and_from_embeddings(tmp_path):
    tiny_llama(tie_word_embeddings=True).save_pretrained(tmp_path)
    model = load_model(tmp_path)
    twin, tokens = copy.deepcopy(model), torch.tensor(PROMPTS[0])
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    hidden = twin(None, torch.arange(len(tokens)), inputs_embeds=(embeddings := twin.embed_input_ids(tokens)))
    assert torch.equal(embeddings, twin.embed_input_ids(tokens))
    torch.testing.assert_close(twin.compute_logits(hidden), prompt_logits(model, PROMPTS)[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [([], "no prompts"), ([[1], []], "prompt 1 must be"), ([1, 2], "prompt 0 must be"), ([[100]], "token 100")],
)
def test_bad_prompts_are_refused(prompts, message, tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        generate(load_model(tmp_path), prompts, 1)
