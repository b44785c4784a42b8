"""Runs the README's commands in a new environment that holds only a wheel and its declared dependencies."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def oldest_versions() -> list[str]:
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    if unbounded := [each for each in dependencies if ">=" not in each.partition(";")[0]]:
        sys.exit(f"pyproject.toml gives no oldest version of {', '.join(unbounded)}")
    return [each.replace(">=", "==", 1) for each in dependencies]


def commands(model: str) -> list[list[str]]:
    """Those of the README, and what `make check` and the installed suite run."""
    blocks = re.findall(r"^```sh$(.*?)^```$", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    shown = [shlex.split(line, comments=True) for line in "".join(blocks).splitlines() if line.startswith("kernproof ")]
    return [
        ["kernproof", "check", "--weights", model, "--json", "results.json"],
        *shown,
        ["kernproof", "report", "results.json"],
        ["pytest", "--quiet", "--pyargs", "kernproof.conformance", "--op", "quant_int8", "--kernproof-profile=quick"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", choices=("newest", "oldest"))
    parser.add_argument("wheel", type=Path)
    parser.add_argument("model")
    options = parser.parse_args()
    pins = oldest_versions() if options.versions == "oldest" else []
    environment = {key: each for key, each in os.environ.items() if key not in ("PYTHONPATH", "KERNPROOF_LIBRARIES")}

    with tempfile.TemporaryDirectory(prefix="kernproof-") as folder:
        home = Path(folder)
        venv.create(home / "venv", with_pip=True)
        shutil.copytree(ROOT / "examples", home / "examples")
        (home / "my.py").write_text("from examples.plain_torch import quantize as fn\n")

        def succeeds(program: str, *words: str) -> bool:
            print(f"\n$ {shlex.join([program, *words])}", flush=True)
            code = subprocess.run([home / "venv/bin" / program, *words], cwd=home, env=environment).returncode
            return code == (1 if any(word.endswith((":first_draft", ":padded")) for word in words) else 0)

        if not succeeds("pip", "install", "--quiet", str(options.wheel.resolve()), *pins):
            sys.exit(f"The {options.versions} dependencies cannot be installed together")
        failed = [shlex.join(each) for each in (["pip", "freeze"], *commands(options.model)) if not succeeds(*each)]
    if failed:
        sys.exit("\n  ".join([f"With the {options.versions} dependencies, these failed:", *failed]))


if __name__ == "__main__":
    main()
