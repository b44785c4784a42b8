"""The interpreter accepts much that Triton's compiler does not, so every kernel is also compiled. None is run."""

import pytest

from kernproof._backends import find_backend
from kernproof._harness import generate
from kernproof._harness.cases import within
from kernproof._harness.profiles import effort_of
from kernproof._harness.spec import spec_of

gpu_targets = pytest.importorskip("kernproof._harness.gpu_targets")


def test_compiles_for_every_target(kernproof_op, pytestconfig):
    """Each target gets an ordinary case or an odd one by turns; the nightly profile gives it many of both."""
    spec = spec_of(kernproof_op)
    assert find_backend("triton").kernel(spec.op), "the op has no Triton kernel"
    count = 24 if pytestconfig.getoption("--kernproof-profile") == "nightly" else 2
    odd = [recipe for recipe, _ in generate.swept(spec, 16 * count, pytestconfig.getoption("--kernproof-seed"))[7::8]]
    odd = [spec.settle(within(spec, recipe, None, effort_of("full", "native"))) for recipe in odd]
    ordinary = [spec.parse(line) for line in spec.typical]
    recipes = [ordinary[-1], ordinary[0], *[recipe for recipe in odd if not spec.empty_sizes(recipe)][:count]]
    targets = list(gpu_targets.TARGETS)

    for index in range(max(len(recipes), len(targets))):
        target, recipe = targets[index % len(targets)], recipes[index % len(recipes)]
        for name, shared in gpu_targets.compile_for(target, recipe):
            assert shared <= gpu_targets.TARGETS[target][1], f"{name} on {target}, for {spec.line(recipe)}"
    assert gpu_targets.launches(ordinary[-1])
