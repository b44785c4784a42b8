"""The manual is true: its generated pages are current, its examples run, and its commands and links exist."""

import json
import re
import runpy
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
import typer
from safetensors.torch import save_file

from kernproof import _cli
from kernproof._harness import Draw
from kernproof.conformance.arguments import described
from kernproof.conformance.known import read_known
from kernproof.conformance.layers.samples import SMOLLM2, smollm2_folder
from kernproof.conformance.specs import spec_of
from kernproof.reference.layers import destroy_model_parallel
from kernproof.reference.loaders import Checkpoint

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# What an example that starts so leaves to its reader.
GIVEN = {
    "from kernproof.reference.loaders import load_model\n\nmodel": f"import torch, kernproof; folder = {SMOLLM2!r}",
    "mapper =": f"""
from kernproof.reference.layers import process_weights_after_loading
from kernproof.reference.loaders import *
model, folder = load_model({SMOLLM2!r}), "attention.safetensors"
""",
    "from kernproof.conformance.loaders": """
from kernproof.conformance.loaders.properties import STACKED
MyMapper = WeightsMapper
class MyLoader(AutoWeightsLoader):
    def load_weights(self, weights):
        return super().load_weights(weights, mapper=WeightsMapper(orig_to_new_stacked=STACKED))
""",
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def pages_with(*languages):
    return pytest.mark.parametrize(
        "page", [each for each in PAGES if blocks(each, *languages)], ids=lambda page: page.name
    )


def test_the_page_of_ops_is_current():
    page = runpy.run_path(str(ROOT / "scripts/ops_page.py"))["page"]()

    assert (ROOT / "docs/ops.md").read_text() == page + "\n", "run: make docs"


def test_every_argument_has_a_type_and_a_meaning(kernproof_op):
    for argument in described(spec_of(kernproof_op).op):
        assert (argument.type[:1].strip(), argument.meaning).count("") == 0, argument


def test_every_op_states_its_contract(kernproof_op):
    assert spec_of(kernproof_op).contract


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """A folder in which the model's hub name is a path to its first layer alone, beside two adapters for it."""
    home, source = tmp_path_factory.mktemp("manual"), smollm2_folder()
    (model := home / SMOLLM2).mkdir(parents=True)
    for file in source.glob("*.json"):
        (model / file.name).write_bytes(file.read_bytes())
    config = json.loads((source / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    weights = {name: tensor for name, tensor in Checkpoint(source) if not re.search(r"layers\.[1-9]", name)}
    save_file(weights, model / "model.safetensors")
    save_file({name: weights[name] for name in weights if "self_attn" in name}, home / "attention.safetensors")
    for seed, name in enumerate(("sql", "french")):
        (adapter := home / "adapters" / name).mkdir(parents=True)
        settings = {"peft_type": "LORA", "r": 4, "target_modules": ["q_proj"]}
        (adapter / "adapter_config.json").write_text(json.dumps(settings))
        a, b = (Draw(seed).normal(shape) for shape in ((4, 576), (576, 4)))
        prefix = "base_model.model.model.layers.0.self_attn.q_proj"
        save_file({f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}, adapter / "adapter_model.safetensors")
    return home


@pytest.fixture
def under_torchrun(monkeypatch):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in (rendezvous | {"RANK": "0", "WORLD_SIZE": "1"}).items():
        monkeypatch.setenv(name, value)
    yield
    if dist.is_initialized():
        destroy_model_parallel()
        dist.destroy_process_group()


@pages_with("python")
def test_python_examples_run(page, request, monkeypatch, tmp_path, under_torchrun):
    source = ""
    for block in blocks(page, "python"):
        source += "\n".join([*(given for start, given in GIVEN.items() if block.startswith(start)), block])
    if "transformers" in source:
        pytest.importorskip("transformers")
    if not torch.cuda.device_count():
        source = source.replace('"cuda"', '"cpu"')
    monkeypatch.chdir(request.getfixturevalue("downloads") if SMOLLM2 in source else tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    (script := tmp_path / "example.py").write_text(source)

    for name, value in runpy.run_path(str(script)).items():
        if name.startswith("test_"):
            value()


def test_the_readme_and_its_picture_show_what_the_command_prints(kernproof, monkeypatch):
    (session,) = [each for each in blocks(ROOT / "README.md", "console", "sh") if "first_draft" in each]
    command = next(line for line in session.splitlines() if "kernproof check" in line and "first_draft" in line)
    picture = "".join(ElementTree.parse(ROOT / "docs/images/failure.svg").getroot().itertext())
    monkeypatch.chdir(ROOT)

    run = kernproof(*shlex.split(command.removeprefix("$ "), comments=True)[1:])

    failure = re.findall(r"^(?:FAIL |  \w+: ).*", run.out, re.MULTILINE)
    assert (run.code, len(failure) > 3) == (1, True)
    assert set(re.findall(r"^(?:FAIL |  \w+: ).*", session, re.MULTILINE)) <= set(failure)
    if not torch.cuda.device_count():
        assert [line for line in failure if line.replace(" ", "\xa0") not in picture] == [], "run: make docs"


@pages_with("sh", "console")
def test_commands_parse(page):
    """They take minutes, and other tests run each of them."""
    commands = typer.main.get_command(_cli.make_app()).commands
    known = runpy.run_path(str(ROOT / "tests/public_api.py"))["command_line"]()
    lines = "".join(blocks(page, "sh", "console")).replace("\\\n", " ")

    for line in re.findall(r"(?:^\$? ?|&& |\.venv/bin/)((?:kernproof|make) [^&|\n]*)", lines, re.MULTILINE):
        program, *words = shlex.split(line, comments=True)
        if program == "make":
            assert [word for word in words if word.islower() and "=" not in word and f"make {word}" not in known] == []
        else:
            commands[words[0]].make_context(words[0], words[1:])


def test_the_known_failure_example_is_read(tmp_path):
    (tmp_path / "known.toml").write_text(*blocks(ROOT / "docs/your-kernel.md", "toml"))

    assert [entry.op for entry in read_known(tmp_path / "known.toml")] == ["quant_int8"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")

    assert broken == []
