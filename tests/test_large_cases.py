"""Serving cases, planned coverage, spread rows, the search, and what a pass says about itself."""

import itertools
import json
from unittest import mock

import pytest
import torch
from hypothesis import given, settings

import kernproof as package
from kernproof._backends import Declaration, Kernel
from kernproof._examples import Example
from kernproof._harness import Draw, Sparse
from kernproof._harness.cases import list_cases, served_cases
from kernproof._harness.coverage import GRID_LIMIT, Plan
from kernproof._harness.following import thresholds
from kernproof._harness.judge import attempt
from kernproof._harness.search import recipes, search
from kernproof._harness.spreading import Spread, maps_for
from kernproof._harness.support import Narrower, Support
from kernproof.conformance.specs import parse_line, spec_of
from kernproof.reference.formulas import all_ops

QUICK = ("--profile", "quick")


def support_of(op, **declared):
    return Support(Declaration().updated(declared), frozenset(spec_of(op).op.defaults), True, "native")


def narrower_of(op, **declared):
    return Narrower(spec_of(op), support_of(op, **declared))


def finding_of(line, function):
    recipe = parse_line(line)
    spec = spec_of(recipe.op)
    return attempt(spec, Kernel(spec.op, function, Declaration()), recipe, None)


def test_every_op_has_serving_cases_and_checks_its_benchmark_shapes(kernproof_op):
    spec = spec_of(kernproof_op)
    cases = list_cases(spec, support_of(kernproof_op), "quick", 0)
    shapes = {tuple(recipe[name] for name in spec.sizes) for recipe in cases.large}

    assert len(served_cases(spec)) >= 20
    for recipe in map(spec.parse, spec.benchmarks.values()):
        assert tuple(recipe[name] for name in spec.sizes) in shapes
        assert recipe not in cases.large


@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("scaled_mm_int8", {"M": 1, "N": 6144, "K": 4096}),  # Llama 3 8B's QKV
        ("mm_w4a16", {"M": 16, "N": 8192, "K": 3584}),  # Llama 3 70B's down projection on 8 ranks
        ("paged_attention", {"B": 1, "L": 131072, "H": 1, "group": 4, "D": 128, "size": 16}),
        ("fused_moe", {"T": 1, "H": 7168, "I": 256, "E": 256, "K": 8}),  # DeepSeek-V3 on 8 ranks
        ("sample", {"B": 256, "V": 201088}),
    ],
)
def test_known_calls_of_served_models_are_among_them(op, settings):
    assert any(settings.items() <= each.items() for each in served_cases(spec_of(op)))


def test_the_plan_covers_every_pair_within_what_is_declared():
    plan = Plan(narrower_of("quant_int8", multiple_of={"K": 16}, dtypes="f16,bf16"), seed=0)

    cases = list(plan.covering(plan.goals, turn=0))

    assert plan.left_out(cases) == {}
    assert len(cases) < len(plan.goals) / 3
    assert {(each.K % 16, each.dtype) for each in cases} == {(0, "f16"), (0, "bf16")}
    assert "group_size=128" in plan.left_out(each for each in cases if each.M <= GRID_LIMIT)["M=65536..65537"]


def test_products_of_sizes_pass_a_grid_axis():
    cases = list(Plan(narrower_of("fused_moe"), seed=0).past(GRID_LIMIT))

    for one, other in itertools.combinations("THI", 2):
        assert any(each[one] * each[other] > GRID_LIMIT >= max(each[one], each[other]) for each in cases)
    assert any(each.T * each.K > GRID_LIMIT for each in cases)


def test_a_spread_case_is_judged_on_its_distinct_rows():
    recipe = parse_line("scaled_mm_int8:M=300,N=400,K=64,bias=yes,distinct=few")
    spec = spec_of(recipe.op)
    few, maps = maps_for(recipe, spec.axes(recipe))
    arguments = Spread(few, spec.build(few, Draw(0)), maps)

    distinct = arguments.to_judge({"y": spec.op(**arguments)})

    assert (arguments["a"].shape, arguments["bias"].shape) == ((300, 64), (400,))
    assert distinct.got["y"].shape == (61, 61)
    assert torch.equal(spec.op(**distinct.given), distinct.got["y"])
    assert all((arguments["a"] != arguments["a"].roll(period, 0)).any() for period in range(1, 300))


@pytest.mark.parametrize("place", [(0, 0), (299, 399), (150, 7), (1, 398)])
def test_one_wrong_element_of_a_spread_case_is_found_where_it_is(place):
    def spoiled(a, b, scale_a, scale_b):
        y = spec_of("scaled_mm_int8").op(a, b, scale_a, scale_b)
        y[place] += 1000
        return y

    finding = finding_of("scaled_mm_int8:M=300,N=400,K=64,distinct=few", spoiled)

    assert f"y{list(place)} is" in finding.what
    assert "(1 of 120,000 wrong)" in finding.what


