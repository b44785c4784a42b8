"""repack_int4."""

import torch

import triton
import triton.language as tl

__all__ = ["repack_int4"]

_ROWS, _BYTES = 64, 32


@triton.jit
def _repack(
    packed: tl.tensor,
    perm: tl.tensor,
    weight: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    packed_n: tl.tensor,
    packed_k: tl.tensor,
    perm_k: tl.tensor,
    weight_n: tl.tensor,
    weight_byte: tl.tensor,
    IS_AWQ: tl.constexpr,
    ROWS: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    """An entry of `perm` out of range gives the code 0, since a GPU cannot raise."""
    across = tl.cdiv(K // 2, BYTES)
    n = ((tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    byte = ((tl.program_id(0) % across).to(tl.int64) * BYTES + tl.arange(0, BYTES))[None, :]
    pairs = tl.zeros((ROWS, BYTES), tl.int32)
    for half in tl.static_range(2):
        k = 2 * byte + half
        if perm is not None:
            k = tl.load(perm + k * perm_k, mask=k < K, other=-1).to(tl.int64)
        if IS_AWQ:
            offset, nibble = n // 8 * packed_n + k * packed_k, n % 8 // 2 + n % 2 * 4
        else:
            offset, nibble = n * packed_n + k // 8 * packed_k, k & 7
        words = tl.load(packed + offset, mask=(n < N) & (k >= 0) & (k < K), other=0)
        pairs |= ((words >> 4 * nibble.to(tl.int32)) & 15) << 4 * half
    tl.store(weight + n * weight_n + byte * weight_byte, pairs.to(tl.uint8), mask=(n < N) & (byte < K // 2))


def repack_int4(packed: torch.Tensor, source: str, perm: torch.Tensor | None, weight: torch.Tensor) -> None:
    if weight.numel() == 0:
        return
    rows, width = weight.shape
    strides = packed.stride() if source == "compressed-tensors" else packed.stride()[::-1]
    _repack[(triton.cdiv(rows, _ROWS) * triton.cdiv(width, _BYTES),)](
        *(packed, perm, weight, rows, 2 * width, *strides, 0 if perm is None else perm.stride(0), *weight.stride()),
        IS_AWQ=source == "awq",
        ROWS=_ROWS,
        BYTES=_BYTES,
    )
