"""load_shard and scatter_embeddings."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.gpus import current_gpu
from kernproof.kernels.triton.tiles import row_tile

__all__ = ["load_shard", "scatter_embeddings"]


@triton.jit
def _copy_rows(
    target: tl.tensor,
    source: tl.tensor,
    mask: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    source_rows: tl.tensor,
    target_row: tl.tensor,
    target_column: tl.tensor,
    source_row: tl.tensor,
    source_column: tl.tensor,
    mask_row: tl.tensor,
    MASKED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With a mask, a row takes the source row that its running count names. One too many is left alone."""
    tiles_across = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // tiles_across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(0) % tiles_across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < rows
    origin = row
    if MASKED:
        origin = tl.load(counts + row, mask=live, other=0) - 1
        live = (tl.load(mask + row * mask_row, mask=live, other=0) != 0) & (origin < source_rows)
    inside = live[:, None] & (column < columns)
    values = tl.load(source + origin[:, None] * source_row + column * source_column, mask=inside)
    if source.dtype.element_ty != target.dtype.element_ty:
        values = values.to(tl.float32).to(target.dtype.element_ty)
    tl.store(target + row[:, None] * target_row + column * target_column, values, mask=inside)


def _launch(target: torch.Tensor, source: torch.Tensor, mask: torch.Tensor | None = None) -> None:
    if target.numel() == 0 or source.numel() == 0:
        return
    rows, columns = target.shape
    tile = (64, 64) if source.stride(0) < source.stride(1) and columns > 64 else row_tile(columns)
    masking = (None, None) if mask is None else (mask.view(torch.uint8), mask.cumsum(0))
    _copy_rows[(triton.cdiv(rows, tile[0]) * triton.cdiv(columns, tile[1]),)](
        *(target, source, *masking, rows, columns, len(source)),
        *(*target.stride(), *source.stride(), 0 if mask is None else mask.stride(0)),
        MASKED=mask is not None,
        ROWS=tile[0],
        COLUMNS=tile[1],
        num_warps=current_gpu().warps(256),
    )


def load_shard(
    param: torch.Tensor, weight: torch.Tensor, dim: int, start: int, offset: int, length: int | None
) -> None:
    length = weight.shape[dim] - start if length is None else length
    if param.itemsize == 1:  # not every GPU has a type for e4m3
        param, weight = param.view(torch.uint8), weight.view(torch.uint8)
    _launch(param.narrow(dim, offset, length), weight.narrow(dim, start, length))


def scatter_embeddings(inputs_embeds: torch.Tensor, embeddings: torch.Tensor, mask: torch.Tensor) -> None:
    _launch(inputs_embeds, embeddings, mask)
