"""Contexts put back what they change, seeds repeat, and importing changes nothing."""

import os
import random
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from kernproof.reference import kv_cache, torch_utils
from kernproof.reference.formulas import all_ops
from kernproof.reference.torch_utils import (
    guard_cuda_initialization,
    set_default_torch_dtype,
    set_default_torch_num_threads,
    set_random_seed,
)

IMPORT_EVERYTHING = """
import importlib, os, pkgutil, random, numpy, torch
import torch._dynamo  # its first import wraps functions of torch itself

def settings():
    modules = (torch, torch.cuda, torch.accelerator, torch.library, torch.nn.functional, torch.Tensor, torch.nn.Module)
    functions = {(each.__name__, name): id(value) for each in modules for name, value in vars(each).items()}
    return functions | {
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "modes": (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()),
        "precision": (torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled),
        "subnormals": (torch.tensor([2.0**-126]) / 2).item(),
        "generators": (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
        "environment": dict(os.environ),
    }

def starts_the_driver():
    raise AssertionError("asked for a GPU at import")

torch.cuda.is_available = starts_the_driver
before = settings()
import kernproof.reference.torch_utils
for module in pkgutil.iter_modules(kernproof.reference.__path__, "kernproof.reference."):
    importlib.import_module(module.name)
import kernproof.ops
after = settings()
print([name for name in before if before[name] != after[name]])
"""


def visible_devices():
    return os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("devices", [None, "", "0,1"])
@pytest.mark.parametrize(
    ("context", "read", "inside"),
    [
        (lambda: set_default_torch_dtype(torch.bfloat16), torch.get_default_dtype, torch.bfloat16),
        (lambda: set_default_torch_num_threads(5), torch.get_num_threads, 5),
        (guard_cuda_initialization, visible_devices, ""),
    ],
)
def test_a_context_restores_its_state_however_it_ends(monkeypatch, context, read, inside, devices, error):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
    before, seen = read(), []
    with pytest.raises(error) if error else nullcontext(), context():
        with context():
            seen.append(read())
        seen.append(read())
        if error:
            raise error
    assert seen == [inside, inside]
    assert read() == before


def test_an_error_under_the_cuda_guard_becomes_a_runtime_error():
    with pytest.raises(RuntimeError, match=r"KeyError .* blocked: 'gpu'") as caught, guard_cuda_initialization():
        raise KeyError("gpu")
    assert isinstance(caught.value.__cause__, KeyError)


def test_importing_changes_no_setting_and_patches_nothing():
    done = subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr


def test_the_cache_helpers_are_the_same_objects_in_both_packages():
    names = set(kv_cache.__all__) - set(all_ops())
    assert len(names) >= 12
    assert all(getattr(torch_utils, name) is getattr(kv_cache, name) for name in names)
    assert all(hasattr(torch_utils, name) for name in torch_utils.__all__)
    assert not hasattr(torch_utils, "PIN_MEMORIES")


def draws(*seeding):
    set_random_seed(*seeding)
    return random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()


def test_a_seed_repeats_all_three_generators_and_replicas_differ():
    seedings = [(0,), (np.int64(1),), (2**32 + 5,), (2**64 - 1,), (0, 1), (0, 2), (1, 1)]
    first = [draws(*seeding) for seeding in seedings]
    assert first == [draws(*seeding) for seeding in seedings]
    assert all(len(set(generator)) == len(seedings) for generator in zip(*first, strict=True))
    assert first[0][0] == random.Random(0).random()


def test_no_seed_or_a_bad_one_changes_no_generator():
    expected = draws(7)
    set_random_seed(7)
    for bad in (-1, 2**64):
        with pytest.raises(ValueError, match="a seed must be from 0"):
            set_random_seed(bad)
    assert draws(None) == expected
