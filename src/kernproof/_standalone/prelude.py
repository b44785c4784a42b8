"""What a script may need besides its kernel. `Source` copies these; nothing in kernproof calls them."""

import base64
import ctypes
import mmap
import zlib
from collections.abc import Sequence

import torch


def placed(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: str = "cpu",
    start: int = 256,
    fenced: bool = False,
) -> torch.Tensor:
    """An empty tensor, `start` bytes into its storage. If `fenced`, the page after its end is inaccessible."""
    span = (1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))) * dtype.itemsize * all(shape)
    fenced = fenced and device == "cpu"
    start += -(start + span) % mmap.PAGESIZE * fenced
    size = start + span + 256 * (not fenced)
    if device == "cpu":
        pages = mmap.mmap(-1, size + 65536, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # MAP_NORESERVE
        memory = torch.frombuffer(pages, dtype=torch.uint8, count=size)
        if fenced:
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), 65536, 0)
    else:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
    return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), start // dtype.itemsize, shape, strides)


def storage_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its bytes and those around them, up to 64 MiB."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[: 2**26]


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def unpacked(text: str, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    return torch.frombuffer(bytearray(zlib.decompress(base64.b85decode(text))), dtype=dtype).view(shape)


def wrote_outside(tensor: torch.Tensor, filler: int) -> bool:
    bits(tensor).fill_(int.from_bytes(bytes([filler]) * tensor.itemsize, "little", signed=True))
    return bool((storage_of(tensor) != filler).any())


def same(got: torch.Tensor, wrong: torch.Tensor) -> bool:
    return torch.allclose(got.cpu().double().flatten(), wrong.double().flatten(), rtol=0, atol=0, equal_nan=True)
