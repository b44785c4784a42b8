"""Checkpoints as people have them: each loads as the clean one does, or gets an error that names the cause."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kernproof.conformance.layers.samples import tiny_llama
from kernproof.reference.layers import as_rank
from kernproof.reference.loaders import Checkpoint, CheckpointError, load_model

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
KEY = "model.layers.2.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    tiny_llama().save_pretrained(folder, max_shard_size="300KB")
    assert json.loads((folder / INDEX).read_text())["weight_map"][KEY] == SECOND
    return folder


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "my model")


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def edit_tensors(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)


def index_says(file):
    return lambda folder: edit_json(folder / INDEX, lambda index: index["weight_map"].update({KEY: file}))


def config_says(**settings):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(settings))


def second_holds(name, tensor):
    return lambda folder: edit_tensors(folder / SECOND, lambda tensors: tensors.update({name: tensor}))


def rewritten(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def without(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def pickled(name):
    return lambda folder: torch.save({}, folder / name)


def cut_inside_key(content):
    length = int.from_bytes(content[:8], "little")
    return content[: 8 + length + json.loads(content[8 : 8 + length])[KEY]["data_offsets"][0] + 5]


FAULTS = {
    "missing shard": ([without(SECOND)], rf"{SECOND} is missing, though {INDEX} puts \S+weight there"),
    "missing shard, no index": ([without(SECOND, INDEX)], f"{SECOND} is missing"),
    "truncated data": ([rewritten(SECOND, cut_inside_key)], f"{SECOND} is truncated: {KEY} ends at byte"),
    "truncated header": ([rewritten(SECOND, lambda content: content[:40])], f"{SECOND} is truncated: .* header"),
    "empty file": ([rewritten(SECOND, lambda _: b"")], f"{SECOND} is truncated"),
    "a web page": ([rewritten(SECOND, lambda _: b"<html>Not found</html>")], f"{SECOND} is not a valid"),
    "LFS pointer": ([rewritten(SECOND, lambda _: b"version git-lfs/spec/v1\n")], f"{SECOND} is a Git LFS pointer"),
    "index names the wrong file": ([index_says(FIRST)], f"{INDEX} puts {KEY} in {FIRST}, which does not hold it"),
    "index lacks a tensor": ([second_holds("extra", torch.ones(1))], f"{SECOND} holds extra, which {INDEX} does not"),
    "tensor in two files": ([second_holds("model.embed_tokens.weight", torch.ones(1))], f"is in both .*{FIRST} and"),
    "index points up": ([index_says(f"../{SECOND}")], f"{INDEX} puts {KEY} in .* outside its folder"),
    "index points up on Windows": ([index_says(f"..\\{SECOND}")], "outside its folder"),
    "index has an absolute path": ([index_says(f"/{SECOND}")], "outside its folder"),
    "index has a number": ([index_says(3)], f"puts {KEY} in 3, which is not a file name"),
    "index has an endless name": ([index_says("x" * 5000)], f"puts {KEY}"),
    "index without a map": ([rewritten(INDEX, lambda _: b"{}")], f"{INDEX} has no weight_map"),
    "index cut short": ([rewritten(INDEX, lambda content: content[:50])], f"cannot read .*{INDEX}"),
    "index nested too deep": ([rewritten(INDEX, lambda _: b"[" * 10**5)], f"cannot read .*{INDEX}"),
    "wrong shape": (
        [second_holds(KEY, torch.ones(64, 32))],
        rf"{SECOND}, tensor {KEY}: .*expected shape \[32, 64\], got \[64, 32\]",
    ),
    "codes without a config": ([second_holds(KEY, torch.ones(32, 64).char())], f"{SECOND}, tensor {KEY}: .*quantized"),
    "a layer too many": ([config_says(num_hidden_layers=2)], r"tensor model\.layers\.2\..* has no parameter named"),
    "a tensor too few": (
        [without(INDEX), lambda folder: edit_tensors(folder / SECOND, lambda tensors: tensors.pop(KEY))],
        r"no weights for model\.layers\.2\.self_attn\.qkv_proj\.weight\['k'\]$",
    ),
    "unknown architecture": ([config_says(architectures=["GPT2LMHeadModel"])], r"config\.json: unknown .*GPT2.*Llama"),
    "no architecture": ([config_says(architectures=None)], "none is named"),
    "no config": ([without("config.json")], r"config\.json: there is no such file"),
    "config is a list": ([rewritten("config.json", lambda _: b"[]")], "must hold a JSON object"),
    "setting given twice": ([rewritten("config.json", lambda old: b'{"vocab_size": 1,' + old[1:])], "given twice"),
    "size as text": ([config_says(hidden_size="64")], r"config\.json: hidden_size must be an integer"),
    "token as text": ([config_says(eos_token_id="2")], "eos_token_id must be an integer"),
    "flag as text": ([config_says(tie_word_embeddings="false")], "must be true or false"),
    "sizes past memory": ([config_says(vocab_size=2**24, hidden_size=2**24)], r"config\.json"),
    "unknown rope": ([config_says(rope_scaling={"rope_type": "yarn"})], "'yarn' is not supported"),
    "unknown activation": ([config_says(hidden_act="relu")], "'relu' is not supported"),
    "unknown dtype": ([config_says(dtype="int8")], "dtype must be"),
    "pickle": ([without(INDEX, FIRST, SECOND), pickled("pytorch_model.bin")], r"pytorch_model\.bin is a pickle"),
    "renamed pickle": ([pickled(SECOND)], f"{SECOND} is a pickle"),
    "renamed plain pickle": ([rewritten(SECOND, lambda _: pickle.dumps({"a": 1}))], f"{SECOND} is a pickle"),
    "index names a pickle": ([index_says("model.bin")], rf"puts {KEY} in model\.bin, which is a pickle"),
    "no weights": ([without(INDEX, FIRST, SECOND)], r"holds no \.safetensors file"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault, folder):
    steps, message = FAULTS[fault]
    for step in steps:
        step(folder)
    with pytest.raises(CheckpointError, match=message):
        load_model(folder)


def linked_from_elsewhere(folder):
    (folder / SECOND).symlink_to((folder / SECOND).rename(folder.parent / "blob"))


HARMLESS = {
    "byte order marks": [rewritten(name, lambda old: b"\xef\xbb\xbf" + old) for name in (INDEX, "config.json")],
    "UTF-16 and CRLF": [rewritten("config.json", lambda old: old.decode().replace("\n", "\r\n").encode("utf-16"))],
    "no index": [without(INDEX), lambda folder: (folder / f"._{FIRST}").write_text("left by macOS")],
    "a stray file beside the index": [lambda folder: shutil.copy(folder / FIRST, folder / "consolidated.safetensors")],
    "a pickle beside the weights": [pickled("training_args.bin")],
    "a link, as in the hub's cache": [linked_from_elsewhere],
    "a path that starts with a dot": [index_says(f"./{SECOND}")],
    "cached rotary": [without(INDEX), second_holds("model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(8))],
}


@pytest.mark.parametrize("variant", HARMLESS)
def test_a_harmless_variant_loads_the_same(variant, folder, clean):
    for step in HARMLESS[variant]:
        step(folder)
    torch.testing.assert_close(load_model(folder).state_dict(), load_model(clean).state_dict(), rtol=0, atol=0)


def test_one_file_and_a_missing_path(clean, tmp_path):
    assert KEY in dict(Checkpoint(clean / SECOND))
    for source in (tmp_path / "absent", str(tmp_path / "absent"), "", "absent"):
        with pytest.raises(CheckpointError, match="neither a file, a folder nor a hub name"):
            Checkpoint(source)


@pytest.mark.parametrize("stage", [0, 1])
def test_a_head_in_the_file_wins_over_a_tied_config(stage, folder):
    config_says(tie_word_embeddings=True)(folder)
    with as_rank(pp_rank=stage, pp_size=2), pytest.warns(UserWarning, match="the checkpoint has its own"):
        model = load_model(folder)
    stored = dict(Checkpoint(folder))
    assert torch.equal(model.lm_head.weight[:100], stored["lm_head.weight"])
    assert torch.equal(model.model.embed_tokens.weight[:100], stored["model.embed_tokens.weight"])


def test_the_model_does_not_depend_on_the_files_afterwards(folder, clean):
    model = load_model(folder, dtype=torch.bfloat16)
    rewritten(SECOND, lambda old: bytes(len(old)))(folder)
    torch.testing.assert_close(model.state_dict(), load_model(clean).bfloat16().state_dict(), rtol=0, atol=0)
