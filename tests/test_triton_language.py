"""What public kernels use of Triton, under the interpreter. Each result is held against torch or a worked example."""

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from kernproof import _interpreter  # noqa: E402
from kernproof._backends import Kernel  # noqa: E402
from kernproof._harness.buffers import Buffers  # noqa: E402
from kernproof._harness.host import Host, Request  # noqa: E402
from kernproof._interpreter import CannotCompile, CannotInterpret, Deadlock, MemoryFault, selftest  # noqa: E402
from kernproof._interpreter.watch import Seen, watch  # noqa: E402
from kernproof.conformance.specs import parse_line, spec_of  # noqa: E402

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="with a GPU nothing is interpreted")


@pytest.fixture(autouse=True)
def interpreter():
    _interpreter.enable()
    watch.seen = Seen()


@triton.jit
def assembly(a, b, out, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr):
    lanes = tl.arange(0, 4)
    operands = [tl.load(a + lanes), tl.load(b + lanes)]
    tl.store(out + lanes, tl.inline_asm_elementwise(TEXT, CONSTRAINTS, operands, out.dtype.element_ty, True, PACK))


def run_assembly(text, a, b, dtype, constraints="=r,r,r", pack=1):
    out = torch.empty(4, dtype=dtype)
    assembly[(1,)](a, b, out, text, constraints, pack)
    return out


X, Y = torch.tensor([0.25, -2.5, 5.0, 1000.0]), torch.tensor([0.75, 1.0, -0.1, 3.0])
I, J = torch.tensor([0x11223344, -1, 0x80, 0]).int(), torch.tensor([0x55667788, 5, -256, 7]).int()  # noqa: E741
E4M3 = [each.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).int() for each in (X, Y)]
PTX = {
    "tanh.approx.f32 $0, $1;": (X, Y, X.double().tanh().float()),
    "ex2.approx.ftz.f32 $0, $1;": (torch.tensor([1.0, -130, 0, 200]), Y, torch.tensor([2, 0, 1, torch.inf])),
    "fma.rn.f32 $0, $1, 0f40000000, $2;": (X, Y, 2 * X + Y),
    "max.NaN.xorsign.abs.f32 $0, $1, $2;": (X, Y, torch.tensor([0.75, -2.5, -5, 1000])),
    "cvt.rni.s32.f32 $0, $1;": (X, Y, torch.tensor([0, -2, 5, 1000]).int()),
    "cvt.rni.sat.s8.f32 $0, $1;": (X, Y, torch.tensor([0, -2, 5, 127]).int()),
    "{.reg .b16 t; cvt.rn.satfinite.e4m3x2.f32 t, $1, $2; cvt.u32.u16 $0, t;}": (X, Y, E4M3[0] << 8 | E4M3[1]),
    "{.reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, $1, $2; mov.b32 $0, {t, 0, 0, 0};}": (
        *(X, Y),
        torch.tensor([0x02, 0xC2, 0x68, 0x75]).int(),
    ),
    "lop3.b32 $0, $1, 0x0f0f0f0f, $2, 0xea;": (I, J, I & 0x0F0F0F0F | J),
    "prmt.b32 $0, $1, $2, 0x0784;": (I, J, torch.tensor([0x44550088, -0x00FF00FB, -0x7F000100, 7]).int()),
    "bfe.s32 $0, $1, 4, 4;": (I, J, torch.tensor([4, -1, -8, 0]).int()),
    "shr.s32 $0, $2, 4;": (I, J, J >> 4),
    "{.reg .pred p; setp.lt.s32 p, $1, $2; mov.b32 $0, $1; @!p mov.b32 $0, $2;} // the smaller": (I, J, I.minimum(J)),
}


@pytest.mark.parametrize("text", PTX)
def test_inline_ptx(text):
    a, b, expected = PTX[text]

    assert run_assembly(text, a, b, expected.dtype).tolist() == expected.tolist()


def test_narrow_elements_share_a_register():
    a, b = X.bfloat16(), Y.bfloat16()

    assert torch.equal(run_assembly("mul.rn.bf16x2 $0, $1, $2;", a, b, torch.bfloat16, pack=2), a * b)


