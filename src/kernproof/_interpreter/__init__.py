"""Triton's interpreter, mended where it departs from a GPU, and watching every load and store.

It builds on Triton's private API, so it tests itself before the first launch.
"""

from functools import cache

from kernproof._interpreter.watch import CannotInterpret, MemoryFault, watch

__all__ = ["CannotInterpret", "MemoryFault", "enable", "watch"]


@cache
def enable() -> None:
    """From now on, launching a `@triton.jit` kernel in this process interprets it on CPU tensors.

    Unlike TRITON_INTERPRET, this works after the kernel was defined, and leaves it fit for compiling.
    """
    from kernproof._interpreter import executor, memory, narrow_floats, shortcuts

    narrow_floats.install()
    shortcuts.install()
    memory.install()
    executor.install()
