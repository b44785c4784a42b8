"""The three kinds of contract: exact, bounded and valid. Each raises `Violation`."""

import math
from collections.abc import Mapping, Sequence

import torch

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Measures(dict[str, float]):
    """The largest value so far of what judges measure: "error" as a share of its bound, and a sampler's "1/bias"."""

    def note(self, name: str, value: float) -> None:
        self[name] = max(self.get(name, 0.0), value)


measured = Measures()
"""During one case."""


class Violation(Exception):
    """`wrong` marks the offending elements of the tensor `name`, and broadcasts with `got` and `expected`."""

    def __init__(
        self,
        name: str,
        rule: str,
        wrong: torch.Tensor,
        got: torch.Tensor,
        expected: torch.Tensor | None = None,
        *,
        cause: str | None = None,
        hints: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        """`cause` is a diagnosis that only the spec can make. `hints` are settings of conventions worth trying."""
        super().__init__(f"{name} {rule}")
        self.name, self.rule, self.cause, self.hints = name, rule, cause, dict(hints or {})
        self.wrong = torch.atleast_1d(wrong)
        self.got = got.broadcast_to(self.wrong.shape)
        self.expected = None if expected is None else expected.broadcast_to(self.wrong.shape)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS[tensor.itemsize])


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(as_bits(first), as_bits(second))


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def exact(name: str, got: torch.Tensor, expected: torch.Tensor, *, any_nan: bool = True) -> None:
    """The same bits. With `any_nan` one NaN is as good as another, since moving one may change its payload."""
    if same_bits(got, expected):
        return
    right = as_bits(got) == as_bits(expected)
    if any_nan and got.is_floating_point():
        right |= got.float().isnan() & expected.float().isnan()
    require(name, "must match the reference bit for bit", right, got, expected)


def bounded(name: str, got: torch.Tensor, true: torch.Tensor, error: torch.Tensor | float) -> None:
    """Each element is what some number within `error` of the float64 `true` rounds to, in the dtype of `got`.

    So `error` covers everything before the last rounding, whose own share (and overflow) is exact here.
    Where `true` is NaN or infinite, `got` must be the same. An error that is NaN, having been computed from one, allows
    `true` alone.
    """
    slack = torch.where(true.isfinite(), error, 0.0)
    slack.masked_fill_(slack.isnan(), 0.0)
    low, high = (true - slack).to(got.dtype).double(), (true + slack).to(got.dtype).double()
    wide = got.double()
    right = ((low <= wide) & (wide <= high)) | (true.isnan() & wide.isnan())
    if got.itemsize < 4 and not right.all():
        right |= (wide == _rounded_once(true - slack, got.dtype)) | (wide == _rounded_once(true + slack, got.dtype))
    if right.all():
        note_error(got, true, slack)
    else:
        wrong = ~right
        truncated = (wide.abs() < true.abs()) & (true - wide).abs().le(
            slack + 2 * unit_roundoff(got.dtype) * true.abs()
        )
        cause = "truncates the result instead of rounding it" if truncated[wrong].all() else None
        rule = f"must be within its error bound of the true value (+-{slack[wrong][0]:.3g} before rounding)"
        raise Violation(name, rule, wrong, got, true, cause=cause)


def _rounded_once(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """torch goes through float32, where a number beside a tie lands on it. Rounding to odd there keeps its side."""
    single = x.float()
    towards = torch.where(x > single, math.inf, -math.inf).float()
    is_kept = (single == x) | (as_bits(single) & 1 == 1)
    return single.where(is_kept, single.nextafter(towards)).to(dtype).double()


def note_error(got: torch.Tensor, true: torch.Tensor, error: torch.Tensor) -> None:
    """Of a result that has passed: the share of `error` that it must have used before its last rounding."""
    got, true, error = (each.flatten() for each in torch.broadcast_tensors(got, true, error))
    if len(got):
        neighbour = torch.nextafter(got, torch.where(true > got, math.inf, -math.inf).to(got.dtype))
        beyond_rounding = (true - got).abs_().sub_((neighbour - got).abs_(), alpha=0.5)
        measured.note("error", min(float(beyond_rounding.div_(error).nan_to_num_(0.0, 0.0, 0.0).max()), 1.0))


def require(name: str, rule: str, right: torch.Tensor, got: torch.Tensor, expected: torch.Tensor | None = None) -> None:
    """For ops with several right answers: `rule` ("must ...") holds wherever `right` is true."""
    if not right.all():
        raise Violation(name, rule, ~right, got, expected)
