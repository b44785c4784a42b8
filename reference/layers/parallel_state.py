"""The process groups that new layers are built for. A layer keeps the groups that it was built with."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.distributed as dist

from kernproof.reference.layers.group import Group


class _Groups(NamedTuple):
    tensor: Group = Group()
    pipeline: Group = Group()
    data: Group = Group()


_initialized: list[_Groups] = []
_pretended: ContextVar[_Groups | None] = ContextVar("pretended_groups", default=None)


def _current() -> _Groups:
    return _pretended.get() or (_initialized[0] if _initialized else _Groups())


def initialize_model_parallel(tensor_model_parallel_size: int = 1, pipeline_model_parallel_size: int = 1) -> None:
    """Split torch.distributed's world into [data, pipeline, tensor] groups. Every rank must call this."""
    if _initialized:
        raise RuntimeError("model parallelism is already initialized: call destroy_model_parallel() first")
    tensor, pipeline = tensor_model_parallel_size, pipeline_model_parallel_size
    world = dist.get_world_size() if dist.is_initialized() else 1
    if min(tensor, pipeline) < 1 or world % (tensor * pipeline):
        hint = "" if dist.is_initialized() else ": call torch.distributed.init_process_group first"
        raise ValueError(f"{tensor} tensor-parallel ranks x {pipeline} stages do not fit {world} process(es){hint}")
    grid = torch.arange(world, device="cpu").reshape(-1, pipeline, tensor)
    _initialized.append(_Groups(*(_group_along(grid, axis) for axis in (2, 1, 0))))


def _group_along(grid: torch.Tensor, axis: int) -> Group:
    rank = dist.get_rank() if dist.is_initialized() else 0
    if grid.shape[axis] == 1:
        return Group((rank,))
    lines = grid.movedim(axis, -1).flatten(0, 1).tolist()
    device_group, _ = dist.new_subgroups_by_enumeration(lines)
    mine = next(line for line in lines if rank in line)
    return Group(tuple(mine), mine.index(rank), device_group)


def destroy_model_parallel() -> None:
    for group in _initialized.pop() if _initialized else ():
        if group.device_group is not None and dist.is_initialized():
            dist.destroy_process_group(group.device_group)


def model_parallel_is_initialized() -> bool:
    return bool(_initialized)


@contextmanager
def as_rank(tp_rank: int = 0, tp_size: int = 1, pp_rank: int = 0, pp_size: int = 1) -> Iterator[None]:
    """Build layers as that rank would, with no other process. They load their shards, but run no collective.

    With no arguments it builds whole layers, which do run: the one-rank twin of a parallel layer.
    """
    if not (0 <= tp_rank < tp_size and 0 <= pp_rank < pp_size):
        raise ValueError(f"there is no rank {tp_rank} of {tp_size} in stage {pp_rank} of {pp_size}")
    token = _pretended.set(_Groups(Group(tuple(range(tp_size)), tp_rank), Group(tuple(range(pp_size)), pp_rank)))
    try:
        yield
    finally:
        _pretended.reset(token)


def get_tp_group() -> Group:
    return _current().tensor


def get_pp_group() -> Group:
    return _current().pipeline


def get_dp_group() -> Group:
    return _current().data


def get_ep_group() -> Group:
    """The ranks that expert parallelism spreads experts over: the tensor-parallel ones, which see the same tokens."""
    return _current().tensor


def get_tensor_model_parallel_rank() -> int:
    return get_tp_group().rank_in_group


def get_tensor_model_parallel_world_size() -> int:
    return get_tp_group().world_size


def tensor_model_parallel_all_reduce(input_: torch.Tensor) -> torch.Tensor:
    return get_tp_group().all_reduce(input_)


def tensor_model_parallel_all_gather(input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return get_tp_group().all_gather(input_, dim)
