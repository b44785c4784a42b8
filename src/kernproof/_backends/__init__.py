"""Backends: named sets of kernels, and what each kernel says of itself."""

from kernproof._backends.backend import Backend
from kernproof._backends.declaration import Declaration, declare
from kernproof._backends.kernel import Kernel
from kernproof._backends.registry import all_backends, best_launch, find_backend

__all__ = ["Backend", "Declaration", "Kernel", "all_backends", "best_launch", "declare", "find_backend"]
