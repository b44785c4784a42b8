"""All backends, ours and those that other packages register."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from kernproof._backends.backend import Backend, Reference
from kernproof._backends.cpu import INSTRUCTION_SETS, Cpu
from kernproof._backends.emulation import MACHINE_CODE
from kernproof._backends.triton import Triton
from kernproof._errors import ArgumentError
from kernproof._schema import Call, Op
from kernproof._schema.op import Launch
from kernproof._schema.registry import unknown

ENTRY_POINT_GROUP = "kernproof.backends"


@cache
def built_in() -> dict[str, Backend]:
    """Slowest first."""
    return {each.name: each for each in (Reference("reference"), *map(Cpu, INSTRUCTION_SETS), Triton())}


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {each.name: each for each in entry_points(group=ENTRY_POINT_GROUP) if each.name not in built_in()}


def all_backends() -> list[str]:
    """Names only: another package's code is not imported before it is asked for."""
    return [*built_in(), *sorted(_entry_points())]


def require_backend(name: str) -> str:
    if name not in all_backends():
        raise unknown("backend", name, all_backends())
    return name


@cache
def find_backend(name: str) -> Backend:
    if require_backend(name) in built_in():
        return built_in()[name]
    entry_point = _entry_points()[name]
    backend = entry_point.load()
    if not isinstance(backend, Backend) or backend.name != name:
        raise TypeError(f"the entry point {name} = {entry_point.value} must be a kernproof.Backend of that name")
    return backend


def best_launch(op: Op, call: Call) -> Launch:
    """Installing a package never changes what `kernproof.ops` runs: other backends are used by name alone."""
    if call.device.type == "meta":
        raise ArgumentError("tensors on the meta device hold no data")
    for backend in reversed(built_in().values()):
        if backend.how == MACHINE_CODE and not backend.refuses_device(call.device) and not backend.missing():
            launch = backend.launch(op, call)
            if not isinstance(launch, str):
                return launch
    raise AssertionError("the reference runs everywhere")
