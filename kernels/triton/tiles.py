"""Tile sizes: one table for each family of GPUs, over defaults that fit in 64 KiB of shared memory.

An entry maps the most rows (tokens) that a config is meant for to that config.
"""

import math
from typing import NamedTuple

from kernproof.kernels.triton.gpus import current_gpu

ANY = math.inf


class Tiles(NamedTuple):
    m: int = 1
    """Tokens, or rows of queries."""
    n: int = 1
    """Rows of weights, keys, or elements of a kernel that only streams."""
    k: int = 1
    """A step along the sum."""
    threads: int = 128
    stages: int = 2
    slices: int = 1
    """Steps that a program's warps take side by side."""
    fill: int = 0
    """The sum is split until each multiprocessor has this many programs."""
    descriptors: bool = False

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": max(self.threads // current_gpu().warp_size, 1), "num_stages": self.stages}


Table = dict[str, dict[float, Tiles]]

_DEFAULTS: Table = {
    "quantize": {ANY: Tiles(n=4096, threads=256)},
    "blocks": {ANY: Tiles(n=4096, threads=256)},
    "dequant": {ANY: Tiles(n=4096, threads=256)},
    "copy": {ANY: Tiles(n=4096, threads=256)},
    "norm": {ANY: Tiles(n=4096, threads=256)},
    "activation": {ANY: Tiles(n=2048, threads=256)},
    "rotary": {ANY: Tiles(n=1024)},
    "route": {ANY: Tiles(n=1024)},
    "kv_write": {ANY: Tiles(n=2048)},
    "scatter": {ANY: Tiles(n=256)},
    "merge": {ANY: Tiles(n=1024)},
    "survey": {ANY: Tiles(n=2048, threads=256)},
    "drop": {ANY: Tiles(n=4096, threads=256)},
    "search": {ANY: Tiles(n=2048, threads=256)},
    "int8": {16: Tiles(16, 32, 256), 64: Tiles(64, 64, 128), ANY: Tiles(128, 128, 128, 256)},
    "fp8": {16: Tiles(16, 64, 128, fill=2), 64: Tiles(64, 64, 64), ANY: Tiles(64, 128, 64, 256)},
    "fp8 groups": {16: Tiles(16, 64, 128, fill=2), 64: Tiles(64, 64, 64), ANY: Tiles(64, 128, 64, 256)},
    "native fp8": {16: Tiles(16, 64, 128, fill=2), 64: Tiles(64, 64, 128), ANY: Tiles(128, 128, 128, 256)},
    "native fp8 groups": {16: Tiles(16, 64, 128, fill=2), ANY: Tiles(64, 128, 128, 256)},
    "int4": {16: Tiles(16, 64, 128, fill=4), 64: Tiles(64, 64, 64, fill=2), ANY: Tiles(64, 128, 64, 256)},
    "w4a8": {16: Tiles(16, 64, 128, stages=3), ANY: Tiles(64, 128, 128, 256)},
    "float32": {16: Tiles(16, 32, 32), ANY: Tiles(32, 64, 32)},
    "experts": {16: Tiles(16, 64, 128), ANY: Tiles(64, 128, 64, 256)},
    "quantized experts": {16: Tiles(16, 64, 128), ANY: Tiles(64, 128, 64, 256)},
    # A token's bits may not depend on its batch, so the rest have one config.
    "lora_shrink": {ANY: Tiles(16, 16, 64, slices=4)},
    "lora_expand": {ANY: Tiles(16, 256, 16, stages=1)},
    "decode": {ANY: Tiles(16, 64)},
    "decode codes": {ANY: Tiles(16, 64)},
    "prefill": {ANY: Tiles(64, 32)},
    "prefill codes": {ANY: Tiles(32, 32)},
}

_AMPERE: Table = {
    "int8": {16: Tiles(16, 32, 256, 64, 4), 64: Tiles(64, 64, 128, 128, 4), ANY: Tiles(128, 128, 128, 256, 3)},
    "int4": {
        16: Tiles(16, 32, 128, 128, 3, 4),
        64: Tiles(64, 64, 128, 128, 3, fill=2),
        ANY: Tiles(64, 128, 64, 256, 4),
    },
    "experts": {16: Tiles(16, 64, 128, 128, 4), ANY: Tiles(128, 128, 64, 256, 3)},
    "lora_shrink": {ANY: Tiles(16, 16, 128, 128, 4, slices=4)},
    "decode": {ANY: Tiles(16, 64, stages=3)},
    "prefill": {ANY: Tiles(128, 32, threads=256, stages=3)},
}

_HOPPER: Table = {
    "int8": {
        16: Tiles(16, 64, 256, 128, 4),
        64: Tiles(64, 64, 256, 128, 4),
        128: Tiles(128, 128, 128, 256, 6, descriptors=True),
        ANY: Tiles(256, 128, 128, 256, 4, descriptors=True),
    },
    "fp8": {
        16: Tiles(16, 32, 128, 128, 3, slices=4),
        64: Tiles(64, 64, 128, 128, 4, descriptors=True),
        128: Tiles(128, 128, 128, 256, 4, descriptors=True),
        ANY: Tiles(256, 128, 64, 256, 4, descriptors=True),
    },
    "fp8 groups": {
        16: Tiles(16, 32, 128, 128, 3, slices=4),
        64: Tiles(64, 64, 128, 128, 4, descriptors=True),
        ANY: Tiles(128, 128, 128, 256, 4, descriptors=True),
    },
    "native fp8": {
        16: Tiles(16, 64, 256, 128, 4),
        64: Tiles(64, 64, 256, 128, 4),
        128: Tiles(128, 128, 128, 256, 6, descriptors=True),
        ANY: Tiles(256, 128, 128, 256, 4, descriptors=True),
    },
    "native fp8 groups": {
        16: Tiles(16, 64, 128, 128, 8),
        64: Tiles(64, 64, 128, 128, 6),
        ANY: Tiles(128, 64, 128, 128, 4, descriptors=True),
    },
    "int4": {
        16: Tiles(16, 32, 128, 128, 3, slices=4),
        64: Tiles(64, 64, 128, 128, 4, fill=2, descriptors=True),
        ANY: Tiles(128, 64, 128, 128, 3, descriptors=True),
    },
    "experts": {16: Tiles(16, 64, 128, 128, 4), 64: Tiles(64, 128, 64, 128, 4), ANY: Tiles(128, 256, 64, 256, 4)},
    "quantized experts": {16: Tiles(16, 64, 128, 128, 4), ANY: Tiles(64, 128, 128, 256, 4)},
    "lora_shrink": {ANY: Tiles(16, 16, 128, 128, 4, slices=4)},
    "decode": {ANY: Tiles(16, 64, stages=5)},
    "decode codes": {ANY: Tiles(16, 64, stages=5)},
    "prefill": {ANY: Tiles(128, 64, threads=256, stages=5)},
    "prefill codes": {ANY: Tiles(64, 32, stages=3)},
}

_BLACKWELL: Table = _HOPPER | {}

TABLES: dict[str, Table] = {"ampere": _AMPERE, "hopper": _HOPPER, "blackwell": _BLACKWELL, "other": {}}


def tiles_for(kernel: str, rows: float = ANY) -> Tiles:
    configs = TABLES[current_gpu().family].get(kernel) or _DEFAULTS[kernel]
    return next(tiles for most, tiles in configs.items() if rows <= most)
