"""--strict, problems in KernelBench's form, and folders of answers."""

import ctypes
import shlex
from pathlib import Path
from textwrap import dedent

import pytest
import torch

from kernproof._cli.check import _versions
from kernproof._harness import profiles
from kernproof._harness.cases import list_cases
from kernproof._harness.runner import Limits
from kernproof._harness.watched import Watched
from kernproof.conformance.outside_ops import forget_files

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.gain = nn.Parameter(torch.ones(hidden))

    def forward(self, x):
        return torch.relu(x.abs() @ self.up.weight.T + self.up.bias) * self.gain

batch_size = 4096
width, hidden = 8192, 2048

def get_inputs():
    return [torch.rand(batch_size, width)]

def get_init_inputs():
    return [width, hidden]
"""
RIGHT = PROBLEM.replace("class Model(", "class ModelNew(").replace("self.up", "self.renamed")
QUICK = ("--profile", "quick")


@pytest.fixture(autouse=True)
def few_cases(monkeypatch):
    effort = profiles.PROFILES["quick"]["native"]._replace(swept=4, served=0, drawn=1)
    monkeypatch.setitem(profiles.PROFILES, "quick", {"native": effort, "interpreted": effort})
    monkeypatch.setitem(profiles.COMPILING_SECONDS, "quick", 0.0)
    monkeypatch.setattr("kernproof._harness.failures.Failures.is_done", property(lambda self: bool(self.found)))
    yield

    list_cases.cache_clear()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(dedent(text))


def test_a_folder_of_answers_gives_one_table(kernproof, monkeypatch):
    monkeypatch.setattr("kernproof._problems.scaling._COSTS", (2**17, 2**13))
    answers = {
        "a_broken": "def (",
        "b_exits": "import os; os._exit(0)",
        "c_only_positive": RIGHT.replace("x.abs()", "x"),
        "d_no_gain": RIGHT.replace(" * self.gain", ""),
        "e_inherits": "from layer import Model as ModelNew",
        "f_half": RIGHT.replace("x.abs()", "x.abs().half().float()"),
        "g_right": RIGHT,
    }
    write({"layer.py": "\ufeff" + PROBLEM.replace("\n", "\r\n")})
    write({f"answers/{name}.py": text for name, text in answers.items()})

    run = kernproof("check", "--op", "layer.py", "--impl", "answers", "--strict", "--seed", 5, "--jobs", 1, *QUICK)

    *failed, passed, timed = run.rows
    assert (run.code, [row["status"] for row in failed]) == (1, ["fail"] * 6)
    assert "SyntaxError" in failed[0]["failure"]["what"]
    assert "calls the op's reference" in failed[4]["failure"]["what"]
    assert (passed["status"], passed["done_by"], passed["narrow"]) == ("pass", "torch", False)
    assert (timed["backend"], timed["speedup"] > 0) == ("answers/g_right.py", True)
    assert "in place of [4096, 8192]" in passed["notes"][0]
    assert "1 of 7 pass" in run.out
    assert kernproof(*shlex.split(failed[3]["failure"]["replay"])[1:]).code == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PROBLEM + "def (", "invalid syntax"),
        (PROBLEM.replace("def get_inputs", "def inputs"), "has no get_inputs"),
        (PROBLEM.replace("[width, hidden]", "[width]"), "cannot build its Model: TypeError"),
        (PROBLEM + "import absent_module", "No module named 'absent_module'"),
        (PROBLEM + "#" * 2**20, "limit of 1 MiB"),
    ],
    ids=range(5),
)
def test_a_malformed_problem_is_named_with_its_cause(kernproof, text, cause):
    write({"layer.py": text})

    run = kernproof("check", "--op", "layer.py", "--impl", "layer.py:Model")

    assert (run.code, "layer.py" in run.err, cause in run.err) == (2, True, True)


REFUSED = {
    "calls kernproof's own quant_int8": "from kernproof import ops\ndef f(x): return ops.quant_int8(x)",
    "calls kernproof's own": """
        from concurrent.futures import ThreadPoolExecutor
        from kernproof.reference.ops import quant_int8
        def f(x):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(quant_int8, x).result()
    """,
    "ZeroDivisionError": """
        def f(x): return 1 / 0 if x.shape[1] % 16 else right(x)
        f.kernproof = {"multiple_of": {"K": 16}}
    """,
    "only empty tensors": "f = right",
}


@pytest.mark.parametrize("sign", REFUSED)
def test_strict_refuses(kernproof, candidate, sign):
    flags = [*candidate(REFUSED[sign]), "--strict", *QUICK, *["--only", "M=0"] * ("empty" in sign)]
    asked_to_declare = kernproof("check", *flags).rows[0]
    declared = asked_to_declare["failure"]["what"].partition("to allow that, pass ")[2].split()

    run = kernproof("check", *flags, *declared)

    assert declared
    assert (run.code, run.rows[0]["status"]) == (1, "fail")
    assert sign in run.rows[0]["failure"]["what"]
    assert run.rows[0]["seed"] != asked_to_declare["seed"]
    assert f"--seed {run.rows[0]['seed']}" in run.out


def test_shards_of_two_versions_of_a_problem_differ(kernproof):
    versions = []
    for limit in (1, 2):
        model = f"Model = lambda: torch.nn.Hardtanh(0, {limit})"
        write({"clip.py": f"import torch\n{model}\nget_inputs = lambda: torch.ones(2)"})
        forget_files()
        versions.append(_versions([], ["clip.py"], Limits()))
    forget_files()

    assert versions[0] != versions[1]


def test_an_answer_that_breaks_the_harness_does_not_end_the_run(kernproof):
    breaks = "from kernproof._harness.host import Host\nHost.collect = None\ndef f(x): pass"
    write({"answers/a.py": breaks, "answers/b.py": "def g(x): pass"})

    run = kernproof("check", "--op", "quant_int8", "--impl", "answers/:f", "--jobs", 1, *QUICK)

    assert (run.code, [row["status"] for row in run.rows]) == (1, ["inconclusive", "fail"])


def test_a_triton_answer_is_credited_to_its_kernel(kernproof):
    problem = """
        import torch
        class Model(torch.nn.Module):
            def forward(self, x, factor): return x * factor
        def get_inputs(): return [torch.rand(50), 3.0]
    """
    answer = """
        import torch, triton, triton.language as tl
        @triton.jit
        def scale(x, y, factor, size):
            at = tl.arange(0, 64)
            tl.store(y + at, tl.load(x + at, at < size) * factor, at < size)
        class ModelNew(torch.nn.Module):
            def forward(self, x, factor):
                scale[(1,)](x, y := torch.empty_like(x), factor, len(x))
                return y
    """
    write({"scaled.py": problem, "answer.py": answer})

    run = kernproof("check", "--op", "scaled.py", "--impl", "answer.py", "--strict", "--seed", 1, *QUICK)

    assert (run.code, run.rows[0]["done_by"]) == (0, "kernel")
    assert "scaled down" not in run.out


def test_who_did_the_work():

    def by_address(x):
        y = torch.empty_like(x)
        ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
        return y

    def workers(function):
        watched = Watched(function, ("", ""))
        watched.workers = set()
        watched(torch.ones(4))
        return watched.workers

    assert workers(by_address) == {"kernel"}
    assert workers(torch.relu) == {"torch"}
    assert workers(lambda x: by_address(x) * 2) == {"kernel", "torch"}
    assert workers(lambda x: x.clone()) == set()
