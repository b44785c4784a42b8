"""fused_moe."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernproof._harness import (
    Case,
    Choice,
    Draw,
    FloatType,
    Model,
    Recipe,
    Size,
    Spec,
    Traffic,
    Workload,
    bounded,
    require,
)
from kernproof._schema import Call, Result
from kernproof.conformance.specs import product_values
from kernproof.conformance.specs.moe_bound import true_and_error
from kernproof.reference.formats import E2M1, E4M3FN, E8M0, FORMATS, encode
from kernproof.reference.formulas.moe import fused_moe
from kernproof.reference.formulas.quant.groups import Groups
from kernproof.reference.formulas.quant.nibbles import pack_nibbles
from kernproof.reference.formulas.quant.symmetric import quantize

_SPARSE_GATES = ("sparse", "saturated", "faint")
_BYTES = {"int8": 1, "fp8": 1, "int4": 0.5}
_FP4_BLOCKS = {"mxfp4": 32, "nvfp4": 16}
_MODEL = "H=2048,I=1024,E=8,K=2,dtype=bf16"


class FusedMoe(Spec):
    """Bounded, with the error carried through both products and the activation. Sums are in float32. By default the
    values between the steps may be rounded to the dtype of `y`. A value that is quantized may get any code and scale
    that its error allows. A kernel gets MXFP4 and NVFP4 experts if it names `w13_global_scale`,
    and an `x` of codes if it names `x_scale`.
    """

    op = fused_moe
    fields = {
        "T": Size(65537, usual=12, interpreted=130),
        "H": Size(8192, least=1, usual=70, interpreted=600),
        "I": Size(16384, least=1, usual=50, interpreted=600),
        "E": Size(512, least=1, usual=5, interpreted=33),
        "K": Size(16, least=1, usual=3),
        "dtype": FloatType(),
        "values": Choice(
            *("normal", "positive", *_SPARSE_GATES, "few_hidden", "cancelling", "nonfinite", "weights"),
            telling=("sparse", "few_hidden", "sparse", "cancelling"),
        ),
        "subnormal": Choice("none", "x", "w13", "w2", rare=True, telling=("none",)),
        "routing": Choice(
            "even", "same", "skewed", "holes", "repeated", telling=("even", "even", "same", "skewed", "holes")
        ),
        "topk_weights": Choice("normalized", "free", "narrow", "faint"),
        "index": Choice("int32", "int64"),
        "activation": Choice("silu", "gelu", "gelu_tanh", option="activation"),
        "experts": Choice("plain", *_BYTES, option="w13_scale"),
        "group_size": Choice("row", 32, 128, 16, 6, telling=("row", 32, 128)),
        "group_rows": Choice(1, 128, 5, option="group_rows", telling=(1, 128)),
        "fp4": Choice("no", *_FP4_BLOCKS, option="w13_global_scale", rare=True, telling=(*["no"] * 4, *_FP4_BLOCKS)),
        "input_format": Choice(
            "none", "e4m3fn", "int8", option="input_format", rare=True, telling=(*["none"] * 4, "e4m3fn", "int8")
        ),
        "group_inputs": Choice("no", "yes", option="group_inputs"),
        "x_codes": Choice("no", "yes", option="x_scale"),
        "out_dtype": Choice("bf16", "f32", "f16", option="out_dtype"),
    }
    fixed = (
        "T=1,H=2048,I=256,E=4,K=4,dtype=bf16,values=cancelling,then=threads",
        "T=600,H=256,I=160,E=8,K=1,dtype=f32,routing=same,then=threads",
        "T=300,H=192,I=96,E=3,K=3,dtype=f32,values=positive,routing=repeated,then=threads",
        "T=64,H=128,I=32,E=256,K=8,dtype=f16,values=sparse,routing=skewed",
        "T=9,H=7168,I=128,E=2,K=2,dtype=bf16,values=cancelling,experts=fp8,group_size=128,group_rows=128",
        "T=5,H=128,I=14336,E=1,K=1,dtype=f32,values=few_hidden,experts=int4,group_size=128",
        *(f"T=17,H=64,I=32,E=2,dtype={to},subnormal={name}" for to in ("bf16", "f16") for name in ("x", "w13", "w2")),
    )
    # Narrow, with as many routes and experts as a prompt has in the largest served models.
    large = ("T=512,H=16,I=8,E=512,K=10,dtype=bf16", "T=4096,H=16,I=8,E=384,K=8,dtype=f16,routing=skewed")
    typical = tuple(f"T={T},H=128,I=64,E=8,K=2,dtype={dtype}" for T in (1, 33) for dtype in ("f16", "bf16"))
    benchmarks = {
        "16x8-experts": f"T=16,{_MODEL}",
        "512x8-experts": f"T=512,{_MODEL}",
        "16x64-experts": "T=16,H=1024,I=256,E=64,K=8,dtype=bf16",
        "16x8-experts-int4": f"T=16,{_MODEL},experts=int4,group_size=128",
        "16x8-small-experts-mxfp4": "T=16,H=1024,I=256,E=8,K=2,dtype=bf16,fp4=mxfp4",
    }
    batched = ("x", "topk_weights", "topk_ids", "x_scale")

    def served(self, model: Model, workload: Workload) -> list[dict[str, int]]:
        """Split by tensors or by experts. Whole layers are gigabytes, so also all experts narrow, and a few whole."""
        H, I, E, K = model.hidden, model.intermediate, model.experts, model.top_k  # noqa: E741
        shapes = [(H, I, E, K), (H, I * model.ranks, E // model.ranks, K), (128, 64, E, K), (H, I, 2, 2)]
        return [dict(zip("THIEK", (workload.tokens, *shape), strict=True)) for shape in shapes if model.experts]

    def other_options(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"activation": "silu"} if "activation" in arguments else {}

    def settle(self, recipe: Recipe) -> Recipe:
        if recipe.subnormal != "none" or recipe.values == "weights":
            recipe = recipe.but(fp4="no", input_format="none")
        if recipe.fp4 != "no":  # it is stored as int4 is
            recipe = recipe.but(experts="int4", group_size=_FP4_BLOCKS[recipe.fp4], group_rows=1)
        if recipe.input_format == "none":
            recipe = recipe.but(group_inputs="no", x_codes="no")
        elif recipe.experts == "plain":
            recipe = recipe.but(experts="int8" if recipe.input_format == "int8" else "fp8")
        if recipe.subnormal != "none":
            recipe = recipe.but(values="sparse", experts="plain")
        if recipe.experts == "plain" or recipe.values == "weights":
            recipe = recipe.but(experts="plain", group_size="row", group_rows=1)
        recipe = recipe.but(out_dtype=recipe.dtype if recipe.x_codes == "yes" else "bf16")
        step = 2 if recipe.experts == "int4" else 1
        step = step if recipe.group_size == "row" else recipe.group_size
        return recipe.but(K=min(recipe.K, recipe.E)).rounded_up(H=step, I=step)

    def loops(self, recipe: Recipe) -> int:
        return 2 * min(recipe.E, recipe.T * recipe.K)

    def work(self, recipe: Recipe) -> int:
        pairs, expert = recipe.T * recipe.K, recipe.H * recipe.I
        per_pair = recipe.H + 2 * recipe.I + expert // 64
        return recipe.E * expert + pairs * per_pair // 2 + 128 * min(recipe.E, pairs)

    def traffic(self, recipe: Recipe) -> Traffic:
        pairs, expert, itemsize = recipe.T * recipe.K, 3 * recipe.H * recipe.I, recipe.torch_dtype().itemsize
        busy = recipe.K if recipe.routing == "same" else recipe.E * (1 - (1 - recipe.K / recipe.E) ** recipe.T)
        weights = int(busy * expert * _BYTES.get(recipe.experts, itemsize))
        return Traffic(weights + 2 * recipe.T * recipe.H * itemsize, 2 * pairs * expert)

    def from_weights(self, rows: int, columns: int, dtype: str) -> str | None:
        return f"T=5,H={columns},I={rows // 2},dtype={dtype},values=weights" if rows > 1 and columns <= 8192 else None

    def accept(self, given: Call, results: Sequence[Tensor], wanted: Sequence[Result]) -> Sequence[Tensor]:
        """A kernel may leave its result in float32."""
        return [results[0].to(wanted[0].dtype)] if results[0].dtype == torch.float32 else results

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        pattern, dtype = recipe.values, recipe.torch_dtype()
        own = {"positive": "positive", "nonfinite": "nonfinite", "cancelling": "integers"}.get(pattern, "normal")
        x = draw.floats((recipe.T, recipe.H), dtype, own)
        factors = _factors(recipe)
        arguments: dict[str, Any] = {"x": x * factors.get("x", 1), **_routing(recipe, draw)}
        for name, (units, size) in {"w13": _gate_up(recipe, draw, x), "w2": _down(recipe, draw)}.items():
            arguments |= _stored(recipe, draw, name, units.unflatten(0, (recipe.E, -1)), size * factors.get(name, 1))
        arguments |= {"group_inputs": True} if recipe.group_inputs == "yes" else {}
        arguments |= _as_codes(recipe, draw, arguments) if recipe.x_codes == "yes" else {}
        return arguments | self.options(recipe, "activation", "group_rows", "input_format")

    def judge(self, case: Case) -> None:
        """A token's NaN or inf must stay in its own row, where it is free unless the kernel declares that it shows."""
        y, (true, error) = case.got.y, true_and_error(case)
        if "shows_nonfinite" in case.properties:
            require("y", "must show a NaN or inf that it was computed from", true.isfinite() | ~y.isfinite(), y, true)
        bounded("y", y, true.where(true.isfinite(), y.double()), error.nan_to_num(0.0))


