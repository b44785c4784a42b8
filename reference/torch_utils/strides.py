"""Questions about where a tensor's elements lie."""

from itertools import chain

import torch


def is_strictly_contiguous(t: torch.Tensor) -> bool:
    """Whether `t` has the strides of a new tensor of its shape. Unlike `is_contiguous`, axes of size 1 count."""
    span = 1
    for size, stride in zip(reversed(t.shape), reversed(t.stride()), strict=True):
        if stride != span:
            return False
        span *= max(size, 1)
    return True


def is_non_overlapping_and_dense(t: torch.Tensor) -> bool:
    """Whether the elements fill one run of memory, each place once, with the axes in any order. True if empty."""
    outermost_first = sorted(range(t.ndim), key=t.stride, reverse=True)
    return t.permute(outermost_first).is_contiguous()


def canonicalize_singleton_dim_strides(t: torch.Tensor) -> torch.Tensor:
    """A view in which each axis of size 1 has the stride that just spans the next axis; `t` itself if it is one.

    torch lets such an axis have any stride, but hardware that takes strides, such as TMA, checks their alignment.
    """
    strides, span = list(t.stride()), 1
    for axis in reversed(range(t.ndim)):
        if t.shape[axis] == 1:
            strides[axis] = span
        span = strides[axis] * max(t.shape[axis], 1)
    return t if tuple(strides) == t.stride() else t.as_strided(t.shape, strides)


def is_meta_module(module: torch.nn.Module) -> bool:
    """Whether any parameter or buffer, at any depth, is on the meta device."""
    return any(tensor.is_meta for tensor in chain(module.parameters(), module.buffers()))
