"""apply_token_bitmask, ban_bad_words and apply_penalties. Ids out of range are masked, since a GPU cannot raise."""

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.logits_rows import INF, drop
from kernproof.kernels.triton.tiles import row_tile

__all__ = ["apply_penalties", "apply_token_bitmask", "ban_bad_words"]


def _tiles(rows: int, columns: int, elements: int = 4096) -> tuple[tuple[int], dict[str, int]]:
    """One axis of programs, since a grid's other axes end at 65535."""
    tile_rows, tile_columns = row_tile(columns, elements)
    programs = triton.cdiv(rows, tile_rows) * triton.cdiv(columns, tile_columns)
    return (programs,), {"ROWS": tile_rows, "COLUMNS": tile_columns}


@triton.jit
def _place(columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """This program's rows [ROWS] and columns [1, COLUMNS]."""
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(columns, COLUMNS)
    return program // across * ROWS + tl.arange(0, ROWS), program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _apply_token_bitmask(
    logits: tl.tensor,
    bitmask: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    bitmask_row: tl.tensor,
    bitmask_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, token = _place(width, ROWS, COLUMNS)
    inside = (row < batch)[:, None] & (token < width)
    word = tl.load(bitmask + row[:, None] * bitmask_row + (token >> 5) * bitmask_column, mask=inside, other=-1)
    drop(logits + row * row_stride, token, stride, (word >> (token & 31).to(tl.int32) & 1) == 0)


def apply_token_bitmask(logits: torch.Tensor, bitmask: torch.Tensor) -> None:
    if logits.numel():
        grid, tile = _tiles(*logits.shape)
        _apply_token_bitmask[grid](logits, bitmask, *logits.shape, *logits.stride(), *bitmask.stride(), **tile)


@triton.jit
def _ban_bad_words(
    logits: tl.tensor,
    output_ids: tl.tensor,
    lengths: tl.tensor,
    words: tl.tensor,
    batch: tl.tensor,
    word_count: tl.tensor,
    longest: tl.tensor,
    width: tl.tensor,
    capacity: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    output_row: tl.tensor,
    output_column: tl.tensor,
    length_stride: tl.tensor,
    words_row: tl.tensor,
    words_word: tl.tensor,
    words_place: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A lane has one word. It finds the word's size, then compares all but its last token with the output's end."""
    row, word = _place(word_count, ROWS, COLUMNS)
    length = tl.load(lengths + row * length_stride, mask=row < batch, other=0).to(tl.int64)[:, None]
    inside = (row < batch)[:, None] & (word < word_count) & (length <= capacity)
    words += row[:, None] * words_row + word * words_word
    size = tl.zeros((ROWS, COLUMNS), tl.int64)
    for place in range(longest):
        size += (tl.load(words + size * words_place, mask=inside & (size == place), other=-1) >= 0).to(tl.int64)

    start = length - (size - 1)
    matches = (size > 0) & (start >= 0)
    output_ids += row[:, None] * output_row
    for back in range(2, longest + 1):
        compared = matches & (back <= size)
        in_word = tl.load(words + (size - back) * words_place, mask=compared, other=0)
        matches &= in_word == tl.load(output_ids + (length + 1 - back) * output_column, mask=compared, other=0)
    last = tl.load(words + (size - 1) * words_place, mask=matches, other=0).to(tl.int64)
    tl.store(logits + row[:, None] * row_stride + last * stride, -INF, mask=matches & (last < width))


def ban_bad_words(logits: torch.Tensor, output_ids: torch.Tensor, lengths: torch.Tensor, words: torch.Tensor) -> None:
    if words.numel():
        tensors = (logits, output_ids, lengths, words)
        grid, tile = _tiles(len(words), words.shape[1], elements=512)
        strides = (stride for each in tensors for stride in each.stride())
        _ban_bad_words[grid](*tensors, *words.shape, logits.shape[1], output_ids.shape[1], *strides, **tile)


@triton.jit
def _apply_penalties(
    logits: tl.tensor,
    presence: tl.tensor,
    frequency: tl.tensor,
    repetition: tl.tensor,
    keys: tl.tensor,
    firsts: tl.tensor,
    batch: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    presence_stride: tl.tensor,
    frequency_stride: tl.tensor,
    repetition_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A key is twice a token, plus 1 in the output. Keys are sorted, and a token's last one changes its logit."""
    row, place = _place(count, ROWS, COLUMNS)
    in_batch, offset = row < batch, row[:, None] * count + place
    key = tl.load(keys + offset, mask=in_batch[:, None] & (place < count), other=-1)
    following = tl.load(keys + offset + 1, mask=in_batch[:, None] & (place + 1 < count), other=-1)
    token = key >> 1
    is_last = (token >= 0) & (token < width) & (token != following >> 1)
    n = ((place + 1 - tl.load(firsts + offset, mask=is_last, other=0)) * (key & 1)).to(tl.float32)

    once = tl.load(presence + row * presence_stride, mask=in_batch, other=0.0)[:, None]
    each = tl.load(frequency + row * frequency_stride, mask=in_batch, other=0.0)[:, None]
    factor = tl.load(repetition + row * repetition_stride, mask=in_batch, other=1.0)[:, None]
    pointers = logits + row[:, None] * row_stride + token * stride
    x = tl.load(pointers, mask=is_last, other=0.0).to(tl.float32)
    result = tl.where(x > 0, x / factor, x * factor) - n * each - tl.where(n > 0, once, 0.0)
    tl.store(pointers, result.to(logits.dtype.element_ty), mask=is_last)


def apply_penalties(
    logits: torch.Tensor, prompt_ids: torch.Tensor, output_ids: torch.Tensor, *penalties: torch.Tensor
) -> None:
    """Sorting the ids brings each token's occurrences together, with no table as wide as the vocabulary."""
    keys = torch.cat([prompt_ids.long() * 2, output_ids.long() * 2 + 1], 1).sort(1).values.contiguous()
    if keys.numel():
        grid, tile = _tiles(len(keys), keys.shape[1], elements=1024)
        strides = (*logits.stride(), *(each.stride(0) for each in penalties))
        firsts = torch.searchsorted(keys, keys)
        _apply_penalties[grid](logits, *penalties, keys, firsts, *keys.shape, logits.shape[1], *strides, **tile)
