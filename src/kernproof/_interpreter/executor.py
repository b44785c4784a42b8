"""Runs a kernel's grid on the CPU."""

import dataclasses
import inspect
import math
import threading
import traceback
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, _normalize_ty

from kernproof._interpreter import launches, memory, ptx, races, scheduler, selftest
from kernproof._interpreter.language import interpretable, interpreted_language
from kernproof._interpreter.patching import override
from kernproof._interpreter.sites import KERNEL_MARK, Site
from kernproof._interpreter.watch import CannotCompile, CannotInterpret, Deadlock, MemoryFault, Planned, watch
from kernproof._interpreter.waves import Waves
from kernproof._virtual_gpu import tensors
from kernproof._virtual_gpu.compiling import GRID_LIMITS, Specialisation, refusal

# The functions that check for what a GPU would trap on, or leave undefined.
_RUN_TIME_CHECKS = ("create_assert", "create_assume", "_validate_descriptor", "_descriptor_tile", "_argument")
_one_launch_at_a_time = threading.Lock()
_known_options: dict[str, Any] = {}
"""Equal ones are one object, by which recordings of builtins are found."""
_builder = interpreter.interpreter_builder
_PLAIN_OPTIONS = _builder.options


def install() -> None:
    builder = interpreter.InterpreterBuilder
    override(builder, "create_inline_asm", ptx.inline_asm)
    # A launch starts here only once the one before it has ended.
    builder.create_grid_dependency_wait = builder.create_grid_dependency_launch_dependents = lambda self: None
    interpreted = interpreter.InterpretedFunction  # what TRITON_INTERPRET makes of a kernel
    if "__getitem__" in vars(interpreted):  # Triton 3.5 launches past `run`, which is an attribute of each kernel
        interpreted.__getitem__ = lambda kernel, grid: partial(kernel.run, grid=grid)
        interpreted.run = property(lambda kernel: partial(_run, kernel), lambda kernel, replaced: None)
        interpreted.pre_run_hooks = ()
    else:
        override(interpreted, "run", _run)
    override(JITFunction, "run", _run)
    JITFunction.__call__ = interpreted.__call__ = _call


def _run(kernel: Any, *args: Any, grid: Any, warmup: bool = False, **options: Any) -> Any:
    specialisation = binary = None
    if kernel.fn.__module__ != selftest.__name__:
        selftest.run()
        if isinstance(kernel, JITFunction):
            if (specialisation := launches.note(kernel, args, options)) is None:
                return None
            binary = launches.Binary(specialisation, partial(_run_again, kernel, options))
    if warmup:
        return binary
    signature = _signature(kernel.fn)
    bound = signature.bind(*args, **{name: value for name, value in options.items() if name in signature.parameters})
    bound.apply_defaults()
    for hook in kernel.pre_run_hooks:
        hook(*args, **options)
    sizes = (*map(int, grid({**options, **bound.arguments}) if callable(grid) else grid), 1, 1)[:3]
    if any(size > limit for size, limit in zip(sizes, GRID_LIMITS, strict=True)):
        raise ValueError(f"the grid {sizes} exceeds a GPU's limits {GRID_LIMITS}")
    for name, tensor in memory.tensors_in(bound.arguments) if specialisation else ():
        tensors.require_reachable(name, tensor)
    if watch.planned is not None and specialisation:
        watch.planned.append(Planned(specialisation, sizes))
        return binary
    if specialisation:
        watch.seen.specialisations |= _path_constants(specialisation)
        watch.seen.specialisations |= {(kernel.__name__, f"grid[{axis}]", min(sizes[axis], 4)) for axis in (1, 2)}
    with _one_launch_at_a_time, torch._C.DisableTorchFunction():
        _builder.options = _unchecked(specialisation)
        try:
            _run_programs(kernel, bound, sizes)
        except (MemoryFault, MemoryError):
            raise
        except Exception as error:
            raise _blame(error, specialisation) from None
    return binary