def _factors(recipe: Recipe) -> dict[str, float]:
    """One operand becomes subnormal, and another so large that this shows in the result."""
    tiny, huge = product_values.tiny_and_huge(recipe.torch_dtype())
    return {
        "none": {},
        "x": {"x": tiny, "w13": huge},
        "w13": {"w13": tiny, "x": huge},
        "w2": {"w2": tiny, "w13": 2.0 if recipe.dtype == "f16" else 256.0},
    }[recipe.subnormal]


def _as_codes(recipe: Recipe, draw: Draw, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The scales are up to three times the dynamic ones, so that quantizing x again would show."""
    x, to = arguments["x"], FORMATS[recipe.input_format]
    groups = Groups.of(x.shape, recipe.H // arguments["w13_scale"].shape[2] if recipe.group_inputs == "yes" else None)
    scales = (quantize(x, to, groups, None)[1] * (1 + 2 * draw.uniform(groups.shape))).float()
    out_dtype = {} if recipe.out_dtype == "bf16" else {"out_dtype": x.dtype}
    return {"x": quantize(x, to, groups, scales)[0], "x_scale": scales} | out_dtype


def _routing(recipe: Recipe, draw: Draw) -> dict[str, Tensor]:
    """ "same" sends all tokens to the same experts, and "skewed" leaves the later or the earlier ones few or none."""
    shape = (recipe.T, recipe.K)
    merit = draw.uniform((1 if recipe.routing == "same" else recipe.T, recipe.E)).expand(recipe.T, -1)
    if recipe.routing == "skewed":
        merit = merit + torch.arange(recipe.E) * (draw.signs((1,)) * 2 / recipe.E)
    ids = merit.argsort(dim=1, stable=True)[:, : recipe.K].clone()
    if recipe.routing == "repeated":
        ids = ids[:, :1].where(draw.chance(0.5, shape), ids)
    if recipe.routing == "holes":
        ids.masked_fill_(draw.chance(0.3, shape) | draw.chance(0.2, (recipe.T, 1)), -1)
    weights = draw.uniform(shape) + 0.125
    if recipe.topk_weights == "free":
        weights *= draw.among([2.5, 2.5, 1.0, -1.0, 2.0**-6], shape)
    elif recipe.topk_weights == "faint":  # as a sigmoid gives them. float16 must hold them as normal numbers
        weights = (1 + weights / 2) * 2.0 ** (-14 if recipe.dtype == "f16" else -22)
    else:
        weights /= weights.sum(dim=1, keepdim=True)
    dtype = recipe.torch_dtype() if recipe.topk_weights == "narrow" else torch.float32
    return {"topk_weights": weights.to(dtype), "topk_ids": ids.to(getattr(torch, recipe.index))}


def _gate_up(recipe: Recipe, draw: Draw, x: Tensor) -> tuple[Tensor, float]:
    """(numbers within +-3.5, what to scale them by). The error bound of a dense sum would hide one lost term."""
    shape = (recipe.E * 2 * recipe.I, recipe.H)
    if recipe.values == "weights":
        return draw.floats(shape, torch.float32, "weights"), 1.0
    if recipe.values == "cancelling":
        units = draw.integers(-2, 2, shape).float()
        product_values.cancel(draw, x, units, recipe.values)
        return units, 0.25
    units = draw.normal(shape)
    if recipe.values in (*_SPARSE_GATES, "few_hidden"):
        units *= product_values.few_places(draw, *shape)
        if recipe.values == "few_hidden":
            units.view(recipe.E, 2, recipe.I, -1)[:, 1] *= product_values.few_places(draw, recipe.E, recipe.I)[
                ..., None
            ]
        return units, {"saturated": 16.0, "faint": 2.0**-5}.get(recipe.values, 1.0)
    return (units.abs_(), 0.25 / recipe.H) if recipe.values == "positive" else (units, recipe.H**-0.5)


def _down(recipe: Recipe, draw: Draw) -> tuple[Tensor, float]:
    units = draw.normal((recipe.E * recipe.H, recipe.I))
    if recipe.values in (*_SPARSE_GATES, "cancelling"):
        # Saturated gates, times ups as large, must not overflow float16 on the way.
        return units * product_values.few_places(draw, *units.shape), 2.0**-6 if recipe.values == "saturated" else 0.5
    if recipe.values == "few_hidden":
        return units, 0.5
    return (units.abs_(), 1 / recipe.I) if recipe.values == "positive" else (units, recipe.I**-0.5)


def _stored(recipe: Recipe, draw: Draw, name: str, units: Tensor, size: float) -> dict[str, Tensor]:
    if recipe.experts == "plain":
        return {name: units.mul_(size).to(recipe.torch_dtype())}
    is_exact = recipe.values == "cancelling" and name == "w13"
    if recipe.fp4 != "no":
        return _stored_as_fp4(recipe, draw, name, units, size, is_exact)
    stretch = 1 if is_exact else {"int8": 48, "fp8": 128, "int4": 3}[recipe.experts]
    units *= stretch
    if recipe.experts == "fp8":
        codes = units.to(torch.float8_e4m3fn)
    elif recipe.experts == "int8":
        codes = units.round_().clamp_(-128, 127).to(torch.int8)
    else:
        nibbles = units.round_().clamp_(-8, 7).add_(8).to(torch.uint8)
        codes = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    rows, width = units.shape[1:]
    grid = (
        recipe.E,
        math.ceil(rows / recipe.group_rows),
        1 if recipe.group_size == "row" else width // recipe.group_size,
    )
    scales = product_values.scales(draw, grid, "cancelling" if is_exact else "normal", size / stretch, "even")
    return {name: codes, f"{name}_scale": scales}


def _stored_as_fp4(
    recipe: Recipe, draw: Draw, name: str, units: Tensor, size: float, is_exact: bool
) -> dict[str, Tensor]:
    """Some of NVFP4's scales are subnormal."""
    stretch, grid = 1 if is_exact else 2, (*units.shape[:2], units.shape[2] // recipe.group_size)
    codes = {name: pack_nibbles(encode(units.flatten(0, 1) * stretch, E2M1)).unflatten(0, units.shape[:2])}
    scales = product_values.scales(draw, grid, "cancelling" if is_exact else "normal", size / stretch, "even")
    if recipe.fp4 == "mxfp4":
        return codes | {f"{name}_scale": (scales.view(torch.int32) >> 23).to(torch.uint8).view(E8M0.dtype)}
    shape = (recipe.E,)
    global_scales = draw.powers_of_two(-3, 3, shape) * (1 if is_exact else (1 + draw.uniform(shape)) * size / 16)
    steps = scales / global_scales[:, None, None] * (1 if is_exact else draw.among([1.0] * 7 + [2.0**-9], grid))
    return codes | {f"{name}_scale": encode(steps, E4M3FN), f"{name}_global_scale": global_scales.float()}
