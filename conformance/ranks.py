"""Run a function on real torch.distributed ranks, on loopback.

    def check(width):            # at the top level of any file; it may assert, and may return tensors
        layer = RowParallelLinear(width, 8)
        ...

    outputs = run_on_ranks(check, 12, tp=3)

Starting a process costs seconds, so the processes stay for the next call. They end with the test run.
"""

import inspect
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from kernproof.reference.layers import destroy_model_parallel, initialize_model_parallel

_TIMEOUT_SECONDS = 600
_workers: list[tuple[Any, Any]] = []


def run_on_ranks(
    function: Callable[..., Any], *arguments: Any, tp: int = 1, pp: int = 1, dp: int = 1, backend: str = "gloo"
) -> list[Any]:
    """Each rank's result, with model parallelism initialized. With "nccl", rank n makes its tensors on GPU n."""
    world = tp * pp * dp
    context = multiprocessing.get_context("spawn")
    while len(_workers) < world:
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, len(_workers)), daemon=True)
        process.start()
        theirs.close()
        _workers.append((process, ours))
    pipes = [pipe for _, pipe in _workers[:world]]
    with tempfile.TemporaryDirectory() as folder:
        task = (inspect.getfile(function), function.__name__, arguments, f"{folder}/store", backend, world, tp, pp)
        try:
            for pipe in pipes:
                pipe.send_bytes(pickle.dumps(task))
            return _collect(pipes)
        except BaseException:
            _stop()  # the other ranks may be waiting for the one that failed
            raise


def _collect(pipes: list[Any]) -> list[Any]:
    results: dict[int, Any] = {}
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        ready: list[Any] = wait(waiting, _TIMEOUT_SECONDS)
        if not ready:
            raise TimeoutError(f"ranks {[pipes.index(pipe) for pipe in waiting]} did not finish")
        rank = pipes.index(ready[0])
        try:
            failure, results[rank] = pickle.loads(ready[0].recv_bytes())
        except EOFError:
            failure = "its process ended"
        if failure:
            raise AssertionError(f"rank {rank} failed: {failure}")
    return [results[rank] for rank in range(len(pipes))]


def _stop() -> None:
    while _workers:
        process, pipe = _workers.pop()
        process.kill()
        process.join()
        pipe.close()


def _serve(pipe: Connection, rank: int) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    while True:
        try:
            task = pipe.recv_bytes()
        except EOFError:
            return
        try:
            pipe.send_bytes(pickle.dumps((None, _run(rank, *pickle.loads(task)))))
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))


def _run(
    rank: int, file: str, name: str, arguments: tuple[Any, ...], store: str, backend: str, world: int, tp: int, pp: int
) -> Any:
    function = getattr(_module_at(file), name)
    device = torch.device("cuda", rank) if backend == "nccl" else None
    if device:
        torch.cuda.set_device(device)
    torch.set_default_device(device)
    timeout = timedelta(seconds=_TIMEOUT_SECONDS)
    dist.init_process_group(backend, f"file://{store}", timeout, world, rank)
    initialize_model_parallel(tp, pp)
    result = function(*arguments)
    dist.barrier()
    destroy_model_parallel()
    dist.destroy_process_group()
    return result


@cache
def _module_at(file: str) -> ModuleType:
    """By path, since pytest imports test files under names that another process cannot find."""
    spec = spec_from_file_location(f"_on_ranks_{len(sys.modules)}_{Path(file).stem}", file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
