"""Whether strided tensors share memory. Only addresses are used, so it works for any device."""

from types import SimpleNamespace

import numpy as np
import torch

_MAX_WORK = 1 << 20


def byte_span(tensor: torch.Tensor) -> int:
    """From the first byte of the first element to past the last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def may_overlap_itself(tensor: torch.Tensor) -> bool:
    """False for every slice and permutation of a dense tensor."""
    if tensor.numel() == 0:
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Exact, so interleaved views such as `cache[:, 0]` and `cache[:, 1]` do not."""
    try:
        return np.shares_memory(_addresses(first), _addresses(second), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
