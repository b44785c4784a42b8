"""Streams, transfers and aliases. The stream logic also runs against a stand-in for CUDA."""

import gc
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernproof.reference import torch_utils
from kernproof.reference.torch_utils import (
    aliases,
    async_tensor_h2d,
    aux_stream,
    current_stream,
    get_accelerator_view_from_cpu_tensor,
    np_to_pinned_tensor,
    streams,
    weak_ref_tensor,
    weak_ref_tensors,
)

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
GRID = np.arange(12, dtype=np.int32).reshape(3, 4)
ARRAYS = {
    "plain": GRID,
    "transposed": GRID.T,
    "reversed": GRID[::-1],
    "read-only": np.broadcast_to(GRID[0], (2, 4)),
    "big-endian": GRID.astype(">i4"),
    "field": np.array([(1, 2), (3, 4)], dtype="i4,i1")["f0"],
    "empty": GRID[:0],
    "scalar": np.array(5, dtype=np.int32),
}


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class FakeStream:
    def __init__(self):
        self.waited_for = []

    def wait_stream(self, other):
        self.waited_for.append(other)


@pytest.fixture
def fake_cuda(monkeypatch):
    class Cuda(threading.local):
        default = active = FakeStream()
        device = 0

    cuda = Cuda()
    monkeypatch.setattr(streams, "_own", streams._ThreadStreams())
    monkeypatch.setattr(streams, "_auxiliary", {})
    for name, stand_in in {
        "is_available": lambda: True,
        "Stream": FakeStream,
        "current_device": lambda: cuda.device,
        "current_stream": lambda: cuda.active,
        "default_stream": lambda: cuda.default,
        "set_stream": lambda stream: setattr(cuda, "active", stream),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return cuda


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_without_an_accelerator_each_does_the_cpu_thing_or_names_what_is_missing():
    assert torch_utils.PIN_MEMORY is False
    assert aux_stream() is None
    assert current_stream() is current_stream() is not in_another_thread(current_stream)
    current_stream().wait_stream(aux_stream())
    current_stream().synchronize()
    assert np.shares_memory(np_to_pinned_tensor(GRID).numpy(), GRID)
    with pytest.raises(RuntimeError, match="needs a CUDA or ROCm device"):
        get_accelerator_view_from_cpu_tensor(torch.ones(2))


def test_a_thread_leaves_the_default_stream_but_no_other(fake_cuda):
    own = current_stream()
    assert own is fake_cuda.active is current_stream() is not fake_cuda.default
    assert own.waited_for == [fake_cuda.default]
    assert in_another_thread(current_stream) not in (own, fake_cuda.default)

    fake_cuda.active = chosen = FakeStream()
    assert current_stream() is fake_cuda.active is chosen
    fake_cuda.active = fake_cuda.default
    assert current_stream() is own
    assert own.waited_for == [fake_cuda.default] * 2
    fake_cuda.device, fake_cuda.active = 1, fake_cuda.default
    assert current_stream() not in (own, fake_cuda.default)


def test_threads_share_one_extra_stream_on_each_device(fake_cuda):
    extra = aux_stream()
    assert extra is in_another_thread(aux_stream)
    assert extra not in (None, current_stream(), fake_cuda.default)
    fake_cuda.device = 1
    assert aux_stream() is not extra


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ARRAYS)
def test_a_transfer_is_a_copy_of_any_host_data(device, name):
    array = ARRAYS[name]
    expected, tensor = array.tolist(), np_to_pinned_tensor(array)
    assert (tensor.dtype, tensor.tolist(), tensor.shape) == (torch.int32, expected, array.shape)
    for data in (array, tensor, *[expected] * (array.size > 0)):
        for dtype in (torch.int32, torch.bfloat16):
            out = torch.full(array.shape, -1, dtype=dtype, device=device)
            assert async_tensor_h2d(data, out=out) is out
            for copy in (out, async_tensor_h2d(data, device, dtype)):
                assert (copy.device.type, copy.dtype, copy.tolist()) == (device, dtype, expected)
                copy.fill_(99)
                assert array.tolist() == tensor.tolist() == expected
    assert async_tensor_h2d(array, device).dtype == torch.int32


