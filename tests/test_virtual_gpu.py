"""Launchers that are written for a GPU, and the faults that are found without one."""

import shlex

import pytest
import torch

from kernproof._backends import Declaration, Kernel
from kernproof._harness.buffers import Buffers
from kernproof._harness.results import report
from kernproof._virtual_gpu import calling, tensors
from kernproof.conformance.specs import spec_of

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there is a real GPU")

CASE = "quant_int8:M=2,K=5"
COPYING = """
    import triton, triton.language as tl

    @triton.jit
    def copy(x, y, BLOCK: tl.constexpr):
        tl.store(y + tl.program_id(0), tl.load(x + tl.program_id(0)).to(y.dtype.element_ty))

    def copied(x, dtype=torch.float32):
        copy[(x.numel(),)](x.contiguous(), y := torch.empty(x.shape, dtype=dtype, device="cuda"), 1)
        return y
"""


@pytest.mark.parametrize(
    ("flags", "seen"),
    [
        ((), "9 132 90 False"),
        (("--gpu", "a100"), "8 108 80 False"),
        (("--gpu", "mi300"), "9 304 gfx942 True"),
    ],
)
def test_a_launcher_sees_the_gpu(kernproof, candidate, flags, seen):
    impl = candidate(f"""{COPYING}
    MAJOR = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0
    TARGET = triton.runtime.driver.active.get_current_target()

    def f(x):
        with torch.cuda.device(x.device):
            count = torch.cuda.get_device_properties(x.device).multi_processor_count
        assert x.is_cuda and copied(x).t().device == torch.device("cuda:0") and not x.cpu().is_cuda
        raise ValueError(f"{{MAJOR}} {{count}} {{TARGET.arch}} {{bool(torch.version.hip)}}")
    """)

    failure = kernproof("replay", CASE, *impl[2:], *flags).rows[0]["failure"]

    assert failure["what"].endswith(seen)
    assert failure["replay"].endswith(shlex.join(flags))


def test_an_unknown_gpu_is_refused(kernproof):
    refused = kernproof("replay", CASE, "--gpu", "h1000")

    assert (refused.code, "h100" in refused.err) == (2, True)


def test_what_the_virtual_gpu_lacks_is_no_verdict(kernproof, candidate):
    impl = candidate(f"{COPYING}\n    def f(x): torch.cuda.CUDAGraph(); return right(copied(x))")

    [row] = kernproof("replay", CASE, *impl[2:]).rows

    assert (row["status"], "virtual one lacks" in row["notes"][0]) == ("unsupported", True)


def test_a_custom_operator_runs_its_cuda_kernel(kernproof, candidate):
    impl = candidate(f"""{COPYING}
    @torch.library.custom_op("mine::widen", mutates_args=(), device_types="cuda")
    def widen(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return copied(x)

    def f(x): return right(widen(x))
    """)

    [row] = kernproof("replay", CASE, *impl[2:]).rows

    assert (row["status"], row["how"]) == ("pass", "interpreted")
    assert "compiled 1 of 1 specialisations for sm_90" in row["notes"]


def test_the_chosen_gpu_is_compiled_for(kernproof, candidate):
    impl = candidate(f"{COPYING}\n    def f(x): copied(x, torch.float8_e4m3fn); return right(x)")[2:]

    assert kernproof("replay", CASE, *impl).code == 0
    assert "does not compile for sm_80" in kernproof("replay", CASE, *impl, "--gpu", "a100").out


@pytest.mark.parametrize(("warps", "code"), [((64, 4), 0), ((64, 128), 1)])
def test_another_config_may_serve(kernproof, candidate, warps, code):
    impl = candidate(f"""{COPYING}
    tuned = triton.autotune([triton.Config({{"BLOCK": 1}}, num_warps=each) for each in {warps}], key=[])(copy)

    def f(x):
        tuned[(1,)](x, torch.empty_like(x))
        assert tuned.best_config.num_warps == 64
        return right(x)
    """)

    replayed = kernproof("replay", CASE, *impl[2:])

    assert (replayed.code, "num_warps=64" in replayed.out) == (code, bool(code))


