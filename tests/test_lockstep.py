"""Programs that run in lockstep give the bits, the races and the faults of programs that take turns."""

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

from kernproof import _interpreter  # noqa: E402
from kernproof._harness.contracts import same_bits  # noqa: E402
from kernproof._interpreter import MemoryFault  # noqa: E402
from kernproof._interpreter.watch import Seen, watch  # noqa: E402

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="with a GPU nothing is interpreted")


@pytest.fixture(autouse=True)
def turns(monkeypatch):
    """The programs that ran alone."""
    _interpreter.enable()
    from kernproof._interpreter import scheduler, selftest

    selftest.run()
    watch.seen = Seen()
    taken, run = [], scheduler.run
    monkeypatch.setattr(scheduler, "run", lambda each, *rest: run((taken.append(one) or one for one in each), *rest))
    return taken


@triton.jit
def affine(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def larger(a, b):
    if a > b:
        b = a
    return b


@triton.jit
def on_a_tile(tiles, out, WAY: tl.constexpr):
    me, lanes = tl.program_id(0), tl.arange(0, 16)
    at = me * 256 + lanes[:, None] * 16 + lanes
    x = tl.load(tiles + at)
    if WAY == "sums":
        y = tl.sum(x, 0) + tl.max(x, 1, keep_dims=True) + tl.min(x) + tl.argmax(x, 1)
    elif WAY == "scans":
        y = tl.cumsum(x, 1, reverse=True) + tl.associative_scan((x * 0 - 1, x), 0, affine)[1]
    elif WAY == "sort":
        y = tl.flip(tl.sort(x), 0)
    elif WAY == "shapes":
        even, odd = tl.split(tl.reshape(x.T, (16, 8, 2)))
        y = tl.gather(tl.interleave(odd, even), tl.broadcast_to(15 - lanes[:, None], (16, 16)), 0)
    elif WAY == "product":
        y = tl.dot(x.to(tl.bfloat16), (lanes[:, None] - lanes).to(tl.bfloat16))
    elif WAY == "histogram":
        y = x + tl.histogram(tl.reshape(x, (256,)).to(tl.int32) + 8, 16)
    elif WAY == "logic":
        y = tl.where((x > 0 and not x > 4) or lanes == me, libdevice.fma(x, me.to(tl.float32), x), 0)
    elif WAY == "descriptor":
        y = tl.make_tensor_descriptor(tiles, [16 * tl.num_programs(0), 16], [16, 1], [16, 16]).load([16 * me + 1, 0])
    elif WAY == "paths":
        tl.store(out + at, tl.load(out + at) + 1)
        y = tl.load(out + at)
        for step in range(me, 0, -2):
            y += step // 3
        if me % 3 == 1:
            y = -y
    else:
        y = x + tl.reduce(x, 0, larger)
    tl.store(out + at, y)


def expected(way, x, me):
    lanes, tile = torch.arange(16), x[me]
    signs = (-1.0) ** lanes[:, None]
    return {
        "sums": lambda: tile.sum(0) + tile.amax(1, keepdim=True) + tile.min() + tile.argmax(1),
        "scans": lambda: tile.flip(1).cumsum(1).flip(1) + signs * (signs * tile).cumsum(0),
        "sort": lambda: tile.sort().values.flip(0),
        "shapes": lambda: tile.T[:, lanes ^ 1].flip(0),
        "product": lambda: tile @ (lanes[:, None] - lanes).float(),
        "histogram": lambda: tile + (tile.flatten().long() + 8).bincount(minlength=16),
        "logic": lambda: torch.where((tile > 0) & (tile <= 4) | (lanes == me), tile * me + tile, 0),
        "descriptor": lambda: torch.cat([x.flatten(0, 1), torch.zeros(1, 16)])[16 * me + 1 :][:16],
        "paths": lambda: torch.full((16, 16), 1.0 + sum(s // 3 for s in range(me, 0, -2))) * (-1) ** (me % 3 == 1),
        "branching reduction": lambda: tile + tile.amax(0),
    }[way]()


WAYS = ["sums", "scans", "sort", "shapes", "product", "histogram", "logic", "descriptor", "paths"]


@pytest.mark.parametrize(
    ("way", "programs"), [*((way, n) for way in WAYS for n in (1, 16)), ("branching reduction", 2)]
)
def test_each_program_gets_its_own_result(turns, way, programs):
    x = torch.randint(-8, 8, (programs, 16, 16), generator=torch.Generator().manual_seed(0)).float()

    on_a_tile[(programs,)](x, out := torch.zeros_like(x), way)

    assert torch.equal(out, torch.stack([expected(way, x, me) for me in range(programs)]))
    assert len(turns) == (0 if programs == 16 else programs)


@pytest.mark.parametrize("way", ["sums", "scans", "product"])
def test_rounding_is_that_of_programs_that_take_turns(monkeypatch, way):
    x = torch.randn(5, 16, 16, generator=torch.Generator().manual_seed(0))

    on_a_tile[(5,)](x, together := torch.zeros_like(x), way)
    monkeypatch.setattr(watch, "takes_turns", True)
    on_a_tile[(5,)](x, in_turns := torch.zeros_like(x), way)

    assert same_bits(together, in_turns)


@triton.jit
def counting(cells, tickets, total, odd_one, offset):
    me = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    at = cells + me + tl.where(me == odd_one, offset, 0)
    tl.store(at, tl.load(at) + 1)
    tl.store(tickets + me, tl.atomic_add(total, 1))


def count(odd_one=-1, offset=0):
    cells, tickets, total = torch.zeros(140_000).int(), torch.zeros(140_000).int(), torch.zeros(1).int()
    counting[70_000, 2](cells, tickets, total, odd_one, offset)
    return cells, tickets


@pytest.mark.parametrize("order", ["forwards", "backwards", "shuffled"])
def test_every_program_of_a_large_grid_runs_once(monkeypatch, turns, order):
    monkeypatch.setattr(watch, "order", order)

    cells, tickets = count()

    assert (cells == 1).all()
    assert tickets.sort().values.tolist() == list(range(140_000))
    assert (turns, watch.seen.race, tickets[0] == 0) == ([], None, order == "forwards")


def test_a_fault_in_a_late_program_is_found(turns):
    with pytest.raises(MemoryFault, match=r"load at test_lockstep\.py:\d+: 1 element\(s\) past the end of cells"):
        count(139_990, 10)

    assert turns[-1] == (69_995, 0, 0)


def test_a_race_among_late_programs_is_found():
    count(139_990, 1)

    assert watch.seen.race.is_certain
    assert "program 69995,1" in watch.seen.race.what


def test_a_launcher_runs_without_its_kernels():
    out = torch.zeros(256)

    with _interpreter.without_kernels() as planned:
        for programs, way in ((1, "sums"), (10**9, "sums"), (1, "sort")):
            on_a_tile[(programs,)](torch.ones(256), out, way)

    first, huge, other = (each.specialisation for each in planned)
    assert (first is huge, first is other, planned[1].grid, out.any()) == (True, False, (10**9, 1, 1), False)
