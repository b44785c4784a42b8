"""What this machine can do at best, measured in turns with the candidates."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from kernproof._backends.cpu import Cpu, runnable_sets
from kernproof._bench.device_clock import DeviceClock
from kernproof._bench.timer import time_calls

_SIDE, _TRIAL_SIDE, _SIDE_ON_GPU = 1024, 256, 4096
_TRIAL_SECONDS = 0.01
_PEAK_ROUNDS = 2**18  # under a millisecond


class _Work(NamedTuple):
    call: Callable[[], object]
    amount: int
    """Bytes or flops."""

    def best_rate(self) -> float:
        self.call()  # oneDNN generates its code in the first call
        return self.amount / min(time_calls(self.call, lambda: None, _TRIAL_SECONDS))


class Roofline:
    def enter(self, size: int, with_matmul: bool, device: str, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is that of the op's own products."""
        source = torch.ones(max(size // 8, 1), dtype=torch.int32, device=device)
        self.work = {"copy": _Work(partial(torch.empty_like(source).copy_, source), 2 * source.nbytes)}
        if with_matmul:
            self.work["matmul"] = _fastest_product(dtype) if source.is_cpu else _product_on_gpu(dtype, device)
        self.timers: dict[str, Callable[[float], list[float]]] = {}
        for name, (call, _) in self.work.items():
            if source.is_cpu:
                self.timers[name] = partial(time_calls, call, lambda: None)
            else:
                call()  # cuBLAS cannot start inside a graph
                self.timers[name] = DeviceClock(call, lambda: None, source.device).time_calls

    def turn(self, duration: float) -> dict[str, list[float]]:
        """Bytes and flops per second."""
        return {
            name: [self.work[name].amount / each for each in timer(duration)] for name, timer in self.timers.items()
        }


def _squaring(square: torch.Tensor) -> _Work:
    product = partial(torch._int_mm, square, square.T) if square.dtype == torch.int8 else lambda: square @ square
    return _Work(product, 2 * len(square) ** 3)


def _product_on_gpu(dtype: torch.dtype, device: str) -> _Work:
    """Tensor cores run at a higher clock on constants than on real data."""
    square = torch.randn(_SIDE_ON_GPU, _SIDE_ON_GPU, dtype=torch.float16, device=device)
    return _squaring((16 * square).to(dtype) if dtype == torch.int8 else square)


def _fastest_product(dtype: torch.dtype) -> _Work:
    """A kernel would convert to float32 where the processor has no instructions for its own dtype."""
    trials = {each: _squaring(torch.ones(_TRIAL_SIDE, _TRIAL_SIDE, dtype=each)) for each in (torch.float32, dtype)}
    found = [_squaring(torch.ones(_SIDE, _SIDE, dtype=max(trials, key=lambda each: trials[each].best_rate())))]
    if dtype == torch.int8 and (sets := runnable_sets()):
        at_peak = partial(Cpu(sets[-1]).function("multiply_at_peak"), _PEAK_ROUNDS)
        found.append(_Work(at_peak, 2 * at_peak()))
    return max(found, key=_Work.best_rate) if len(found) > 1 else found[0]
