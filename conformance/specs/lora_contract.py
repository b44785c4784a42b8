"""The contract of the LoRA ops: sums in float32, in any order, held against float64.

A sum of n non-zero products may be off by (n + 2) * 2^-24 times the sum of their sizes: each product passes at
most n roundings, and the scale brings two more. Small whole numbers add up exactly in every order, so their sums
get no allowance at all. What is added to y may first be rounded to y's dtype, as PEFT and vLLM do.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from kernproof._harness import bounded, require
from kernproof._harness.contracts import note_error
from kernproof.conformance.specs.roundings import F32, TINY

_SMALLEST = 2.0**-149


class Sums(NamedTuple):
    """One float64 entry for each token and each row of its adapter."""

    true: torch.Tensor
    size: torch.Tensor
    """The sum of the products' absolute values."""
    terms: torch.Tensor
    """No fewer than the products that are not zero."""
    lost: torch.Tensor
    """What underflow and the declared conventions may cost."""

    def scaled(self, scale: float) -> "Sums":
        return Sums(self.true * scale, self.size * abs(scale), self.terms, self.lost * max(abs(scale), 1.0))

    def error(self, is_whole: bool, start: torch.Tensor | float = 0.0) -> torch.Tensor:
        """`start` is the size of what the accumulator may hold before the first product."""
        roundings, size = (self.terms + 2) * F32, self.size + start
        error = roundings / (1 - roundings) * size + self.lost
        is_exact = (self.size == 0) | (size <= 2**24 if is_whole else False)
        return error.masked_fill_(is_exact, 0.0)


def sums_of(rows: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, conventions: Mapping[str, Any]) -> Sums:
    """Of rows[t] times each row of weights[ids[t]]. Zeros where the id is -1."""
    places = (ids >= 0).nonzero()[:, 0]
    places = places[ids[places].argsort(stable=True)]
    used, which, counts = ids[places].unique_consecutive(return_inverse=True, return_counts=True)
    left, right = rows[places].double(), weights[used].double()

    def product(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        groups = zip(first.split(counts.tolist()), second.mT, strict=True)
        return torch.cat([first.new_empty(0, second.shape[1]), *(tokens @ matrix for tokens, matrix in groups)])

    left_size, right_size = left.abs(), right.abs()
    terms = torch.minimum(left.count_nonzero(1)[:, None], right.count_nonzero(2)[which]).double()
    # A product or an atomic addition may flush to zero, and a factor may underflow where it meets the scale first.
    lost = (terms + 2) * TINY + _SMALLEST * (left_size.sum(1, keepdim=True) + right_size.sum(2)[which])
    if conventions.get("products") == "tf32" or conventions.get("subnormals") == "flush":
        left_doubt, right_doubt = _doubt(left, conventions), _doubt(right, conventions)
        lost += product(left_doubt, right_size + right_doubt) + product(left_size, right_doubt)
    live = (product(left, right), product(left_size, right_size), terms, lost)
    return Sums(*(each.new_zeros(len(ids), weights.shape[1]).index_copy_(0, places, each) for each in live))


def _doubt(factors: torch.Tensor, conventions: Mapping[str, Any]) -> torch.Tensor:
    """How far each factor may have moved before it is multiplied."""
    size, doubt = factors.abs(), torch.zeros_like(factors)
    if conventions["products"] == "tf32":
        is_cut = factors.float().view(torch.int32) & 0x1FFF != 0
        doubt = size.clamp(min=TINY) * 2.0**-10 * is_cut
    return torch.where(size < TINY, size, doubt) if conventions["subnormals"] == "flush" else doubt


def check_shrunk(got: torch.Tensor, sums: Sums, ids: torch.Tensor, is_whole: bool) -> None:
    require("h", "must be zero where the id is -1", (ids >= 0)[:, None] | (got == 0), got, sums.true)
    shown = ~sums.true.isfinite() & ~got.isfinite()
    bounded("h", torch.where(shown, sums.true.float(), got), sums.true, sums.error(is_whole))


def check_added(
    got: torch.Tensor, before: torch.Tensor, sums: Sums, ids: torch.Tensor, offset: int, is_whole: bool, stores: str
) -> None:
    """`got` is `before` with the sums added to its columns from `offset` on."""
    window = slice(offset, offset + sums.true.shape[1])
    is_kept = (got == before) | (got.isnan() & before.isnan())
    require("y", "must stay as it was where the id is -1", is_kept | (ids >= 0)[:, None], got, before)
    is_kept[:, window] = True
    require("y", f"must stay as it was outside columns {window.start} to {window.stop - 1}", is_kept, got, before)

    truncates = stores == "truncate" and got.dtype == torch.bfloat16

    def rounded(value: torch.Tensor) -> torch.Tensor:
        single = value.float()
        return (single.view(torch.int32) & -0x10000).view(torch.float32) if truncates else single.to(got.dtype).float()

    start, result = before[:, window].double(), got[:, window].float()
    true, error = start + sums.true, sums.error(is_whole, start.abs())
    right = (rounded(true - error) <= result) & (result <= rounded(true + error))
    if right.all():
        return None if truncates else note_error(got[:, window], true, error)
    alone = sums.error(is_whole)
    right |= (rounded(start + rounded(sums.true - alone)) <= result) & (
        result <= rounded(start + rounded(sums.true + alone))
    )
    right |= ~true.isfinite() & ~result.isfinite()
    if right.all():
        return None
    # Only now at the whole width, so that the report gives places in y.
    is_kept[:, window], expected, allowed = right, before.double(), torch.zeros_like(before, dtype=torch.float64)
    expected[:, window], allowed[:, window] = true, error
    if not truncates:
        bounded("y", torch.where(is_kept, expected.to(got.dtype), got), expected, allowed)
    return require("y", "must be within its error bound of the true value", is_kept, got, expected)
