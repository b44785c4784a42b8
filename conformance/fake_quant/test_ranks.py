"""Calibration on real torch.distributed ranks."""

import math
import warnings

import pytest
import torch

from kernproof.conformance.fake_quant.models import EXPERTS, Block, quantizers, tokens
from kernproof.conformance.layers.samples import uniform
from kernproof.conformance.ranks import run_on_ranks
from kernproof.reference.fake_quant import QuantizerError, calibrate, create_parallel_state, quantize
from kernproof.reference.layers import as_rank, get_dp_group, get_tp_group

# A row-parallel output is one rank's partial sum, which has no counterpart on one rank.
PARTIAL_SUMS = {"o_proj.output_quantizer": False, "*w2_output_quantizer": False}


def batch(index):
    """Expert 3 sees no token, and expert 2 only those of the last batch."""
    logits = uniform(24, EXPERTS, seed=index) - 9 * (torch.arange(EXPERTS) >= 2 + index)
    return tokens(index) * (1 + index), logits


def twins(config, whole_experts):
    data = get_dp_group()
    with warnings.catch_warnings(action="ignore"):
        model = quantize(Block(whole_experts=whole_experts), config)
        idle = calibrate(
            model, lambda model: [model(*batch(each)) for each in range(data.rank_in_group, 2, data.world_size)]
        )
        with as_rank():
            alone = quantize(Block(), config, lambda model: [model(*batch(each)) for each in range(2)])
    return model, alone, idle


def check_amax_of_one_rank():
    for settings in ({}, {"asymmetric": True}, {"percentile": 90}):
        for whole_experts in (False, True):
            model, alone, idle = twins({"*": settings or "int8"} | PARTIAL_SUMS, whole_experts)
            held = model.experts.expert_span
            assert idle.get("experts.w2_input_quantizer") == ([3] if held.start + held.length == EXPERTS else None)
            for name, ours in quantizers(model).items():
                theirs = quantizers(alone)[name]
                for got, expected in ((ours.amax, theirs.amax), (ours.amin, theirs.amin)):
                    if expected is not None and ours.num_experts:
                        expected = expected.narrow(0, held.start, held.length)
                    # Past the first sum over ranks, activations differ in their last bits, and may change bins.
                    is_exact = "weight" in name or name == "qkv_proj.input_quantizer" or get_tp_group().world_size == 1
                    tolerance = 0 if is_exact else 2.0**-10 if "percentile" in settings else 2.0**-18
                    torch.testing.assert_close(got, expected, rtol=tolerance, atol=0, msg=name)


def check_weights_by_channel_and_group():
    for granularity in ("channel", "column", 16, (16, 32)):
        model, alone, _ = twins({"*weight_quantizer": {"format": "int4", "granularity": granularity}}, False)
        torch.testing.assert_close(model(*batch(1)), alone(*batch(1)), rtol=1e-4, atol=1e-4)


def check_errors_reach_every_rank():
    state = create_parallel_state()
    assert (state.data_parallel_group, state.tensor_parallel_group) == (get_dp_group(), get_tp_group())
    model, x = quantize(Block(), "fp8"), tokens()
    with pytest.raises(QuantizerError, match=r"qkv_proj\.input_quantizer saw NaN"):
        calibrate(model, lambda model: model(x * (math.nan if torch.distributed.get_rank() == 1 else 1)))
    calibrate(model, lambda model: model(x))
    assert model(x).isfinite().all()
    if get_tp_group().world_size > 1:
        with pytest.raises(QuantizerError, match=r"o_proj\.weight_quantizer: this rank's \[32\] are no whole groups"):
            quantize(model, "w4a16")


@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize(
    "check", [check_amax_of_one_rank, check_weights_by_channel_and_group, check_errors_reach_every_rank]
)
def test_ranks_calibrate_as_one(check, tp, dp):
    run_on_ranks(check, tp=tp, dp=dp)
