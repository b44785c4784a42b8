"""rotary_embedding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernproof._harness import (
    PATTERNS,
    TELLING_PATTERNS,
    Case,
    Choice,
    Draw,
    FloatType,
    Model,
    Recipe,
    Size,
    Sparse,
    Spec,
    Traffic,
    Workload,
    exact,
    unit_roundoff,
)
from kernproof._harness.fields import Value
from kernproof.conformance.specs.near import Near
from kernproof.conformance.specs.roundings import F32, TINY, compound, underflow
from kernproof.conformance.specs.row_results import check_floats
from kernproof.reference.formulas.decoder.rotary import pairs_of, rotary_embedding

_MOST_FILLED, _SPARSE_ROWS = 2048, 12
_TURNED = {"all": 1.0, "half": 0.5, "quarter": 0.25, "0.4": 0.4, "0.75": 0.75}
_LLAMA = "H=24,G=8,D=128,P=2048,dtype=bf16,query.layout=spaced,key.layout=spaced"


class RotaryEmbedding(Spec):
    """Bounded: two products and their sum, in float32. What lies past R is exact. Tables of more than 2,048
    positions hold values only in the rows that are used.
    """

    op = rotary_embedding
    fields = {
        "T": Size(65537, usual=12, interpreted=130),
        "H": Size(128, least=1, usual=5),
        "G": Size(128, least=1, usual=3),
        "D": Size(576, least=2, usual=72, default=2),
        "P": Size(2**20 + 1, least=1, usual=40),
        "dtype": FloatType(),
        "values": Choice(*PATTERNS, telling=TELLING_PATTERNS),
        "turned": Choice(*_TURNED, telling=("all", "all", "half", "quarter", "all", "0.4")),
        "positions": Choice("any", "run", "same"),
        "index": Choice("int64", "int32"),
        "cos_sin.dtype": Choice("same", "f32"),
        "magnitude": Choice("1", "1.25", rare=True),
        "interleaved": Choice("no", "yes", option="interleaved"),
    }
    typical = tuple(f"T={T},H=8,G=8,D={D},P=2048,dtype=bf16" for T in (11, 256) for D in (64, 128))
    benchmarks = {f"{T}x4096": f"T={T},{_LLAMA},positions=run" for T in (2048, 16, 1)} | {
        "2048x4096-interleaved": f"T=2048,{_LLAMA},positions=run,interleaved=yes"
    }
    batched = ("positions", "query", "key")
    without_sparse = {"at_most": {"P": _MOST_FILLED}}

    def served(self, model: Model, workload: Workload) -> list[dict[str, Value]]:
        """The query and the key are slices of their product. DeepSeek turns 64 elements of each head."""
        heads = {"H": model.heads, "G": model.kv_heads, "D": 64 if model.head_size == 576 else model.head_size}
        slices = {"query.layout": "spaced", "key.layout": "spaced"}
        return [{"T": workload.tokens, "P": workload.context, **heads, **slices}]

    def other_options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"interleaved": False} if "interleaved" in arguments else {}

    def settle(self, recipe: Recipe) -> Recipe:
        recipe = recipe.but(D=max(recipe.D, 2))
        return (
            recipe.but(then="refill")
            if recipe.P > _MOST_FILLED and recipe.settings.get("then") == "weights"
            else recipe
        )

    def work(self, recipe: Recipe) -> int:
        table = recipe.P * recipe.D // 2 if recipe.P <= _MOST_FILLED else 2**14
        return recipe.T * (recipe.H + recipe.G) * recipe.D + table

    def traffic(self, recipe: Recipe) -> Traffic:
        rows = 2 * (recipe.H + recipe.G) + 1
        return Traffic(recipe.T * rows * _width(recipe) * recipe.torch_dtype().itemsize)

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        rows, dtype = _filled_rows(recipe.P), recipe.torch_dtype()
        table = _table(draw, len(rows), _width(recipe) // 2) * float(recipe.magnitude)
        table = table.to(dtype if recipe["cos_sin.dtype"] == "same" else torch.float32)
        places = draw.places(len(rows), (recipe.T,))
        if recipe.positions != "any":
            places = (places[:1] + torch.arange(recipe.T) * (recipe.positions == "run")) % len(rows)
        return {
            "positions": rows[places].to(getattr(torch, recipe.index)),
            "query": draw.floats((recipe.T, recipe.H, recipe.D), dtype, recipe.values),
            "key": draw.floats((recipe.T, recipe.G, recipe.D), dtype, recipe.values),
            "cos_sin": table if len(rows) == recipe.P else Sparse(table, rows.tolist(), recipe.P),
        } | ({"interleaved": True} if recipe.interleaved == "yes" else {})

    def judge(self, case: Case) -> None:
        given, width = case.given, case.given.cos_sin.shape[1]
        places = given.positions.long()
        if len(given.cos_sin) < case.recipe.P:
            places = torch.searchsorted(_filled_rows(case.recipe.P), places)
        cos, sin = given.cos_sin[places, None].double().tensor_split(2, dim=2)
        for name in ("query", "key"):
            before, got = getattr(given, name), getattr(case.got, name)
            y = Near(before.to(torch.float64, copy=True), torch.zeros(before.shape, dtype=torch.float64))
            a, b = pairs_of(before.double(), width, given.interleaved)
            for which, turned in enumerate((_sum(case, a, cos, -b, sin), _sum(case, b, cos, a, sin))):
                for whole, part in zip(y, turned, strict=True):
                    pairs_of(whole, width, given.interleaved)[which].copy_(part)
            check_floats(case, name, y)
            exact(name, got, torch.cat([got[..., :width], before[..., width:]], dim=2))


def _width(recipe: Recipe) -> int:
    return max(int(recipe.D * _TURNED[recipe.turned]) // 2 * 2, 2)


def _filled_rows(count: int) -> Tensor:
    """Of a large table: the ends, either side of its highest power of two, and a few others."""
    if count <= _MOST_FILLED:
        return torch.arange(count)
    power = 2 ** ((count - 1).bit_length() - 1)
    edges = torch.tensor([0, power - 1, power, count - 1])
    return torch.cat([edges, Draw(count).integers(0, count - 1, (_SPARSE_ROWS - len(edges),))]).unique()


def _table(draw: Draw, rows: int, pairs: int) -> Tensor:
    """Points on the unit circle, by exact arithmetic on the tangent of half the angle."""
    t, signs = draw.uniform((rows, pairs)) * 2 - 1, draw.signs((rows, pairs))
    return torch.cat([signs * (1 - t * t), 2 * t], dim=1) / (1 + t * t).repeat(1, 2)


def _sum(case: Case, a: Tensor, cos: Tensor, b: Tensor, sin: Tensor) -> Near:
    """a * cos + b * sin."""
    first, second, dtype = a * cos, b * sin, case.given.query.dtype
    roundings, largest = 2 * F32, torch.finfo(torch.float32).max
    lost: Tensor | float = 4 * TINY
    if case.conventions["intermediates"] == "input":
        is_narrowed = case.given.cos_sin.dtype != dtype
        roundings += (1 + is_narrowed) * unit_roundoff(dtype)
        lost, largest = lost + underflow(dtype) * (2 + is_narrowed * (a.abs() + b.abs())), torch.finfo(dtype).max
    y = Near(first + second, compound(roundings) * (first.abs() + second.abs()) + lost)
    return y.free_where(first.abs().maximum(second.abs()) + y.error > largest)