WAITS = ["t.sum().item()", "t.tolist()", "bool(t[0])", "t.cpu()", "t[t > 0]", "t[: t[1]]", "torch.empty(t[1])"]
WAITS += ["t.nonzero()", "torch.cuda.synchronize()", "torch.tensor([1], device='cuda')", "torch.ones(2).to(t.device)"]
FREE = ["torch.ones(1).item()", "t[t]", "t.shape[0] + t.data_ptr()", "t.to('cuda', torch.int8)", "t.where(t > 0, t)"]
FREE += ["torch.ones(2, pin_memory=True).cuda(non_blocking=True)", "t.__setitem__(t > 0, 1)", "t.new_empty(2)"]


@pytest.mark.parametrize("code", WAITS + FREE)
def test_where_the_host_waits(code):
    with calling(shows_cuda=True):
        names = {"t": torch.arange(2, device="cuda"), "torch": torch}
        tensors.host.wait = None
        eval(compile(code, "launcher.py", "eval"), names)

    assert (tensors.host.wait or "").endswith("at launcher.py:1") == (code in WAITS)


@pytest.mark.parametrize(("condition", "code"), [("True", 1), ("not seen", 0)])
def test_graph_safe_allows_a_read_only_while_warming_up(kernproof, candidate, condition, code):
    impl = candidate(f"seen = []\ndef f(x):\n    if {condition}: seen.append(x.sum().item())\n    return right(x)")

    replayed = kernproof("replay", CASE, *impl[2:], "--property", "graph_safe")

    assert (replayed.code, "by item, at mine.py:9" in replayed.out) == (code, bool(code))


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("maximum_without_an_atomic", "has a race: the "),
        ("unrelated_atomic", "has a race: the "),
        ("first_program_clears_the_maximum", "is wrong in some order of its programs: the store at"),
        ("scratch_on_the_host", "amax is a CPU tensor"),
        ("looks_at_the_maximum_on_the_host", "by bool, at gpu_faults_triton.py:"),
        ("type_changes_in_a_branch", "does not compile for sm_90: at gpu_faults_triton.py:"),
        ("too_much_shared_memory", "needs more shared memory than sm_90 has"),
    ],
)
def test_each_mutant_is_caught_by_its_own_check(name, said):
    from kernproof.conformance.mutants import all_variants
    from kernproof.conformance.mutation import check_variant

    [variant] = [each for each in all_variants() if each.name == f"triton_{name}"]

    assert said in report(check_variant(variant, "quick", 0))


def test_a_default_float32_dot_is_named_as_tf32(kernproof, candidate):
    impl = candidate("""
        import triton, triton.language as tl

        @triton.jit
        def times_one(x, y):
            lanes, at = tl.arange(0, 16), tl.program_id(0)
            square = tl.where((lanes[:, None] == 0) & (lanes == 0), tl.load(x + at), 0.0)
            tl.store(y + at, tl.sum(tl.dot(square, tl.where(lanes[:, None] == lanes, 1.0, 0.0))))

        def f(x):
            times_one[(x.numel(),)](x.contiguous(), y := x.new_empty(x.shape))
            return right(y)
    """)

    checked = kernproof("check", *impl, "--dtype=f32", "--profile=quick")

    assert "the float32 tl.dot at mine.py:14 multiplies in tf32" in checked.out


def test_a_capture_ends_with_its_call():
    """Or the next case's `pack`, and the next import, would be told that it still goes on."""
    spec, told = spec_of("quant_int8"), []
    kernel = Kernel(
        spec.op, lambda x: told.append(torch.cuda.is_current_stream_capturing()), Declaration(device="cuda")
    )
    buffers = Buffers(spec, kernel, spec.parse(""), arguments := {"x": torch.ones(1, 1)})
    buffers.load(arguments, poison=0)

    buffers.run(is_capturing=True)
    with calling(shows_cuda=True):
        kernel.function(None)

    assert told == [True, False]
