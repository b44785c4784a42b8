"""Copies from the host to a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def can_pin_memory() -> bool:
    """Asking starts the driver, after which a forked child cannot use it. So nothing asks at import."""
    return torch.cuda.is_available() or torch.xpu.is_available()


def np_to_pinned_tensor(array: np.ndarray) -> torch.Tensor:
    """A copy in pinned memory. Without an accelerator, a plain tensor that shares the array's memory if torch can."""
    tensor = _from_numpy(array)
    return tensor.pin_memory() if can_pin_memory() else tensor


def async_tensor_h2d(
    data: Sequence[Any] | np.ndarray | torch.Tensor,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Copy host data into `out`, or to a new tensor on `device`, without waiting for the device.

    The result never shares memory with `data`, on a CPU either. Data that is pinned already is read later, so leave it
    alone until the stream gets there; anything else is staged in pinned memory first.
    """
    if out is not None:
        if dtype not in (None, out.dtype):
            raise ValueError(f"dtype is {dtype}, but out is {out.dtype}")
        device, dtype = out.device, out.dtype
    if device is None:
        raise ValueError("async_tensor_h2d needs a device or an out tensor")
    if isinstance(data, np.ndarray):
        data = _from_numpy(data)
    host = data if isinstance(data, torch.Tensor) else torch.tensor(data, dtype=dtype, device="cpu")
    if not host.is_cpu:
        raise ValueError(f"data must be on the CPU, but is on {host.device}")
    if out is None:
        out = torch.empty(host.shape, dtype=dtype or host.dtype, device=device)
    elif out.shape != host.shape:
        raise ValueError(f"data has shape {list(host.shape)}, but out has {list(out.shape)}")

    ready = host.is_contiguous() and host.dtype == out.dtype
    if not out.is_cpu and can_pin_memory() and not (ready and host.is_pinned()):
        host = torch.empty(host.shape, dtype=out.dtype, device="cpu", pin_memory=True).copy_(host)
    return out.copy_(host, non_blocking=can_pin_memory())


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    can_share = array.flags.writeable and array.dtype.isnative
    can_share = can_share and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return torch.from_numpy(array if can_share else array.astype(array.dtype.newbyteorder("="), order="C"))
