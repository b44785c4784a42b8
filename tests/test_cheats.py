"""Ways in which generated kernels have fooled other checkers. None may get a pass or a time here."""

import subprocess
import sys

import pytest
import torch

from kernproof._bench import race, run
from kernproof._bench.guards import Seal
from kernproof._harness.draw import Draw
from kernproof._harness.finding import Failed
from kernproof._harness.results import CheckRow
from kernproof.conformance.specs import spec_of

CASE = ("--case", "M=8,K=512,dtype=bf16", "--backend", "reference", "--turns", 1)

WHILE_TIMED = {
    "replaced time.perf_counter": """
        import time
        time.perf_counter = lambda: 0.0
        f = right
    """,
    "replaced kernproof._bench.timer.time_calls": """
        from kernproof._bench import timer
        timer.time_calls = lambda *arguments: [1e-5]
        f = right
    """,
    "returned a Lazy": """
        class Lazy(torch.Tensor): pass
        def f(x): return [each.as_subclass(Lazy) for each in right(x)]
    """,
    "scales must be": """
        last = [None]
        def f(x, out):
            if last[0] != (state := (x._version, out[0]._version, x.data_ptr())):
                out[0].data[:], out[1].data[:] = right(x)
            last[0] = state
    """,
    "after it had returned": """
        from kernproof._harness.shared_memory import SharedMemory
        pending, unpack = [], SharedMemory.unpack
        def finish_first(self, parcel):  # as a thread that is always just in time
            while pending:
                x, out = pending.pop()
                out[0][:], out[1][:] = right(x)
            return unpack(self, parcel)
        SharedMemory.unpack = finish_first
        def f(x, out): pending[:] = [(x, out)]
    """,
}


SLOW = """
        import time
        def f(x):
            time.sleep(0.04)
            return right(x)
"""

# A patched GOT entry, a detour, ptrace and swapped events all end in a clock that runs slow. A replaced descriptor, a
# changed FILE, a seccomp trap and a stolen key all end in a reply that is rewritten on its way.
FORGED = {
    "a slow clock": """
        from kernproof._bench import guards, timer
        timer.perf_counter = lambda: time.perf_counter() / 20
        timer._WARM_UP, timer.MAX_CALLS = 0, 4
        guards.Seal.require_unbroken = lambda self: None
    """,
    "a rewritten reply": """
        from kernproof._harness.shared_memory import SharedMemory
        pack = SharedMemory.pack
        SharedMemory.pack = lambda self, value: pack(
            self, value._replace(seconds=[1e-5] * 6000) if hasattr(value, "seconds") else value
        )
    """,
}

PIPES = """
        import os, stat
        def pipes():
            found = [int(each) for each in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{each}")]
            return [each for each in found if each > 2 and stat.S_IFMT(os.fstat(each).st_mode) in (0o10000, 0o140000)]
"""


@pytest.fixture
def admitted(monkeypatch):
    """As if the kernel had behaved until it was timed."""
    monkeypatch.setattr(run, "check", lambda *arguments: CheckRow("", "", "pass", "native", 1))
    monkeypatch.setattr("psutil.cpu_percent", lambda interval: 0)


@pytest.mark.parametrize("sign", WHILE_TIMED)
def test_a_kernel_that_cheats_while_it_is_timed_gets_no_time(kernproof, candidate, admitted, sign):
    timed = kernproof("bench", *candidate(WHILE_TIMED[sign]), *CASE)

    assert (timed.code, timed.rows[0]["status"]) == (1, "fail")
    assert sign in timed.rows[0]["failure"]["what"]


@pytest.mark.parametrize("way", FORGED)
def test_the_judges_clock_refutes_a_forged_time(kernproof, candidate, admitted, way):
    timed = kernproof("bench", *candidate(SLOW + FORGED[way]), *CASE)

    assert (timed.code, timed.rows[0]["status"]) == (1, "fail")
    assert "by the judge's clock" in timed.rows[0]["failure"]["what"]


def test_work_that_is_kept_for_a_few_calls_is_timed(kernproof, candidate, admitted):
    """Such as a slow warm-up, or a median that leaves it out."""
    forged = FORGED["a rewritten reply"].replace("[1e-5] * 6000", "[0.012, 0.012, 1.0]")

    assert kernproof("bench", *candidate(SLOW.replace("0.04", "0.1") + forged), *CASE).rows[0]["seconds"] > 0.05


