"""Keeps a candidate's process from speaking for kernproof's others: by their pipes, their memory, or a pickle."""

import builtins
import ctypes
import io
import os
import pickle
import stat
import sys
from collections.abc import Container
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import torch

_CAP_SYS_PTRACE, _CAPABILITY_VERSION, _PR_SET_NO_NEW_PRIVS, _PR_SET_DUMPABLE = 19, 0x20080522, 38, 4
_PLAIN_TYPES = (set, frozenset, range, slice, complex, torch.Size, torch.device)
_libc = ctypes.CDLL(None)


class DataUnpickler(pickle.Unpickler):
    """Builds containers, exceptions and kernproof's records. It imports no other package, and calls no function."""

    def find_class(self, module: str, name: str) -> Any:
        is_ours = module.startswith("kernproof.") and "." not in name
        found = super().find_class(module, name) if is_ours else vars(sys.modules.get(module, builtins)).get(name)
        if isinstance(found, torch.dtype) or any(found is each for each in _PLAIN_TYPES):
            return found
        is_record = is_ours and isinstance(found, type) and (is_dataclass(found) or issubclass(found, tuple))
        if is_record or (isinstance(found, type) and issubclass(found, Exception)):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not data")


def loaded_as_data(pickled: bytes) -> Any:
    return DataUnpickler(io.BytesIO(pickled)).load()


def close_inherited_pipes(kept: Container[int]) -> None:
    """Their numbers stay taken, since the parent's objects still hold them."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                is_pipe = stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
                if is_pipe and descriptor > 2 and descriptor not in kept:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


def allow_attaching(is_allowed: bool) -> None:
    """To this process and its forks, by ptrace or /proc/PID/mem, for a process without the capability."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(is_allowed))


def give_up_attaching() -> None:
    """Root has the capability. It is dropped for this thread, and for the threads and programs that it starts."""
    if sys.platform == "linux":
        header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
        _libc.capget(header, sets)
        sets[:3] = [each & ~(1 << _CAP_SYS_PTRACE) for each in sets[:3]]
        _libc.capset(header, sets)
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
