"""Every op on every backend."""

import warnings
from pathlib import Path

import pytest

from kernproof._harness.api import report
from kernproof._harness.check import Settings, check
from kernproof._harness.checkpoint import Checkpoint
from kernproof._harness.known import read_known
from kernproof._harness.peers import named_subject
from kernproof._harness.session import Examiner, Limits


@pytest.fixture(scope="module")
def examiner(kernproof_backend, pytestconfig):
    weights = pytestconfig.getoption("--kernproof-weights")
    with Examiner(named_subject(kernproof_backend), Limits(), weights and Checkpoint(weights)) as opened:
        yield opened


def test_conforms(examiner, kernproof_backend, kernproof_op, pytestconfig):
    option = pytestconfig.getoption
    known = [entry for path in option("--kernproof-known") for entry in read_known(Path(path))]

    row = check(examiner, kernproof_op, Settings(option("--kernproof-profile"), option("--kernproof-seed"), known))

    if row.status == "unsupported":
        pytest.skip(f"{kernproof_backend}: {row.notes[0]}")
    if row.failed:
        pytest.fail(report(row), pytrace=False)
    if row.left_out or row.stale:
        warnings.warn(report(row), stacklevel=1)
    if row.status == "known":
        pytest.xfail("; ".join(row.known))
    assert row.cases > 0
