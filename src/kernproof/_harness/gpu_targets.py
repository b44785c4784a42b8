"""Compiles our Triton kernels for GPUs that are not here, exactly as their launchers would specialise them."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from kernproof._backends import find_backend
from kernproof._harness.recipe import Recipe
from kernproof._harness.spec import spec_of
from kernproof._harness.trial import Trial

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm_100": (GPUTarget("cuda", 100, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}
"""Each with the most shared memory that one program may use."""


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def launches(recipe: Recipe) -> list[Launch]:
    """What the op's launcher would run for this case. Nothing is run."""
    spec, recorded = spec_of(recipe.op), []
    kernel = find_backend("triton").kernel(spec.op)
    assert kernel is not None
    trial = Trial(spec, kernel, recipe)
    trial.stage.load(trial.arguments, poison=0)

    def record(function: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        recorded.append(Launch(function, arguments, options))

    with mock.patch.object(JITFunction, "run", record):
        trial.stage.bind()()
    return recorded


def compile_for(target: str, recipe: Recipe) -> Iterator[tuple[str, int]]:
    """Yields each kernel's name, and the bytes of shared memory that it needs."""
    backend = make_backend(TARGETS[target][0])
    for kernel, arguments, options in launches(recipe):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        parsed, signature, constants, attributes = kernel._pack_args(backend, options, *bind(*arguments, **options))
        source = ASTSource(kernel, signature, constants, attributes)
        yield kernel.__name__, triton.compile(source, target=TARGETS[target][0], options=vars(parsed)).metadata.shared
