"""Put the embeddings of images and audio among those of the text."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from kernproof._schema import FLOATS
from kernproof.reference.layers.base import ops_or_reference

NestedTensors: TypeAlias = "torch.Tensor | Sequence[NestedTensors]"


def flatten_bn(x: Any, *, concat: bool = False) -> Any:
    """Merge a tensor's first two axes. A list is flattened by one level or, with `concat`, concatenated."""
    if isinstance(x, torch.Tensor):
        return x.flatten(0, 1)
    return torch.cat(list(x)) if concat else [item for items in x for item in items]


def merge_multimodal_embeddings(
    inputs_embeds: torch.Tensor, multimodal_embeddings: NestedTensors, is_multimodal: torch.Tensor, *, ops: Any = None
) -> torch.Tensor:
    """Overwrite the rows of inputs_embeds[..., hidden] where `is_multimodal`, in order and in place, and return it."""
    *tokens, hidden = inputs_embeds.shape
    if is_multimodal.dtype != torch.bool or list(is_multimodal.shape) != tokens:
        got = f"{is_multimodal.dtype} of shape {list(is_multimodal.shape)}"
        raise ValueError(f"is_multimodal must be torch.bool of shape {tokens}, got {got}")
    pieces = _leaves(multimodal_embeddings)
    for piece in pieces:
        if piece.shape[-1:] != (hidden,):
            raise ValueError(f"a multimodal embedding has shape {list(piece.shape)}, but rows must be {hidden} wide")
    counts = [piece.shape[:-1].numel() for piece in pieces]
    if sum(counts) != (placeholders := int(is_multimodal.sum())):
        terms = f" ({' + '.join(map(str, counts))})" if len(counts) > 1 else ""
        raise ValueError(f"got {sum(counts)} multimodal embeddings{terms} for {placeholders} placeholders")
    if placeholders:
        rows = [piece.reshape(count, hidden) for piece, count in zip(pieces, counts, strict=True)]
        joined = (rows[0] if len(rows) == 1 else torch.cat(rows)).to(inputs_embeds.device)
        _scatter(ops_or_reference(ops), inputs_embeds, joined, is_multimodal.to(inputs_embeds.device))
    return inputs_embeds


def _leaves(nested: NestedTensors) -> list[torch.Tensor]:
    return [nested] if isinstance(nested, torch.Tensor) else [leaf for each in nested for leaf in _leaves(each)]


def _scatter(ops: Any, into: torch.Tensor, rows: torch.Tensor, mask: torch.Tensor) -> None:
    if into.dtype not in FLOATS or rows.dtype not in FLOATS or into.requires_grad or rows.requires_grad:
        into[mask] = rows.to(into.dtype)
    elif into.dim() == 2 or into.is_contiguous():
        ops.scatter_embeddings(torch.atleast_2d(into).flatten(0, -2), rows, mask.flatten())
    else:  # flattening would make a copy
        counts = mask.reshape(len(mask), -1).sum(1).tolist()
        for part, its_rows, its_mask in zip(into, rows.split(counts), mask, strict=True):
            _scatter(ops, part, its_rows, its_mask)
