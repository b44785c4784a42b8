"""The interpreter accepts much that a GPU does not, so every kernel is also compiled for four of them. None is run."""

import sys
from functools import cache

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from kernproof._backends import find_backend
from kernproof._backends.triton import has_gpu, launchers
from kernproof._gpu.launches import MetaCall
from kernproof._harness import generate
from kernproof._harness.cases import within
from kernproof._harness.judge import attempt
from kernproof._harness.profiles import effort_of
from kernproof._virtual_gpu.compiling import compile_for
from kernproof.conformance.specs import parse_line, spec_of
from kernproof.kernels.triton.gpus import TARGETS, assuming
from kernproof.kernels.triton.launching import kernel
from kernproof.reference.formulas import all_ops

HEADS = "H=2,D=128,size=16,dtype=bf16,index=int32"
DECODE_AND_PREFILL = [f"M={M},N=256,K=512" for M in (16, 512)]
# These get a served model's kernels from far less data. The other ops take their first benchmark.
SERVED = {
    "paged_attention": [f"B=2,L=512,group=4,{HEADS}", f"B=1,L=512,Q=256,phase=prefill,group=4,{HEADS}"],
    "mla_attention": ["B=2,L=512,H=16,size=64,dtype=bf16,index=int32"],
    "merge_attention": ["S=2,T=64,H=32,D=128,dtype=bf16"],
    "rejection_sample": ["B=2,N=3,V=128256,greedy=some"],
    "gated_delta_rule": ["B=2,H=2,group=2,K=128,V=128,dtype=bf16,normalize=yes"],
    "kv_gather": [f"B=2,L=512,{HEADS}"],
    "kv_write": [f"T=512,{HEADS}"],
    "scaled_mm_int8": DECODE_AND_PREFILL,
    "scaled_mm_fp8": DECODE_AND_PREFILL,
    "mm_w4a16": [f"{line},dtype=bf16" for line in (*DECODE_AND_PREFILL, "M=32,N=64,K=1024")],
    "mm_w4a8": [f"{line},group_size=128" for line in DECODE_AND_PREFILL],
    "top_k_top_p": ["B=1,V=128256"],
    "fused_moe": [f"H=256,I=256,E=8,K=2,dtype=bf16,{each}" for each in ("T=512", "T=16,experts=int4,group_size=128")],
    **{op: ["M=16,K=4096,dtype=bf16"] for op in ("rms_norm", "fused_add_rms_norm", "rms_norm_quant")},
    **{op: ["M=16,N=4096,dtype=bf16"] for op in ("act_and_mul", "act_and_mul_quant")},
    "rotary_embedding": ["T=16,H=32,G=8,D=128,P=16,dtype=bf16"],
    "fake_quant": ["M=16,K=4096,dtype=bf16,format=nvfp4"],
    "load_shard": ["N=64,K=4096,dtype=bf16,source=bf16"],
    "scatter_embeddings": ["T=64,H=4096,dtype=bf16,source=bf16"],
}
ON_TENSOR_CORES = {"_attend", "_int8_product", "_w4a8_product", "_float_product", "_experts", "_shrink", "_expand"}
GATHERS = {"_ban_bad_words", "_apply_penalties", "_repack", "_plan_routes", "_lay_out_blocks"}
LARGE_PRODUCTS = {"sm_90": "wgmma", "sm_100": "tcgen05"}


@cache
def served_calls(op):
    spec = spec_of(op)
    return {line: MetaCall(spec.parse(line)) for line in SERVED.get(op) or list(spec.benchmarks.values())[:1]}


def swept(op, count, config):
    spec, effort = spec_of(op), effort_of("quick", "native")
    recipes = generate.swept(spec, count, config.getoption("--kernproof-seed"))
    return [spec.settle(within(spec, recipe, None, effort)) for recipe, _ in recipes]


@pytest.mark.parametrize("target", TARGETS)
def test_served_shapes_compile_to_fast_instructions(kernproof_op, target, record_property, pytestconfig):
    others = [each for each in TARGETS if each != "sm_90"]
    turn = list(all_ops()).index(kernproof_op) + pytestconfig.getoption("--kernproof-seed")
    if pytestconfig.getoption("--kernproof-profile") != "nightly" and target not in (
        "sm_90",
        others[turn % len(others)],
    ):
        pytest.skip("outside the nightly profile, the other targets take turns")
    for line, call in served_calls(kernproof_op).items():
        launches = call.launches(TARGETS[target])
        assert launches, line
        for each in (compile_for(TARGETS[target], launch) for launch in launches):
            record_property(f"{each.kernel} for {line}", each._asdict())
            assert not each.excess, (line, each)
            if target in LARGE_PRODUCTS:
                assert not each.spilled, (line, each)
                if "M=512" in line and each.kernel in ON_TENSOR_CORES:
                    assert each.tensor_cores == LARGE_PRODUCTS[target], (line, each)
            assert each.tensor_cores or each.kernel not in ON_TENSOR_CORES, (line, each)
            assert each.widest_load >= 8 or each.kernel in GATHERS, (line, each)


