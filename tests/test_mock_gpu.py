"""What `check` and `bench` do on a GPU, as far as mocks can show it."""

from contextlib import contextmanager, nullcontext
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from kernproof._bench import device_clock, run
from kernproof._bench.device_clock import DeviceClock
from kernproof._bench.roofline import Roofline
from kernproof._bench.timer import Timer
from kernproof._harness import placement

TWO_MILLISECONDS = pytest.approx([0.002] * 3)


class MockGpu:
    """Its clock advances with the work that is launched, or replayed from a graph."""

    def __init__(self):
        self.milliseconds, self.log, self.capturing = 0.0, [], None

    def launch(self, name, milliseconds):
        if self.capturing is not None:
            return self.capturing.append((name, milliseconds))
        self.log.append(name)
        self.milliseconds += milliseconds

    def event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: end.at - event.at)
        event.record = lambda stream: setattr(event, "at", self.milliseconds)
        return event

    def graph(self):
        graph = SimpleNamespace(work=[], replay=lambda: [self.launch(f"graph {name}", ms) for name, ms in graph.work])
        return graph

    @contextmanager
    def capture(self, graph):
        self.capturing = graph.work
        yield
        self.capturing = None


@pytest.fixture
def gpu(monkeypatch):
    """A sixteenth of a second passes whenever the host looks at its clock."""
    made = MockGpu()
    cuda = SimpleNamespace(
        Event=made.event, CUDAGraph=made.graph, graph=made.capture, device=lambda device: nullcontext()
    )
    cuda.current_stream = cuda.synchronize = cuda.set_sync_debug_mode = Mock()
    cuda.get_device_properties = lambda device: SimpleNamespace(L2_cache_size=1)
    flushed = SimpleNamespace(sum=lambda: made.launch("flush", 50.0))
    mocked = SimpleNamespace(cuda=cuda, version=torch.version, get_device_module=lambda device: cuda)
    mocked.ones = lambda size, device: flushed
    made.driver = Mock()
    monkeypatch.setattr(device_clock, "ctypes", SimpleNamespace(CDLL=lambda name: made.driver, c_size_t=int))
    monkeypatch.setattr(device_clock, "torch", mocked)
    monkeypatch.setattr(device_clock, "perf_counter", count(step=1 / 16).__next__)
    return made


def test_only_the_calls_share_of_a_graph_is_timed(gpu):
    clock = DeviceClock(lambda: gpu.launch("call", 2.0), lambda: gpu.launch("restore", 7.0), torch.device("cuda"))
    gpu.log.clear()

    assert clock.time_calls(0.0) == TWO_MILLISECONDS

    before_calls = {tuple(gpu.log[at - 2 : at]) for at, name in enumerate(gpu.log) if name == "graph call"}
    assert before_calls == {("graph restore", "graph flush")}
    assert "call" not in gpu.log
    assert clock.host_seconds() == 1 / 16


def test_a_kernel_cannot_keep_its_inputs_in_the_cache(gpu):
    DeviceClock(lambda: gpu.launch("call", 2.0), lambda: None, torch.device("cuda")).time_calls(0.0)

    gpu.driver.cuCtxResetPersistingL2Cache.assert_called()
    gpu.driver.cuCtxSetLimit.assert_called_with(6, 0)


def test_the_judge_gets_the_rounds_that_it_asks_for(gpu):
    clock = DeviceClock(lambda: gpu.launch("call", 2.0), lambda: None, torch.device("cuda"))
    gpu.log.clear()

    clock.repeat(16, with_calls=True)
    clock.repeat(16, with_calls=False)

    assert (gpu.log.count("graph call"), gpu.log.count("graph flush")) == (16, 32)


def test_a_call_that_waits_is_timed_outside_a_graph(gpu):
    def call():
        if device_clock.torch.cuda.set_sync_debug_mode.call_args == (("error",),):
            raise RuntimeError("called a synchronizing CUDA operation")
        gpu.launch("call", 2.0)

    clock = DeviceClock(call, lambda: None, torch.device("cuda"))

    assert (clock.in_graph, clock.time_calls(0.0)) == (False, TWO_MILLISECONDS)
    assert set(gpu.log) == {"flush", "call"}


def test_a_turn_gives_the_hosts_time_apart(gpu):
    buffers = SimpleNamespace(returned=None, device=torch.device("cuda"), spec=SimpleNamespace(restored=()))
    buffers.bind = lambda: lambda: gpu.launch("call", 2.0)
    timer = Timer(None)
    timer.buffers = buffers

    turn = timer.turn(0.0, is_judged=False)

    assert (turn.seconds, turn.host_seconds, turn.waits) == (TWO_MILLISECONDS, 1 / 16, False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_the_roofline_is_timed_in_the_same_way(gpu, monkeypatch, dtype):
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: a @ b)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: gpu.launch("copy", 2.0))
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: gpu.launch(f"{a.dtype} product", 4.0))
    roofline = Roofline()
    roofline.enter(8000, True, "meta", dtype)

    rates = roofline.turn(0.0)

    assert rates == {"copy": pytest.approx([8000 / 0.002] * 3), "matmul": pytest.approx([2 * 4096**3 / 0.004] * 3)}
    assert set(gpu.log) == {"flush", "copy", f"{dtype} product"}


def test_no_speedup_over_a_peer_on_another_device(kernproof, candidate, monkeypatch):
    monkeypatch.setattr(run, "check", lambda runner, op, settings: SimpleNamespace(status="pass", how="native"))
    mine = candidate("def f(target, source): target.copy_(source)\nf.kernproof = {'device': 'cpu:1'}", "load_shard")

    timed = kernproof("bench", *mine, "--backend=reference", "--backend=peer:torch", "--case=N=8,K=8")

    assert {row["backend"]: (row["speedup"] is not None, row["notes"][-1]) for row in timed.rows} == {
        "mine.py:f": (False, "on cpu:1"),
        "reference": (True, "on cpu"),
        "peer:torch": (False, "on cpu"),
    }


@pytest.fixture
def little_memory(monkeypatch):
    def mapped(size, fence, original=placement._mapped):
        if size > 2**31:
            raise torch.OutOfMemoryError
        return original(size, fence)

    monkeypatch.setattr(placement, "_mapped", mapped)


def test_a_case_without_room_is_left_out(kernproof, candidate, request):
    flags = ("check", *candidate("f = right"), "--profile=quick")
    [whole] = kernproof(*flags).rows
    request.getfixturevalue("little_memory")

    checked = kernproof(*flags)

    [row] = checked.rows
    assert (checked.code, row["status"]) == (0, "pass")
    assert row["left_out"] == whole["left_out"] | {
        "cases too large for the GPU's memory": whole["cases"] - row["cases"]
    }


def test_its_replay_is_no_pass(kernproof, candidate, little_memory):
    replayed = kernproof("replay", "quant_int8:M=3,K=8,x.layout=far", *candidate("f = right")[2:])

    assert (replayed.code, replayed.rows[0]["status"]) == (2, "unsupported")
    assert "no room" in replayed.out


def test_nor_is_it_timed(kernproof, little_memory):
    timed = kernproof("bench", "--op=quant_int8", "--backend=reference", "--case=M=3,K=8,x.layout=far")

    [row] = timed.rows
    assert row["status"] == "unsupported"
    assert "no room" in row["notes"][0]


def test_a_kernel_that_runs_out_of_memory_has_crashed(kernproof, candidate):
    checked = kernproof("replay", "quant_int8:M=3,K=8", *candidate("def f(x): raise torch.OutOfMemoryError")[2:])

    assert (checked.code, checked.rows[0]["status"]) == (1, "crash")
