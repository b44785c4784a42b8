"""The ranks over which calibration is reduced."""

from dataclasses import dataclass, fields
from typing import Any

import torch.distributed as dist

from kernproof.reference.layers import Group, get_dp_group, get_ep_group, get_tp_group


@dataclass(frozen=True)
class ParallelState:
    """Each group is a `Group`, a torch process group, or None for this rank alone. It is kept as a `Group`."""

    data_parallel_group: Any = None
    tensor_parallel_group: Any = None
    expert_model_parallel_group: Any = None

    def __post_init__(self) -> None:
        vars(self).update({each.name: _as_group(getattr(self, each.name)) for each in fields(self)})

    @property
    def shared_groups(self) -> list[Group]:
        return [group for group in vars(self).values() if group.world_size > 1]


def create_parallel_state() -> ParallelState:
    """A `ParallelState` of the current process groups."""
    return ParallelState(get_dp_group(), get_tp_group(), get_ep_group())


def _as_group(group: Any) -> Group:
    if group is None or isinstance(group, Group):
        return group or Group()
    return Group(tuple(dist.get_process_group_ranks(group)), dist.get_rank(group), group)
