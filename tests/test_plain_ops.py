"""An op that is only a plain torch function, as its author meets it."""

import runpy
import shlex
from pathlib import Path
from textwrap import dedent

import pytest
import torch

import kernproof as package
from kernproof import UsageError, assert_conforms, op, tensor
from kernproof._backends import Declaration, Kernel
from kernproof._harness import Draw
from kernproof._harness.candidates import Candidate, Loaded
from kernproof._harness.cases import list_cases
from kernproof._harness.host import Host
from kernproof._harness.judge import attempt
from kernproof.conformance import outside_ops
from kernproof.conformance.specs import spec_of

_KERNELS = runpy.run_path(str(Path(__file__).with_name("plain_ops.py")))
RIGHT, WRONG = _KERNELS["RIGHT"], _KERNELS["WRONG"]


def findings(own, function, **declared):
    """Of the quick profile, in this process."""
    spec, kernel = spec_of(own), Kernel(own, function, Declaration().updated(declared))
    support = Host(Candidate("", lambda _: Loaded(kernel))).load(spec)
    recipes = list_cases(spec, support, "quick", 0).recipes
    return recipes, filter(None, (attempt(spec, kernel, recipe, None) for recipe in recipes))


@pytest.mark.parametrize("name", RIGHT)
def test_another_order_passes_and_the_bound_catches_planted_faults(name):
    recipes, found = findings(*RIGHT[name])
    spec = spec_of(RIGHT[name][0])

    assert next(found, None) is None
    assert spec.doubt(spec.probes(recipes), {"products": "f32"}) is None


@pytest.mark.parametrize("name", WRONG)
def test_a_realistic_fault_fails(name):
    assert next(findings(*WRONG[name])[1]).kind == "contract"


@pytest.mark.parametrize("name", ["layer_norm-wrong_eps", "layer_norm-narrow_sum", "softmax-narrow_sum"])
def test_a_small_fault_fails_in_bfloat16_too(name):
    assert next(findings(*WRONG[name], dtypes="bf16")[1]).kind == "contract"


@pytest.fixture
def own(tmp_path):
    """Writes a file with the op `f`, and by default `f` as its own kernel. Returns the flags that name them."""

    def write(source, kernel="f"):
        (tmp_path / "own.py").write_text("import torch, kernproof\n" + dedent(source))
        return "--op", "own.py:f", "--impl", f"own.py:{kernel}"

    return write


def test_a_failure_is_shrunk_and_replays_and_can_be_known(kernproof, examples, tmp_path):
    flags = ("--op", examples / "my_op.py:rms_norm", "--impl", examples / "my_op.py:padded", "--profile=quick")
    checked = kernproof("check", *flags)
    [row] = checked.rows
    assert (checked.code, row["op"]) == (1, "rms_norm")
    assert row["failure"]["case"].startswith("rms_norm:M=1,K=1,")

    [printed] = [line for line in checked.out.splitlines() if "replay:" in line]
    assert kernproof(*shlex.split(printed)[2:]).code == 1

    (tmp_path / "known.toml").write_text(
        '[[known]]\nop = "RMS_norm"\nreason = "pads"\nwhen = { K = "not multiple of 16" }'
    )
    assert kernproof("check", *flags, "--known=known.toml").rows[0]["status"] == "known"


def test_it_is_timed_beside_its_own_reference(kernproof, examples, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    op_flag = ("--op", examples / "my_op.py:rms_norm")
    timed = kernproof("bench", *op_flag, "--backend=reference", "--case=M=4,K=64", "--turns=1")

    assert {row["backend"]: row["peer"] for row in timed.rows} == {
        "reference": False,
        "peer:torch": True,
        "peer:torch.compile": True,
    }
    assert timed.rows[0]["speedup"] > 0


def test_an_operation_without_a_rule_is_named(kernproof, own):
    checked = kernproof("check", *own("@kernproof.op(x='M K')\ndef f(x): return x.tan()"), "--html=page.html")

    assert (checked.code, checked.rows[0]["status"]) == (2, "inconclusive")
    assert "through tan" in checked.out
    assert "`bound`" in checked.out


@pytest.mark.parametrize(("share", "status"), [("2**-20", "pass"), ("0.5", "inconclusive")])
def test_a_bound_of_ones_own_must_catch_the_planted_faults_too(kernproof, own, share, status):
    source = f"""
        @kernproof.op(x=kernproof.tensor("M K", between=(-1, 1)), bound=lambda x: x.tan().abs() * {share})
        def f(x): return x.tan()
    """
    assert kernproof("check", *own(source), "--profile=quick").rows[0]["status"] == status


def test_a_derived_bound_that_means_nothing_is_no_pass():
    @op(x="M K", dtypes="bf16")
    def cancelling(x):
        return (x + 300) - 300

    with pytest.raises(AssertionError, match=r"inconclusive(.|\n)*admits a wrong element of result"):
        assert_conforms(cancelling, lambda x: x.clone(), profile="quick")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return x.view(-1, 4)", "the reference of f raised RuntimeError at own.py:3"),
        ("return x + torch.rand_like(x)", "the reference of f is not deterministic"),
        ("return x[x > 0]", "a shape that depends on the values"),
        ("return 3", "must return tensors"),
    ],
)
def test_a_bad_reference_gets_no_verdict(kernproof, own, body, message):
    source = f"@kernproof.op(x='M K')\ndef f(x): {body}\ndef g(x): return x[x > 0] if {'x > 0' in body} else f(x)"
    checked = kernproof("check", *own(source, "g"), "--profile=quick")

    assert (checked.code, checked.rows) == (2, [])
    assert message in " ".join(checked.err.split())


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({}, "x needs a shape"),
        ({"x": "M 2K"}, r"write the axis 2K as K\*2"),
        ({"x": "M K", "k": 4}, "k is neither a parameter nor a size"),
        ({"x": "M K", "K": range(0)}, "K must be a size"),
        ({"x": "M,K"}, "an axis of a shape is like"),
        ({"x": "M seed"}, "a size cannot be called seed"),
        ({"x": tensor("M", index="V")}, "x indexes V, which is in no shape"),
        ({"x": "M K", "dtypes": "f64"}, "f64"),
        ({"x": "M K", "weights": "w"}, "the weight w is none of its tensors"),
        ({"x": "M K", "inputs": lambda x: {"x": x[0]}}, "the inputs of double contradict its shapes"),
    ],
)
def test_a_bad_declaration_is_refused_by_name(declared, message):
    def double(x):
        return 2 * x

    with pytest.raises(UsageError, match=message):
        op(**declared)(double)


