"""`kernproof check --model`, as a user runs it."""

import json
import shlex
import shutil
import sys

import pytest

from kernproof._cli import main
from kernproof.conformance.layers.samples import smollm2_folder, tiny_llama

KERNELS = """
import os
import torch

def quantize(x):
    scales = (x.float().abs().amax(1, keepdim=True) / 127).clamp(min=2.0**-126)
    return (x.float() / scales).round().to(torch.int8), scales

def clips_outliers(x):
    return quantize(x.clamp(-1000, 1000))

def ends_on_outliers(x):
    return os._exit(3) if x.abs().max() > 1000 else quantize(x)

def nan_scales(x):
    codes, scales = quantize(x)
    return codes, scales * float("nan")

def write(key, value, key_cache, value_cache, slots):
    key_cache.flatten(0, 1)[slots], value_cache.flatten(0, 1)[slots] = key, value

def assumes_dense_values(key, value, key_cache, value_cache, slots):
    write(key, value.as_strided(key.shape, key.stride()), key_cache, value_cache, slots)

def skips_small_batches(key, value, key_cache, value_cache, slots):
    if len(slots) > 4:
        write(key, value, key_cache, value_cache, slots)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Only layer 1's MLP sees outliers."""
    folder, model = tmp_path_factory.mktemp("model"), tiny_llama()
    model.model.layers[1].post_attention_layernorm.weight[5] = 1e4
    model.model.layers[1].mlp.down_proj.weight.mul_(1e-6)
    model.save_pretrained(folder)
    (folder / "kernels.py").write_text(KERNELS)
    return folder


@pytest.fixture
def kernproof(monkeypatch, capsys, tmp_path):
    def run(*words):
        results = tmp_path / "results.json"
        monkeypatch.setattr(sys, "argv", ["kernproof", *map(str, words), "--json", str(results)])
        with pytest.raises(SystemExit) as ended:
            main()
        rows = json.loads(results.read_text())["results"] if results.exists() else []
        return ended.value.code, rows, "".join(capsys.readouterr())

    return run


def check_impl(kernproof, folder, op, name, *more):
    code, [row], shown = kernproof(
        "check", "--model", folder, "--op", op, "--impl", f"{folder}/kernels.py:{name}", *more
    )
    return code, row, shown


@pytest.mark.parametrize(
    ("scheme", "calls"),
    [
        ("w8a8", {"quant_int8": 36, "scaled_mm_int8": 36}),
        ("FP8", {"quant_fp8": 36, "scaled_mm_fp8": 36}),
        ("w4a16", {"repack_int4": 12, "mm_w4a16": 36}),
    ],
)
def test_every_call_of_the_model_is_checked(scheme, calls, kernproof, folder):
    code, rows, shown = kernproof("check", "--model", folder, "--quantize", scheme, "--backend", "reference")
    assert code == 0
    always = {"load_shard": 44, "kv_write": 9, "paged_attention": 9}
    always |= {"rms_norm": 3, "fused_add_rms_norm": 18, "rotary_embedding": 9, "act_and_mul": 9}
    always |= {"rms_norm_quant": 18, "act_and_mul_quant": 9}
    always |= dict.fromkeys(["token_logprobs", "min_p", "top_k_top_p", "sample"], 3)
    assert {row["op"]: row["cases"] for row in rows} == always | calls
    assert "the reference's at 39 of 39 positions, with logits up to 0 off" in shown


