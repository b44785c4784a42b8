"""The harness owns the memory: every tensor lies between guard bands, with poison in its gaps."""

import ctypes
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kernproof._harness.contracts import as_bits
from kernproof._harness.layouts import MAX_FAR_ROWS, strides_for
from kernproof._interpreter.watch import Region

POISONS = (0xFF, 0x7B)
"""NaN or -1 in every dtype, and a huge finite number, since a maximum swallows NaN."""

_GUARD = 4096
_MAX_GUARD = 1 << 16
_MAP_NORESERVE = 0x4000
_HEADROOM = 1 << 30
_FENCE = 16 * mmap.PAGESIZE


@dataclass(frozen=True)
class Sparse:
    """A tensor with `size` rows, too large to fill, of which only `rows` hold data: `values`, in that order.

    The kernel gets the whole tensor, in a mapping whose other pages cost nothing. The spec judges `values` alone.
    """

    values: torch.Tensor
    rows: list[int]
    size: int


def without_gaps(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.values if isinstance(value, Sparse) else value for name, value in arguments.items()}


class Placed:
    def __init__(self, name: str, content: torch.Tensor | Sparse, layout: str, salt: int, device: torch.device) -> None:
        values = content.values if isinstance(content, Sparse) else content
        shape = (content.size, *values.shape[1:]) if isinstance(content, Sparse) else tuple(values.shape)
        strides, itemsize = strides_for(layout, shape, salt), values.itemsize
        if isinstance(content, Sparse) and strides[0] < _span(shape[1:], strides[1:]):  # its rows must stay whole
            inner = strides_for(layout, shape[1:], salt)
            strides = [_span(shape[1:], inner), *inner]
        self.name = name
        self.span = _span(shape, strides) * itemsize
        rows = content.rows if isinstance(content, Sparse) else None
        if rows is None and self.span > 2**31 and shape[0] <= MAX_FAR_ROWS:
            rows = list(range(shape[0]))

        guard = min(_GUARD + 2 * (strides[0] if strides else 1) * itemsize, _MAX_GUARD) // 64 * 64
        self.start = guard + (itemsize if layout == "unaligned" else 0)
        if rows is not None:
            guard = _GUARD
            self.start += 2**31 * itemsize  # room for an offset that has wrapped to a negative one
        if layout == "fenced" and device.type == "cpu" and rows is None:
            self.start += -(self.start + self.span) % mmap.PAGESIZE
            self.memory = _mapped(self.start + self.span, fence=_FENCE)
        elif rows is not None and device.type == "cpu":
            self.memory = _mapped(self.start + self.span + 2 * guard, fence=0)
        else:
            self.memory = torch.empty(self.start + self.span + guard, dtype=torch.uint8, device=device)

        self.tensor = torch.empty(0, dtype=values.dtype, device=device)
        self.tensor.set_(self.memory.untyped_storage(), self.start // itemsize, shape, strides)
        # A view of its own, since the kernel may reshape or resize the one it is given.
        self._bits = as_bits(self.tensor)
        self._dtype = values.dtype
        self.rows = None if rows is None else torch.tensor(rows, dtype=torch.int64, device=device)
        self._windows = [(0, len(self.memory))]
        if rows is not None:
            row_span = _span(shape[1:], strides[1:]) * itemsize
            starts = {self.start + each for row in rows for each in _with_wraps(row * strides[0], itemsize)}
            self._windows = [(start - guard, start + row_span + guard) for start in sorted(starts)]

    @property
    def region(self) -> Region:
        base = self.memory.data_ptr()
        return Region(self.name, base + self.start, base + self.start + self.span, base)

    def fill(self, values: torch.Tensor | None, poison: int) -> None:
        """Poison all around the elements, and them too where there are no `values`."""
        self._poison = poison
        for low, high in self._windows:
            self.memory[low:high].fill_(poison)
        if values is not None:
            self.write(values)

    def write(self, values: torch.Tensor) -> None:
        bits = as_bits(values).to(self._bits.device)
        if self.rows is None:
            self._bits.copy_(bits)
        else:
            self._bits.index_copy_(0, self.rows, bits)

    def read(self) -> torch.Tensor:
        bits = self._bits if self.rows is None else self._bits[self.rows]
        return bits.to("cpu", copy=True, memory_format=torch.contiguous_format).view(self._dtype)

    def stray_write(self) -> str | None:
        """Where a byte outside the elements has changed, if one has. The elements are lost in looking."""
        word = int.from_bytes(bytes([self._poison]) * self._bits.itemsize, "little", signed=True)
        if self.rows is None:
            self._bits.fill_(word)
        else:
            self._bits.index_fill_(0, self.rows, word)
        for low, high in self._windows:
            window = self.memory[low:high]
            if len(window) and not _is_all(window, self._poison):
                changed = (window != self._poison).nonzero().flatten() + (low - self.start)
                return self._describe(len(changed), int(changed[0]))
        return None

    def _describe(self, count: int, offset: int) -> str:
        if offset < 0:
            return f"wrote {count} byte(s) before the start of {self.name}, from {-offset} bytes before it"
        if offset >= self.span:
            return f"wrote {count} byte(s) past the end of {self.name}, from {offset - self.span} bytes after it"
        return f"wrote {count} byte(s) between the elements of {self.name}, the first at byte {offset}"


def _is_all(memory: torch.Tensor, byte: int) -> bool:
    values = memory.numpy() if memory.is_cpu else memory  # numpy is several times quicker on a few pages
    return bool(values.min() == byte == values.max())


def _span(shape: tuple[int, ...], strides: list[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _with_wraps(offset: int, itemsize: int) -> set[int]:
    """A byte offset, and where it lands if elements or bytes are counted in 32 bits, signed or not."""
    wraps = ((offset, itemsize), (offset * itemsize, 1))
    return {offset * itemsize} | {
        ((count + bias) % 2**32 - bias) * unit for count, unit in wraps for bias in (0, 2**31)
    }


def _mapped(size: int, fence: int) -> torch.Tensor:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    if size > _HEADROOM:  # under `ulimit -v`, a kernel would be blamed for finding no addresses left
        mmap.mmap(-1, size + _HEADROOM, flags=flags).close()
    pages = mmap.mmap(-1, size + fence, flags=flags)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.uint8, count=size)
    if fence and _libc.mprotect(ctypes.c_void_p(memory.data_ptr() + size), ctypes.c_size_t(fence), 0):
        raise OSError(ctypes.get_errno(), "could not protect the page after a tensor")
    return memory


_libc = ctypes.CDLL(None, use_errno=True)
