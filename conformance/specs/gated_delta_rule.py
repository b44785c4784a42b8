"""gated_delta_rule."""

from collections.abc import Mapping
from typing import Any

import torch

from kernproof._harness import Case, Choice, Draw, FloatType, Model, Recipe, Size, Traffic, Workload, bounded
from kernproof.conformance.specs.delta_rule_bound import Precision, true_and_error
from kernproof.conformance.specs.recurrent_batches import BATCH_FIELDS, RecurrentSpec, batches_at_scale, served_batch
from kernproof.conformance.specs.roundings import F32, TF32
from kernproof.reference.formulas.recurrent import as_heads, gated_delta_rule

_HEADS = "group=2,K=128,V=128,dtype=bf16"
_SCALES = {"default": None, "one": 1.0, "small": 0.03, "zero": 0.0}
_RATES = {"mixed": [0.02, 0.1, 0.3, 0.3, 1.0], "fast": [0.5, 2.0], "slow": [2e-4, 1e-3], "none": [0.0], "spikes": [0.1]}
_ROUNDED_FACTORS = 8
"""On the way to an update: k twice, beta * k or v, the inverse, their product, the state, and the update twice."""
_LARGEST_WHOLE = 4


class GatedDeltaRule(RecurrentSpec):
    """Bounded. The bound follows the length of each column of the state. It allows float32 sums in any order, token by
    token or in chunks of 64 with a triangular solve, and an `exp` within 4 ulp of a cumulative sum of `g`. It grows
    with the number of tokens that a head remembers, so cases give their heads different decays, and aim queries at
    earlier keys. Others have one-hot keys, whole values and no decay. Those are exact in any form and any dtype, so one
    lost update fails at any length.

    Cases keep `g` at most 0 and beta * |k|^2 from 0 to 2, where the rule is stable.
    """

    op = gated_delta_rule
    fields = {
        "B": Size(1025, usual=4, interpreted=9),
        "Q": Size(16385, least=1, usual=80, interpreted=257),
        "H": Size(32, least=1, usual=3, interpreted=9),
        "group": Size(8, least=1, usual=3),
        "K": Size(256, least=1, usual=40),
        "V": Size(512, least=1, usual=40),
        "dtype": FloatType(),
        "beta_dtype": Choice("input", "f32"),
        "state_dtype": Choice("f32", "input", rare=True),
        "scale": Choice(*_SCALES, option="scale", telling=("default", "default", "one")),
        "normalize": Choice("no", "yes", option="normalize"),
        "values": Choice(
            "normal", "recall", "exact", "parallel", "short", telling=("recall", "exact", "normal", "recall")
        ),
        "decay": Choice(*_RATES, telling=("mixed", "mixed", "mixed", "fast", "spikes", "slow")),
        "beta": Choice("usual", "rare", "one", "wide", telling=("usual", "usual", "usual", "rare", "wide")),
        **BATCH_FIELDS,
    }
    fixed = (
        *(f"B=3,Q={count},H=1,group=2,K=16,V=16,dtype=bf16,pool=huge" for count in (1, 20)),
        f"B=4,Q=70,H=1,{_HEADS},counts=mixed,values=recall,initial=some,stale=nan,normalize=yes,then=threads",
    )
    large = (
        *(f"B=1,Q={count},K=16,V=16,dtype=bf16,values=exact" for count in (300, 1100, 4200, 16385)),
        *batches_at_scale(
            *(
                f"{shape},{_HEADS},normalize=yes,values=recall"
                for shape in ("B=3,Q=1,H=16", "B=70,Q=1,H=1", "B=9,Q=4,H=4")
            ),
            *(
                f"{shape},{_HEADS},counts=mixed,normalize=yes,values=recall"
                for shape in ("B=5,Q=330,H=2", "B=2,Q=70,H=16")
            ),
            *(
                f"{shape},H=2,group=2,K=16,V=24,dtype=f16,counts=mixed"
                for shape in ("B=520,Q=1", "B=270,Q=20", "B=3,Q=2200")
            ),
        ),
        *(
            f"{shape},{kind}"
            for shape in (f"B=2,Q=1100,H=1,{_HEADS},counts=ragged", "B=1,Q=9000,H=1,group=2,K=32,V=16,dtype=f32")
            for kind in (
                "values=exact",
                "values=recall,decay=slow,beta=rare,normalize=yes",
                "values=recall,decay=spikes",
            )
        ),
        *(
            f"B=3,Q={count},H=2,K={keys},V={values},values=recall,dtype=f32,then=refill"
            for count in (1, 130)
            for keys, values in ((96, 192), (256, 128))
        ),
    )
    typical = tuple(f"B=2,Q=70,H=2,K=32,V=32,dtype={dtype}" for dtype in ("f32", "f16", "bf16"))
    benchmarks = {
        "decode-32x32x128x128": f"B=32,Q=1,H=16,{_HEADS},normalize=yes,index=int32",
        "prefill-512x32x128x128": f"B=1,Q=512,H=16,{_HEADS},normalize=yes,index=int32",
    }
    by_token = ("q", "k", "v", "g", "beta")

    def state_shape(self, recipe: Recipe) -> tuple[int, ...]:
        return recipe.H * recipe.group, recipe.K, recipe.V

    def settle(self, recipe: Recipe) -> Recipe:
        if recipe.values == "exact":
            recipe = recipe.but(normalize="no", decay="none", beta="rare" if recipe.beta == "rare" else "one")
        return super().settle(recipe)

    def served(self, model: Model, workload: Workload) -> list[dict[str, Any]]:
        """Qwen3-Next, and heads in other ratios, on as many ranks as that model."""
        heads = {"H": 16 // model.ranks, "K": 128, "V": 128}
        return [served_batch(workload) | heads | {"group": group} for group in (2, 1, 3, 4)]

    def other_options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"scale": arguments["scale"] / 2} if arguments.get("scale") else {}

    def loops(self, recipe: Recipe) -> int:
        return recipe.B * (1 + recipe.Q // 16)

    def work(self, recipe: Recipe) -> int:
        each_token = (recipe.K + recipe.V + min(recipe.Q, 64)) // 2 + recipe.K * recipe.V // 64 + 1
        each_head = recipe.B * recipe.Q * each_token + (recipe.B + recipe.spare) * recipe.K * recipe.V * 2 // 3
        return recipe.H * recipe.group * each_head + 300 * recipe.B

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        dtype, tokens, heads = recipe.torch_dtype(), self.tokens(recipe), recipe.H * recipe.group
        q, k = _queries_and_keys(recipe, draw, tokens)
        shapes = (tokens, heads, recipe.V), (recipe.B + recipe.spare, *self.state_shape(recipe))
        if recipe.values == "exact":
            v, states = (draw.integers(-_LARGEST_WHOLE, _LARGEST_WHOLE, shape) for shape in shapes)
        else:
            v, states = draw.normal(shapes[0]), draw.normal(shapes[1]).mul_(recipe.K**-0.5)
        each = (tokens, heads)
        g = -2 * draw.uniform(each) * draw.among(_RATES[recipe.decay], (heads,))
        if recipe.decay == "spikes":  # a chunk's sum is beyond the range of exp
            g = g.where(draw.chance(0.9, each), draw.among([-12.0, -30.0, -100.0], each))
        beta = {"usual": draw.uniform(each), "one": torch.ones(each), "wide": 1.9 * draw.uniform(each)}.get(recipe.beta)
        beta = draw.chance(min(8 / recipe.Q, 0.5), each) if beta is None else beta
        by_token = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), "g": g.float()}
        by_token["beta"] = beta.to(dtype if recipe.beta_dtype == "input" else torch.float32)
        options = {"scale": _SCALES[recipe.scale], "normalize": recipe.normalize == "yes" or None}
        states = states.to(dtype if recipe.state_dtype == "input" else torch.float32)
        return self.batch(recipe, draw, states, **by_token) | {
            name: of for name, of in options.items() if of is not None
        }

    def judge(self, case: Case) -> None:
        given, (firsts, counts, slots, initial) = case.given, self.live(case)
        heads, width, limits = given.v.shape[1], given.q.shape[2], torch.finfo(given.q.dtype)
        scale = width**-0.5 if given.scale is None else given.scale
        is_narrow = case.conventions["intermediates"] == "input"
        rounding = is_narrow * (TF32 if given.q.dtype == torch.float32 else limits.eps / 2)
        precision = Precision(
            _ROUNDED_FACTORS * rounding + given.normalize * (width + 16) * F32,
            (width + 128) * max(is_narrow * limits.tiny * limits.eps, 2.0**-126),
        )
        q, k = (as_heads(each, heads, given.normalize) for each in (given.q, given.k))
        rest = (each.double() for each in (given.v, given.g, given.beta))
        true, error, states, states_error = true_and_error(q * scale, k, *rest, firsts, counts, initial, precision)  # type: ignore[call-arg]
        if case.recipe.values == "exact":  # only the scale rounds, and exp(0) may be off by its 4 ulp for each token
            drift = 8 * F32 * case.recipe.Q * _LARGEST_WHOLE
            error = error.clamp(max=abs(scale) * (drift + 2 * _LARGEST_WHOLE * (4 * rounding + 512 * F32)))
            states_error = states_error.clamp(max=drift)
        bounded("output", case.got.output, true, error)
        if not (states - case.got.states[slots]).abs_().le(states_error).all():  # which is quicker, for a large state
            true = case.got.states.double()  # whose other slots were found unchanged
            error = states_error.new_zeros(len(true), *states_error.shape[1:])
            true[slots], error[slots] = states, states_error
            bounded("states", case.got.states, true, error)

    def traffic(self, recipe: Recipe) -> Traffic:
        itemsize, tokens, state = recipe.torch_dtype().itemsize, self.tokens(recipe), recipe.group * recipe.K * recipe.V
        moved = 2 * tokens * (recipe.K + recipe.group * recipe.V) * itemsize
        moved += 2 * recipe.B * state * (4 if recipe.state_dtype == "f32" else itemsize)
        return Traffic(recipe.H * moved, 6 * tokens * recipe.H * state)


