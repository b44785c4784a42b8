"""What can be checked: a backend, a peer, or anybody's function. It is loaded only inside a worker."""

import builtins
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from kernproof._backends import Declaration, Kernel, find_backend
from kernproof._backends.declaration import declaration_of
from kernproof._backends.emulation import MACHINE_CODE
from kernproof._backends.registry import require_backend
from kernproof._backends.triton import has_gpu, interpret_if_needed
from kernproof._errors import UsageError
from kernproof._harness.buffers import explain
from kernproof._schema import Op
from kernproof._schema.registry import unknown
from kernproof._virtual_gpu import chosen, plugged_in
from kernproof._virtual_gpu.models import MODELS
from kernproof._virtual_gpu.reach import reaches_triton


class Unavailable(Exception):
    """Why a candidate cannot run an op here."""


class Loaded(NamedTuple):
    kernel: Kernel
    how: str = MACHINE_CODE
    """The harness corrects this when it sees the interpreter at work."""
    version: str = ""


@dataclass(frozen=True)
class Candidate:
    name: str
    load: Callable[[Op], Loaded]
    flags: tuple[str, ...] = field(default=())
    """What names it in a replay line."""
    is_peer: bool = False
    gpu: str | None = None
    """The virtual one that was asked for."""

    def on(self, gpu: str | None) -> "Candidate":
        if gpu is None:
            return self
        if gpu.lower() not in MODELS:
            raise unknown("GPU", gpu, MODELS)
        if has_gpu():
            raise UsageError("--gpu names a virtual GPU, and there is a real one; hide it with CUDA_VISIBLE_DEVICES=")
        return replace(self, gpu=gpu.lower(), flags=(*self.flags, "--gpu", gpu.lower()))


def backend_candidate(name: str) -> Candidate:
    def load(op: Op) -> Loaded:
        try:
            backend = find_backend(name)
        except Exception as error:
            raise UsageError(f"the backend {name} does not load: {explain(error)}") from None
        if reason := backend.missing():
            raise Unavailable(reason)
        if (kernel := backend.kernel(op)) is None:
            raise Unavailable("it has no kernel for this op")
        return Loaded(kernel, backend.how, backend.detail())

    return Candidate(require_backend(name), load, ("--backend", name))


def function_candidate(
    name: str, find: Callable[[], Any], settings: Mapping[str, Any], flags: tuple[str, ...]
) -> Candidate:
    """`settings` are those of `declare`, and go over the function's own."""
    Declaration().updated(settings)
    return Candidate(name, lambda op: fitted(op, find(), settings), (*flags, *as_flags(settings)))


def impl_candidate(reference: str, settings: Mapping[str, Any]) -> Candidate:
    find = cache(partial(import_for, settings.get("device"), reference))
    return function_candidate(reference, find, settings, ("--impl", reference))


def fitted(op: Op, function: Any, settings: Mapping[str, Any], is_triton: bool | None = None) -> Loaded:
    """A Triton kernel gets its tensors on the GPU, which is virtual if need be."""
    declaration = declaration_of(function).updated(settings)
    if is_triton is None:
        is_triton = bool(chosen.get()) or reaches_triton(function) or (has_gpu() and _is_beside_a_kernel(function))
    if declaration.device is None and is_triton:
        declaration = declaration.updated({"device": "cuda"})
    is_virtual = (declaration.device or "").startswith("cuda") and not has_gpu()
    if is_virtual and not is_triton:
        raise Unavailable("it needs a GPU, and there is none (--gpu h100 interprets a Triton kernel on a virtual one)")
    return Loaded(Kernel(op, function, declaration), "interpreted" if is_virtual else MACHINE_CODE)


def import_for(device: Any, reference: str) -> Any:
    with beside_a_gpu() if str(device or "cuda").startswith("cuda") else nullcontext():
        return import_function(reference)