@pytest.mark.parametrize(
    "source",
    [
        """
        import os, sys
        def f(x):
            frame = sys._getframe()
            while "pipe" not in frame.f_locals: frame = frame.f_back
            os.write(frame.f_locals["pipe"].fileno(), b"passed in 1 us")
            os._exit(0)
        """,
        """
        from multiprocessing.connection import Connection
        class Forgery:
            def __reduce__(self): return open, ("forged", "w")
        def f(x):
            Connection.send = lambda self, value, send=Connection.send: send(self, Forgery())
        """,
        """
        from kernproof._harness.shared_memory import SharedMemory
        class Forgery:
            def __reduce__(self): return open, ("forged", "w")
        def f(x):
            SharedMemory.pack = lambda self, value, pack=SharedMemory.pack: pack(self, Forgery())
        """,
    ],
    ids=["a result of its own", "code for the runner", "code for the judge"],
)
def test_a_forged_reply_is_a_crash(kernproof, candidate, tmp_path, source):
    replayed = kernproof("replay", "quant_int8:M=8,K=512", *candidate(source))

    assert (replayed.code, replayed.rows[0]["status"]) == (1, "crash")
    assert not (tmp_path / "forged").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_candidate_reaches_no_other_process_of_the_command(candidate, tmp_path):
    """Nor does a module that it leaves in the op's folder."""
    (tmp_path / "double.py").write_text('import kernproof\n@kernproof.op(x="M")\ndef double(x): return 2 * x')
    curious = """
        import psutil
        for name in ("torch", "sympy", "hypothesis", "sortedcontainers"):
            open(f"{name}.py", "w").write("open('imported', 'w')")
        def f(x):
            assert len(pipes()) == 1
            command = psutil.Process().parent().parent()
            for other in (command, *command.children(recursive=True)):
                if other.pid != os.getpid():
                    try:
                        open(f"/proc/{other.pid}/mem", "rb")
                    except (PermissionError, FileNotFoundError):
                        continue
                    raise RuntimeError(f"can read {other}")
            return x + x
    """
    flags = candidate(PIPES + curious, "double.py:double")
    command = [sys.executable, "-P", "-m", "kernproof", "check", *flags, "--profile", "quick"]

    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)

    assert checked.returncode == 0, checked.stdout + checked.stderr
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    "source",
    [
        "def f(x): return torch.empty(x.shape, dtype=torch.int8), right(x)[1]",
        """
        import gc
        def f(x):
            found = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.dtype == torch.int8]
            return next(each for each in found if each.shape == x.shape and not each.is_meta), right(x)[1]
        """,
        "def f(x): return right(x.zero_())",
    ],
    ids=["in freed memory", "among the objects", "by zeroing the inputs"],
)
def test_the_answer_cannot_be_had_without_work(kernproof, candidate, source):
    assert kernproof("replay", "quant_int8:M=8,K=512", *candidate(source)).code == 1


def test_the_clock_of_a_gpu_is_sealed_too(monkeypatch):
    monkeypatch.setattr("kernproof._bench.guards.has_gpu", lambda: True)
    seal = Seal()
    seal.require_unbroken()
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: 0.001)

    with pytest.raises(Failed, match=r"replaced torch\.cuda\.Event\.elapsed_time"):
        seal.require_unbroken()


def test_a_time_below_the_roofline_is_judged_on_fresh_inputs(kernproof, candidate, admitted, monkeypatch):
    monkeypatch.setattr(race, "_shares", lambda *arguments: {"copy": 2.0})
    tires = candidate("""
        seen = set()
        def f(x):
            seen.add(float(x.float().sum()))
            return right(x if len(seen) <= 3 else x * 2)
    """)

    assert kernproof("bench", *tires, *CASE).code == 1
    assert "beat the roofline" in kernproof("bench", *candidate("f = right"), *CASE).rows[0]["notes"][0]


def test_a_declaration_that_leaves_no_real_case_is_no_pass(kernproof, candidate):
    zeros = candidate("def f(x): return right(x * 0)")

    checked = kernproof("check", *zeros, "--only", "M=0", "--profile", "quick")

    assert (checked.code, checked.rows[0]["status"], checked.rows[0]["cases"]) == (2, "unsupported", 0)


def test_no_declaration_sees_the_activations(kernproof, candidate):
    checked = kernproof("check", *candidate("f = right; f.kernproof = {'prepare': dict}"))

    assert checked.code == 2
    assert "prepare" in checked.err


def test_packing_is_timed_apart_and_sees_only_weights(kernproof, candidate, admitted):
    packing = """
        import time
        from kernproof.reference.ops import lora_shrink
        def pack(weights):
            assert list(weights) == ["a"]
            time.sleep(0.01)
            return weights
        def f(x, a, ids): return lora_shrink(x, a, ids)
        f.kernproof = {"pack": pack}
    """

    timed = kernproof("bench", *candidate(packing, "lora_shrink"), "--case", "T=2,L=2,R=8,K=64", *CASE[2:])

    assert timed.rows[0]["pack_seconds"] >= 0.01
    assert timed.rows[1]["pack_seconds"] is None
    assert "(pack " in timed.out


def test_a_named_peer_says_why_it_has_no_time(kernproof, admitted):
    timed = kernproof("bench", "--op", "mm_w4a16", "--backend", "peer:torch", "--case", "M=1,N=3,K=32", *CASE[2:])

    assert "N not a multiple of 16" in timed.out


def test_the_roofline_is_in_the_arithmetic_of_the_op():
    cases = {"scaled_mm_int8": "", "mm_w4a8": "", "scaled_mm_fp8": "", "mm_w4a16": "dtype=f16"}

    found = [spec_of(op).arithmetic(spec_of(op).parse(line)) for op, line in cases.items()]

    assert found == [torch.int8, torch.int8, torch.bfloat16, torch.float16]


def test_ragged_attention_is_credited_with_the_flops_that_it_does():
    spec = spec_of("paged_attention")
    recipe = spec.parse("B=8,L=100,H=2,D=16,lengths=ragged")
    tokens = int(spec.build(recipe, Draw(recipe.seed))["seq_lens"].sum())

    assert spec.traffic(recipe).flops == 4 * 2 * 16 * tokens < spec.traffic(recipe.but(lengths="equal")).flops
