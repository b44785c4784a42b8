"""Public Triton kernels as their authors wrote them. They are checked, and not timed: the adapters copy and slice."""

import io
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module, reload
from importlib.machinery import ModuleSpec
from pkgutil import iter_modules
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock, patch

from kernproof._backends import declare
from kernproof.conformance.peers import peer, translated
from kernproof.conformance.peers.libraries import use_folder, vllm_module

Function = Callable[..., Any]

_PACKAGES = {"fla": "fla-core", "flag_gems": "flag-gems", "liger_kernel": "liger-kernel"}
# sglang's kernel files import these for their other code paths.
_NOT_NEEDED_BY_SGLANG = ("deep_gemm", "meteorjson", "pybase64", "sgl_kernel", "zmq", "sglang.srt.layers")


def public(name: str, op: str, launcher: str, translate: Any = None, **declared: Any) -> Callable[[Function], Function]:
    """Register an adapter, whose first argument is the function that `launcher` names as "module:function"."""
    module, _, attribute = launcher.partition(":")
    library = module.partition(".")[0]
    package = _PACKAGES.get(library, library)

    def register(adapter: Function) -> Function:
        def load() -> Function:
            run = declare(**declared)(partial(adapter, getattr(_imported(package, module), attribute)))
            return translated(translate)(run)

        peer(f"{package}-triton-{name}", op, package=package, checked_only=True)(load)
        return adapter

    return register


class _StandIns:
    def find_spec(self, name: str, *rest: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.startswith(_NOT_NEEDED_BY_SGLANG) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> Any:
        return MagicMock(name=spec.name, __name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module: Any) -> None:
        pass


def _imported(package: str, module: str) -> ModuleType:
    if package == "vllm":
        imported = vllm_module(module.removeprefix("vllm."))
        if module.endswith(".causal_conv1d"):  # which puts other functions in place of its launchers on a CPU
            with patch.object(imported.current_platform, "is_cpu", return_value=False):
                reload(imported)
        return imported
    folder = use_folder(package)
    if package == "sglang" and "sglang" not in sys.modules:  # whose __init__ would import the whole server
        sys.modules["sglang"] = ModuleType("sglang")
        sys.modules["sglang"].__path__ = [str(folder / "sglang")]
        sys.meta_path.insert(0, _StandIns())
    os.environ.setdefault("GEMS_VENDOR", "nvidia")  # or FlagGems asks nvidia-smi
    with redirect_stdout(io.StringIO()):
        return import_module(module)


for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
