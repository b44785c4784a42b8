"""The references against transformers, and what our kernels promise beyond the contract."""

import pytest
import torch

from kernproof import ArgumentError
from kernproof._backends.triton import launchers
from kernproof._harness import Draw
from kernproof._harness.contracts import same_bits
from kernproof.conformance.calls import arguments_of
from kernproof.conformance.specs import parse_line, spec_of
from kernproof.conformance.specs.delta_rule_bound import Precision, true_and_error
from kernproof.reference import ops
from kernproof.reference.formulas import find_op

LINES = [
    "causal_conv1d:C=1094,dtype=bf16,bias=yes,activation=silu",
    "gated_delta_rule:H=1,group=2,K=20,V=40,dtype=bf16,normalize=yes",
]


@pytest.fixture(scope="module")
def qwen():
    return pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")


@pytest.mark.parametrize("count", [1, 2, 9])
def test_the_convolution_is_that_of_transformers(qwen, count):
    given = arguments_of(parse_line(f"causal_conv1d:B=3,Q={count},C=10,bias=yes,activation=silu,slots=ordered"))
    states = given["states"].clone()

    expected = qwen.causal_conv1d_update(
        given["x"].view(3, count, 10).mT, states, given["weight"], given["bias"], "silu"
    )

    torch.testing.assert_close(ops.causal_conv1d(**given), expected.mT.flatten(0, 1))
    assert torch.equal(given["states"], states)


@pytest.mark.parametrize("form", ["torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule"])
def test_the_delta_rule_is_that_of_transformers(qwen, form):
    given = arguments_of(parse_line("gated_delta_rule:B=2,Q=70,H=2,group=3,K=8,V=12,normalize=yes,slots=ordered"))
    q, k, *rest = (given[name].unflatten(0, (2, 70)) for name in ("q", "k", "v", "g", "beta"))
    options = {"initial_state": given["states"].clone(), "output_final_state": True, "use_qk_l2norm_in_kernel": True}

    output, states = getattr(qwen, form)(q.repeat_interleave(3, 2), k.repeat_interleave(3, 2), *rest, **options)

    torch.testing.assert_close(ops.gated_delta_rule(**given), output.flatten(0, 1))
    torch.testing.assert_close(given["states"], states)


def test_the_delta_rules_bound_is_far_below_its_results():
    given = arguments_of(parse_line("gated_delta_rule:B=1,Q=300,H=4,K=128,V=16,decay=fast,values=recall"))
    tensors = (given[name].double() for name in ("q", "k", "v", "g", "beta"))

    true, error, *_ = true_and_error(
        *tensors, torch.tensor([0]), torch.tensor([300]), given["states"].double(), Precision(0, 0)
    )

    assert error.median() < 2.0**-9 * true.abs().median()


@pytest.mark.parametrize("line", LINES)
def test_a_prompt_has_the_same_bits_in_any_chunks(own_backend, line):
    recipe = parse_line(f"{line},B=1,Q=37,spare=1")
    op, by_token = own_backend.dispatcher(find_op(recipe.op)), spec_of(recipe.op).by_token

    def in_chunks(*sizes):
        given, outputs = arguments_of(recipe, own_backend.device), []
        for rows in torch.arange(37).split(sizes):
            starts = torch.tensor([0, len(rows)], device=own_backend.device)
            outputs.append(op(**given | {name: given[name][rows] for name in by_token} | {"query_start_loc": starts}))
        return torch.cat(outputs), given["states"]

    whole = in_chunks(37)
    for sizes in ((2, 1, 17, 0, 17), [1] * 37):
        for got, expected in zip(in_chunks(*sizes), whole, strict=True):
            if own_backend.name == "reference":  # which keeps a call's state in float64
                torch.testing.assert_close(got, expected)
            else:
                assert same_bits(got, expected)


@pytest.mark.parametrize("line", LINES)
def test_padding_gives_zeros_and_states_may_be_stored_transposed(own_backend, line):
    recipe = parse_line(f"{line},B=5,Q=3,slots=padded,padding=rows")
    op, plain = own_backend.dispatcher(find_op(recipe.op)), arguments_of(recipe, own_backend.device)
    transposed = plain | {"states": plain["states"].mT.contiguous().mT}

    output = op(**plain)

    assert same_bits(op(**transposed), output)
    assert same_bits(transposed["states"], plain["states"])
    assert output[:3].any()
    assert not output[12:].any()


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slots": [0, 2]}, r"slots\[1\] is 2, but must be from -1 to 1"),
        ({"slots": [1, 1]}, "slots gives 1 to more than one sequence"),
        ({"query_start_loc": [0, 3, 2]}, "query_start_loc must rise"),
        ({"query_start_loc": [0, 2, 5]}, "query_start_loc must rise"),
    ],
)
def test_a_bad_batch_is_refused_before_any_write(own_backend, line, changes, message):
    recipe = parse_line(f"{line},B=2,Q=2")
    given = arguments_of(recipe, own_backend.device)
    before = given["states"].clone()
    given |= {name: torch.tensor(value, device=own_backend.device) for name, value in changes.items()}

    with pytest.raises(ArgumentError, match=message):
        own_backend.dispatcher(find_op(recipe.op))(**given, validate=True)
    assert same_bits(given["states"], before)


@pytest.mark.parametrize("line", LINES)
def test_triton_takes_a_slot_out_of_range_as_padding(line):
    pytest.importorskip("triton")
    recipe, device = parse_line(f"{line},B=3,Q=2"), "cuda" if torch.cuda.is_available() else "cpu"
    op, given = find_op(recipe.op), arguments_of(recipe, device)
    memory = Draw(0).normal((9, *given["states"].shape[1:])).to(given["states"])
    expected_memory = memory.clone()
    expected = op(**given | {"states": expected_memory[3:6], "slots": torch.tensor([-1, 1, -1], device=device)})
    given |= {"states": memory[3:6], "slots": torch.tensor([3, 1, -2], device=device)}
    given["query_start_loc"][-1] = 1000

    launchers()[op.name](*((op.defaults | given)[name] for name in op.arguments), got := torch.ones_like(expected))

    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(memory, expected_memory)