@cache
def _path_constants(specialisation: Specialisation) -> set[tuple[str, str, int]]:
    # As plain ints, since an enum's class is in a module that no other process may load.
    numbers = ((name, int(value)) for name, value in specialisation.constants.items() if isinstance(value, int))
    return {
        (specialisation.kernel.__name__, name, value) for name, value in numbers if value < 4 or value.bit_count() == 1
    }


def _run_again(kernel: Any, options: dict[str, Any], grid: Any, arguments: tuple[Any, ...]) -> Any:
    if len(arguments) != len(names := kernel.arg_names):
        raise TypeError(f"a compiled kernel takes all {len(names)} arguments, constants too, and got {len(arguments)}")
    return _run(kernel, *arguments, grid=grid, **{name: value for name, value in options.items() if name not in names})


def _run_programs(kernel: Any, bound: inspect.BoundArguments, sizes: tuple[int, ...]) -> None:
    def enter(program: scheduler.Program) -> None:
        _builder.set_grid_idx(*program)
        races.log.program = program

    with interpreted_language():
        watch.seen.launches += 1
        memory.allow(bound.arguments)
        values = {name: _argument(value, bound.signature.parameters[name]) for name, value in bound.arguments.items()}
        _builder.set_grid_dim(*sizes)
        races.begin(math.prod(sizes))
        body = partial(interpretable(kernel.fn), **values)
        scheduler.run(Waves(sizes, body).left_to_take_turns(), enter, body)
    if (race := races.find(memory.name_of)) and (watch.seen.race is None or race.is_certain):
        watch.seen.race = race


def _blame(error: Exception, specialisation: Specialisation | None) -> Exception:
    """If a GPU's compiler takes the kernel, what was raised shows a gap in the interpreter."""
    frames = list(traceback.walk_tb(error.__traceback__))
    lines = [Site(frame.f_code.co_filename, line) for frame, line in frames if KERNEL_MARK in frame.f_globals]
    site = lines[-1] if lines else Site("", 0)
    if isinstance(error, Deadlock):
        return Deadlock(f"waits for ever at {site}, for a write that no program makes")
    is_trap = isinstance(error, AssertionError | OverflowError) and frames[-1][0].f_code.co_name in _RUN_TIME_CHECKS
    if specialisation is None or is_trap:
        return error
    if refused := refusal(specialisation):
        return CannotCompile(*refused)
    if isinstance(error, CannotInterpret):
        return CannotInterpret(f"{error}, at {site}")
    return CannotInterpret(f"what it does at {site} ({type(error).__name__}: {error})")


_signature = cache(inspect.signature)


@cache
def _unchecked(specialisation: Specialisation | None) -> Any:
    """Overflow checks only feed assertions that are off, and would take half of the time."""
    options = dataclasses.replace(specialisation.options if specialisation else _PLAIN_OPTIONS, sanitize_overflow=False)
    return _known_options.setdefault(repr(options), options)


def _call(function: Any, *args: Any, **options: Any) -> Any:
    return interpretable(function.fn)(*args, **options)


def _argument(value: Any, parameter: inspect.Parameter) -> Any:
    """An annotation fixes the type, as it does on a GPU: `int` means 32 bits there."""
    annotation = _normalize_ty(parameter.annotation)
    if "constexpr" in annotation:
        return value
    if isinstance(value, int | float) and annotation in ("fp32", "fp64"):
        return _scalar(value, tl.float64 if annotation == "fp64" else tl.float32)
    if isinstance(value, int) and annotation == "i64":
        return _scalar(value, tl.int64)
    if isinstance(value, int) and annotation == "i32" and not -(2**31) <= value < 2**31:
        raise OverflowError(f"{parameter.name}={value} exceeds the 32 bits of its annotation; use none, or tl.tensor")
    return _unannotated(value)


def _unannotated(value: Any) -> Any:
    """Triton's interpreter keeps some numbers in another type than it says."""
    if isinstance(value, bool | float):
        return _scalar(value, tl.int1 if isinstance(value, bool) else tl.float32)
    if isinstance(value, int):
        return _scalar(value, tl.int32 if -(2**31) <= value < 2**31 else tl.int64 if value < 2**63 else tl.uint64)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_unannotated, value))
    return interpreter._implicit_cvt(value)


def _scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)
