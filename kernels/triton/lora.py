"""lora_shrink, lora_expand and lora_embedding.

Tokens are taken in tiles, sorted by adapter if there are many. A program takes one tile and one of the adapters in
it, so every product is a `tl.dot`, and the host never needs to know the ids. Tiles have one shape at every batch
size, and no sum is split across programs: a token's result does not depend on its batch.
"""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.gpus import current_gpu

__all__ = ["lora_embedding", "lora_expand", "lora_shrink"]

_TOKENS = 16
_RANKS = 16
_OUTPUTS = 256
_INPUT_BYTES = 512
_UNSORTED_UP_TO = 64


@triton.jit
def _take_turn(
    ids: tl.tensor,
    ids_token: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    adapters: tl.tensor,
    turns: tl.tensor,
    program: tl.tensor,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's tokens, those of them that have its n-th distinct id, and that id. One out of range counts as -1."""
    lane = tl.arange(0, TOKENS)
    token = program // turns * TOKENS + lane
    inside = token < count
    if order is not None:
        token = tl.load(order + token, mask=inside, other=0)
    id_of = tl.load(ids + token * ids_token, mask=inside, other=-1).to(tl.int64)
    id_of = tl.where((id_of >= 0) & (id_of < adapters), id_of, -1)
    first_lane = tl.min(tl.where(id_of[:, None] == id_of[None, :], lane[None, :], TOKENS), axis=1)
    earlier_ids = tl.sum(((first_lane == lane)[None, :] & (lane[None, :] < first_lane[:, None])).to(tl.int32), axis=1)
    mine = inside & (earlier_ids == program % turns)
    return token, mine, tl.max(tl.where(mine, id_of, -1), axis=0)


@triton.jit
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    h: tl.tensor,
    ids: tl.tensor,
    ids_token: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    adapters: tl.tensor,
    turns: tl.tensor,
    scale: float,
    width: tl.tensor,
    rows: tl.tensor,
    rank: tl.tensor,
    x_token: tl.tensor,
    x_column: tl.tensor,
    a_adapter: tl.tensor,
    a_row: tl.tensor,
    a_column: tl.tensor,
    h_slice: tl.tensor,
    h_token: tl.tensor,
    h_rank: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program, parts = tl.program_id(0).to(tl.int64), tl.cdiv(rows, ROWS)
    token, mine, adapter = _take_turn(ids, ids_token, order, count, adapters, turns, program // parts, TOKENS)
    row = program % parts * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((TOKENS, ROWS), tl.float32)
    if adapter >= 0:
        inputs = x + token[:, None] * x_token
        weights = a + adapter * a_adapter + row[None, :] * a_row
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS).to(tl.int64)
            inside = column < width
            left = tl.load(inputs + column[None, :] * x_column, mask=mine[:, None] & inside[None, :], other=0.0)
            right = tl.load(weights + column[:, None] * a_column, mask=inside[:, None] & (row < rows), other=0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        sums *= scale
    results = h + token[:, None] * h_token + (row // rank * h_slice + row % rank * h_rank)[None, :]
    tl.store(results, sums, mask=mine[:, None] & (row < rows))


@triton.jit
def _expand(
    y: tl.tensor,
    h: tl.tensor,
    b: tl.tensor,
    ids: tl.tensor,
    ids_token: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    adapters: tl.tensor,
    turns: tl.tensor,
    ends: tl.tensor,
    slices: tl.tensor,
    words: tl.tensor,
    words_token: tl.tensor,
    vocabulary: tl.tensor,
    width: tl.tensor,
    rank: tl.tensor,
    y_token: tl.tensor,
    y_column: tl.tensor,
    h_outer: tl.tensor,
    h_row: tl.tensor,
    h_rank: tl.tensor,
    b_adapter: tl.tensor,
    b_column: tl.tensor,
    b_rank: tl.tensor,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A token's input is h[slice, token], where slices stop at `ends`; or, with `words`, h[adapter, word]."""
    program, parts = tl.program_id(0).to(tl.int64), tl.cdiv(width, COLUMNS)
    token, mine, adapter = _take_turn(ids, ids_token, order, count, adapters, turns, program // parts, TOKENS)
    if adapter >= 0:
        first = program % parts * COLUMNS
        column = first + tl.arange(0, COLUMNS)
        inputs = h + token * h_row
        if words is not None:
            word = tl.load(words + token * words_token, mask=mine, other=0).to(tl.int64)
            mine &= (word >= 0) & (word < vocabulary)
            inputs = h + adapter * h_outer + word * h_row
        weights = b + adapter * b_adapter + column[None, :] * b_column
        added = tl.zeros((TOKENS, COLUMNS), tl.float32)
        begin = first * 0
        for index in range(slices):
            end = begin * 0 + width if ends is None else tl.load(ends + index)
            if (begin < first + COLUMNS) & (end > first):
                sums = tl.zeros((TOKENS, COLUMNS), tl.float32)
                for start in range(0, rank, RANKS):
                    step = start + tl.arange(0, RANKS).to(tl.int64)
                    inside = step < rank
                    left = tl.load(inputs[:, None] + step[None, :] * h_rank, mask=mine[:, None] & inside, other=0.0)
                    right = tl.load(weights + step[:, None] * b_rank, inside[:, None] & (column < width), other=0.0)
                    if left.dtype != right.dtype:  # h keeps all its bits
                        right = right.to(tl.float32)
                    sums = tl.dot(left, right, sums, input_precision="ieee")
                added = tl.where(((column >= begin) & (column < end))[None, :], sums, added)
            begin = end
            inputs += h_outer
        results = y + token[:, None] * y_token + column[None, :] * y_column
        written = mine[:, None] & (column < width)
        before = tl.load(results, mask=written, other=0.0)
        tl.store(results, (before.to(tl.float32) + added).to(y.dtype.element_ty), mask=written)


def _turns(ids: torch.Tensor, adapters: int) -> tuple[int, tuple[object, ...]]:
    """The number of turns over all tiles, and the arguments of `_take_turn`."""
    order = ids.argsort() if len(ids) > _UNSORTED_UP_TO else None
    turns = min(_TOKENS, len(ids), adapters + 1)
    return triton.cdiv(len(ids), _TOKENS) * turns, (ids, ids.stride(0), order, len(ids), adapters, turns)


def lora_shrink(
    x: torch.Tensor, a: torch.Tensor, ids: torch.Tensor, scale: float, slices: int | None, h: torch.Tensor
) -> None:
    if h.numel() == 0 or a.numel() == 0:
        h.zero_()
        return
    turns, batch = _turns(ids, len(a))
    _shrink[(turns * triton.cdiv(a.shape[1], _RANKS),)](
        *(x, a, h, *batch, float(scale), x.shape[1], a.shape[1], h.shape[-1]),
        *(*x.stride(), *a.stride(), *(0, *h.stride())[-3:]),
        TOKENS=_TOKENS,
        ROWS=_RANKS,
        COLUMNS=_INPUT_BYTES // x.itemsize,
        num_stages=current_gpu().stages((_TOKENS + _RANKS) * _INPUT_BYTES),
    )


def _add(
    y: torch.Tensor,
    h: torch.Tensor,
    b: torch.Tensor,
    ids: torch.Tensor,
    ends: torch.Tensor | None = None,
    words: torch.Tensor | None = None,
) -> None:
    if y.numel() == 0 or b.numel() == 0 or h.numel() == 0:
        return
    turns, batch = _turns(ids, len(b))
    _expand[(turns * triton.cdiv(y.shape[1], _OUTPUTS),)](
        *(y, h, b, *batch, ends, 1 if ends is None else len(ends)),
        *(words, 0 if words is None else words.stride(0), h.shape[1], *b.shape[1:]),
        *(*y.stride(), *h.stride(), *b.stride()),
        TOKENS=_TOKENS,
        RANKS=_RANKS,
        COLUMNS=_OUTPUTS,
        num_warps=current_gpu().warps(256),
        num_stages=1,
    )


def lora_expand(
    y: torch.Tensor,
    h: torch.Tensor,
    b: torch.Tensor,
    ids: torch.Tensor,
    offset: int,
    output_slices: torch.Tensor | None,
) -> None:
    window = y[:, offset : offset + b.shape[1]]
    if output_slices is None:
        _add(window, h[None], b, ids)
    else:
        _add(window, h, b, ids, ends=output_slices.cumsum(0, dtype=torch.int64))


def lora_embedding(y: torch.Tensor, tokens: torch.Tensor, a: torch.Tensor, b: torch.Tensor, ids: torch.Tensor) -> None:
    _add(y, a, b, ids, words=tokens)