def test_an_instruction_without_a_model_is_named():
    with pytest.raises(CannotInterpret, match=r"add\.rz\.f32 .* at test_triton_language\.py:\d+"):
        run_assembly("add.rz.f32 $0, $1, $2;", X, Y, torch.float32)


def test_one_that_does_not_exist_is_the_kernels_fault():
    with pytest.raises(CannotCompile, match="sm_90"):
        run_assembly("frobnicate.f32 $0, $1, $2;", X, Y, torch.float32)


@triton.jit
def through_descriptors(source, target, rows):
    tl.extra.cuda.gdc_wait()
    made = tl.make_tensor_descriptor(target, [rows, 8], [8, 1], [4, 8])
    tile = source.load([0, 0])
    made.store([0, 0], tile)
    made.atomic_add([0, 0], tile + 1)
    tl.extra.cuda.gdc_launch_dependents()


def test_descriptors_and_dependent_launch():
    source, target = torch.arange(16.0).view(2, 8), torch.full((4, 8), -1.0)

    through_descriptors[(1,)](TensorDescriptor.from_tensor(source, [4, 8]), target, 3, launch_pdl=True)

    assert torch.equal(target, torch.cat([2 * source + 1, torch.ones(1, 8), -torch.ones(1, 8)]))


def test_a_descriptor_that_claims_too_much_is_out_of_bounds():
    with pytest.raises(MemoryFault, match="past the end of target"):
        through_descriptors[(1,)](TensorDescriptor.from_tensor(torch.ones(2, 8), [4, 8]), torch.ones(2, 8), 3)


@triton.jit
def scaled_product(a, a_scales, b, b_scales, out):
    rows, groups = tl.arange(0, 32), tl.arange(0, 2)
    left, right = tl.load(a + rows[:, None] * 64 + tl.arange(0, 64)), tl.load(b + rows[:, None] + rows * 32)
    at = rows[:, None] * 2 + groups
    product = tl.dot_scaled(left, tl.load(a_scales + at), "e4m3", right, tl.load(b_scales + at), "e2m1")
    tl.store(out + rows[:, None] * 32 + rows, product)


def test_dot_scaled():
    from kernproof.reference import ops

    x, w = torch.randn(2, 32, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 1, 64)
    a, b, out = ops.quant_mx(x, format="mxfp8"), ops.quant_mx(w), torch.empty(32, 32)

    scaled_product[(1,)](a[0], a[1].view(torch.uint8), b[0], b[1].view(torch.uint8), out)

    assert torch.equal(out, (ops.dequant(*a).double() @ ops.dequant(*b).double().T).float())


@triton.jit
def add_to_first(total, before):
    lanes = tl.arange(0, 4)
    tl.store(before + lanes, tl.atomic_add(total + lanes * 0, tl.full((4,), 1, tl.bfloat16), mask=lanes < 3))


def test_each_atomic_on_bfloat16_rounds():
    total, before = torch.tensor([255.0]).bfloat16(), torch.empty(4).bfloat16()

    add_to_first[(1,)](total, before)

    assert (total.item(), before[:3].tolist()) == (256, [255, 256, 256])


@triton.jit
def functions(x, out):
    value = tl.load(x)
    tl.store(out, libdevice.atan2(value, value))
    tl.store(out + 1, libdevice.fma(value, value, value))
    tl.store(out + 2, libdevice.div_rz(2 * value, 3 * value))
    tl.store(out + 3, libdevice.clz(value.to(tl.int32)))


def test_libdevice():
    functions[(1,)](torch.tensor([3.0]), out := torch.empty(4))

    assert torch.equal(out, torch.tensor([torch.pi / 4, 12, torch.tensor(2 / 3).nextafter(torch.tensor(0.0)), 30]))


@triton.jit
def from_the_host(out, flag, large, pair):
    tl.store(out, tl.where(flag, large * 4, 0))
    tl.store(out + 1, pair[0].to(tl.int64) + pair[1])


def test_numbers_have_the_types_that_a_launch_gives_them():
    from_the_host[(1,)](out := torch.zeros(2).long(), True, 2**31, (2.5, 3))

    assert out.tolist() == [2**33, 5]


@triton.jit
def doubled(value):
    return 2 * value


