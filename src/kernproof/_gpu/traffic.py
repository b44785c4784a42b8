"""The bytes that a case's kernels load and store, counted under the interpreter."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder

from kernproof._backends import find_backend
from kernproof._harness.judge import attempt
from kernproof._harness.recipe import Recipe
from kernproof._interpreter import watch
from kernproof.conformance.specs import spec_of
from kernproof.kernels.triton.gpus import Gpu, assuming

_SHARE = 8
_MOST_ROWS = {"B": 2, "M": 128, "T": 512, "N": 256, "V": 1000}
_ROWS_OF = {"repack_int4": "N", "load_shard": "N", "lora_embedding": "TV"}
_PRODUCTS = ("scaled_mm_int8", "scaled_mm_fp8", "mm_w4a16", "mm_w4a8")
_SHARED_OUT = {**dict.fromkeys(_PRODUCTS, "N"), "paged_attention": "H", "fused_moe": "ET"}


def moved_over_least(recipe: Recipe, gpu: Gpu) -> float:
    """Whatever several programs read counts each time, though the L2 cache would serve it."""
    spec = spec_of(recipe.op)
    recipe = spec.settle(_a_part_of(recipe))
    kernel = find_backend("triton").kernel(spec.op)
    assert kernel is not None
    with assuming(gpu._replace(multiprocessors=gpu.multiprocessors // _SHARE)), _counting() as sizes:
        finding = attempt(spec, kernel, recipe, None)
    assert finding is None, finding
    return sum(sizes) / spec.traffic(recipe).bytes


def _a_part_of(recipe: Recipe) -> Recipe:
    """Fewer rows, or an eighth of the case for an eighth of the GPU, so that the programs stay the same."""
    fewer = {name: max(recipe[name] // _SHARE, 1) for name in _SHARED_OUT.get(recipe.op, "")}
    rows = "B" if fewer else _ROWS_OF.get(recipe.op, "BMT")
    return recipe.but(
        **fewer, **{name: min(recipe[name], _MOST_ROWS[name]) for name in rows if name in recipe.settings}
    )


@contextmanager
def _counting() -> Iterator[list[int]]:
    sizes: list[int] = []

    def counted(name: str, mask_at: int) -> Any:
        access = getattr(InterpreterBuilder, name)

        def counting(builder: Any, pointers: Any, *rest: Any, **options: Any) -> Any:
            active = np.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)
            sizes.append(len(np.unique(pointers.data[active])) * pointers.get_element_ty().primitive_bitwidth // 8)
            return access(builder, pointers, *rest, **options)

        return mock.patch.object(InterpreterBuilder, name, counting)

    with ExitStack() as stack:
        stack.enter_context(watch.using(takes_turns=True))
        stack.enter_context(counted("create_masked_load", 0))
        stack.enter_context(counted("create_masked_store", 1))
        yield sizes
