"""The LoRA ops in plain torch. Faults of ids, ranks and addresses are planted in all three alike."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from kernproof._backends import declare
from kernproof.conformance.mutants import right, slips, wrong

Product = Callable[[Tensor, Tensor], Tensor]
"""Tokens [n, K] and one adapter [R, K] to float32 [n, R]."""


def _in_float32(rows: Tensor, weights: Tensor) -> Tensor:
    return rows.float() @ weights.float().T


def _groups(ids: Tensor) -> Iterator[tuple[int, Tensor]]:
    return ((adapter, (ids == adapter).nonzero()[:, 0]) for adapter in ids.unique().tolist() if adapter >= 0)


def _sums(rows: Tensor, weights: Tensor, ids: Tensor, product: Product = _in_float32) -> Tensor:
    sums = torch.zeros(len(rows), weights.shape[1])
    for adapter, tokens in _groups(ids):
        sums[tokens] = product(rows[tokens], weights[adapter])
    return sums


Sums = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(rows, every adapter, ids) to what each token gets, in float32."""


def _as_ops(sums: Sums) -> dict[str, Callable[..., Any]]:
    def shrink(x: Tensor, a: Tensor, ids: Tensor) -> Tensor:
        return sums(x, a, ids)

    def expand(y: Tensor, h: Tensor, b: Tensor, ids: Tensor) -> None:
        y.copy_(y.float() + sums(h, b, ids))

    def embedding(y: Tensor, tokens: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> None:
        expand(y, a[ids, tokens].float(), b, ids)

    return {"lora_shrink": shrink, "lora_expand": expand, "lora_embedding": embedding}


def _with_ids(change: Callable[[Tensor, int], Tensor]) -> Sums:
    return lambda rows, weights, ids: _sums(rows, weights, change(ids.long(), len(weights)))


def _with_product(product: Product) -> Sums:
    return lambda rows, weights, ids: _sums(rows, weights, ids, product)


def _up_to(terms: Callable[[int], int]) -> Sums:
    return _with_product(lambda x, a: _in_float32(x[:, : terms(x.shape[1])], a[:, : terms(x.shape[1])]))


def _in_parts(rows: Tensor, weights: Tensor, size: int) -> Tensor:
    return torch.stack([_in_float32(*pair) for pair in zip(rows.split(size, 1), weights.split(size, 1), strict=True)])


def _gathered(rows: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    return (rows.float()[:, None] * weights[ids.clamp(min=0)].float()).sum(2)


def _id_of_the_tile(ids: Tensor, count: int) -> Tensor:
    first = torch.arange(len(ids)) // 8 * 8
    return torch.where(ids[first] == ids[(first + 7).clamp(max=len(ids) - 1)], ids[first], ids)


def _only_64_tokens_each(rows: Tensor, weights: Tensor) -> Tensor:
    return _in_float32(rows, weights).index_fill_(0, torch.arange(len(rows))[64:], 0)


def _by_32_bit_offsets(rows: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    return _sums(rows, torch.stack([slips.row_by_32_bit_offset(weights, each) for each in range(len(weights))]), ids)


def _by_one_hot_masks(rows: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    sums = torch.zeros(len(rows), weights.shape[1])
    for adapter, matrix in enumerate(weights):
        sums += _in_float32(torch.where((ids == adapter)[:, None], rows, 0), matrix)
    return sums


def _tf32(values: Tensor) -> Tensor:
    return (values.float().contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


def _in_tf32(rows: Tensor, weights: Tensor) -> Tensor:
    return _in_float32(_tf32(rows), _tf32(weights))


_FAULTS: dict[str, Sums] = {
    "minus_one_is_the_last_adapter": _with_ids(lambda ids, count: ids % count),
    "minus_one_is_adapter_zero": _with_ids(lambda ids, count: ids.clamp(min=0)),
    "adapter_zero_is_none": _with_ids(lambda ids, count: ids.masked_fill(ids == 0, -1)),
    "stops_at_the_first_padding": _with_ids(lambda ids, count: ids.masked_fill((ids < 0).cumsum(0) > 0, -1)),
    "assumes_sorted_ids": _with_ids(lambda ids, count: ids.sort().values),
    "trusts_the_ends_of_a_tile": _with_ids(_id_of_the_tile),
    "ids_in_8_bits": _with_ids(lambda ids, count: ids.to(torch.int8).long()),
    "at_most_64_tokens_per_adapter": _with_product(_only_64_tokens_each),
    "masks_by_multiplying": lambda rows, weights, ids: _gathered(rows, weights, ids) * (ids >= 0)[:, None],
    "one_adapters_nan_reaches_all": _by_one_hot_masks,
    "skips_the_tail": _up_to(lambda count: count // 8 * 8),
    "drops_the_last_term_of_long_sums": _up_to(lambda count: count - (count > 256)),
    "takes_a_zero_weight_for_an_empty_slot": _with_product(lambda x, a: _in_float32(x, a) * bool(a[0, 0])),
    "rounds_partial_sums": _with_product(lambda x, a: _in_parts(x, a, 16).to(a.dtype).float().sum(0)),
    "multiplies_in_tf32": _with_product(_in_tf32),
    "weights_through_float16": _with_product(lambda x, a: _in_float32(x, a.half())),
    "flushes_subnormal_weights": _with_product(lambda x, a: _in_float32(x, slips.flushed(a))),
    "hides_nan": _with_product(lambda x, a: _in_float32(x, a).nan_to_num()),
    "ignores_the_strides_of_adapters": lambda rows, weights, ids: _sums(rows, slips.as_if_contiguous(weights), ids),
    "ignores_the_stride_of_ids": lambda rows, weights, ids: _sums(rows, weights, slips.as_if_contiguous(ids)),
    "offsets_in_32_bits": _by_32_bit_offsets,
}
_RIGHT: dict[str, Sums] = {
    "gathers_adapters": lambda rows, weights, ids: _gathered(rows, weights, ids).masked_fill((ids < 0)[:, None], 0),
    "sums_parts_backwards": _with_product(lambda x, a: _in_parts(x, a, 1 + x.shape[1] // 7).flip(0).sum(0)),
    "sums_term_by_term": _with_product(
        lambda x, a: torch.from_numpy((x.float()[:, None] * a.float()).numpy().cumsum(2)[:, :, -1])
    ),
}

for _name, _sums_of in _FAULTS.items():
    for _op, _candidate in _as_ops(_sums_of).items():
        wrong(_op, _name)(_candidate)
for _name, _sums_of in _RIGHT.items():
    for _op, _candidate in _as_ops(_sums_of).items():
        right(_op, _name)(_candidate)
for _op, _candidate in _as_ops(_with_product(_in_tf32)).items():
    right(_op, "declares_tf32")(declare(conventions={"products": "tf32"})(_candidate))


@right("lora_shrink")
def scales_x_first(x: Tensor, a: Tensor, ids: Tensor, scale: float, out: Tensor) -> None:
    out.copy_(_sums(x.float() * scale, a, ids))


@wrong("lora_shrink")
def multiplies_in_the_inputs_dtype(x: Tensor, a: Tensor, ids: Tensor) -> Tensor:
    return _sums(x, a, ids).to(x.dtype).float()


@wrong("lora_shrink")
def rounds_only_long_sums(x: Tensor, a: Tensor, ids: Tensor) -> Tensor:
    return _sums(x, a, ids).to(x.dtype if x.shape[1] > 2048 else torch.float32).float()


@wrong("lora_shrink")
def rank_of_at_most_256(x: Tensor, a: Tensor, ids: Tensor) -> Tensor:
    return _sums(x, a, ids).index_fill_(1, torch.arange(a.shape[1])[256:], 0)


@wrong("lora_shrink")
def token_numbers_in_16_bits(x: Tensor, a: Tensor, ids: Tensor) -> Tensor:
    return _sums(x, a, ids)[torch.arange(len(x)) % 65536]


@wrong("lora_shrink")
def ignores_the_scale(x: Tensor, a: Tensor, ids: Tensor, scale: float) -> Tensor:
    return _sums(x, a, ids)


@wrong("lora_shrink")
def scale_in_the_inputs_dtype(x: Tensor, a: Tensor, ids: Tensor, scale: float) -> Tensor:
    return _sums(x, a, ids) * x.new_tensor(scale).float()


@wrong("lora_shrink")
def leaves_padding_unwritten(x: Tensor, a: Tensor, ids: Tensor, out: Tensor) -> None:
    out[ids >= 0] = _sums(x, a, ids)[ids >= 0]


@wrong("lora_shrink")
def adds_to_out(x: Tensor, a: Tensor, ids: Tensor, out: Tensor) -> None:
    out += _sums(x, a, ids)


@wrong("lora_shrink")
def interleaves_slices(x: Tensor, a: Tensor, ids: Tensor, slices: int | None) -> Tensor:
    h = _sums(x, a, ids)
    return h if slices is None else h.view(len(x), a.shape[1] // slices, slices).permute(2, 0, 1)


def _expanding(add: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """`add` takes the rows of y that have an adapter, and their float32 sums."""

    def expand(y: Tensor, h: Tensor, b: Tensor, ids: Tensor) -> None:
        y[ids >= 0] = add(y[ids >= 0], _sums(h, b, ids)[ids >= 0]).to(y.dtype)

    return expand


def _to_bfloat16_by_bits(y: Tensor, sums: Tensor, carry: int) -> Tensor:
    total = y.float() + sums
    cut = (total.view(torch.int32) + carry & -0x10000).view(torch.float32)
    return torch.where(total.isnan(), total, cut) if y.dtype == torch.bfloat16 else total


_ADDITIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "overwrites_y": lambda y, sums: sums,
    "truncates_bfloat16": lambda y, sums: _to_bfloat16_by_bits(y, sums, 0),
    "rounds_ties_away": lambda y, sums: _to_bfloat16_by_bits(y, sums, 0x8000),
    "adds_in_bfloat16": lambda y, sums: y + sums.bfloat16(),
    "at_most_65536_outputs": lambda y, sums: y + sums.index_fill_(1, torch.arange(y.shape[1])[65536:], 0),
}
for _name, _add in _ADDITIONS.items():
    wrong("lora_expand", _name)(_expanding(_add))
right("lora_expand", "rounds_before_adding")(_expanding(lambda y, sums: y + sums.to(y.dtype)))
right("lora_expand", "declares_truncation")(
    declare(conventions={"stores": "truncate"})(_expanding(_ADDITIONS["truncates_bfloat16"]))
)


@wrong("lora_expand")
def rounds_h(y: Tensor, h: Tensor, b: Tensor, ids: Tensor) -> None:
    y.copy_(y.float() + _sums(h.to(b.dtype), b, ids))


right("lora_expand", "declares_rounded_h")(
    declare(conventions={"h_precision": "weights"})(wraps(rounds_h)(lambda *tensors: rounds_h(*tensors)))
)


@wrong("lora_expand")
def ignores_the_offset(y: Tensor, h: Tensor, b: Tensor, ids: Tensor, offset: int) -> None:
    y[:, : b.shape[1]] += _sums(h, b, ids)


@wrong("lora_expand")
def ignores_the_strides_of_y(y: Tensor, h: Tensor, b: Tensor, ids: Tensor) -> None:
    slips.as_if_contiguous(y).add_(_sums(h, b, ids))


@wrong("lora_expand")
def assumes_equal_slices(y: Tensor, h: Tensor, b: Tensor, ids: Tensor, output_slices: Tensor | None) -> None:
    each_h = h[None] if output_slices is None else h
    y += torch.cat([_sums(*pair, ids) for pair in zip(each_h, b.tensor_split(len(each_h), 1), strict=True)], 1)


@wrong("lora_embedding")
def tokens_in_16_bits(y: Tensor, tokens: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> None:
    y += _sums(a[ids, tokens % 65536], b, ids)


@wrong("lora_embedding")
def looks_up_in_the_first_adapter(y: Tensor, tokens: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> None:
    y += _sums(a[0, tokens], b, ids)
