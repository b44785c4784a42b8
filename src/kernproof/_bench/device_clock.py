"""Times calls on a GPU by its own clock. The host's would mostly measure a launch and a wait."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

_WARM_UP = 0.1  # a GPU slows down while it waits for its turn
_FLUSHED_BYTES = 512 << 20  # twice the last cache of an MI300


class DeviceClock:
    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._flushed = torch.empty(_FLUSHED_BYTES // 4, dtype=torch.int32, device=device)

    def time_calls(self, call: Callable[[], Any], restore: Callable[[], None], duration: float) -> list[float]:
        """`call` only launches its work."""
        start, end = (self._module.Event(enable_timing=True) for _ in range(2))
        stream = self._module.current_stream(self._device)
        seconds: list[float] = []
        warm = perf_counter() + _WARM_UP
        while not seconds or perf_counter() < warm + duration:
            restore()
            self._flushed.zero_()  # empties the caches, and keeps the GPU busy while the host launches the call
            start.record(stream)
            call()
            end.record(stream)
            self._module.synchronize(self._device)
            if perf_counter() > warm:
                seconds.append(start.elapsed_time(end) / 1e3)
        return seconds
