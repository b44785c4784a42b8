"""The pages of an NVFP4 cache: two e2m1 codes to a byte, and one e4m3 scale for every 16 codes."""

import torch


def nvfp4_kv_cache_full_dim(head_size: int) -> int:
    """The bytes that one head of one token takes: D/2 of data and D/16 of scales."""
    if head_size < 1 or head_size % 16:
        raise ValueError(f"an NVFP4 cache needs a head size that is a positive multiple of 16, got {head_size}")
    return head_size // 2 + head_size // 16


def nvfp4_split_data_scale(kv_side: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the data (uint8 [blocks, A, B, D/2]) and scales (e4m3fn [blocks, A, B, D/16]) of the keys or values.

    `kv_side` is uint8 [blocks, A, B, D/2 + D/16], where A and B are tokens and heads in either order. A page holds all
    its data and then all its scales, so neither is a slice of the last axis. Both keep the order that A and B have in
    memory. Pages may lie any distance apart, but each must be one run of bytes.
    """
    if kv_side.dtype != torch.uint8 or kv_side.ndim != 4 or kv_side.shape[3] % 9:
        raise ValueError(
            "an NVFP4 cache is uint8 [blocks, A, B, D/2 + D/16], whose last size is a multiple of 9; "
            f"got {kv_side.dtype} {list(kv_side.shape)}"
        )
    for order in ((0, 1, 2, 3), (0, 2, 1, 3)):
        pages = kv_side.permute(order)
        if pages[:1].is_contiguous():
            break
    else:
        raise ValueError(
            "each page of an NVFP4 cache must be one run of bytes, with the last axis innermost; "
            f"got shape {list(kv_side.shape)} and strides {list(kv_side.stride())}"
        )
    blocks, outer, inner, full_dim = pages.shape
    scale_dim = full_dim // 9
    data_dim = full_dim - scale_dim
    flat, data_bytes = pages.view(blocks, outer * inner * full_dim), outer * inner * data_dim
    data = flat[:, :data_bytes].view(blocks, outer, inner, data_dim)
    scales = flat[:, data_bytes:].view(blocks, outer, inner, scale_dim)
    return data.permute(order), scales.permute(order).view(torch.float8_e4m3fn)
