"""A process that has never loaded a candidate, and forks the judges, so that torch is imported once for them all.

multiprocessing's own server would import the user's main module, and cannot be shared with forked processes.
"""

import atexit
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from threading import Lock

from kernproof._harness.confinement import allow_attaching
from kernproof._harness.process import end_with, fork

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from kernproof._harness.fork_server import serve_stdin; serve_stdin()"

_lock = Lock()
_server: socket.socket | None = None
is_clean = False


def promise_clean() -> None:
    """This process has just started and will load no candidate, so a fork of it is as good as a new one."""
    global is_clean
    is_clean = True
    allow_attaching(False)


def start() -> socket.socket:
    """Processes that are forked later share it. It ends with the last of them."""
    global _server
    with _lock:
        if _server is None:
            _server, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                pid = fork(partial(_serve, theirs)) if is_clean else _spawn(theirs)
            atexit.register(_stop, pid, os.getpid())
        return _server


def run(function: Callable[..., object], descriptors: Sequence[int], modules: Sequence[str]) -> None:
    """Calls `function(*descriptors)` in a new process. The server imports `modules` first, for all that follow."""
    global _server
    request = [" ".join([f"{function.__module__}:{function.__name__}", *modules]).encode()]
    try:
        socket.send_fds(start(), request, descriptors)
    except ConnectionError:  # it has been killed
        _server = None
        socket.send_fds(start(), request, descriptors)


def serve_stdin() -> None:
    _serve(socket.socket(fileno=0))


def _spawn(requests: socket.socket) -> int:
    # Threads that spin while they wait would take the cores from the candidate, whose turn it then is.
    environment = {"OMP_WAIT_POLICY": "passive", **os.environ}
    as_stdin = [(os.POSIX_SPAWN_DUP2, requests.fileno(), 0)]
    command = [sys.executable, "-c", _BOOT, *map(os.path.abspath, sys.path)]
    return os.posix_spawn(sys.executable, command, environment, file_actions=as_stdin, setsigmask=[signal.SIGINT])


def _stop(server: int, owner: int) -> None:
    with suppress(ChildProcessError):
        if os.getpid() == owner and os.waitpid(server, os.WNOHANG) == (0, 0):
            os.kill(server, signal.SIGKILL)
            os.waitpid(server, 0)


def _serve(requests: socket.socket) -> None:
    if _server is not None:
        _server.close()
    allow_attaching(False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for its children
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, 4096, 8)
        if not request:
            os._exit(0)
        function, *modules = request.decode().split()
        for name in modules:
            import_module(name)
        fork(partial(_run_child, resolve_name(function), descriptors, os.getpid()))
        for each in descriptors:
            os.close(each)


def _run_child(function: Callable[..., object], descriptors: Sequence[int], server: int) -> None:
    end_with(server)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    function(*descriptors)
