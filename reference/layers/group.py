"""A set of ranks and its collectives."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True, eq=False)
class Group:
    """`ranks` are global ranks. A group of one needs no `device_group`, and its collectives return their input."""

    ranks: tuple[int, ...] = (0,)
    rank_in_group: int = 0
    device_group: Any = None

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    @property
    def is_first_rank(self) -> bool:
        return self.rank_in_group == 0

    @property
    def is_last_rank(self) -> bool:
        return self.rank_in_group == self.world_size - 1

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> torch.Tensor:
        """The "sum", "max" or "min" over the ranks. The input is left as it was."""
        if op not in ("sum", "max", "min"):
            raise ValueError(f"op must be 'sum', 'max' or 'min', got {op!r}")
        if self.world_size == 1:
            return tensor
        result = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, getattr(dist.ReduceOp, op.upper()), group=self._connected())
        return result

    def all_gather(self, tensor: torch.Tensor, dim: int = -1) -> torch.Tensor:
        """Every rank's tensor, joined along `dim` in the order of the ranks."""
        if self.world_size == 1:
            return tensor
        parts = [tensor.new_empty(tensor.shape) for _ in self.ranks]
        dist.all_gather(parts, tensor.contiguous(), group=self._connected())
        return torch.cat(parts, dim)

    def broadcast(self, tensor: torch.Tensor, src: int = 0) -> torch.Tensor:
        """Overwrite `tensor` with that of the group's rank `src`."""
        if self.world_size > 1:
            dist.broadcast(tensor, self.ranks[src], group=self._connected())
        return tensor

    def send(self, tensor: torch.Tensor) -> None:
        """To the next rank."""
        dist.send(tensor.contiguous(), self.ranks[(self.rank_in_group + 1) % self.world_size], group=self._connected())

    def recv(self, into: torch.Tensor) -> torch.Tensor:
        """From the previous rank."""
        dist.recv(into, self.ranks[self.rank_in_group - 1], group=self._connected())
        return into

    def _connected(self) -> Any:
        if self.device_group is None:
            raise RuntimeError("this group has no other processes: a layer built under as_rank() loads, but cannot run")
        return self.device_group

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self
