"""A real model on one rank, three tensor-parallel ranks and two pipeline stages.

Its logits may be twice as far from a float64 run as those of transformers. That limit is empirical: both are sums of
rounding errors through 30 layers, for which no useful bound can be derived.
"""

from functools import cache

import pytest
import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

import kernproof
from kernproof.conformance.layers.samples import smollm2_folder
from kernproof.conformance.ranks import run_on_ranks
from kernproof.reference.loaders import Checkpoint, load_model
from kernproof.reference.models import generate, prompt_logits

# One prompt's errors go up and down together, so several are pooled.
PROMPTS = [
    "A kernel that rounds wrongly can pass every test and still spoil a model. To find such a fault, one should",
    "The river rose through the night, and by morning the lower fields were under a foot of brown water.",
    "def mean(values):\n    return sum(values) / len(values)\n\nprint(mean([1, 2, 3]))",
    "Why is the sky blue? Sunlight is scattered by the molecules of the air, and short waves scatter most.",
]
PROMPT_TOKENS, NEW_TOKENS = 16, 10


@cache
def tokens():
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(smollm2_folder())
    return torch.tensor([each[:PROMPT_TOKENS] for each in tokenizer(PROMPTS).input_ids])


@cache
def in_float64():
    """Written out here, since transformers computes norms and rotary angles in float32 whatever the dtype."""
    stored = dict(Checkpoint(smollm2_folder()))
    angles = torch.arange(PROMPT_TOKENS)[:, None] * 100000 ** (-torch.arange(32).double() / 32)

    def weight(name):
        return stored[f"model.{name}.weight"].double()

    def heads(x, name, turned):
        by_head = linear(x, weight(name)).unflatten(2, (-1, 64)).transpose(1, 2)
        pairs = torch.complex(*by_head.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], -1) if turned else by_head

    x = weight("embed_tokens")[tokens()]
    for layer in (f"layers.{index}" for index in range(30)):
        normed = rms_norm(x, [576], weight(f"{layer}.input_layernorm"), 1e-5)
        q, k, v = (heads(normed, f"{layer}.self_attn.{each}_proj", each != "v") for each in "qkv")
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), weight(f"{layer}.self_attn.o_proj"))
        normed = rms_norm(x, [576], weight(f"{layer}.post_attention_layernorm"), 1e-5)
        gate, up = (linear(normed, weight(f"{layer}.mlp.{each}_proj")) for each in ("gate", "up"))
        x = x + linear(silu(gate) * up, weight(f"{layer}.mlp.down_proj"))
    return linear(rms_norm(x, [576], weight("norm"), 1e-5), weight("embed_tokens"))


@cache
@torch.no_grad()
def by_transformers(dtype):
    prompt = tokens()
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(smollm2_folder(), dtype=dtype)
    text = model.generate(prompt[:1], max_new_tokens=NEW_TOKENS, do_sample=False) if dtype == torch.float32 else prompt
    return model(prompt).logits, text[0, PROMPT_TOKENS:].tolist()


def by_ours(folder, prompts, dtype, on_kernels):
    model = load_model(folder, dtype=dtype, ops=kernproof.ops if on_kernels else None)
    [text] = generate(model, prompts[:1], NEW_TOKENS if dtype == torch.float32 else 0)
    return torch.stack(prompt_logits(model, prompts)), text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("tp", "pp", "on_kernels"), [(1, 1, False), (3, 1, True), (1, 2, True)])
def test_as_close_to_float64_as_transformers_with_the_same_text(tp, pp, on_kernels, dtype, record_property):
    their_logits, their_text = by_transformers(dtype)
    theirs = their_logits.double() - in_float64()
    assert theirs.abs().max() < 1e4 * torch.finfo(dtype).eps, "the float64 run is not the same model"
    for logits, text in run_on_ranks(by_ours, smollm2_folder(), tokens().tolist(), dtype, on_kernels, tp=tp, pp=pp):
        ours = logits.double() - in_float64()
        ratios = [float(ours.flatten().norm(p) / theirs.flatten().norm(p)) for p in (2, torch.inf)]
        assert max(ratios) <= 2
        assert text == their_text
    record_property("root mean square and largest error, over those of transformers", ratios)
