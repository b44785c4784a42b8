"""The derived bound holds what torch computes, in any dtype, and is about as tight as those that people derived."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from kernproof._bound import Carry, NoRule, Undecided, are_right_choices
from kernproof._harness import Draw, Violation, bounded
from kernproof.conformance.specs import attention_bound, logits_softmax, lora_contract, moe_bound, parse_line, spec_of
from kernproof.conformance.specs.product_contract import float_product
from kernproof.conformance.specs.roundings import F32

ROWS = torch.arange(8)


def in_place(x, w):
    y = x.clone()
    y[:, :4].mul_(2).add_(w[:4])
    y[1] = y[0].exp()
    z = torch.zeros_like(y)
    z[:, 1:] += y[:, :-1]
    return torch.add(z, y, out=y).relu_()


def rotary(x, w):
    angles = ROWS[:, None] * 10000 ** (-torch.arange(64) / 64)
    return x * angles.cos().to(x.dtype) + torch.cat([-x[:, 32:], x[:, :32]], 1) * angles.sin().to(x.dtype)


FUNCTIONS = {
    "norms": lambda x, w: F.rms_norm(x, (64,), w) + F.layer_norm(x, (64,), w, w) + F.normalize(x) + x.std(1)[:, None],
    "group_norm": lambda x, w: F.group_norm(x.view(2, 4, 64).float(), 2),
    "activations": lambda x, w: torch.stack(
        [f(x * w) for f in (F.gelu, F.silu, F.mish, F.elu, F.softplus, F.hardswish)]
    ),
    "losses": lambda x, w: torch.stack([F.cross_entropy(x.float(), ROWS), F.mse_loss(x.float(), (x * w).float())]),
    "softmax": lambda x, w: (x @ x.T / 8).masked_fill(ROWS[:, None] < ROWS, -math.inf).softmax(1),
    "products": lambda x, w: F.linear(x, x, w[:8]) + torch.einsum("ik,jk->ij", x, x * w),
    "convolution": lambda x, w: F.conv1d(x[None], x.view(8, 8, 8), w[:8], padding=2),
    "pooling": lambda x, w: F.avg_pool2d(F.max_pool2d((x * w)[None], 2), 2),
    "scans": lambda x, w: x.cumsum(1) + x.float().cumprod(0),
    "indexing": lambda x, w: F.pad(F.embedding(ROWS.flip(0), x * w), (1, 2), value=0.1).roll(3, 1).tril(),
    "accumulating": lambda x, w: torch.zeros_like(x).index_add_(0, ROWS // 2, x * w),
    "in_place": in_place,
    "rotary": rotary,
    "comparing": lambda x, w: torch.where(x * w > 0.1, x, w.abs().sqrt()).clamp(max=1.5),
    "quantizing": lambda x, w: (x.float() * w * 20).round().clamp(-128, 127).to(torch.int8),
    "sorting": lambda x, w: (x * w).sort(1).values,
}


def inputs(dtype, seed=0):
    draw = Draw(seed)
    return draw.floats((8, 64), dtype), draw.floats((64,), dtype)


def near_of(function, *arguments):
    with Carry() as carry:
        result = function(*arguments)
    return carry.near(result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_holds_torchs_result_and_the_true_one_and_little_else(name, dtype):
    for seed in range(3):
        x, w = inputs(dtype, seed)
        near = near_of(FUNCTIONS[name], x, w)

        for result in (FUNCTIONS[name](x, w), FUNCTIONS[name](x.double(), w.double())):
            assert ((result.double() - near.value).abs() <= near.error).all()
        typical = near.value.abs().mean()
        assert near.error.median() < typical * max(2**-13, 16 * torch.finfo(dtype).eps)


def test_moving_is_exact():
    assert not near_of(lambda x, w: torch.cat([x, w[None]]).T.float().relu()[ROWS], *inputs(torch.float16)).error.any()


def test_an_overflow_in_the_reference_frees_only_what_it_reaches():
    x = torch.tensor([[300.0, 1.0], [2.0, 1.0]], dtype=torch.float16)
    assert near_of(lambda x: x * x.square().sum(1, keepdim=True).rsqrt(), x).error.isinf().tolist() == [[1, 1], [0, 0]]


def test_any_of_several_near_ties_may_be_chosen_once():
    near = near_of(lambda x: (x * 3).topk(2).indices, torch.tensor([5.0, 1.0, 5.0 + 2**-21, 9.0]))
    answers = torch.tensor([[3, 2], [3, 0], [3, 1], [0, 3], [3, 3], [3, 4]])
    assert [bool(are_right_choices(each, near.choices).all()) for each in answers] == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: torch.linalg.svdvals(x), NoRule),
        (lambda x: (x * 3).view(torch.int32) + 1, NoRule),
        (lambda x: x / x.sum().item(), NoRule),
        (lambda x: x.scatter(1, (x * 0.1).argmax(1, keepdim=True), 0.0), Undecided),
        (lambda x: x if (x * 0.1).sum() > x.sum() * 0.1 else -x, Undecided),
    ],
)
def test_nothing_is_guessed(function, error):
    with pytest.raises(error):
        near_of(function, torch.ones(3, 3))


def _floats(seed, shape, values="normal", dtype=torch.float32):
    return Draw(seed).integers(-4, 4, shape).to(dtype) if values == "integers" else Draw(seed).floats(shape, dtype)


def _product(depth, values="normal"):
    x, weight = (_floats(seed, (8, depth), values) for seed in (0, 1))
    case = SimpleNamespace(given=SimpleNamespace(bias=None), recipe={"values": values})
    return near_of(F.linear, x, weight), float_product(case, x.double(), weight.double(), roundings=3 * F32).error


def _lora(values="normal"):
    x, a = _floats(0, (8, 4096), values), _floats(1, (1, 16, 4096), values)
    by_hand = lora_contract.sums_of(x, a, ROWS * 0, {}).scaled(0.25).error(values == "integers")
    return near_of(lambda: x @ a[0].T * 0.25), by_hand


def _softmax(depth="any"):
    x = 3 * Draw(0).floats((8, 128256), torch.float32)
    true = logits_softmax.softmax(x.double(), depth)
    return near_of(lambda: x.log_softmax(1)), true.error + logits_softmax.LOG_ERROR * (1 + true.log_sum)


def _attention(dtype, values="normal"):
    q, k, v = (_floats(seed, (count, 2, 128), values, dtype) for seed, count in enumerate((8, 2048, 2048)))
    q *= values == "normal"  # or all scores are equal
    conventions = {name: each.settings[0] for name, each in spec_of("paged_attention").op.conventions.items()}
    _, error, *_ = attention_bound.true_and_error(
        q, k, v, 128**-0.5, torch.zeros(8, 2048, dtype=torch.bool), conventions
    )
    heads_first = [each.transpose(0, 1)[None] for each in (q, k, v)]
    return near_of(lambda: F.scaled_dot_product_attention(*heads_first)[0].transpose(0, 1)), error


def _experts(dtype, values="normal"):
    spec, recipe = spec_of("fused_moe"), parse_line(f"fused_moe:T=8,H=512,I=256,E=1,K=1,dtype={dtype},values={values}")
    given = SimpleNamespace(**spec.op.defaults | spec.build(recipe, Draw(0)))
    conventions = {name: each.settings[0] for name, each in spec.op.conventions.items()}

    def expert():
        gate, up = F.linear(given.x, given.w13[0]).chunk(2, 1)
        return F.linear(F.silu(gate) * up, given.w2[0]) * given.topk_weights

    return near_of(expert), moe_bound.true_and_error(
        SimpleNamespace(given=given, conventions=conventions, recipe=recipe)
    )[1]


@pytest.mark.parametrize(
    ("both", "ratio"),
    [
        (lambda: _product(64), 1.8),
        (lambda: _product(4096), 1),
        (_lora, 1),
        (_softmax, 1),
        (lambda: _attention(torch.float32), 0.3),
        (lambda: _attention(torch.bfloat16), 0.5),
        (lambda: _experts("f32"), 1.3),
        (lambda: _experts("bf16"), 0.7),
    ],
    ids=["product-64", "product-4096", "lora", "softmax", "attention-f32", "attention-bf16", "moe-f32", "moe-bf16"],
)
def test_the_manual_says_how_it_compares_with_a_bound_by_hand(both, ratio):
    near, by_hand = both()
    assert float((near.error / by_hand).median()) == pytest.approx(ratio, abs=0.051)


@pytest.mark.parametrize(
    ("both", "ratio"),
    [
        (lambda: _product(4096, "integers"), math.inf),
        (lambda: _lora("integers"), math.inf),
        (lambda: _softmax(64.0), 375),
        (lambda: _attention(torch.float32, "integers"), 2.5),
        (lambda: _experts("f32", "cancelling"), 500),
    ],
    ids=["product", "lora", "softmax", "attention", "moe"],
)
def test_each_bound_by_hand_is_kept_for_cases_on_which_it_is_tighter(both, ratio):
    near, by_hand = both()
    assert float((near.error / by_hand).median()) == pytest.approx(ratio, rel=0.1)


def test_the_end_of_a_bound_that_lies_just_past_a_tie_rounds_away_from_it():
    tie, above = torch.tensor([2.4140625], dtype=torch.float64), torch.tensor([2.421875], dtype=torch.bfloat16)

    bounded("y", above, tie - 1e-9, 2e-9)
    with pytest.raises(Violation):
        bounded("y", above, tie - 3e-9, 2e-9)
