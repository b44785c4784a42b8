"""Installs any commit beside the working tree, so that it can be timed with the same torch."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from hashlib import sha256
from pathlib import Path

from benchmarks.tools.git import git
from kernproof import UsageError

SCRATCH = Path(".asv")

_CPP = ("CMakeLists.txt", "kernels/cpu")


def install(tree: str, name: str) -> Path:
    """Makes an environment with the kernproof of this commit or tree, in place of the last of that name."""
    folder = (SCRATCH / "installed" / name).resolve()
    venv.create(folder, clear=True, symlinks=True)
    _check_out(tree, folder / "source")
    shutil.copytree(libraries_of(tree), folder / "source/src", dirs_exist_ok=True)
    # Folders named in a .pth file do not have their own .pth files read, one of which leads to the working tree.
    borrowed = [each for each in sys.path if Path(each).name in ("site-packages", "dist-packages")]
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(folder)}))
    (packages / "kernproof.pth").write_text("".join(f"{each}\n" for each in (folder / "source/src", *borrowed)))
    return folder / "bin/python"


def libraries_of(tree: str) -> Path:
    """Trees with the same C++ share one build."""
    folder = SCRATCH / "libraries" / sha256(git("ls-tree", tree, "--", *_CPP).encode()).hexdigest()[:16]
    if not folder.exists():
        print(f"Building the C++ of {tree[:8]}...", flush=True)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        _build(tree, partial)
        partial.rename(folder)
    return folder


def _build(tree: str, prefix: Path) -> None:
    # One folder serves all trees, and git touches only the files that differ, so only those are compiled again.
    source = SCRATCH / "source"
    _check_out(tree, source)
    build = source / "build/release"
    ffi = _run(tree, sys.executable, "-m", "tvm_ffi.config", "--cmakedir").split("\n")[-1]
    settings = ("-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}", f"-Dtvm_ffi_DIR={ffi}")
    _run(tree, "cmake", "-S", source, "-B", build, "-G", "Ninja", *settings)
    _run(tree, "cmake", "--build", build)
    _run(tree, "cmake", "--install", build, "--strip", "--prefix", prefix)


def _check_out(tree: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    index = folder.resolve() / "checkout.index"
    git(f"--work-tree={folder}", "read-tree", "--reset", "-u", tree, GIT_INDEX_FILE=str(index))


def _run(tree: str, *command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout + done.stderr, file=sys.stderr)
        raise UsageError(f"{tree[:8]} does not build")
    return done.stdout.strip()
