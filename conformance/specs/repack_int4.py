"""repack_int4."""

from typing import Any

import torch

from kernproof._harness import Choice, Draw, Model, Recipe, Size, Spec, Traffic, Workload
from kernproof.reference.formulas.quant.int32_packing import repack_int4


class RepackInt4(Spec):
    """Exact."""

    op = repack_int4
    fields = {
        "N": Size(262144, usual=80, interpreted=520),
        "K": Size(65536, least=1, usual=160, interpreted=2100),
        "source": Choice("gptq", "awq", "compressed-tensors", option="source"),
        "perm": Choice("no", "int32", "int64", option="perm"),
    }
    fixed = (
        "N=1536,K=4096,then=threads",
        "N=1536,K=576,source=awq,then=threads",
        "N=576,K=1536,perm=int32,then=threads",
    )
    typical = ("N=256,K=512", "N=256,K=512,source=awq")
    benchmarks = {f"4096x4096-{source}": f"N=4096,K=4096,source={source}" for source in ("gptq", "awq")}

    def settle(self, recipe: Recipe) -> Recipe:
        rows, columns = (8, 2) if recipe.source == "awq" else (1, 8)
        return recipe.rounded_up(N=rows, K=columns)

    def work(self, recipe: Recipe) -> int:
        return max(recipe.N, 1) * recipe.K // 4

    def served(self, model: Model, workload: Workload) -> list[dict[str, int]]:
        return [{"N": N, "K": K} for N, K in model.linears]

    def build(self, recipe: Recipe, draw: Draw) -> dict[str, Any]:
        N, K = recipe.N, recipe.K
        shape = {"gptq": (K // 8, N), "awq": (K, N // 8), "compressed-tensors": (N, K // 8)}[recipe.source]
        arguments = {"packed": draw.bits(shape, torch.int32), **self.options(recipe, "source")}
        if recipe.perm != "no":
            arguments["perm"] = draw.permutation(K).to(getattr(torch, recipe.perm))
        return arguments

    def traffic(self, recipe: Recipe) -> Traffic:
        return Traffic(recipe.N * recipe.K)