@triton.jit
def mapping(x):
    tl.store(x + tl.arange(0, 4), tl.map_elementwise(doubled, tl.load(x + tl.arange(0, 4))))


def test_what_compiles_but_is_not_interpreted_is_no_failure():
    with pytest.raises(CannotInterpret, match=r"test_triton_language\.py:\d+"):
        mapping[(1,)](X.clone())


@triton.autotune([triton.Config({"BLOCK": block}) for block in (1, 2, 4)], key=["count"])
@triton.jit
def picky(out, count, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK == 4)
    tl.store(out, BLOCK)


def test_an_autotuner_passes_over_a_config_that_asserts():
    picky[(1,)](out := torch.zeros(1), 0)

    assert out.item() == 4


@triton.jit
def sharing(cells, flag, WAY: tl.constexpr):
    me = tl.program_id(0)
    if WAY == "same value":
        tl.store(cells, 7)
        tl.store(cells + 1 + me, tl.load(cells))
    elif WAY == "other values":
        tl.store(cells, me)
    elif WAY == "a byte of another's word":
        tl.store(cells + me, 1 + me)
        tl.store((cells + 1).to(tl.pointer_type(tl.int8)) + 3, 9, mask=me == 2)
    elif WAY == "neighbour":
        tl.store(cells + me, tl.load(cells + me + 1) + 1)
    elif WAY == "barriers":
        for round in range(1, 3):
            tl.atomic_add(cells + round, me + tl.load(cells + round - 1))
            tl.atomic_add(flag, 1)
            while tl.load(flag, volatile=True) < 3 * round:
                pass
    else:
        while tl.atomic_add(flag, 0) == 0:
            pass


def shared_cells(way):
    sharing[(3,)](cells := torch.zeros(4).int(), torch.zeros(1).int(), way)
    return cells.tolist()


@pytest.mark.parametrize(
    ("way", "is_certain"),
    [("same value", None), ("other values", True), ("a byte of another's word", True), ("neighbour", False)],
)
def test_races(way, is_certain):
    shared_cells(way)

    assert (watch.seen.race and watch.seen.race.is_certain) is is_certain


def test_programs_wait_for_each_other():
    assert shared_cells("barriers") == [0, 3, 12, 0]
    assert not watch.seen.race.is_certain


def test_a_wait_that_nothing_ends(monkeypatch):
    monkeypatch.setattr("kernproof._interpreter.scheduler._POLLS_IN_A_DEADLOCK", 200)

    with pytest.raises(Deadlock, match=r"waits for ever at test_triton_language\.py:\d+"):
        shared_cells("for ever")


@triton.jit
def clearing(cells, COUNT: tl.constexpr):
    tl.store(cells + tl.arange(0, COUNT), 0)


def test_the_guards_of_a_case_end_with_its_call():
    """Its memory is soon another tensor's."""
    spec, recipe = spec_of("quant_int8"), parse_line("quant_int8:M=1,K=2")
    buffers = Buffers(spec, Kernel(spec.op, lambda x: None), recipe, arguments := {"x": torch.ones(1, 2)})
    buffers.load(arguments, poison=0xFF)
    buffers.run()
    reused = torch.empty(0, dtype=torch.uint8).set_(buffers.inputs["x"].tensor.untyped_storage())

    clearing[(1,)](reused, 64)

    assert not reused[:64].any()


def test_a_case_leaves_no_setting_behind():
    """Not even its time limit, which would end a launch that the next op makes as it loads."""
    spec, before = spec_of("quant_int8"), dict(vars(watch))
    host = Host.holding(spec, Kernel(spec.op, spec.op.formula))
    experiment = {"refill": ("", 0.0), "without_tf32": True, "order": "backwards", "seconds": 1e-9}

    host.call(Request(parse_line("quant_int8:M=1,K=2"), {"x": torch.ones(1, 2)}, 0x7B, **experiment))

    assert vars(watch) == before | {"launched": {}}


def test_the_self_test_is_no_part_of_a_case():
    """It runs within a process's first launch, and its masked load must not be taken for the kernel's."""
    with watch.using(seconds=1e-9):
        selftest.run.__wrapped__()

    assert watch.seen == Seen()
