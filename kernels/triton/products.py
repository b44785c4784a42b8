"""scaled_mm_int8, scaled_mm_fp8 and mm_w4a16. A program computes one tile of the result, on tensor cores."""

import math

import torch

import triton
import triton.language as tl
from kernproof.kernels.triton.formats import decode, format_constants, nibbles
from kernproof.kernels.triton.gpus import current_gpu
from kernproof.reference.formats import format_of

__all__ = ["mm_w4a16", "scaled_mm_fp8", "scaled_mm_int8"]

Tensor = torch.Tensor
_BAND = tl.constexpr(8)


@triton.jit
def _tile(M: tl.tensor, N: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and columns. Neighbours go down a band of rows, and share their weights in the L2 cache."""
    per_band = _BAND * tl.cdiv(N, COLUMNS)
    first, place = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(M, ROWS) - first, _BAND)
    m = (first + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    n = (place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    return m[:, None], n[None, :]


@triton.jit
def _load(matrix: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(matrix[0] + row * matrix[1] + column * matrix[2], mask=inside, other=0.0)


@triton.jit
def _finish(
    y: tl.tuple, bias: tl.tuple, product: tl.tensor, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor
) -> None:
    if bias is not None:
        product += _load(bias, 0, n, n < N).to(tl.float32)
    tl.store(y[0] + m * y[1] + n * y[2], product.to(y[0].dtype.element_ty), mask=(m < M) & (n < N))


@triton.jit
def _int8_product(
    a: tl.tuple,
    b: tl.tuple,
    scale_a: tl.tuple,
    scale_b: tl.tuple,
    zero_points: tl.tuple,
    bias: tl.tuple,
    y: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    m, n = _tile(M, N, ROWS, COLUMNS)
    sums, sums_of_b = tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((COLUMNS,), tl.int32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH).to(tl.int64)
        weights = _load(b, n, k[:, None], (n < N) & (k[:, None] < K))
        sums = tl.dot(_load(a, m, k[None, :], (m < M) & (k[None, :] < K)), weights, sums, out_dtype=tl.int32)
        if zero_points is not None:
            sums_of_b += tl.sum(weights.to(tl.int32), axis=0)
    if zero_points is not None:
        sums -= _load(zero_points, m, 0, m < M) * sums_of_b[None, :]
    product = sums.to(tl.float32) * _load(scale_b, n, 0, n < N) * _load(scale_a, m, 0, m < M)
    _finish(y, bias, product, m, n, M, N)


@triton.jit
def _fp8_product(
    a: tl.tuple,
    b: tl.tuple,
    scale_a: tl.tuple,
    scale_b: tl.tuple,
    bias: tl.tuple,
    y: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    group_size: tl.tensor,
    group_rows: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    ONE_GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """float16 holds every fp8 value, and its tensor cores sum in float32, which those for fp8 do not."""
    m, n = _tile(M, N, ROWS, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH).to(tl.int64)
        in_a, in_b = (m < M) & (k[None, :] < K), (n < N) & (k[:, None] < K)
        x = decode(_load(a, m, k[None, :], in_a), A[0], A[1], A[2], A[3], A[4])
        weights = decode(_load(b, n, k[:, None], in_b), B[0], B[1], B[2], B[3], B[4])
        if ONE_GROUP:
            group = tl.cast(start // group_size, tl.int64)
            product = tl.dot(x.to(tl.float16), weights.to(tl.float16))
            sums += product * _load(scale_b, n // group_rows, group, n < N) * _load(scale_a, m, group, m < M)
        else:
            x *= _load(scale_a, m, k[None, :] // group_size, in_a)
            weights *= _load(scale_b, n // group_rows, k[:, None] // group_size, in_b)
            sums = tl.dot(x, weights, sums, input_precision="ieee")
    _finish(y, bias, sums, m, n, M, N)


@triton.jit
def _w4a16_product(
    x: tl.tuple,
    weight: tl.tuple,
    scales: tl.tuple,
    zero_points: tl.tuple,
    bias: tl.tuple,
    y: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    group_size: tl.tensor,
    ONE_GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """code - zero point is exact in the dtype of x, so scaling after the product rounds no weight to 16 bits."""
    m, n = _tile(M, N, ROWS, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH).to(tl.int64)
        byte = start // 2 + tl.arange(0, DEPTH // 2).to(tl.int64)[None, :]
        pairs = _load(weight, tl.trans(n), byte, (tl.trans(n) < N) & (byte < K // 2))
        steps = tl.trans(nibbles(pairs)).to(tl.float32)
        if ONE_GROUP:
            group, inside = tl.cast(start // group_size, tl.int64), n < N
        else:
            group, inside = k[:, None] // group_size, (n < N) & (k[:, None] < K)
        if zero_points is None:
            steps -= 8.0
        else:
            steps -= _load(zero_points, n, group, inside).to(tl.float32)
        scale = _load(scales, n, group, inside).to(tl.float32)
        values = _load(x, m, k[None, :], (m < M) & (k[None, :] < K))
        if ONE_GROUP:
            sums += tl.dot(values, steps.to(values.dtype), input_precision="ieee") * scale
        else:
            sums = tl.dot(values.to(tl.float32), steps * scale, sums, input_precision="ieee")
    _finish(y, bias, sums, m, n, M, N)


def _matrix(tensor: Tensor | None) -> tuple[Tensor, int, int] | None:
    """A pointer and two strides. A missing axis, or one of size 1, is broadcast."""
    if tensor is None:
        return None
    row, column = (0, 0, *(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)))[
        -2:
    ]
    return tensor, row, column


def _tiling(
    y: Tensor, depth: int, itemsizes: tuple[int, int], in_float32: bool = False, largest_tile: int = 128 * 128
) -> tuple[tuple[int], dict[str, int]]:
    """Decode takes narrow tiles, so that the weights alone give every multiprocessor a program."""
    (M, N), gpu = y.shape, current_gpu()
    large = (128, largest_tile // 128) if M > 128 and gpu.shared_memory > 128 * 1024 else (64, 128)
    rows, columns = (16, 32) if M <= 16 else (32, 64) if M <= 32 or in_float32 else large
    depth = min(depth, 32) if in_float32 else depth if rows == 16 else min(depth, max(depth // 2, 64))
    shape = {
        "ROWS": rows,
        "COLUMNS": columns,
        "DEPTH": depth,
        "num_warps": gpu.warps(256 if rows >= 64 else 128),
        "num_stages": gpu.stages(depth * (rows * itemsizes[0] + columns * itemsizes[1])),
    }
    return (triton.cdiv(M, rows) * triton.cdiv(N, columns),), shape


def _depth_within(group_size: int, width: int) -> int | None:
    """The deepest step that never crosses from one group to the next, if a tensor core can take it."""
    depth = 128 if group_size >= width else math.gcd(group_size, 128)
    return depth if depth >= 16 else None


def scaled_mm_int8(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    zero_points: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    y: Tensor,
) -> None:
    if y.numel():
        grid, shape = _tiling(y, 256, (1, 1))
        _int8_product[grid](
            *map(_matrix, (a, b, scale_a, scale_b, zero_points, bias, y)), *y.shape, a.shape[1], **shape
        )


def scaled_mm_fp8(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    group_size: int | None,
    group_rows: int,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    y: Tensor,
) -> None:
    if y.numel():
        width = a.shape[1]
        size = group_size or max(width, 1)
        depth = _depth_within(size, width)
        codes = [current_gpu().readable(each) for each in (a, b)]
        by_arithmetic = any(each.dtype == torch.uint8 for each in codes)  # which takes registers
        grid, shape = _tiling(y, depth or 32, (2, 2), depth is None, largest_tile=128 * (64 if by_arithmetic else 128))
        formats = (tuple(format_constants(format_of(each.dtype)).values()) for each in (a, b))
        matrices = map(_matrix, (*codes, scale_a, scale_b, bias, y))
        _fp8_product[grid](*matrices, *y.shape, width, size, group_rows, *formats, depth is not None, **shape)


def mm_w4a16(
    x: Tensor, weight: Tensor, scales: Tensor, zero_points: Tensor | None, bias: Tensor | None, y: Tensor
) -> None:
    if y.numel():
        width = x.shape[1]
        size = width // scales.shape[1] if width else 1
        depth = _depth_within(size, width)
        # Two sums and the unpacked weights would spill from a larger tile.
        grid, shape = _tiling(y, depth or 32, (2, 1), depth is None or x.dtype == torch.float32, largest_tile=128 * 64)
        matrices = map(_matrix, (x, weight, scales, zero_points, bias, y))
        _w4a16_product[grid](*matrices, *y.shape, width, size, depth is not None, **shape)
