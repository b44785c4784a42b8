"""One host checks every path that it has, both on and off."""

import pytest

from kernproof._backends import find_backend
from kernproof._backends.cpu import Cpu
from kernproof._backends.paths import PATHS, parse_switches, switch_paths
from kernproof._backends.registry import forms_of
from kernproof._errors import UsageError
from kernproof._harness.check import Settings, check
from kernproof._harness.results import report
from kernproof._harness.runner import Limits, Runner
from kernproof.conformance.candidates import named_candidate
from kernproof.conformance.specs import spec_of

INTEGER_PRODUCTS = ("scaled_mm_int8", "mm_w4a8")
IN_PAIRS = ("mm_w4a16", "scaled_mm_fp8", "fused_moe", "paged_attention", "mla_attention")
OPS_OF = {
    "avx-vnni": INTEGER_PRODUCTS,
    "vnni": INTEGER_PRODUCTS,
    "avx512-bf16": (*IN_PAIRS, "lora_shrink"),
    "amx": (*IN_PAIRS, "scaled_mm_int8"),
    "i8mm": ("mm_w4a8",),
}


@pytest.mark.parametrize(("isa", "path"), [(isa, path) for isa, paths in PATHS.items() for path in paths])
def test_the_other_side_of_each_switch_conforms(isa, path, request):
    backend = find_backend(f"cpu-{isa}")
    assert isinstance(backend, Cpu)
    if backend.missing() or path not in backend.host_paths():
        pytest.skip(f"this processor lacks {path}")
    request.addfinalizer(backend.switch_paths)
    backend.switch_paths()
    was_on = path in backend.paths
    backend.switch_paths(("-" if was_on else "+") + path)

    rows = []
    for op in map(spec_of, OPS_OF[path]):
        for name in (backend.name, *(form for form in forms_of(backend.name, op.op) if form.endswith(":packed"))):
            with Runner(named_candidate(name), Limits()) as runner:
                rows.append(check(runner, op, Settings("quick")))

    assert [report(row) for row in rows if row.status != "pass"] == []
    assert {path in row.version.replace(",", "").split() for row in rows} == {not was_on}


def test_a_setting_may_have_any_case_and_spacing():
    assert parse_switches(" -VNNI, +amx,,") == {"vnni": False, "amx": True}


@pytest.mark.parametrize(("setting", "words"), [("vnni", r"with \+ or - before"), ("-vni", "Did you mean vnni")])
def test_a_bad_setting_is_refused(setting, words):
    with pytest.raises(UsageError, match=words):
        parse_switches(setting)


def test_a_path_that_cannot_run_is_not_passed_over():
    class Without:
        def prefers_path(self, path):
            return True

        def switch_path(self, path, on):
            return False

    assert switch_paths("avx512", Without(), "-amx") == ()
    with pytest.raises(UsageError, match="asks for amx"):
        switch_paths("avx512", Without(), "+amx")
