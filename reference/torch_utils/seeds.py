"""One seed for every generator."""

import operator
import random

import numpy as np
import torch


def set_random_seed(seed: int | None, data_parallel_index: int = 0) -> None:
    """Seed Python, NumPy and torch on all devices. None changes nothing.

    Replicas that share a seed get unrelated numbers from their `data_parallel_index`; replica 0 uses the seed itself.
    """
    if seed is None:
        return
    seed = operator.index(seed)
    if not 0 <= seed < 2**64:
        raise ValueError(f"a seed must be from 0 to 2^64 - 1, got {seed}")
    if data_parallel_index:
        seed = random.Random(f"{seed}/{data_parallel_index}").getrandbits(64)
    random.seed(seed)
    np.random.seed(seed if seed < 2**32 else divmod(seed, 2**32))
    torch.manual_seed(seed)
