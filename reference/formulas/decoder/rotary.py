"""Rotary position embedding."""

import torch

from kernproof._schema import (
    FLOATS,
    INDICES,
    ArgumentError,
    Between,
    Call,
    Convention,
    Flag,
    Result,
    Tensor,
    op,
    register,
)


def _fits_a_head(call: Call) -> list[Result]:
    if call.R % 2 or call.R > call.D:
        raise ArgumentError(f"cos_sin must have an even width of at most the head size {call.D}, got {call.R}")
    return []


def pairs_of(heads: torch.Tensor, width: int, interleaved: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the first and the second element of each pair that turns."""
    if interleaved:
        return heads[..., 0:width:2], heads[..., 1:width:2]
    return heads[..., : width // 2], heads[..., width // 2 : width]


@register
@op(
    {
        "positions": Tensor("T", INDICES, values=Between(0, lambda call: call.P - 1)),
        "query": Tensor("T H D", FLOATS, mutated=True),
        "key": Tensor("T G D", lambda call: (call.query.dtype,), mutated=True),
        "cos_sin": Tensor("P R", lambda call: tuple({call.query.dtype: None, torch.float32: None})),
        "interleaved": Flag(),
    },
    infer=_fits_a_head,
    weights=("cos_sin",),
    conventions=(Convention("intermediates", ("f32", "input"), "the precision of cos, sin and each product"),),
)
def rotary_embedding(
    positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor, cos_sin: torch.Tensor, *, interleaved: bool = False
) -> None:
    """In place, each pair (a, b) of each head of query[T, H, D] and key[T, G, D] becomes (a c - b s, b c + a s).

    Row positions[t] of cos_sin[P, R] holds R / 2 cosines c and then R / 2 sines s, in the dtype of the query or in
    float32. Only a head's first R elements turn. Pair i is (i, i + R / 2) as in NeoX and Llama, or `interleaved`
    (2 i, 2 i + 1) as in GPT-J.
    """
    cos, sin = cos_sin[positions, None].double().tensor_split(2, dim=-1)
    for heads in (query, key):
        a, b = pairs_of(heads.to(torch.float64, copy=True), cos_sin.shape[1], interleaved)
        for which, turned in enumerate((a * cos - b * sin, b * cos + a * sin)):
            pairs_of(heads, cos_sin.shape[1], interleaved)[which].copy_(turned)
