"""Small tensor helpers that model code shares."""

from collections.abc import Sequence

import torch

from kernproof._integers import ceil_div
from kernproof.reference.layers.parallel_state import get_tp_group


def isin_list(elements: torch.Tensor, test_elements_list: Sequence[int]) -> torch.Tensor:
    wanted = torch.tensor(list(test_elements_list), dtype=None if test_elements_list else elements.dtype)
    return torch.isin(elements, wanted.to(elements.device))


def split_list_into_ranges(lst: torch.Tensor | Sequence[int], interval: int) -> list[list[int]]:
    """Bucket b has the values with value // interval == b, in their order. Empty buckets are kept."""
    values = lst.tolist() if isinstance(lst, torch.Tensor) else list(lst)
    if interval < 1 or min(values, default=0) < 0:
        raise ValueError(
            f"interval must be positive and no value negative, got {interval} and {min(values, default=0)}"
        )
    buckets: list[list[int]] = [[] for _ in range(max(values, default=-1) // interval + 1)]
    for value in values:
        buckets[value // interval].append(value)
    return buckets


def cast_overflow_tensors(tensors: torch.Tensor, offset: float = 1000) -> torch.Tensor:
    """Only if there is an inf or NaN, clamp to +-(the dtype's maximum - offset). NaN stays NaN."""
    if tensors.isfinite().all():
        return tensors
    limit = torch.finfo(tensors.dtype).max - offset
    return tensors.clamp(-limit, limit)


def fast_topk(values: torch.Tensor, topk: int, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """(values, indices) as from `torch.topk`, by a plain maximum where one is wanted."""
    return values.max(dim, keepdim=True) if topk == 1 else values.topk(topk, dim)


def sequence_parallel_chunk(x: torch.Tensor) -> torch.Tensor:
    """A copy of this rank's tokens, once zeros have filled the first axis up to a multiple of the ranks."""
    group = get_tp_group()
    length = ceil_div(len(x), group.world_size)
    mine = x[group.rank_in_group * length :][:length]
    return torch.cat([mine, x.new_zeros(length - len(mine), *x.shape[1:])])
