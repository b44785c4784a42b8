"""A child process, as Linux shows it. psutil would do, but a GPU host may have no way to install it."""

import contextlib
import mmap
import os
import signal
import time
from pathlib import Path


class Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._exit_code: int | None = None

    def exit_code(self, patience: float = 0.0) -> int | None:
        """Negative for a signal, and None if it still runs after that many seconds."""
        deadline = time.monotonic() + patience
        while self._reap(os.WNOHANG) is None and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._exit_code

    def kill(self) -> int:
        """Ends it with all that it started, and returns its exit code."""
        for pid in (*self.descendants(), self.pid) if self.exit_code() is None else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return self._reap(0) or 0

    def private_memory(self) -> int:
        try:
            _, resident, shared, *_ = map(int, Path(f"/proc/{self.pid}/statm").read_bytes().split())
        except (FileNotFoundError, ProcessLookupError):
            return 0
        return (resident - shared) * mmap.PAGESIZE

    def descendants(self) -> list[int]:
        parents = {}
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError):  # it has just ended
                parents[int(pid)] = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        family = [self.pid]
        for member in family:
            family += [pid for pid, parent in parents.items() if parent == member and pid not in family]
        return family[1:]

    def _reap(self, options: int) -> int | None:
        if self._exit_code is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # reaped elsewhere, as when SIGCHLD is ignored
                pid, status = self.pid, 0
            self._exit_code = os.waitstatus_to_exitcode(status) if pid else None
        return self._exit_code
