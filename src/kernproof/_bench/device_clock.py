"""Times calls on a GPU as an engine runs them: inside a CUDA graph, on data that is not in the L2 cache.

A graph of several rounds of (restore, flush, call) is timed against the same graph without the calls. Events around
a single call would add microseconds of their own.
"""

import ctypes
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any

import torch

Call = Callable[[], Any]

_WARM_UP = 0.02  # a GPU slows down while it waits for its turn
ROUNDS = 4
_FLUSHED_CACHES = 3
_LEAST_FLUSHED_BYTES = 128 << 20
_AMD_FLUSHED_BYTES = 512 << 20  # its last cache is not the one that it reports
_HOST_CALLS = 25
_RESOLUTION = 1e-8
_CU_LIMIT_PERSISTING_L2_CACHE_SIZE = 6


class DeviceClock:
    """`call` and `restore` only launch their work. A call that waits for the GPU cannot be in a graph."""

    def __init__(self, call: Call, restore: Call, device: torch.device) -> None:
        self._call, self._restore, self._device = call, restore, device
        self._module = torch.get_device_module(device)
        self._flushed = torch.ones(_flushed_bytes(device) // 4, device=device)
        self.in_graph = device.type == "cuda" and not self._waits()
        self._with_calls, self._without = self._rounds(call), self._rounds(lambda: None)

    def time_calls(self, duration: float) -> list[float]:
        if self._device.type == "cuda" and not torch.version.hip:
            _end_persistence()
        seconds: list[float] = []
        warm = perf_counter() + _WARM_UP
        while len(seconds) < 3 or perf_counter() < warm + duration:
            difference = -self._elapsed(self._without) + self._elapsed(self._with_calls)
            if perf_counter() > warm:
                seconds.append(max(difference / ROUNDS, _RESOLUTION))
        return seconds

    def repeat(self, count: int, with_calls: bool) -> None:
        for _ in range(0, count, ROUNDS):
            self._with_calls() if with_calls else self._without()
        self._module.synchronize(self._device)

    def host_seconds(self) -> float:
        seconds = []
        for _ in range(_HOST_CALLS):
            self._restore()
            started = perf_counter()
            self._call()
            seconds.append(perf_counter() - started)
        self._module.synchronize(self._device)
        return median(seconds)

    def _waits(self) -> bool:
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._call()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False

    def _rounds(self, call: Call) -> Call:
        def rounds() -> None:
            for _ in range(ROUNDS):
                self._restore()
                self._flushed.sum()  # writing would leave the cache with lines for the call to write back
                call()

        if not self.in_graph:
            return rounds
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device), torch.cuda.graph(graph):
            rounds()
        return graph.replay

    def _elapsed(self, run: Call) -> float:
        start, end = (self._module.Event(enable_timing=True) for _ in range(2))
        stream = self._module.current_stream(self._device)
        self._flushed.sum()  # keeps the GPU busy while the host launches
        start.record(stream)
        run()
        end.record(stream)
        self._module.synchronize(self._device)
        return float(start.elapsed_time(end)) / 1e3


def _end_persistence() -> None:
    """A kernel can set a part of L2 aside for its inputs, and no flush evicts that."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuCtxResetPersistingL2Cache()
    driver.cuCtxSetLimit(_CU_LIMIT_PERSISTING_L2_CACHE_SIZE, ctypes.c_size_t(0))


def _flushed_bytes(device: torch.device) -> int:
    if device.type != "cuda" or torch.version.hip:
        return _AMD_FLUSHED_BYTES
    return max(_FLUSHED_CACHES * torch.cuda.get_device_properties(device).L2_cache_size, _LEAST_FLUSHED_BYTES)
