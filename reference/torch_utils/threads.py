"""How many CPUs this process may use, and how many threads torch runs on them."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kernproof.reference.torch_utils.cgroups import cpu_quota

OMP_NUM_THREADS_SET_BY_LAUNCHER = "KERNPROOF_OMP_NUM_THREADS_SET_BY_LAUNCHER"
"""The variable that a launcher sets to 1 beside OMP_NUM_THREADS, to say that the count is not the user's."""


def available_cpu_count() -> int:
    """The CPUs in this process's affinity mask, capped by its cgroup quota rounded down; at least 1."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, cpu_quota())))


def startup_omp_num_threads(num_local_procs: int) -> int:
    """An even share of the available CPUs for each process on this machine; at least 1."""
    return max(1, available_cpu_count() // max(1, num_local_procs))


def set_torch_threads_for_runtime() -> None:
    """Drop torch to one thread, unless the user set OMP_NUM_THREADS.

    This suits a process that serves from an accelerator, where idle OpenMP threads spin and use up the quota.
    kernproof's CPU kernels follow torch's thread count too.
    """
    if not _omp_num_threads() or os.environ.get(OMP_NUM_THREADS_SET_BY_LAUNCHER) == "1":
        torch.set_num_threads(1)


@contextmanager
def set_default_torch_num_threads(num_threads: int | None = None) -> Iterator[None]:
    """Run torch on `num_threads` threads inside the context. None means OMP_NUM_THREADS, and 1 without it."""
    if num_threads is None:
        num_threads = _threads_from_environment()
    if num_threads < 1:
        raise ValueError(f"num_threads must be at least 1, got {num_threads}")
    before = torch.get_num_threads()
    torch.set_num_threads(num_threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _omp_num_threads() -> str:
    return os.environ.get("OMP_NUM_THREADS", "").strip()


def _threads_from_environment() -> int:
    setting = _omp_num_threads() or "1"
    outermost = setting.split(",")[0].strip()  # OpenMP takes one count for each level of nesting
    if outermost.isdecimal() and int(outermost) > 0:
        return int(outermost)
    warnings.warn(f"OMP_NUM_THREADS={setting!r} is not a positive count, so using 1 thread", stacklevel=4)
    return 1
