"""Calls methods of an object in a forked process, so that a segfault, hang, exit or runaway allocation is survived.

It guards against accidents. The process has all the rights of its parent, so it is no sandbox.
"""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, Self

import torch

from kernproof._errors import UsageError
from kernproof._harness.process import Child

_TICK = 0.05
_COMPILING_ALLOWANCE = 10
_PR_SET_PDEATHSIG = 1


class Crashed(Exception):
    """The process is gone. The next call starts a new one."""


class Worker:
    def __init__(self, make: Callable[[], Any], memory_limit: int) -> None:
        self._make = make
        self._memory_limit = memory_limit
        self._process: Child | None = None
        # CUDA does not survive a fork, so a process that already uses it must do without isolation.
        self._in_process = make() if torch.cuda.is_initialized() else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._process is not None or self._in_process is not None

    def call(self, timeout: float, method: str, *arguments: Any) -> Any:
        if self._in_process is not None:
            return getattr(self._in_process, method)(*arguments)
        process = self._process or self._start()
        try:
            self._pipe.send((method, arguments))
            self._wait(process, timeout)
            is_error, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Crashed(_obituary(self.stop(grace=1.0))) from None
        if is_error:
            raise value
        return value

    def stop(self, grace: float = 0.0) -> int:
        """Returns the exit code, which is negative for a signal."""
        process, self._process = self._process, None
        if process is None:
            return 0
        self._pipe.close()
        process.exit_code(grace)
        return process.kill()

    def _start(self) -> Child:
        self._pipe, theirs = Pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking with threads
            pid = os.fork()
        if pid == 0:
            self._pipe.close()
            _become_worker(self._make, theirs)
        theirs.close()
        self._process = Child(pid)
        self._inherited = self._process.private_memory()
        return self._process

    def _wait(self, process: Child, timeout: float) -> None:
        """Counts ticks rather than the clock, so that a suspended run does not wake up to a timeout."""
        waited = 0.0
        while not self._pipe.poll(_TICK):
            if process.exit_code() is not None:
                raise EOFError
            waited += _TICK
            if process.private_memory() - self._inherited > self._memory_limit:
                self.stop()
                raise Crashed(f"allocated more than {self._memory_limit / 2**30:g} GiB (see --memory-limit)")
            # A kernel with child processes is most likely waiting for a compiler.
            if waited > timeout and (waited > timeout * _COMPILING_ALLOWANCE or not process.descendants()):
                self.stop()
                raise Crashed(f"hung: no answer after {waited:.0f} s (see --timeout)")


def _become_worker(make: Callable[[], Any], pipe: Connection) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        faulthandler.disable()
        gc.freeze()  # or the collector would copy every page of the parent by visiting it
        if Path("/proc").exists():
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # OpenMP's pool belongs to the thread that made it and is dead after a fork. A new thread gets a new one.
        thread = threading.Thread(target=_serve, args=(make, pipe, torch.get_num_threads()))
        thread.start()
        thread.join()
    finally:
        os._exit(1)


def _serve(make: Callable[[], Any], pipe: Connection, threads: int) -> None:
    torch.set_num_threads(threads)
    target = make()
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            reply = (False, getattr(target, method)(*arguments))
        except SystemExit as request:
            os._exit(request.code if isinstance(request.code, int) else int(request.code is not None))
        except UsageError as error:
            reply = (True, error)
        except Exception:
            reply = (True, RuntimeError(f"kernproof itself failed, which is no verdict:\n{traceback.format_exc()}"))
        sys.stdout.flush()
        pipe.send(reply)


def _obituary(code: int) -> str:
    if code >= 0:
        return f"ended its process with exit code {code}"
    return f"died of {signal.Signals(-code).name} ({signal.strsignal(-code)})"
