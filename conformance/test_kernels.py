"""Every op on every backend."""

import warnings
from pathlib import Path
from zlib import crc32

import pytest

from kernproof._backends.forms import PackedCalls
from kernproof._backends.registry import forms_of
from kernproof._harness.check import Settings, check
from kernproof._harness.checkpoint import Checkpoint
from kernproof._harness.results import report
from kernproof._harness.runner import Limits, Runner
from kernproof.conformance.candidates import named_candidate
from kernproof.conformance.known import read_known
from kernproof.conformance.specs import spec_of


@pytest.fixture(scope="module")
def runner(kernproof_backend, pytestconfig):
    weights = pytestconfig.getoption("--kernproof-weights")
    with Runner(named_candidate(kernproof_backend), Limits(), weights and Checkpoint(weights)) as opened:
        yield opened


def test_conforms(runner, kernproof_backend, kernproof_op, pytestconfig):
    option = pytestconfig.getoption
    known = [entry for path in option("--kernproof-known") for entry in read_known(Path(path))]
    profile, budget = option("--kernproof-profile"), option("--kernproof-budget")
    is_hurried = (profile, budget) == ("full", 0) and not option("--kernproof-backend")  # as `make test` is
    if is_hurried and kernproof_backend in ("reference", "cpu-generic"):  # which take longest, and change least
        profile = "quick"
    elif (
        is_hurried and kernproof_backend == "triton" and (crc32(kernproof_op.encode()) + option("--kernproof-seed")) % 2
    ):
        profile = "quick"  # the interpreter is slow, so the ops take turns
    settings = Settings(profile, option("--kernproof-seed"), known, budget=budget)

    row = check(runner, spec_of(kernproof_op), settings)

    if row.status == "unsupported":
        pytest.skip(f"{kernproof_backend}: {row.notes[0]}")
    if row.failed:
        pytest.fail(report(row), pytrace=False)
    if row.left_out or row.stale:
        warnings.warn(report(row), stacklevel=1)
    if row.status == "known":
        pytest.xfail("; ".join(row.known))
    assert row.cases > 0


def test_packed_calls_conform(kernproof_backend, kernproof_op, pytestconfig):
    """Where a backend has no layout of its own, a packed call is a plain one on a copy."""
    spec, name = spec_of(kernproof_op), kernproof_backend + PackedCalls.suffix
    if name not in forms_of(kernproof_backend, spec.op):
        pytest.skip("it has no layout of its own")
    option = pytestconfig.getoption
    settings = Settings(option("--kernproof-profile"), option("--kernproof-seed"), budget=option("--kernproof-budget"))

    with Runner(named_candidate(name), Limits()) as runner:
        row = check(runner, spec, settings)

    assert row.status == "pass", report(row)
