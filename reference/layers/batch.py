"""Which tokens of a flat batch belong together, and where their keys and values live."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch

from kernproof._integers import ceil_div


@dataclass(frozen=True)
class AttentionMetadata:
    """Sequence b has the queries from `query_start_loc[b]` up to `query_start_loc[b + 1]`.

    With a cache it has `seq_lens[b]` keys, the new ones included, in the blocks `block_table[b]`, and new key t goes
    to `slot_mapping[t]`. Without one, the other fields are None; cross attention gives the encoder's `seq_lens`.
    """

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor | None = None
    block_table: torch.Tensor | None = None
    slot_mapping: torch.Tensor | None = None

    @classmethod
    def packed(cls, lengths: Sequence[int]) -> "AttentionMetadata":
        """Whole sequences, one after the other, and no cache."""
        return cls(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32))

    @cached_property
    def query_lens(self) -> list[int]:
        return [end - start for start, end in pairwise(self.query_start_loc.tolist())]


class PagedSequences:
    """The blocks of a fixed set of growing sequences. It hands them out in turn, so the sequences interleave."""

    def __init__(self, max_lengths: Sequence[int], block_size: int = 16, device: torch.device | None = None) -> None:
        self.max_lengths, self.block_size, self.device = list(max_lengths), block_size, device
        self.lengths = [0] * len(max_lengths)
        needed = torch.tensor([ceil_div(length, block_size) for length in max_lengths], device="cpu")
        used = torch.arange(int(needed.max()), device="cpu")[:, None] < needed
        self.num_blocks = int(used.sum())
        self._table = ((used.flatten().cumsum(0).view(used.shape) - 1) * used).T.contiguous()

    def extend(self, counts: Sequence[int]) -> tuple[torch.Tensor, AttentionMetadata]:
        """Add `counts[b]` tokens to sequence b, and give their positions and metadata. Those with none sit out."""
        ends = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        if min(counts) < 0 or any(end > limit for end, limit in zip(ends, self.max_lengths, strict=True)):
            raise ValueError(f"sequences of {self.lengths} cannot grow by {list(counts)} within {self.max_lengths}")
        active = [row for row, count in enumerate(counts) if count]
        tokens = [(row, place) for row in active for place in range(self.lengths[row], ends[row])]
        rows, positions = torch.tensor(tokens, dtype=torch.int64, device="cpu").reshape(-1, 2).T
        self.lengths = ends
        slots = self._table[rows, positions // self.block_size] * self.block_size + positions % self.block_size
        return positions.contiguous().to(self.device), AttentionMetadata(
            torch.tensor([0, *accumulate(counts[row] for row in active)], dtype=torch.int32, device=self.device),
            torch.tensor([ends[row] for row in active], dtype=torch.int32, device=self.device),
            self._table[active].to(self.device, torch.int32),
            slots.to(self.device),
        )
