"""Put new tokens' keys and values into their slots."""

import torch

from kernproof._schema import FLOATS, INDICES, Between, Call, Tensor, op


def _like_key(call: Call) -> tuple[torch.dtype]:
    return (call.key.dtype,)


@op(
    {
        "key": Tensor("T H D", FLOATS),
        "value": Tensor("T H D", _like_key),
        "key_cache": Tensor("blocks size H D", _like_key, mutated=True),
        "value_cache": Tensor("blocks size H D", _like_key, mutated=True),
        "slots": Tensor("T", INDICES, values=Between(-1, lambda call: call.blocks * call.size - 1)),
    }
)
def kv_write(
    key: torch.Tensor, value: torch.Tensor, key_cache: torch.Tensor, value_cache: torch.Tensor, slots: torch.Tensor
) -> None:
    """Copy token t of key[T, H, D] and value to slot `slots[t]` of the caches [blocks, size, H, D], bit for bit.

    Slot s is place s % size of block s // size. Slot -1 writes nothing. Every other slot keeps its bytes.
    Tokens must have different slots: what a slot holds after two of them is not specified.
    """
    blocks, size = key_cache.shape[:2]
    written = (slots >= 0) & (slots.long() < blocks * size)
    block, place = slots[written] // size, slots[written] % size
    key_cache[block, place] = key[written]
    value_cache[block, place] = value[written]
