"""causal_conv1d."""

from typing import Any

import torch
from torch.nn.functional import silu

from kernproof._harness import Case, Choice, Draw, FloatType, Model, Recipe, Size, Traffic, Workload, bounded, require
from kernproof.conformance.specs.recurrent_batches import BATCH_FIELDS, RecurrentSpec, batches_at_scale, served_batch
from kernproof.conformance.specs.roundings import F32
from kernproof.reference.formulas.recurrent import causal_conv1d

_LAYER = "W=4,dtype=bf16,activation=silu"


class CausalConv1d(RecurrentSpec):
    """Bounded: a float32 sum of the W products and the bias in any order, and a SiLU whose `exp` and division are
    within 4 ulp. The new state is exact, but for the sign of a zero.
    """

    op = causal_conv1d
    fields = {
        "B": Size(1025, usual=5, interpreted=17),
        "Q": Size(16385, least=1, usual=12, interpreted=257),
        "C": Size(16384, least=1, usual=70),
        "W": Choice(4, 2, 3, 5, 8, 1, telling=(4, 4, 4, 3, 2)),
        "dtype": FloatType(),
        "weight_dtype": Choice("input", "f32", rare=True),
        "state_dtype": Choice("input", "f32", rare=True),
        "bias": Choice("no", "yes", option="bias"),
        "activation": Choice("none", "silu", option="activation", telling=("silu", "silu", "none")),
        "values": Choice(
            "normal", "integers", "outliers", "zeros", "tiny", "large", telling=("normal", "normal", "outliers")
        ),
        **BATCH_FIELDS,
    }
    fixed = (
        *(f"B=3,Q={count},C=64,{_LAYER},pool=huge" for count in (1, 6)),
        f"B=9,Q=70,C=1100,{_LAYER},counts=mixed,initial=some,stale=nan,then=threads,x.layout=spaced",
    )
    large = (
        *batches_at_scale(
            *(f"{shape},{_LAYER},bias=yes" for shape in ("B=48,Q=1,C=8192", "B=520,Q=1,C=1280", "B=33,Q=4,C=4352")),
            *(
                f"{shape},{_LAYER},counts=mixed"
                for shape in ("B=6,Q=600,C=2100", "B=300,Q=40,C=260", "B=3,Q=9000,C=72")
            ),
            *(f"B=5,Q=300,C=1030,W={width},dtype=f16,counts=edges,bias=yes" for width in (2, 3)),
        ),
        *(f"B=5,Q={count},C=2100,{_LAYER},bias=yes,then=weights" for count in (1, 70)),
        *(f"B=9,Q={count},C=4100,{_LAYER},{name}.layout=permuted" for count in (1, 70) for name in ("x", "states")),
    )
    typical = tuple(f"B=3,Q=16,C=64,dtype={dtype},activation=silu" for dtype in ("f32", "f16", "bf16"))
    benchmarks = {
        "decode-32x8192": f"B=32,Q=1,C=8192,{_LAYER},bias=yes,index=int32",
        "decode-512x8192": f"B=512,Q=1,C=8192,{_LAYER},bias=yes,index=int32",
        "prefill-2x1024x8192": f"B=2,Q=1024,C=8192,{_LAYER},bias=yes,index=int32",
    }
    by_token = ("x",)

    def state_shape(self, recipe: Recipe) -> tuple[int, ...]:
        return recipe.C, recipe.W - 1

    def served(self, model: Model, workload: Workload) -> list[dict[str, Any]]:
        """Qwen3-Next, Nemotron-H 8B, Mamba-2 2.7B and LFM2 1.2B, on as many ranks as that model."""
        layers = ((8192, 4), (10240, 4), (5376, 4), (2048, 3))
        return [served_batch(workload) | {"C": channels // model.ranks, "W": width} for channels, width in layers]

    def loops(self, recipe: Recipe) -> int:
        return recipe.B

    def work(self, recipe: Recipe) -> int:
        return (recipe.B * recipe.Q + (recipe.B + recipe.spare) * recipe.W // 2 + recipe.W) * recipe.C + 100 * recipe.B

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        dtype = recipe.torch_dtype()
        of_weights, of_states = (
            dtype if recipe[f"{name}_dtype"] == "input" else torch.float32 for name in ("weight", "state")
        )
        pattern, spread = ("normal", 60) if recipe.values == "large" else (recipe.values, 1)  # beyond the range of exp
        x = draw.floats((self.tokens(recipe), recipe.C), dtype, pattern) * spread
        states = draw.floats((recipe.B + recipe.spare, *self.state_shape(recipe)), of_states) * spread
        weights = {
            "weight": draw.floats((recipe.C, recipe.W), of_weights, "integers" if pattern == "integers" else "normal")
            / 2
        }
        weights |= {"bias": draw.floats((recipe.C,), of_weights)} if recipe.bias == "yes" else {}
        return self.batch(recipe, draw, states, x=x) | weights | self.options(recipe, "activation")

    def judge(self, case: Case) -> None:
        given, (firsts, counts, slots, initial) = case.given, self.live(case)
        width, limits = given.weight.shape[1], torch.finfo(given.x.dtype)
        # All inputs in one column, where each sequence's rows follow its state.
        sequence = torch.repeat_interleave(counts)
        places, ends = torch.arange(len(sequence)) + sequence * (width - 1), (counts + width - 1).cumsum(0)
        rows = torch.arange(len(sequence)) + (firsts - counts.cumsum(0) + counts)[sequence]
        kept = ends[:, None] - torch.arange(width - 1, 0, -1)
        inputs = torch.empty(len(sequence) + len(counts) * (width - 1), given.x.shape[1], dtype=torch.float64)
        inputs[kept - counts[:, None]], inputs[places + width - 1] = initial.mT, given.x[rows].double()

        states = given.states.clone()
        states[slots] = inputs[kept].mT.to(states.dtype)
        is_kept = (case.got.states == states) | (case.got.states.isnan() & states.isnan())
        require("states", "must hold each sequence's last inputs", is_kept, case.got.states, states)

        sums = torch.zeros(len(rows), inputs.shape[1], dtype=torch.float64) + (0 if given.bias is None else given.bias)
        sizes = sums.abs()
        for tap, weight in enumerate(given.weight.double().T.contiguous()):
            term = inputs[places + tap].mul_(weight)
            sums += term
            sizes += term.abs_()
        error = sizes * ((width + 2) * F32) + width * 2.0**-126
        if case.conventions["products"] == "input":
            error += limits.eps / 2 * (sizes + width * limits.tiny)
        if given.activation == "silu":
            if case.conventions["preactivation"] == "input":
                error += limits.eps / 2 * (sums.abs() + error + limits.tiny)
            # Its slope is at most 1.1. Far below zero exp(-x) has the error of its argument, and then overflows.
            relative, sums = F32 * (20 - 2 * sums.clamp(max=0)), silu(sums)
            error = 1.1 * error + relative * sums.abs() + 2.0**-119
        true, allowed = torch.zeros(2, *given.x.shape, dtype=torch.float64)
        true[rows], allowed[rows] = sums, error
        bounded("y", case.got.y, true, allowed)

    def traffic(self, recipe: Recipe) -> Traffic:
        itemsize, tokens = recipe.torch_dtype().itemsize, self.tokens(recipe)
        states = recipe.B * (recipe.W - 1) * (4 if recipe.state_dtype == "f32" else itemsize)
        return Traffic(recipe.C * ((2 * tokens + recipe.W) * itemsize + 2 * states), 2 * tokens * recipe.C * recipe.W)
