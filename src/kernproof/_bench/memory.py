"""The memory that a call takes besides its tensors."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch


def peak_growth(call: Callable[[], object], device: torch.device) -> int | None:
    """None where it cannot be measured."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        return None
    # Freed pages that are still resident could serve the call unseen.
    getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: 0)(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _peak_resident()
    except (OSError, IndexError):  # a sandbox's /proc may lack either
        return None
    call()
    return max(_peak_resident() - before, 0)


def _peak_resident() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
