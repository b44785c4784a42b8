"""The C++ kernels: one shared library per instruction set."""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import kernproof
from kernproof._backends.backend import BuiltIn
from kernproof._backends.panels import LAYOUTS
from kernproof._backends.paths import PATHS, switch_paths
from kernproof._backends.sanitizer import UNDER_SANITIZER, with_poisoned_margins
from kernproof._schema import Op
from kernproof._schema.op import Launch
from kernproof._schema.packing import Layout

INSTRUCTION_SETS = {
    "generic": "",
    "avx2": "AVX2, FMA and F16C",
    "avx512": "AVX-512 F, BW, DQ and VL",
    "neon": "Arm's NEON with the dot product extension",
}
"""Narrowest first, each with what it needs of the processor."""


class Cpu(BuiltIn):
    def __init__(self, isa: str) -> None:
        is_emulated = _path(f"{isa}_emulated") is not None
        needs = "avx2" if is_emulated else isa
        super().__init__(f"cpu-{isa}", how="emulated" if is_emulated else "native", missing=lambda: _missing(needs))
        self.isa, self.library = isa, f"{isa}_emulated" if is_emulated else isa
        self.paths: tuple[str, ...] | None = None

    def host_paths(self) -> list[str]:
        return [path for path in PATHS.get(self.isa, ()) if _library(self.library).has_path(path)]

    def switch_paths(self, setting: str | None = None) -> None:
        """As `setting` says, or else the environment."""
        self.paths = switch_paths(self.isa, _library(self.library), setting)

    def detail(self) -> str:
        return f"with {', '.join(self.paths)}" if self.paths else ""

    def layout(self, op: Op) -> Layout | None:
        return LAYOUTS.get(op)

    def function(self, name: str) -> Any:
        """What the library exports under this name, or None."""
        if self.paths is None:
            self.switch_paths()
        return getattr(_library(self.library), name, None)

    def find_launch(self, op: Op) -> Launch | None:
        launch = self.function(op.name)
        return with_poisoned_margins(launch) if UNDER_SANITIZER and launch is not None else launch


def runnable_sets() -> list[str]:
    return [isa for isa in INSTRUCTION_SETS if not _missing(isa)]


@cache
def _missing(isa: str) -> str | None:
    if _path("generic") is None or find_spec("tvm_ffi") is None:
        return "the C++ kernels are not built; install kernproof with pip"
    if not _library("generic").host_supports(isa):
        return f"this processor lacks {INSTRUCTION_SETS[isa]}"
    return None if _path(isa) else "its library is not part of this build"


def _path(isa: str) -> Path | None:
    # An editable install has two package folders: the checkout's, and the one with the build's products.
    folders = [Path(folder, "_lib") for folder in kernproof.__path__]
    if extra := os.environ.get("KERNPROOF_LIBRARIES"):  # builds for tests, such as the emulated one
        folders.insert(0, Path(extra))
    return next((path for folder in folders if (path := folder / f"libkernproof_{isa}.so").exists()), None)


@cache
def _library(isa: str) -> Any:
    import tvm_ffi

    return tvm_ffi.load_module(str(_path(isa)))
