"""The reusable action's step, run as GitHub would run it in another repository."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

yaml = pytest.importorskip("yaml")

ROOT = Path(__file__).parent.parent
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def run_action(folder, **given):
    (step,) = ACTION["runs"]["steps"]
    inputs = {name: each.get("default", "") for name, each in ACTION["inputs"].items()} | {"install": "False"} | given
    environment = {name: inputs[re.fullmatch(r"\${{ inputs\.(\w+) }}", text)[1]] for name, text in step["env"].items()}
    environment |= {"GITHUB_ACTION_PATH": ROOT, "RUNNER_TEMP": folder}
    environment |= {"GITHUB_OUTPUT": folder / "output", "GITHUB_STEP_SUMMARY": folder / "summary"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-e", "-c", step["run"]]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def test_a_wrong_kernel_fails_the_step_and_its_name_stays_text(tmp_path, candidate):
    candidate("def f(x): return right(x)[0], 2 * right(x)[1]")
    name = '-a b"; $(touch ran) `touch ran`.py'
    (tmp_path / "mine.py").rename(tmp_path / name)

    done = run_action(
        tmp_path, op="quant_int8", impl=f"{name}:right\r\n\n {name}:f\n", profile="quick", arguments="--dtype 'bf16'"
    )

    folder = Path((tmp_path / "output").read_text().strip().removeprefix("results="))
    rows = json.loads((folder / "results.json").read_text())["results"]
    assert done.returncode == 1
    assert [(row["backend"], row["status"]) for row in rows] == [(f"{name}:right", "pass"), (f"{name}:f", "fail")]
    assert "--dtype bf16" in rows[1]["failure"]["replay"]
    assert f"\n    FAIL quant_int8 on {name}:f" in (tmp_path / "summary").read_text()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"impl": " \n"}, "the input impl is required"),
        ({"arguments": "--only 'K"}, "No closing quotation"),
        ({"install": "maybe"}, "must be true or false"),
    ],
)
def test_a_bad_input_is_named(tmp_path, given, message):
    done = run_action(tmp_path, **{"op": "quant_int8", "impl": "a.py:f"} | given)

    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    "path", [ROOT / "action.yml", *sorted(ROOT.glob(".github/*/*.yml"))], ids=lambda path: path.name
)
def test_no_expression_is_spliced_into_a_script(path):
    document = yaml.safe_load(path.read_text())
    jobs = document["jobs"].values() if "jobs" in document else [document["runs"]]
    scripts = [step["run"] for job in jobs for step in job.get("steps", ()) if "run" in step]

    assert scripts
    assert [script for script in scripts if "${{" in script] == []