def test_inputs_of_ones_own_are_seeded_and_get_sizes():
    @op(x="M K", lengths=tensor("M", torch.int64), inputs=lambda M, K: {"lengths": torch.randint(1, K + 1, (M,))})
    def masked_mean(x, lengths):
        return (x.float() * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1) / lengths

    recipes, found = findings(
        masked_mean, lambda x, lengths: x.float().cumsum(1).gather(1, lengths[:, None] - 1)[:, 0] / lengths
    )
    assert next(found, None) is None
    assert next(findings(masked_mean, lambda x, lengths: x.float().mean(1))[1]).kind == "contract"
    spec = spec_of(masked_mean)
    first, second = (spec.build(recipes[-1], Draw(1))["lengths"] for _ in range(2))
    assert torch.equal(first, second)


MIXING = {
    "softmax": lambda x: x.softmax(0),
    "sum": lambda x: x.sum(0),
    "gram": lambda x: x @ x.T,
    "transposed": lambda x: x.T * 2,
    "by_the_largest": lambda x: x / x.abs().max(),
    "faintly": lambda x: x + 1e-5 * x.mean(0),
    "by_position": lambda x: x + torch.arange(len(x), device=x.device)[:, None],
}


@pytest.mark.parametrize("name", MIXING)
def test_an_op_that_mixes_the_rows_of_its_batch_is_judged_whole(name):
    @op(x="M K", dtypes="f32")
    def mixed(x, is_mixed=True):
        return MIXING[name](x) if is_mixed else x @ x.new_ones(x.shape[1], 3)

    spec = spec_of(mixed)

    assert not spec.axes(spec.parse(""))
    assert spec.axes(spec.parse("is_mixed=false"))
    for way in ("distinct=few", "then=row"):
        assert attempt(spec, Kernel(mixed, mixed.formula), spec.parse(f"M=40,K=9,{way}"), None) is None


def test_inputs_of_ones_own_are_never_rearranged():
    @op(x="M", edges="E", weights="edges", inputs=lambda x, edges: {"x": x.sort()[0], "edges": edges.sort()[0]})
    def bucket(x, edges):
        return (x.float()[:, None] - edges).relu().sum(1)

    def merging(x, edges):
        assert torch.equal(x, x.sort()[0])
        assert torch.equal(edges, edges.sort()[0])
        return bucket(x, edges)

    assert next(findings(bucket, merging)[1], None) is None


def test_a_full_spec_takes_over():
    @op(x="M K")
    def shuffled(x):
        return x.flip(1)

    class Shuffled(package.Spec):
        op = shuffled

        def judge(self, case):
            assert torch.equal(case.got.result.sort().values, case.given.x.sort().values), "loses an element"

    assert_conforms(shuffled, lambda x: x.roll(1, 1), profile="quick")
    with pytest.raises(AssertionError, match="loses an element"):
        assert_conforms(shuffled, lambda x: x.abs(), profile="quick")


def test_a_package_adds_an_op_by_entry_point(kernproof, tmp_path, monkeypatch, request):
    (tmp_path / "acme_ops.py").write_text("import kernproof\n@kernproof.op(x='M K')\ndef halve(x): return x / 2")
    (info := tmp_path / "acme_ops-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-ops\nVersion: 1")
    (info / "entry_points.txt").write_text("[kernproof.ops]\nhalve = acme_ops:halve")
    (tmp_path / "mine.py").write_text("def f(x): return x * 0.25")
    monkeypatch.syspath_prepend(tmp_path)
    outside_ops._entry_points.cache_clear()
    request.addfinalizer(outside_ops._entry_points.cache_clear)

    checked = kernproof("check", "--op=halve", "--impl=mine.py:f")

    assert checked.code == 1
    assert "--op" not in checked.rows[0]["failure"]["replay"]
    assert "halve" in kernproof("list").out
