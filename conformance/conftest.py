import pytest

import kernproof
from kernproof._backends import find_backend


@pytest.fixture
def ops(kernproof_backend):
    backend = find_backend(kernproof_backend)
    if reason := backend.missing() or (backend.device != "cpu" and "these tests' tensors are on the CPU"):
        pytest.skip(reason)
    return kernproof.ops.using(kernproof_backend)
