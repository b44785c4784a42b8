"""Carries values between processes that take turns: tensors through shared memory, and the rest as a pickle."""

import ctypes
import io
import os
import pickle
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch

from kernproof._harness.confinement import DataUnpickler

_KEPT_BYTES = 64 << 20
_Gibibyte = ctypes.c_char * (1 << 30)  # one system call moves less than two


class Parcel(NamedTuple):
    """It must be unpacked once, before the next is packed."""

    pickled: bytes
    tensor_bytes: int


class SharedMemory:
    """Tensors are copied in and out. So neither side sees the other's later writes, and nothing is mapped."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls) -> Self:
        if hasattr(os, "memfd_create"):  # unlike /dev/shm, it has no limit of its own
            return cls(os.memfd_create("kernproof"))
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def close(self) -> None:
        os.close(self.descriptor)

    def pack(self, value: Any) -> Parcel:
        pickler = _Pickler(pickled := io.BytesIO())
        pickler.descriptor = self.descriptor
        pickler.dump(value)
        return Parcel(pickled.getvalue(), pickler.end)

    def unpack(self, parcel: Parcel, is_trusted: bool = True) -> Any:
        unpickler = (_Unpickler if is_trusted else _DataUnpickler)(io.BytesIO(parcel.pickled))
        unpickler.descriptor = self.descriptor
        value = unpickler.load()
        if parcel.tensor_bytes > _KEPT_BYTES:
            os.ftruncate(self.descriptor, 0)
        return value


class _Pickler(pickle.Pickler):
    descriptor: int
    end = 0

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        start, self.end = self.end, self.end + value.nbytes
        _copy(os.pwritev, self.descriptor, value.cpu().contiguous(), start)
        return start, tuple(value.shape), value.dtype


class _Unpickler(pickle.Unpickler):
    descriptor: int

    def persistent_load(self, place: Any) -> torch.Tensor:
        start, shape, dtype = place
        _copy(os.preadv, self.descriptor, tensor := torch.empty(shape, dtype=dtype, device="cpu"), start)
        return tensor


class _DataUnpickler(_Unpickler, DataUnpickler):
    pass


def _copy(transfer: Callable[..., int], descriptor: int, tensor: torch.Tensor, start: int) -> None:
    done = 0
    while done < tensor.nbytes:
        rest = memoryview(_Gibibyte.from_address(tensor.data_ptr() + done))[: tensor.nbytes - done]
        if not (moved := transfer(descriptor, [rest], start + done)):
            raise OSError("the shared memory has been cut short")
        done += moved