def test_the_heads_norms_and_the_routers_of_a_qwen_are_checked(kernproof, tmp_path):
    tiny_llama("Qwen3Moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32).save_pretrained(tmp_path)
    code, rows, _ = kernproof("check", "--model", tmp_path, "--quantize", "w8a8", "--backend", "reference")
    assert code == 0
    calls = {"rms_norm": 21, "moe_route": 9, "moe_align": 9, "fused_moe": 9}
    assert {row["op"]: row["cases"] for row in rows}.items() >= calls.items()


def test_the_first_wrong_layer_is_named_and_the_command_repeats_it(kernproof, folder):
    code, row, shown = check_impl(kernproof, folder, "quant_int8", "clips_outliers")
    assert (code, row["status"], row["cases"]) == (1, "fail", 36)
    assert row["failure"]["case"] == "model.layers.1.mlp.gate_up_proj, prefill: x float32[35, 64]"
    assert "the first call to go wrong is quant_int8 in model.layers.1.mlp.gate_up_proj, prefill" in shown
    assert "up to 0 off" not in shown
    assert kernproof(*shlex.split(row["failure"]["replay"])[1:])[1] == [row]


@pytest.mark.parametrize(
    ("op", "name", "status", "where"),
    [
        ("quant_int8", "ends_on_outliers", "crash", "model.layers.1.mlp.gate_up_proj, prefill"),
        ("quant_int8", "nan_scales", "fail", "model.layers.0.self_attn.qkv_proj, prefill"),
        ("kv_write", "assumes_dense_values", "fail", "model.layers.0.self_attn.attn, prefill"),
        ("kv_write", "skips_small_batches", "fail", "model.layers.0.self_attn.attn, decode step 1"),
    ],
)
def test_a_fault_is_placed(op, name, status, where, kernproof, folder):
    code, row, _ = check_impl(kernproof, folder, op, name)
    assert (code, row["status"], row["failure"]["case"].partition(":")[0]) == (1, status, where)


def test_declared_support_is_kept_to_and_shown(kernproof, folder):
    code, row, shown = check_impl(kernproof, folder, "quant_int8", "quantize", "--at-most", "K=64", "--dtype", "bf16")
    assert (code, row["cases"], row["left_out"]) == (0, 27, {"it needs K to be at most 64": 9})
    assert "pass (narrow)" in shown
    assert "ran in bfloat16, quantized to w8a8" in shown
    assert check_impl(kernproof, folder, "kv_write", "assumes_dense_values", "--contiguous", "all")[0] == 0
    assert check_impl(kernproof, folder, "quant_int8", "quantize", "--multiple-of", "K=7")[0] == 2


def test_a_real_model_on_a_real_prompt(kernproof):
    words = ("--model", smollm2_folder(), "--op", "paged_attention", "--backend", "reference")
    code, [row], shown = kernproof("check", *words, "--prompt", "The capital of France is")
    assert (code, row["status"], row["cases"]) == (0, "pass", 90)
    assert "at 12 of 12 positions" in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "{}/absent"], "neither a file, a folder nor a hub name"),
        (["--model", "{}", "--quantize", "int3"], "unknown quantization 'int3'"),
        (["--model", "{}", "--prompt", "hello"], "tokenizer.json"),
        (["--model", "{}", "--op", "scatter_embeddings"], "the model never calls this op"),
        (["--model", "{}", "--weights", "{}"], "--weights is for generated cases"),
        (["--prompt", "hello"], "need --model"),
    ],
)
def test_bad_usage_is_named(words, message, kernproof, folder):
    code, _, shown = kernproof("check", "--backend", "reference", *(word.format(folder) for word in words))
    assert code == 2
    assert message in shown


def test_results_hold_no_prompt_and_no_absolute_path(kernproof, folder, tmp_path):
    model, page = shutil.copytree(folder, tmp_path / "model"), tmp_path / "results.html"
    words = {"type": "WordLevel", "vocab": {"?": 0, "confidential": 1, "plans": 2}, "unk_token": "?"}
    truncation = {"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0}
    tokenizer = {"version": "1.0", "model": words, "pre_tokenizer": {"type": "Whitespace"}, "truncation": truncation}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))

    code, row, _ = check_impl(
        kernproof, model, "quant_int8", "nan_scales", "--prompt", "confidential plans", "--html", page
    )

    assert (code, row["failure"]["case"]) == (1, "model.layers.0.self_attn.qkv_proj, prefill: x float32[3, 64]")
    assert row["failure"]["replay"].endswith(" --prompt")
    for text in ((tmp_path / "results.json").read_text(), page.read_text()):
        assert "confidential" not in text
        assert str(tmp_path) not in text