def test_a_bad_transfer_writes_nothing():
    out = torch.zeros(2)
    for arguments, message in [
        ({"data": [1, 2]}, "needs a device or an out"),
        ({"data": [1], "out": out}, r"shape \[1\], but out has \[2\]"),
        ({"data": [1, 2], "out": out, "dtype": torch.int8}, "out is torch.float32"),
        ({"data": torch.ones(2, device="meta"), "out": out}, "must be on the CPU"),
    ]:
        with pytest.raises(ValueError, match=message):
            async_tensor_h2d(**arguments)
    assert not out.any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T[1:, ::2], lambda t: t[2, 3], lambda t: t[1].expand(2, 4)])
def test_a_weak_reference_shares_memory_without_owning_it(device, dtype, view):
    tensor = view(torch.arange(12, device=device).to(dtype).view(3, 4))
    memory, weak = StorageWeakRef(tensor.untyped_storage()), weak_ref_tensor(tensor)
    assert (weak.data_ptr(), weak.stride(), weak.dtype) == (tensor.data_ptr(), tensor.stride(), dtype)
    assert torch.equal(weak, tensor)
    weak.fill_(42)
    assert (tensor == 42).all()
    del tensor
    freed, weak = memory.expired(), None  # a failure's report must not read freed memory
    assert freed


def test_weak_references_keep_their_container():
    @dataclass
    class Intermediate:
        tensors: dict

    tensor, pair = torch.ones(2), namedtuple("Pair", "hidden residual")
    for container, first in [
        (tensor, lambda weak: weak),
        ([tensor, None], lambda weak: weak[0]),
        ((tensor, 3), lambda weak: weak[0]),
        (pair(tensor, None), lambda weak: weak.hidden),
        ({"hidden": tensor}, lambda weak: weak["hidden"]),
        (Intermediate({"hidden": tensor}), lambda weak: weak.tensors["hidden"]),
    ]:
        weak = weak_ref_tensors(container)
        assert type(weak) is type(container)
        assert first(container) is tensor is not first(weak)
        assert first(weak).data_ptr() == tensor.data_ptr()
    for no_memory in (None, 3, torch.ones(0), torch.ones(2, device="meta")):
        assert weak_ref_tensor(no_memory) is no_memory
    with pytest.raises(ValueError, match="got str"):
        weak_ref_tensors("hidden")
    with pytest.raises(ValueError, match="lazy conj"):
        weak_ref_tensor(torch.tensor([1j]).conj())


def test_a_device_view_keeps_the_host_memory_alive_through_its_own_views():
    host = torch.arange(4)
    memory = StorageWeakRef(host.untyped_storage())
    tail = aliases._alias(host, host.device, keep_alive=True)[2:]
    del host
    gc.collect()
    assert not memory.expired()
    assert tail.tolist() == [2, 3]
    del tail
    gc.collect()
    assert memory.expired()


def test_only_pinned_host_memory_has_a_device_view(fake_cuda):
    with pytest.raises(ValueError, match="pin_memory"):
        get_accelerator_view_from_cpu_tensor(torch.ones(2))
    with pytest.raises(ValueError, match="must be on the CPU"):
        get_accelerator_view_from_cpu_tensor(torch.ones(2, device="meta"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm device")
def test_a_device_view_and_the_host_see_each_others_writes():
    host = torch.zeros(3, 4).pin_memory()
    view = get_accelerator_view_from_cpu_tensor(host[1:].T)
    host += 1
    view *= 2
    torch.cuda.synchronize()
    assert view.is_cuda
    assert host[:, 0].tolist() == [1, 2, 2]
