"""Calls methods of an object in a forked process, so that a segfault, hang, exit or runaway allocation is survived.

It guards against accidents. The process has all the rights of its parent, so it is no sandbox.
"""

import faulthandler
import gc
import os
import signal
import socket
import struct
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import torch

from kernproof._errors import UsageError
from kernproof._harness import confinement, fork_server
from kernproof._harness.process import Child, flush_streams

_TICK = 0.05
_COMPILING_ALLOWANCE = 10
_LONGEST_REPLY = 2**30
_SECONDS_WITHIN_A_REPLY = 10
HUNG, ALLOCATED = "hung", "allocated more than"
GARBLED = "wrote to the pipe on which its process answers"


class Crashed(Exception):
    """The process is gone. The next call starts a new one."""


class Worker:
    def __init__(self, make: Callable[[], Any], memory_limit: int) -> None:
        self._make = make
        self._memory_limit = memory_limit
        self.own_memory = 0
        """What the harness itself holds in the process, which does not count against the limit."""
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
            is_error, value = self._reply()
        except (EOFError, ConnectionError):
            raise Crashed(_obituary(self.stop())) from None
        if is_error:
            raise value
        return value

    def stop(self) -> int:
        """Returns the exit code, which is negative for a signal."""
        process, self._process = self._process, None
        if process is None:
            return 0
        self._pipe.close()
        return process.kill()

    def _reply(self) -> tuple[bool, Any]:
        try:
            is_error, value = confinement.loaded_as_data(self._pipe.recv_bytes(_LONGEST_REPLY))
        except (EOFError, ConnectionError):
            raise
        except Exception as error:
            self.stop()
            raise Crashed(f"{GARBLED} ({error})") from None
        return is_error, value

    def _start(self) -> Child:
        self._pipe, theirs = Pipe()
        with socket.fromfd(self._pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as ours:
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _SECONDS_WITHIN_A_REPLY, 0))

        def run() -> None:
            confinement.allow_attaching(True)
            confinement.give_up_attaching()
            if fork_server.is_clean:  # elsewhere a pipe may be the user's, and their closure may need it
                confinement.close_inherited_pipes(kept=[theirs.fileno()])
            serve(self._make, theirs, torch.get_num_threads())

        with theirs:
            self._process = Child(run)
        self._inherited = self._process.private_memory()
        return self._process

    def _wait(self, process: Child, timeout: float) -> None:
        """Counts ticks rather than the clock, so that a suspended run does not wake up to a timeout."""
        waited = 0.0
        while self._pipe not in (ready := wait([self._pipe, process.sentinel], _TICK)):
            if ready:
                raise EOFError
            waited += _TICK
            if process.private_memory() - self._inherited - self.own_memory > self._memory_limit:
                self.stop()
                raise Crashed(f"{ALLOCATED} {self._memory_limit / 2**30:g} GiB (see --memory-limit)")
            # A kernel with child processes is most likely waiting for a compiler.
            if waited > timeout and (waited > timeout * _COMPILING_ALLOWANCE or not process.has_children()):
                self.stop()
                raise Crashed(f"{HUNG}: no answer after {waited:.0f} s (see --timeout)")


def serve(make: Callable[[], Any], pipe: Connection, threads: int) -> None:
    """In a process that has just been forked, answers each (method, arguments) with (is_error, value)."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.disable()
    gc.freeze()  # or the collector would copy every page of the parent by visiting it
    # OpenMP's pool belongs to the thread that made it and is dead after a fork. A new thread gets a new one.
    thread = threading.Thread(target=_answer, args=(make, pipe, threads))
    thread.start()
    thread.join()


def _answer(make: Callable[[], Any], pipe: Connection, threads: int) -> None:
    torch.set_num_threads(threads)
    target = make()
    while True:
        try:
            method, arguments = pipe.recv()
        except (EOFError, ConnectionError):
            os._exit(0)
        try:
            reply = (False, getattr(target, method)(*arguments))
        except SystemExit as request:
            os._exit(request.code if isinstance(request.code, int) else int(request.code is not None))
        except (UsageError, Crashed) as error:
            reply = (True, error)
        except Exception:
            reply = (True, RuntimeError(f"kernproof itself failed, which is no verdict:\n{traceback.format_exc()}"))
        flush_streams()
        with suppress(ConnectionError):  # nobody waits for it, as the next read will show
            pipe.send(reply)


def _obituary(code: int) -> str:
    if code >= 0:
        return f"ended its process with exit code {code}"
    return f"died of {signal.Signals(-code).name} ({signal.strsignal(-code)})"
