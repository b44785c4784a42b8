"""Compiles a launch for a GPU that is not here, specialised as Triton would there, and reads what it needs."""

import inspect
import re
import subprocess
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.errors import PTXASError
from triton.runtime.jit import create_function_from_signature

from kernproof.kernels.triton.gpus import Gpu
from kernproof.kernels.triton.launching import Launch

_MOST_THREADS = 1024
GRID_LIMITS = (2**31 - 1, 65535, 65535)
_AMD_LOADS = {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "dword": 4, "ushort": 2, "sshort": 2, "short": 2}


class Compiled(NamedTuple):
    kernel: str
    threads: int
    registers: int
    spilled: int
    """Bytes of each thread's stack."""
    shared: int
    widest_load: int
    """Bytes that a thread fetches from global memory with one instruction."""
    tensor_cores: str
    """The matrix instruction, if there is one."""
    excess: str
    """Why the GPU would refuse to launch it, if it would."""


@dataclass(frozen=True, eq=False)
class Specialisation:
    """All that the compiler is told of a launch. There is one object for each."""

    gpu: Gpu
    kernel: Any
    traits: tuple[tuple[str, Any], ...]
    """By argument or option: its type and alignment, or its value."""
    options: Any
    source: tuple[Any, ...]

    @property
    def constants(self) -> dict[str, Any]:
        named = {self.kernel.arg_names[path[0]]: value for path, value in self.source[1].items() if len(path) == 1}
        return named | {"num_warps": self.options.num_warps, "num_stages": self.options.num_stages}

    def __str__(self) -> str:
        numbers = [f"{name}={value}" for name, value in self.constants.items() if type(value) is int]
        return f"{self.kernel.__name__}({', '.join(numbers)})"


class Refusal(NamedTuple):
    what: str
    spares_other_configs: bool
    """Whether an autotuner would pass over this config, and not raise."""


_specialisations: dict[Any, Specialisation] = {}
_binders: dict[Any, Any] = {}


def target_of(gpu: Gpu) -> GPUTarget:
    return GPUTarget(gpu.backend, gpu.arch, gpu.warp_size)


@cache
def _backend(gpu: Gpu) -> Any:
    return make_backend(target_of(gpu))


def specialise(gpu: Gpu, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Specialisation:
    backend, owner = _backend(gpu), (gpu, kernel.fn)  # to hash the kernel itself would read all of its source
    if owner not in _binders:
        _binders[owner] = create_function_from_signature(kernel.signature, kernel.params, backend)
    options = {"debug": kernel.debug or False} | options
    with torch._C.DisableTorchFunction():
        bound, kinds, extra = _binders[owner](*arguments, **options)
    traits = tuple((name, repr(kind)) for name, kind in (*zip(bound, kinds, strict=True), *extra.items()))
    if (owner, traits) not in _specialisations:
        with warnings.catch_warnings(action="ignore"):  # about the defaults of Tritons to come
            parsed, *source = kernel._pack_args(backend, options, bound, kinds, extra)
        _specialisations[owner, traits] = Specialisation(gpu, kernel, traits, parsed, tuple(source))
    return _specialisations[owner, traits]


def compile_for(gpu: Gpu, launch: Launch) -> Compiled:
    return build(specialise(gpu, launch.kernel, launch.arguments, launch.options), launch.grid)


@cache
def refusal(specialisation: Specialisation) -> Refusal | None:
    """The compiler's error, if there is one."""
    try:
        _binary(specialisation)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        is_spared = isinstance(error, CompileTimeAssertionFailure | PTXASError)
        what = f"{specialisation} does not compile for {target_name(specialisation.gpu)}"
        return Refusal(f"{what}: {_explained(error, specialisation.kernel)}", is_spared)
    return None


def target_name(gpu: Gpu) -> str:
    return f"sm_{gpu.arch}" if isinstance(gpu.arch, int) else gpu.arch


def _explained(error: BaseException, kernel: Any) -> str:
    """Triton wraps an error once for each call that led to it, with that function's source."""
    place, line = "", getattr(getattr(error, "node", None), "lineno", None)
    if line is not None:
        lines, first = inspect.getsourcelines(kernel.fn)
        decorators = next(index for index, text in enumerate(lines) if text.lstrip().startswith("def "))
        place = f"at {Path(kernel.fn.__code__.co_filename).name}:{first + decorators + line - 1}, "
    while isinstance(error, CompilationError) and not error.error_message and error.__cause__:
        error = error.__cause__
    message = error.error_message if isinstance(error, CompilationError) else str(error)
    return place + " ".join((message or type(error).__name__).split())[:400]


def _binary(specialisation: Specialisation) -> Any:
    """Triton keeps it on disk, so that it is compiled once."""
    source = ASTSource(specialisation.kernel, *specialisation.source)
    return triton.compile(source, target=target_of(specialisation.gpu), options=vars(specialisation.options))


def build(specialisation: Specialisation, grid: tuple[int, ...] = (1,)) -> Compiled:
    gpu, kernel, binary = specialisation.gpu, specialisation.kernel, _binary(specialisation)
    threads, shared = binary.metadata.num_warps * gpu.warp_size, binary.metadata.shared
    registers, spilled, widest, matrix = (_read_amd if gpu.backend == "hip" else _read_nvidia)(binary.asm)
    limits = {
        "shared memory": shared > gpu.shared_memory,
        "tensor memory": (getattr(binary.metadata, "tmem_size", None) or 0) > 512,
        "threads": threads > _MOST_THREADS,
        "grid": any(size > most for size, most in zip(grid, GRID_LIMITS, strict=False))
        or (gpu.backend == "hip" and grid[0] * threads >= 2**32),
    }
    excess = ", ".join(name for name, is_exceeded in limits.items() if is_exceeded)
    return Compiled(kernel.__name__, threads, registers, spilled, shared, widest, matrix, excess)


def _read_nvidia(code: Any) -> tuple[int, int, int, str]:
    with NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(code["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = code["ptx"]
    plain = re.findall(r"\bld\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx)
    loads = [int(count or 1) * int(bits) // 8 for count, bits in plain]
    loads += [int(size, 0) for size in re.findall(r"\bcp\.async\.c[ag]\.shared\.global.*\], (\w+)", ptx)]
    loads += [16] * ("cp.async.bulk.tensor" in ptx)
    matrix = re.search(r"\b(tcgen05(?=\.mma)|wgmma(?=\.mma_async)|mma(?=\.sync))", ptx)
    return _number(r"REG:", usage), _number(r"STACK:", usage), max(loads, default=0), matrix[1] if matrix else ""


def _read_amd(code: Any) -> tuple[int, int, int, str]:
    text = code["amdgcn"]
    loads = [_AMD_LOADS.get(kind, 1) for kind in re.findall(r"\b(?:global|buffer)_load_([a-z0-9]+)", text)]
    registers, spilled = _number(r"\.vgpr_count:", text), _number(r"\.private_segment_fixed_size:", text)
    return registers, spilled, max(loads, default=0), "mfma" if "v_mfma" in text else ""


def _number(label: str, text: str) -> int:
    found = re.search(label + r"\s*(\d+)", text)
    assert found, f"the compiler did not report {label}"
    return int(found[1])
