"""load_shard and scatter_embeddings in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernproof.conformance.mutants import right, slips, wrong

Copy = Callable[[Tensor, Tensor], object]
"""Copies a matrix into another of its shape: (target, source)."""


def _loading(copy: Copy) -> Callable[..., None]:
    def candidate(
        param: Tensor, weight: Tensor, dim: int = 0, start: int = 0, offset: int = 0, length: int | None = None
    ) -> None:
        count = weight.shape[dim] - start if length is None else length
        copy(param.narrow(dim, offset, count), weight.narrow(dim, start, count))

    return candidate


def _scattering(copy: Copy) -> Callable[..., None]:
    def candidate(inputs_embeds: Tensor, embeddings: Tensor, mask: Tensor) -> None:
        rows = inputs_embeds[mask]
        copy(rows, embeddings)
        inputs_embeds[mask] = rows

    return candidate


def _casting(cast: Callable[[Tensor, torch.dtype], Tensor]) -> Copy:
    """Codes are copied as they should be."""
    return lambda to, source: to.copy_(
        cast(source, to.dtype) if to.dtype.itemsize > 1 and to.is_floating_point() else source
    )


def _in_bfloat16_bits(rounder: int) -> Copy:
    def cast(source: Tensor, dtype: torch.dtype) -> Tensor:
        cut = ((source.float().view(torch.int32) + rounder) & -65536).view(torch.float32)
        return torch.where(source.isnan(), source.float(), cut) if dtype == torch.bfloat16 else source

    return _casting(cast)


def _saturating(source: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(source.isinf(), source, source.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))


def _by_32_bit_offsets(to: Tensor, source: Tensor) -> None:
    if source.numel() and len(source) <= 256:
        source = torch.stack([slips.row_by_32_bit_offset(source, row) for row in range(len(source))])
    to.copy_(source)


_FAULTS: dict[str, Copy] = {
    "truncates_to_bfloat16": _in_bfloat16_bits(0),
    "rounds_ties_away": _in_bfloat16_bits(0x8000),
    "saturates": _casting(_saturating),
    "flushes_subnormals": _casting(lambda source, dtype: source * (source.float().abs() >= torch.finfo(dtype).tiny)),
    "casts_through_float16": _casting(lambda source, dtype: source if source.dtype == dtype else source.half()),
    "loses_negative_zero": _casting(lambda source, dtype: source + 0.0),
    "hides_nan": _casting(lambda source, dtype: source.masked_fill(source.isnan(), 0)),
    "takes_16_bit_floats_for_each_other": _casting(
        lambda source, dtype: source.view(dtype) if source.itemsize == dtype.itemsize else source
    ),
    "skips_the_tail": lambda to, source: to[:, : to.shape[1] // 8 * 8].copy_(source[:, : to.shape[1] // 8 * 8]),
    "rows_of_at_most_8192": lambda to, source: to[:, :8192].copy_(source[:, :8192]),
    "at_most_65535_rows": lambda to, source: to[:65535].copy_(source[:65535]),
    "ignores_the_source_strides": lambda to, source: to.copy_(slips.as_if_contiguous(source)),
    "offsets_in_32_bits": _by_32_bit_offsets,
}
_RIGHT: dict[str, Copy] = {
    "casts_then_copies": lambda to, source: to.copy_(source.to(to.dtype).contiguous()),
    "casts_through_float64": _casting(lambda source, dtype: source.double()),
    "copies_by_halves": lambda to, source: list(map(Tensor.copy_, to.tensor_split(2, 1), source.tensor_split(2, 1))),
}
for _op, _candidate in (("load_shard", _loading), ("scatter_embeddings", _scattering)):
    for _name, _copy in _FAULTS.items():
        wrong(_op, _name)(_candidate(_copy))
    for _name, _copy in _RIGHT.items():
        right(_op, _name)(_candidate(_copy))

_load = _loading(Tensor.copy_)
wrong("load_shard", "ignores_the_param_strides")(_loading(lambda to, source: slips.as_if_contiguous(to).copy_(source)))
wrong("load_shard", "moves_int32_as_float")(
    _loading(lambda to, source: to.copy_(source.float() if source.dtype == torch.int32 else source))
)


@wrong("load_shard")
def ignores_start(param: Tensor, weight: Tensor, start: int = 0) -> None:
    _load(param, weight, length=len(weight) - start)


@wrong("load_shard")
def ignores_offset(param: Tensor, weight: Tensor, offset: int = 0) -> None:
    _load(param, weight)


@wrong("load_shard")
def fills_the_rest_of_param(param: Tensor, weight: Tensor, length: int | None = None) -> None:
    _load(param, weight, length=min(len(param), len(weight)))


@wrong("load_shard")
def length_zero_means_all(param: Tensor, weight: Tensor, length: int | None = None) -> None:
    _load(param, weight, length=length or min(len(param), len(weight)))


@wrong("load_shard")
def clears_the_other_shards(param: Tensor, weight: Tensor, offset: int = 0) -> None:
    _load(param.zero_(), weight, offset=offset)


@wrong("load_shard")
def column_shards_start_at_a_multiple_of_4(param: Tensor, weight: Tensor, dim: int = 0, start: int = 0) -> None:
    _load(param, weight, dim, start // 4 * 4 if dim else start, 0, weight.shape[dim] - start)


def _by_rows(rows_of: Callable[[Tensor], Tensor]) -> Callable[..., None]:
    """`rows_of(mask)` gives each token's embedding."""

    def candidate(inputs_embeds: Tensor, embeddings: Tensor, mask: Tensor) -> None:
        inputs_embeds[mask] = embeddings[rows_of(mask)[mask].clamp(0, len(embeddings) - 1)].to(inputs_embeds.dtype)

    return candidate


right("scatter_embeddings", "gathers_by_running_count")(_by_rows(lambda mask: mask.cumsum(0) - 1))
for _name, _rows_of in {
    "counts_from_one": lambda mask: mask.cumsum(0),
    "counts_in_16_bits": lambda mask: (mask.cumsum(0) - 1).short().long(),
    "counts_in_float16": lambda mask: (mask.cumsum(0) - 1).clamp(max=60000).half().long(),
    "expects_one_image": lambda mask: torch.arange(len(mask)) - (mask.cumsum(0) == 0).sum(),
    "forgets_earlier_tiles": lambda mask: torch.cat([tile.cumsum(0) - 1 for tile in mask.split(1024)]),
}.items():
    wrong("scatter_embeddings", _name)(_by_rows(_rows_of))


@wrong("scatter_embeddings")
def adds_to_the_placeholders(inputs_embeds: Tensor, embeddings: Tensor, mask: Tensor) -> None:
    inputs_embeds[mask] += embeddings.to(inputs_embeds.dtype)


@wrong("scatter_embeddings")
def ignores_the_mask_stride(inputs_embeds: Tensor, embeddings: Tensor, mask: Tensor) -> None:
    rows = slips.as_if_contiguous(mask).view(torch.uint8).nonzero()[: len(embeddings), 0]
    inputs_embeds[rows] = embeddings[: len(rows)].to(inputs_embeds.dtype)
