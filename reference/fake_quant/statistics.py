"""What calibration collects. It does not depend on how the data was split into batches or over ranks."""

import torch
from torch.nn.functional import pad

from kernproof.reference.fake_quant.config import QuantizerConfig, QuantizerError
from kernproof.reference.layers import Group

UNSEEN = -1.0
_DROPPED_BITS = 13
"""A bin of the histogram is a float32 magnitude, rounded up to 11 bits: exact for float16 and bfloat16."""
_BIN_BITS = 31 - _DROPPED_BITS


class Statistics:
    """Magnitudes by cell: [experts, sides, groups down, groups across]. An asymmetric range has two sides."""

    def __init__(self, config: QuantizerConfig, experts: int, device: torch.device | None = None) -> None:
        self.config = config
        self.largest = torch.empty(experts, 1 + config.asymmetric, 0, 0, dtype=torch.float32, device=device)
        self.bins = self.counts = torch.empty(0, dtype=torch.int64, device=device)

    def collect(self, matrix: torch.Tensor, expert: int) -> None:
        """`matrix` is finite and not empty."""
        self._shape(self.config.grid(*matrix.shape), matrix.device)
        wide = matrix.float()
        sides = torch.stack([wide, -wide]).clamp(min=0).abs() if self.config.asymmetric else wide.abs()[None]
        cells = torch.arange(self.largest.numel(), device=matrix.device).view(self.largest.shape)[expert]
        for dim, step in enumerate(self.config.extent, start=1):
            size = sides.shape[dim]
            step = min(step or size, size)
            if self.config.percentile is None:
                padded = pad(sides, (0, 0) * (2 - dim) + (0, -size % step)) if size % step else sides
                sides = padded.unflatten(dim, (-1, step)).amax(dim + 1)
            else:
                cells = cells.index_select(dim, torch.arange(size, device=matrix.device) // step)
        cells, sides = cells.flatten(), sides.flatten()
        self.largest = self.largest.flatten().scatter_reduce(0, cells, sides, "amax").view(self.largest.shape)
        if self.config.percentile is not None:
            bins = (sides.view(torch.int32) + (2**_DROPPED_BITS - 1)) >> _DROPPED_BITS
            bins, counts = (cells << _BIN_BITS | bins).unique(return_counts=True)
            self._count(torch.cat([self.bins, bins]), torch.cat([self.counts, counts]))

    def merge(self, group: Group) -> None:
        """Take in what the other ranks saw. All of them must call this, also those that saw nothing."""
        if group.world_size == 1:
            return
        sizes = self.bins.new_tensor([*self.largest.shape[2:], len(self.bins)])
        down, across, most_bins = group.all_reduce(sizes, "max").tolist()
        if down:
            self._shape((down, across), self.largest.device)
            self.largest = group.all_reduce(self.largest, "max")
        if most_bins:
            histogram = pad(torch.stack([self.bins, self.counts]), (0, most_bins - len(self.bins)))
            self._count(*group.all_gather(histogram))

    def magnitudes(self) -> torch.Tensor:
        """For each cell the largest, or the least that the percentile of its values does not exceed, or UNSEEN."""
        if self.config.percentile is None or not len(self.bins):
            return self.largest
        cells, running = self.bins >> _BIN_BITS, self.counts.cumsum(0)
        totals = self.counts.new_zeros(self.largest.numel()).index_add(0, cells, self.counts)
        within = running - (totals.cumsum(0) - totals)[cells]
        enough = within.double() / totals[cells].clamp(min=1) >= self.config.percentile / 100 - 2.0**-50
        edges = ((self.bins & 2**_BIN_BITS - 1) << _DROPPED_BITS).int().view(torch.float32)
        return self.largest.flatten().scatter_reduce(0, cells[enough], edges[enough], "amin").view(self.largest.shape)

    def _shape(self, grid: tuple[int, int], device: torch.device) -> None:
        if not self.largest.shape[2]:
            self.largest = self.largest.new_full((*self.largest.shape[:2], *grid), UNSEEN, device=device)
            self.bins = self.counts = self.bins.to(device)
        elif self.largest.shape[2:] != grid:
            raise QuantizerError(
                f"this input has {list(grid)} scales, but earlier ones had {list(self.largest.shape[2:])}"
            )

    def _count(self, bins: torch.Tensor, counts: torch.Tensor) -> None:
        self.bins, places = bins.unique(return_inverse=True)
        self.counts = torch.zeros_like(self.bins).index_add(0, places, counts)
