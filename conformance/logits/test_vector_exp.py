"""The vector layer's exp keeps the error bound that its header states."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kernproof._backends import find_backend

HEADERS = Path(__file__).resolve().parents[2] / "kernels" / "cpu"
SOURCE = """
#include "vec/exp.h"
using namespace kernproof;
extern "C" void both(const float* x, float* any, float* without_overflow, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(any + i, exp(load(x + i)));
    store(without_overflow + i, exp_without_overflow(load(x + i)));
  }
}
"""
FLAGS = {
    "generic": [],
    "avx2": ["-DKERNPROOF_AVX2", "-march=haswell"],
    "avx512": ["-DKERNPROOF_AVX512", "-march=cascadelake"],
    "neon": ["-DKERNPROOF_NEON", "-march=armv8.2-a+dotprod"],
}


@pytest.fixture(scope="module", params=FLAGS)
def exps(request, tmp_path_factory):
    if not shutil.which("c++") or not (HEADERS / "vec" / "exp.h").exists():
        pytest.skip("needs a C++ compiler and the kernels' source")
    backend = find_backend(f"cpu-{request.param}")
    if reason := backend.missing() or (backend.how != "native" and f"it is {backend.how} here"):
        pytest.skip(f"{backend.name}: {reason}")
    library = tmp_path_factory.mktemp("exp") / "exp.so"
    command = ["c++", "-std=c++20", "-O2", "-ffp-contract=off", "-shared", "-fPIC", f"-I{HEADERS}", "-xc++", "-"]
    subprocess.run([*command, *FLAGS[request.param], "-o", library], input=SOURCE, text=True, check=True)

    def both(x):
        padded = np.resize(np.asarray(x, np.float32), len(x) + 16)
        results = np.empty_like(padded), np.empty_like(padded)
        ctypes.CDLL(library).both(padded.ctypes, results[0].ctypes, results[1].ctypes, ctypes.c_int64(len(x)))
        return [result[: len(x)] for result in results]

    return both


def test_the_error_is_within_four_roundoffs(exps):
    magnitudes = np.arange(0x3000_0000, 0x42F0_0000, 97, dtype=np.uint32).view(np.float32)
    x = np.concatenate([-magnitudes, magnitudes[magnitudes < 88.72]])
    true = np.exp(x.astype(np.float64))
    for result, valid in zip(exps(x), (x < 89, x <= 88), strict=True):
        assert (np.abs(result[valid] - true[valid]) <= 2.0**-22 * true[valid] + 2.0**-126).all()


def test_special_values(exps):
    for result in exps([0.0, -0.0, -1e-45, -np.inf, -3e38, -200.0, np.nan, -np.nan]):
        np.testing.assert_array_equal(result, [1, 1, 1, 0, 0, 0, np.nan, np.nan])


def test_overflow_gives_infinity(exps):
    assert np.isposinf(exps([88.73, 89.0, 1e9, np.inf])[0]).all()
