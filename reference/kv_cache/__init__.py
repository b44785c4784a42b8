"""The paged cache of attention keys and values."""

from kernproof.reference.kv_cache.write import kv_write

__all__ = [
    "kv_write",
]