def test_odd_cases_compile(kernproof_op, pytestconfig):
    """Triton makes a constant of each argument that is 1. The targets take turns, in another order for each op."""
    count = 24 if pytestconfig.getoption("--kernproof-profile") == "nightly" else 2
    spec, targets = spec_of(kernproof_op), list(TARGETS.values())
    odd = [each for each in swept(kernproof_op, 24 * count, pytestconfig)[7::8] if not spec.empty_sizes(each)]
    assert odd
    ones = spec.settle(odd[0].but(**{name: max(size.least, 1) for name, size in spec.sizes.items() if not size.option}))
    for turn, recipe in enumerate([ones, *odd[:count]], list(all_ops()).index(kernproof_op)):
        gpu = targets[turn % len(targets)]
        for launch in MetaCall(recipe).launches(gpu):
            assert not compile_for(gpu, launch).excess, (gpu, spec.line(recipe))


def test_no_kernel_goes_uncompiled():
    assert set(launchers()) == set(all_ops())
    modules = [each for name, each in sys.modules.items() if name.startswith("kernproof.kernels.triton.")]
    kernels = {each for module in modules for each in vars(module).values() if isinstance(each, kernel)}
    calls = [call for op in all_ops() for call in served_calls(op).values()]
    for gpu in TARGETS.values():
        assert {launch.kernel for call in calls for launch in call.launches(gpu)} == kernels


class NoUploads(TorchFunctionMode):
    """A copy from pageable memory waits for the GPU too. A single number travels with the launch instead."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, leaves = function.__name__, tree_leaves((args, kwargs), lambda each: isinstance(each, list))
        has_list = any(isinstance(each, list) for each in leaves)
        on_host = any(isinstance(each, torch.Tensor) and each.is_cpu and each.ndim for each in tree_leaves(leaves))
        is_upload = on_host or name.endswith("tensor") or (name.endswith("etitem__") and has_list)
        assert not is_upload, f"{name} takes data from the host"
        return function(*args, **kwargs or {})


def test_no_launcher_waits_for_the_gpu(kernproof_op, pytestconfig):
    calls = [MetaCall(recipe) for recipe in swept(kernproof_op, 32, pytestconfig)]
    with NoUploads():
        assert sum(len(call.launches(TARGETS["sm_90"])) for call in calls)


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.max().item(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[0, [0, 1]],
        lambda x: x.new_tensor([1, 2]),
        lambda x: torch.arange(2).to(x.device),
    ],
    ids=["item", "tolist", "nonzero", "mask", "list index", "list", "host tensor"],
)
def test_a_launcher_that_waits_is_noticed(monkeypatch, wait):
    monkeypatch.setitem(launchers(), "quant_int8", lambda x, *others: wait(x))
    call = MetaCall(parse_line("quant_int8:M=2,K=2"))
    with NoUploads(), pytest.raises((RuntimeError, AssertionError), match=r"meta|from the host"):
        call.launches(TARGETS["sm_90"])


@pytest.mark.skipif(has_gpu(), reason="only the interpreter can play another GPU")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "line",
    [
        "scaled_mm_int8:M=130,N=130,K=130,zero_points=each",
        "scaled_mm_fp8:M=130,N=9,K=128,values=codes,format_b=e4m3fnuz",
        "scaled_mm_fp8:M=3,N=9,K=128,values=subnormal,format_a=e5m2",
        "scaled_mm_int8:M=260,N=130,K=144,values=extremes",
        "scaled_mm_fp8:M=130,N=70,K=256,group_size=128,group_rows=64,values=integers,accumulator=fp22",
        "mm_w4a16:M=3,N=33,K=2304,dtype=bf16,values=integers,group_size=32,bias=yes",
        "mm_w4a16:M=33,N=33,K=2304,dtype=bf16,values=integers,zero_points=uint8,bias=yes",
        "quant_fp8:M=3,K=16400,values=near_ties",
        "paged_attention:B=2,L=300,Q=140,H=1,group=3,D=8,size=4,phase=mixed,window=128,values=edges,stale=nan",
        "mm_w4a16:M=130,N=70,K=128,dtype=f16,zero_points=uint8",
        "dequant:M=9,K=70,format=e4m3fn",
        "kv_gather:B=2,L=9,H=2,D=20,size=4,kv_cache_dtype=fp8,values=bits",
        "paged_attention:B=2,L=300,H=1,group=3,D=20,size=4,kv_cache_dtype=fp8_e5m2,values=edges,stale=nan",
        "fused_moe:T=17,H=32,I=32,E=2,K=2,dtype=bf16,experts=fp8",
        "fused_moe:T=3,H=64,I=32,E=2,K=2,dtype=bf16,fp4=nvfp4,input_format=e4m3fn",
        "fused_moe:T=3,H=64,I=32,E=2,K=2,dtype=f16,group_size=32,input_format=int8,group_inputs=yes,x_codes=yes",
    ],
)
def test_each_targets_own_tiles_and_casts_are_right(line, target):
    recipe = parse_line(line)
    spec = spec_of(recipe.op)
    with assuming(TARGETS[target]):
        assert attempt(spec, find_backend("triton").kernel(spec.op), recipe, None) is None
