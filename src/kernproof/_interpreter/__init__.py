"""Triton's interpreter, mended where it departs from a GPU, and watching every load and store.

It builds on Triton's private API, so it tests itself before the first launch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from kernproof._interpreter.watch import CannotCompile, CannotInterpret, Deadlock, MemoryFault, Planned, watch

__all__ = ["CannotCompile", "CannotInterpret", "Deadlock", "MemoryFault", "enable", "watch", "without_kernels"]


@cache
def enable() -> None:
    """From now on, launching a `@triton.jit` kernel in this process interprets it on CPU tensors.

    Unlike TRITON_INTERPRET, this works after the kernel was defined, and leaves it fit for compiling.
    """
    import triton

    try:
        from kernproof._interpreter import (
            atomics,
            executor,
            folds,
            launches,
            libdevice,
            logic,
            memory,
            narrow_floats,
            products,
            shapes,
            shortcuts,
            waves,
        )
        from kernproof._virtual_gpu import driver

        language = (narrow_floats, products, libdevice, shortcuts, shapes, folds, logic)
        for part in (*language, memory, atomics, waves, launches, executor, driver):
            part.install()
    except (ImportError, AttributeError, TypeError) as error:
        # Only a launch is refused: a kernel may import Triton and never use it.
        refusal = f"the interpreter of Triton {triton.__version__}, whose private API has changed ({error})"

        def refuse(*args: Any, **options: Any) -> NoReturn:
            raise CannotInterpret(refusal)

        triton.runtime.KernelInterface.__getitem__ = refuse


@contextmanager
def without_kernels() -> Iterator[list[Planned]]:
    """Launches are listed and not run, so their tensors' memory is never touched."""
    enable()
    with watch.using(planned=(planned := list[Planned]())):
        yield planned
