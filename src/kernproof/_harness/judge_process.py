"""A `Judge` in a process of its own. Its calls of the host pass through the process that asks it."""

import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from kernproof._backends import Declaration
from kernproof._errors import UsageError
from kernproof._harness import fork_server
from kernproof._harness.checkpoint import Checkpoint
from kernproof._harness.heap import keep_freed_memory
from kernproof._harness.judge import Judge
from kernproof._harness.shared_memory import Parcel, SharedMemory
from kernproof._harness.spec import Spec
from kernproof._harness.worker import GARBLED, Crashed, serve


class JudgeProcess:
    def __init__(self, judge: type[Judge], weights: Checkpoint | None, shared: SharedMemory, spec: Spec) -> None:
        """`spec` is the first that it will be asked about."""
        fork_server.start()  # before the pipe exists, which a forked server would hold open
        self._shared, (self._pipe, theirs) = shared, Pipe()
        ours = [each.__module__ for each in (judge, type(spec)) if each.__module__.startswith("kernproof.")]
        with theirs:
            fork_server.run(_become_judge, [theirs.fileno(), shared.descriptor], ours)
        self._process = psutil.Process(self._exchange((os.getcwd(), sys.path, torch.get_num_threads(), judge, weights)))

    def ask(self, question: tuple[Any, ...], call_host: Callable[[Parcel], Parcel]) -> Any:
        """The question is what `_Endpoint.answer` unpacks. Returns the answer and the processor time that it took.

        Raises `Crashed` if `call_host` does.
        """
        message = self._exchange(("answer", [self._shared.pack(question)]))
        while isinstance(message, Parcel):
            try:
                reply: Parcel | Crashed = call_host(message)
            except Crashed as crash:
                reply = crash
            message = self._exchange(reply)
        is_error, value = message
        if is_error:
            raise value
        return self._shared.unpack(value)

    def stop(self) -> None:
        with suppress(psutil.Error):
            self._process.kill()
        self._pipe.close()

    def _exchange(self, message: Any) -> Any:
        try:
            self._pipe.send(message)
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise UsageError("the judge's process died, perhaps for lack of memory, so there is no verdict") from None


def unpacked_reply(shared: SharedMemory, reply: Parcel) -> Any:
    """From the candidate's process."""
    try:
        return shared.unpack(reply, is_trusted=False)
    except pickle.UnpicklingError as error:
        raise Crashed(f"{GARBLED} ({error})") from None


class _RemoteHost:
    def __init__(self, pipe: Connection, shared: SharedMemory) -> None:
        self._pipe, self._shared = pipe, shared

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        self._pipe.send(self._shared.pack((method, arguments)))
        reply = self._pipe.recv()
        value = unpacked_reply(self._shared, reply) if isinstance(reply, Parcel) else reply
        if isinstance(value, Exception):
            raise value
        return value


class _Endpoint:
    def __init__(self, judge: Judge, shared: SharedMemory) -> None:
        self._judge, self._shared = judge, shared

    def answer(self, question: Parcel) -> Parcel:
        started = time.process_time()
        return self._shared.pack((self._answer(*self._shared.unpack(question)), time.process_time() - started))

    def _answer(self, spec: Spec, declaration: Declaration, method: str, *arguments: Any) -> Any:
        self._judge.spec, self._judge.declaration = spec, declaration
        return getattr(self._judge, method)(*arguments)


def _become_judge(connection: int, memory: int) -> None:
    pipe, shared = Connection(connection), SharedMemory(memory)
    folder, sys.path[:], threads, judge, weights = pipe.recv()
    os.chdir(folder)
    keep_freed_memory()
    pipe.send(os.getpid())
    serve(lambda: _Endpoint(judge(_RemoteHost(pipe, shared), weights), shared), pipe, threads)