@contextmanager
def beside_a_gpu() -> Iterator[None]:
    """Around an import: libraries ask about the GPU then, to choose their kernels."""
    plain_import = builtins.__import__

    def import_and_mend(name: str, globals: Any = None, *rest: Any, **options: Any) -> Any:
        """Triton's driver must answer from the next line on."""
        module, importer = plain_import(name, globals, *rest, **options), (globals or {}).get("__name__", "")
        if name.partition(".")[0] == "triton" and importer.partition(".")[0] not in ("triton", "torch", "kernproof"):
            interpret_if_needed()
        return module

    with ExitStack() as stack:
        if not has_gpu():
            stack.enter_context(plugged_in())
            stack.enter_context(mock.patch.object(builtins, "__import__", import_and_mend))
        yield


def reference_to(function: Any) -> str:
    """What `import_function` finds it again by, as far as that is possible."""
    if code := getattr(function, "__code__", None):
        path = Path(code.co_filename)
        return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{function.__name__}"
    if type(function).__module__ == "torch._ops":
        return f"torch.ops.{function}"
    return f"{getattr(function, '__module__', None)}:{getattr(function, '__name__', 'FUNCTION')}"


def import_function(reference: str) -> Any:
    """`file.py:fn`, `module:fn`, `torch.ops.x.y`, or `file.py:torch.ops.x.y` where the file or .so registers it."""
    source, colon, name = reference.rpartition(":")
    if not name or (not source and (colon or not name.startswith("torch.ops."))):
        raise UsageError(f"--impl must be FILE.py:FUNCTION, MODULE:FUNCTION or torch.ops.X.Y, got {reference!r}")
    is_operator = name.startswith("torch.ops.")
    module = _import(source, is_operator) if source else None
    try:
        return reduce(getattr, name.split(".")[1:], torch) if is_operator else reduce(getattr, name.split("."), module)
    except AttributeError:
        if is_operator:
            raise UsageError(f"{name} is not registered; name the file that does so, as in FILE.py:{name}") from None
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{source} has no function {name!r}. It has: {', '.join(own) or 'none'}") from None


def _import(source: str, is_operator: bool) -> Any:
    path = Path(source).expanduser()
    is_file = path.suffix.lower() in (".py", ".so") or os.sep in source
    if is_file and not path.is_file():
        raise UsageError(f"no such file: {source}")
    sys.path.insert(0, str(path.resolve().parent) if is_file else os.getcwd())
    try:
        if not is_file:
            return import_module(source)
        if is_operator and path.suffix == ".so":
            return torch.ops.load_library(str(path))
        name = path.name.partition(".")[0]
        name = f"{name}_candidate" if name in sys.modules else name
        found = spec_from_file_location(name, path.resolve())
        if found is None or found.loader is None:
            raise ImportError("it is neither a .py file nor an extension module")
        module = sys.modules[name] = module_from_spec(found)
        found.loader.exec_module(module)
        return module
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        if interpret_if_needed():  # it may have launched a Triton kernel as it was imported
            return _import(source, is_operator)
        raise UsageError(f"{source} does not import: {explain(error)}") from None


def _is_beside_a_kernel(function: Any) -> bool:
    names = getattr(function, "__globals__", {}).values()
    return any(type(value).__module__.startswith("triton.runtime") for value in names)


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """Declarations as the command line spells them."""
    declared = vars(Declaration().updated(settings))
    singular = {"dtypes": "dtype", "conventions": "convention", "properties": "property"}
    flags: list[str] = []
    for name in (each for each in settings if each != "pack"):
        value = declared[name]
        words = (
            [f"{key}={_joined(each)}" for key, each in value.items()] if isinstance(value, dict) else [_joined(value)]
        )
        flags += (part for word in words for part in (f"--{singular.get(name, name).replace('_', '-')}", word))
    return flags


def _joined(value: Any) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value)


def replay_command(line: str, candidate: Candidate, weights: str | None, op: str = "", more: Sequence[str] = ()) -> str:
    """`op` is where an op is found that is not known by name."""
    flags = [*(["--op", op] if op else []), *candidate.flags, *more, *(["--weights", weights] if weights else [])]
    return shlex.join(["kernproof", "replay", line, *flags])
