"""The MoE layers against a token-by-token formula, and against transformers."""

import pytest
import torch
from torch import nn
from torch.nn.functional import silu

from kernproof.conformance.layers.samples import uniform
from kernproof.conformance.ranks import run_on_ranks
from kernproof.reference.layers import FusedMoE, SharedFusedMoE
from kernproof.reference.loaders import AutoWeightsLoader, unloaded_parameters

EXPERTS, HIDDEN, WIDTH = 4, 8, 12
W1, W3, W2 = uniform(EXPERTS, WIDTH, HIDDEN), uniform(EXPERTS, WIDTH, HIDDEN, seed=3), uniform(EXPERTS, HIDDEN, WIDTH)


def checkpoint(names=("w1", "w3", "w2")):
    return [(f"{e}.{name}.weight", w[e]) for name, w in zip(names, (W1, W3, W2), strict=True) for e in range(EXPERTS)]


def token_by_token(x, logits):
    rows = []
    for token, scores in zip(x.double(), logits.double(), strict=True):
        best = scores.topk(2)
        outputs = [W2[e].double() @ (silu(W1[e].double() @ token) * (W3[e].double() @ token)) for e in best.indices]
        rows.append(best.values.softmax(0) @ torch.stack(outputs))
    return torch.stack(rows).float()


def check_moe():
    x, logits = uniform(7, HIDDEN), uniform(7, EXPERTS)
    stacked = [("gate_up_proj", torch.cat([W1, W3], 1)), ("down_proj", W2)]
    for whole_experts in (False, True):
        for weights in (checkpoint(), checkpoint(("gate_proj", "up_proj", "down_proj"))[::-1], stacked):
            layer = SharedFusedMoE(nn.Tanh(), EXPERTS, 2, HIDDEN, WIDTH, enable_expert_parallel=whole_experts)
            assert unloaded_parameters(layer, layer.load_weights(weights)) == []
            for router_logits in (logits, logits[:1].expand(7, -1)):
                shared, routed = layer(x[None], router_logits[None])
                assert torch.equal(shared[0], x.tanh())
                torch.testing.assert_close(routed[0], token_by_token(x, router_logits))
            assert layer(x[:0], logits[:0])[1].shape == (0, HIDDEN)


@pytest.mark.parametrize("tp", [1, 3])
def test_ranks_together_give_the_formula(tp):
    run_on_ranks(check_moe, tp=tp)


def test_grouped_routing_with_a_bias_and_shared_experts_matches_deepseek_v3():
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "n_routed_experts": 16, "num_experts_per_tok": 3}
    theirs = deepseek.DeepseekV3MoE(deepseek.DeepseekV3Config(**sizes, n_group=4, topk_group=2)).requires_grad_(False)
    for name, tensor in theirs.state_dict().items():
        tensor.copy_(
            uniform(*tensor.shape, seed=name).abs() / 4 if "bias" in name else uniform(*tensor.shape, seed=name)
        )
    ours = SharedFusedMoE(
        *(theirs.shared_experts, 16, 3, HIDDEN, WIDTH),
        use_grouped_topk=True,
        num_expert_group=4,
        topk_group=2,
        scoring_func="sigmoid",
        routed_scaling_factor=2.5,
        e_score_correction_bias=theirs.gate.e_score_correction_bias,
    )
    ours.load_weights(theirs.experts.state_dict().items())
    x = uniform(1, 50, HIDDEN)
    torch.testing.assert_close(sum(ours(x, x @ theirs.gate.weight.T)), theirs(x))


def test_an_expert_that_is_missing_or_repeated_is_named():
    model = nn.ModuleDict({"experts": FusedMoE(EXPERTS, 2, HIDDEN, WIDTH), "gate": nn.Linear(1, 1, bias=False)})
    weights = [(f"experts.{name}", tensor) for name, tensor in checkpoint() if name != "2.w3.weight"]
    weights.insert(3, ("gate.weight", torch.ones(1, 1)))
    loaded = AutoWeightsLoader(model).load_weights(weights)
    assert unloaded_parameters(model, loaded) == ["experts.w13_weight[(2, 'w3')]"]
    with pytest.raises(ValueError, match="w13_weight is given twice"):
        AutoWeightsLoader(model).load_weights([*weights, ("experts.0.gate_proj.weight", W1[0])])
    with pytest.raises(ValueError, match="no 'w1' of expert 4 among 4"):
        AutoWeightsLoader(model).load_weights([("experts.4.w1.weight", W1[0])])
    with pytest.raises(ValueError, match=r"no weight named '0\.w1\.scale'"):
        AutoWeightsLoader(model).load_weights([("experts.0.w1.scale", W1[0])])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5}, "top_k is 5, but 4 experts compete"),
        ({"activation": "swish"}, "activation must be one of silu"),
        ({"use_grouped_topk": True}, "cannot keep 0 of 0"),
        ({"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 1}, "but 1 experts compete"),
    ],
)
def test_impossible_routing_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        FusedMoE(**{"num_experts": 4, "top_k": 2, "hidden_size": 8, "intermediate_size": 8} | options)