def _queries_and_keys(recipe: Recipe, draw: Draw, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Keys are at most 1 long, unless the kernel is to normalize them."""
    shape, token = (tokens, recipe.H, recipe.K), torch.arange(tokens)[:, None]
    if recipe.values == "exact":  # the last places are seldom written, so they hold what was written long before
        places = draw.integers(0, recipe.K - 1, (2, *shape[:2]))
        places[1] = places[1].where(draw.chance(min(recipe.K / recipe.Q, 1.0), shape[:2]), places[1] // 2)
        q, k = (places[..., None] == torch.arange(recipe.K)).double()
        return q, k
    both = draw.normal((2, *shape)).double()
    if recipe.values == "parallel":
        both = both / 8 + draw.normal(shape[1:])
    both = (both * 1024).round()  # whose squares sum exactly, on any processor
    q, k = both / both.square().sum(3, keepdim=True).sqrt().clamp(min=1)
    if recipe.values == "recall":  # some keys return, and a query asks for a recent one
        head = torch.arange(recipe.H)
        k = k[(token - draw.among(torch.tensor([0, 0, 0, 1, 3, 17, 70]), shape[:2])).clamp(min=0), head]
        q = k[(token - draw.among(torch.tensor([0, 1, 1, 2, 5, 20, 65]), shape[:2])).clamp(min=0), head] + q / 4
    each = (*shape[:2], 1)
    if recipe.values == "short":  # where the epsilon counts
        return q * draw.among([0.0, 1e-3, 3e-3, 1.0], each), k * draw.among([0.0, 1e-3, 3e-3, 0.5], each)
    if recipe.normalize == "yes":  # the squares of the longest overflow float16
        return q * draw.among([0.3, 3.0, 11.0, 400.0], each), k * draw.among([0.3, 3.0, 11.0, 400.0], each)
    return q, k * draw.among([1.0, 1.0, 0.7], each)