def test_drawn_sizes_stay_as_drawn_and_the_search_climbs():
    spec, seen = spec_of("quant_int8"), []

    def width_of(recipe):
        seen.append(recipe)
        return recipe.K

    search(recipes(narrower_of("quant_int8"), 2**18), 200, 0, width_of)

    assert max(each.K for each in seen) > 100_000
    assert max(map(spec.work, seen)) <= 16 * 2**18
    assert sum(each.K > 10_000 for each in seen[100:]) > 2 * sum(each.K > 10_000 for each in seen[:100])


def test_a_failure_is_shown_at_once_and_tried_first_the_next_time(kernproof, candidate):
    flags = candidate("def f(x): return right(x if x.shape[1] <= 1000 else x * 2)")

    first, second = (kernproof("check", *flags, *QUICK, "--seed", seed) for seed in (0, 1))

    assert "FAIL quant_int8 on mine.py:f, in quant_int8:" in first.err
    assert f"in {first.rows[0]['failure']['case']}:" in second.err


def test_a_pass_says_how_far_it_reached(kernproof, candidate):
    flags = candidate(
        """
        def f(a, b, scale_a, scale_b):
            if a.device.type == "meta":
                return None
            return (a.double() @ b.double().T).float() * scale_a * scale_b.reshape(1, -1)
        """,
        op="scaled_mm_int8",
    )

    checked = kernproof("check", *flags, *QUICK, "--budget", 2)

    [row] = checked.rows
    assert (checked.code, row["unrun"]) == (0, "mine.py:10")
    assert row["largest"]["K"] == 65536
    assert 0 < row["worst_error"] < 1
    assert "K=16385..65535" in row["unmet"]["N=65536..262144"]
    assert all(each in checked.out for each in ("never ran: mine.py:10", "of its bound", "were left out", "K=65536"))


def test_the_numbers_that_guard_a_line_are_tried(kernproof, candidate):
    flags = candidate("def f(x):\n    if x.shape[1] == 3 * 1111:\n        x = x * 2\n    return right(x)")

    checked = kernproof("check", *flags, *QUICK, "--budget", 20)

    assert ",K=3333," in checked.rows[0]["failure"]["case"]


@pytest.mark.parametrize(
    ("source", "causes"),
    [
        ("import os\ndef f(x): return right(x * (1 + os.urandom(1)[0] % 2))", ["is flaky"]),
        ("def f(x): return right(x * (1 + (x.numel() > 600)))", ["M * K reaches about 60"]),
        ("def f(x): return right(x * (1 + (len(x) > 9 and x.shape[1] > 70)))", ["M exceeds 9 and K exceeds 70"]),
    ],
)
def test_only_confirmed_causes_are_named(kernproof, candidate, source, causes):
    failure = kernproof("check", *candidate(source), *QUICK).rows[0]["failure"]

    named = [each for each in failure["causes"] if "times the right one" not in each]
    assert [cause in each for cause, each in zip(causes, named, strict=True)] == [True]
    assert failure["conventions"] == failure["mended_by"] == {}


def test_a_convention_is_not_offered_for_an_indexing_fault(kernproof, candidate):
    flags = candidate(
        """
        import kernproof
        def f(a, b, scale_a, scale_b):
            a = a.clone()
            a.view(torch.uint8)[:, 3000:3040] = 0
            return kernproof.ops.using("reference").scaled_mm_fp8(a, b, scale_a, scale_b)
        """,
        op="scaled_mm_fp8",
    )

    checked = kernproof("check", *flags, *QUICK)

    assert (checked.code, "fp22" in checked.out) == (1, False)


def test_refusing_a_padded_batch_makes_a_pass_narrow(kernproof, candidate):
    flags = candidate(
        """
        import kernproof
        def f(key, value, key_cache, value_cache, slots):
            assert len(slots) == len(key)
            kernproof.ops.using("reference").kv_write(key, value, key_cache, value_cache, slots)
        """,
        op="kv_write",
    )

    checked = kernproof("check", *flags, *QUICK)

    assert (checked.code, "more keys than slots" in json.dumps(checked.rows[0]["left_out"])) == (0, True)


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(example=package.examples("quant_int8", dtypes="bf16"))
def test_the_strategy_serves_a_users_own_test(example):
    arguments = example.arguments()

    assert arguments["x"].dtype == torch.bfloat16
    assert len(arguments["x"]) == parse_line(repr(example)).M
    example.check(package.ops.using("reference").quant_int8)
    if len(arguments["x"]):
        with pytest.raises(AssertionError, match="case: quant_int8:"):
            example.check(lambda x: (x.to(torch.int8), -torch.ones(len(x), 1)))


