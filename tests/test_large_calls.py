"""In large calls the C++ kernels use non-temporal stores. The conformance cases stay below that size, to be quick."""

import copy

import pytest
import torch

from kernproof._backends import find_backend
from kernproof._backends.cpu import runnable_sets
from kernproof._harness.contracts import same_bits
from kernproof._schema.op import as_tuple
from kernproof.conformance.calls import arguments_of
from kernproof.conformance.specs import spec_of

REPEATS = 88
# Rows of this width start on a cache line only now and then, and the others must be written in the plain way.
ROWS = "M=48,K=4128"
HEADS = "T=80,H=8,D=144,size=16,slots=ordered"
PAGES = "B=2,L=48,H=8,D=144,size=16"

ROW_CASES = [
    f"quant_int8:{ROWS},dtype=bf16",
    f"quant_int8:{ROWS},dtype=f32,group_size=128",
    f"quant_int8:{ROWS},dtype=bf16,scale=row",
    f"quant_int8_asymmetric:{ROWS},dtype=bf16",
    f"quant_int8_asymmetric:{ROWS},dtype=f16,values=nonfinite",
    f"quant_fp8:{ROWS},dtype=bf16,values=nonfinite",
    f"quant_nvfp4:{ROWS},dtype=bf16",
    f"quant_mx:{ROWS},dtype=f16,format=mxfp8",
    *(f"dequant:{ROWS},dtype={dtype}" for dtype in ("f32", "f16", "bf16")),
    *(f"dequant:{ROWS},dtype=bf16,format={format}" for format in ("e4m3fn", "int4", "nvfp4", "mxfp4")),
    *(f"fake_quant:{ROWS},dtype={dtype}" for dtype in ("f32", "f16", "bf16")),
    *(f"fake_quant:{ROWS},dtype=bf16,format={format}" for format in ("e4m3fn", "nvfp4", "mxfp4")),
    *(f"rms_norm:{ROWS},dtype={dtype}" for dtype in ("f16", "bf16")),
    "rms_norm_quant:M=64,K=4128,dtype=bf16,group_size=32",
    "act_and_mul:M=48,N=2064,dtype=bf16",
    "act_and_mul_quant:M=48,N=2064,dtype=bf16,format=int8",
    f"kv_gather:{PAGES},dtype=bf16",
    f"kv_gather:{PAGES},dtype=bf16,to=f32",
    f"kv_gather:{PAGES},kv_cache_dtype=fp8,scales=scalar,to=bf16",
    f"kv_gather:{PAGES},kv_cache_dtype=int8_per_token_head,to=f16",
]


def case(line):
    op, _, fields = line.partition(":")
    spec = spec_of(op)
    return spec, arguments_of(spec.parse(fields))


def on_each_backend(op):
    return [find_backend(f"cpu-{isa}").dispatcher(op) for isa in runnable_sets()]


def repeated(tensor):
    return torch.cat([tensor] * REPEATS)


def size(*values):
    return sum(each.nbytes for each in values if torch.is_tensor(each))


@pytest.mark.parametrize("line", ROW_CASES)
def test_many_rows_get_the_bits_of_a_few(line):
    spec, few = case(line)
    rows = len(few[spec.batched[0]])
    many = few | {name: repeated(few[name]) for name in spec.batched if name in few and few[name].shape[:1] == (rows,)}

    for run in on_each_backend(spec.op):
        expected, got = as_tuple(run(**few)), as_tuple(run(**many))

        assert size(*many.values(), *got) >= 32 << 20
        for small, large in zip(expected, got, strict=True):
            assert same_bits(large, repeated(small) if len(large) > len(small) else small)


@pytest.mark.parametrize("cache", ["auto", "fp8", "int8_per_token_head", "nvfp4"])
def test_a_long_write_fills_the_cache_as_short_ones_do(cache):
    spec, few = case(f"kv_write:{HEADS},dtype=bf16,kv_cache_dtype={cache}")
    tokens = len(few["slots"])
    paged = [name for name in few if name.endswith("_cache")]
    many = few | {name: repeated(few[name]) for name in ("key", "value", *paged)}
    many["slots"] = torch.arange(REPEATS * tokens)
    assert size(*many.values()) >= 32 << 20

    for run in on_each_backend(spec.op):
        short, long = copy.deepcopy(few), copy.deepcopy(many)
        run(**short), run(**long)

        assert all(same_bits(long[name], repeated(short[name])) for name in paged)


def test_merging_many_tokens_gives_the_bits_of_a_few():
    spec, few = case("merge_attention:S=2,T=48,H=12,D=136,dtype=bf16,empty=some")
    many = {name: torch.cat([each] * REPEATS, 1) for name, each in few.items()}

    for run in on_each_backend(spec.op):
        got = run(**many)

        assert size(*many.values(), *got) >= 32 << 20
        assert all(same_bits(large, repeated(small)) for small, large in zip(run(**few), got, strict=True))


def test_convolving_many_sequences_gives_the_bits_of_a_few():
    spec, few = case("causal_conv1d:B=1,Q=48,C=2080,dtype=bf16,activation=silu")
    many = few | {name: repeated(few[name]) for name in ("x", "states")}
    many |= {"slots": torch.arange(REPEATS), "query_start_loc": torch.arange(REPEATS + 1) * 48}
    assert 2 * many["x"].nbytes >= 32 << 20

    for run in on_each_backend(spec.op):
        assert same_bits(run(**copy.deepcopy(many)), repeated(run(**copy.deepcopy(few))))
