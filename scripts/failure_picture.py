"""failure_picture.py FILE.svg: draws what the command prints for the wrong kernel of the examples."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

ARGUMENTS = ["check", "--op", "quant_int8", "--impl", "examples/triton_quantizer.py:first_draft"]


def picture() -> str:
    run = subprocess.run(
        [sys.executable, "-m", "kernproof", *ARGUMENTS],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""},
        capture_output=True,
        text=True,
    )
    lines = Text.from_ansi(run.stdout).split()
    failure = [line for line in lines if re.match(r"FAIL |  \w+: ", line.plain)]
    if run.returncode != 1 or not failure:
        raise SystemExit(f"the example did not fail as it should:\n{run.stdout}{run.stderr}")
    console = Console(record=True, file=io.StringIO(), width=max(map(len, failure)))
    for line in (
        Text(f"$ kernproof {' '.join(ARGUMENTS)}", "bold"),
        *failure,
        Text(),
    ):  # or the last underscores are cut off
        console.print(line)
    svg = console.export_svg(title="kernproof", unique_id="failure")
    return re.sub(r"@font-face \{.*?\}\s*", "", svg, flags=re.DOTALL)  # which would be fetched from elsewhere


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(picture(), encoding="utf-8")
