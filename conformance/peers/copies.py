"""Peers of load_shard and scatter_embeddings: the torch calls that vLLM and transformers make for these jobs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernproof.conformance.peers import peer


@peer("torch", "load_shard", package="torch")
def narrow_and_copy() -> Callable[..., Any]:
    def run(param: Tensor, weight: Tensor, dim: int, start: int, offset: int, length: int | None) -> None:
        count = weight.shape[dim] - start if length is None else length
        param.narrow(dim, offset, count).copy_(weight.narrow(dim, start, count))

    return run


@peer("torch", "scatter_embeddings", package="torch")
def assign_by_mask() -> Callable[..., Any]:
    return lambda into, rows, mask: into.index_put_((mask,), rows.to(into.dtype))


@peer("torch-masked-scatter", "scatter_embeddings", package="torch")
def masked_scatter() -> Callable[..., Any]:
    return lambda into, rows, mask: into.masked_scatter_(mask[:, None], rows.to(into.dtype))


@peer("torch-index-copy", "scatter_embeddings", package="torch")
def index_copy() -> Callable[..., Any]:
    return lambda into, rows, mask: into.index_copy_(0, mask.nonzero()[:, 0], rows.to(into.dtype))