def test_no_example_has_a_tensor_that_exists_only_in_guarded_memory():
    for spec in map(spec_of, all_ops()):
        huge = {name: "huge" for name in ("cache", "pool") if name in spec.fields}
        base = spec.smallest.but(**huge, **{name: 16 for name in "CDKV" if name in spec.sizes})
        recipe = base.but(P=4096) if "P" in spec.sizes else base
        fitted, reasons = narrower_of(spec.name, **spec.without_sparse).fit(recipe)
        wanted, made = (spec.build(spec.settle(each), Draw(0)).values() for each in (recipe, fitted))

        assert any(isinstance(each, Sparse) for each in wanted) == bool(reasons), spec.name
        assert not any(isinstance(each, Sparse) for each in made), spec.name


def test_an_example_gets_the_interpreter_ready(monkeypatch):
    """A user's own test may be the first in its process to launch a Triton kernel."""
    monkeypatch.setattr("kernproof._harness.host.interpret_if_needed", ready := mock.Mock())
    spec = spec_of("quant_int8")

    Example(spec, spec.parse(""), {}).check(lambda x: (ready.assert_called(), spec.op(x))[1])


def test_lengths_that_are_declared_full_stay_so():
    def ban(logits, output_ids, lengths, words):
        assert (lengths == output_ids.shape[1]).all()
        spec.op(logits, output_ids, lengths, words)

    spec, recipe = spec_of("ban_bad_words"), parse_line("ban_bad_words:B=2,V=9,T=8,lengths=full,then=grow")

    assert (
        attempt(spec, Kernel(spec.op, ban, Declaration().updated({"only": {"lengths": "full"}})), recipe, None) is None
    )
    assert attempt(spec, Kernel(spec.op, ban), recipe, None).kind == "raised"


def test_each_weight_is_changed_alone_in_some_case():
    def knows_the_bias_by_the_weight(x, weight, scales, bias=None):
        if not (memory.get("at") == x.data_ptr() and torch.equal(memory["weight"], weight)):
            memory.update(at=x.data_ptr(), weight=weight.clone(), bias=None if bias is None else bias.clone())
        return spec.op(x, weight, scales, bias=memory["bias"])

    spec, memory = spec_of("mm_w4a16"), {}
    stale, cases = Kernel(spec.op, knows_the_bias_by_the_weight), list_cases(spec, support_of("mm_w4a16"), "quick", 0)
    [small], [_] = ([each for each in kind if each.then == "weights"] for kind in (cases.recipes, cases.large))
    plain = spec.parse("M=3,N=8,K=128,bias=yes")

    assert small.bias != "no"
    assert attempt(spec, Kernel(spec.op, spec.op.formula), small, None) is None
    assert attempt(spec, stale, plain.but(then="refill"), None) is None
    assert attempt(spec, stale, plain.but(then="weights"), None).kind == "contract"


def test_a_launch_may_have_an_enum_of_the_kernels_own_as_a_constant(kernproof, candidate):
    pytest.importorskip("triton")
    flags = candidate("""
        import enum, triton, triton.language as tl

        Mode = enum.IntEnum("Mode", "PLAIN")

        @triton.jit
        def kernel(MODE: tl.constexpr):
            pass

        def f(x):
            kernel[(1,)](Mode.PLAIN)
            return right(x)
    """)

    assert kernproof("replay", "quant_int8:M=2,K=3", *flags[2:]).code == 0


@pytest.mark.parametrize(
    ("case", "flags", "premise"),
    [
        ("lengths=equal,then=grow", ("--only", "lengths=equal"), "len(set(lengths.tolist())) == 1"),
        ("window=128,then=options", ("--only", "window=128"), "sliding_window == 128"),
    ],
)
def test_a_later_call_stays_within_what_was_declared(kernproof, candidate, case, flags, premise):
    narrow = f"""
        from kernproof.reference.ops import paged_attention
        def f(query, keys, values, table, lengths, sliding_window=None):
            assert {premise}
            return paged_attention(query, keys, values, table, lengths, sliding_window=sliding_window)
    """
    replay = ("replay", f"paged_attention:B=3,L=200,{case}", *candidate(narrow, "paged_attention")[2:])

    assert (kernproof(*replay, *flags).code, kernproof(*replay).code) == (0, 1)


@pytest.mark.parametrize("rows", [range(161, 191), range(37, 43), range(700, 10**6)])
def test_a_launcher_s_range_is_checked_at_its_start(rows):
    runner = mock.Mock(launches=lambda recipe: {"kernel TUNED": recipe.M in rows})

    found = thresholds(runner, Plan(narrower_of("scaled_mm_int8"), seed=0))

    assert any(rows[0] == recipe.M for recipe in found)
