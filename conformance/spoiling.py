"""Ways to spoil one argument of a valid call, read from the op's schema.

Where it can be, a spoiled tensor is a view of the valid one. It then has the address that has just been found valid.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from kernproof._harness.contracts import as_bits
from kernproof._schema import Between, Call, Flag, Integer, OneOf, Op, Real, Tensor

_DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
)
_NEVER_TAKEN = {1: torch.bits8, 2: torch.int16, 4: torch.uint32, 8: torch.float64}
_WILD_INTEGERS = (-1, -2, 1000, 2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63))
_WILD_FLOATS = (0.0, -1.0, math.nan, math.inf, -math.inf)
_OMITTED = object()


class Spoiled(NamedTuple):
    how: str
    value: Any
    is_invalid: bool = True
    """Otherwise only the whole call can tell: another dtype or size may be just as good."""


def spoiled_arguments(op: Op, call: Call, name: str) -> Iterator[Spoiled]:
    kind, value = op.arguments[name], getattr(call, name)
    for other in ("text", [1], b"1", object(), 1j):
        yield Spoiled(f"a {type(other).__name__}", other)
    if value is not None:
        yield Spoiled("None", None, is_invalid=op.defaults.get(name, _OMITTED) is not None)
    if isinstance(kind, Tensor):
        yield from _numbers(kind)
        if isinstance(value, torch.Tensor):
            yield from spoiled_tensors(value, is_written=kind.mutated)
            yield from _other_shapes_and_dtypes(value)
            yield from _contents(kind, call, value)
    else:
        yield Spoiled("a tensor", torch.ones(2, dtype=torch.int64))
        yield Spoiled("an int too long to print", 10**5000)
        yield from _options(kind, value)


def spoiled_buffers(buffer: torch.Tensor) -> Iterator[Spoiled]:
    yield Spoiled("a str", "text")
    yield from spoiled_tensors(buffer, is_written=True)
    yield from (Spoiled(how, value) for how, value, _ in _other_shapes_and_dtypes(buffer))


def spoiled_tensors(tensor: torch.Tensor, *, is_written: bool) -> Iterator[Spoiled]:
    yield Spoiled("a numpy array", as_bits(tensor).cpu().numpy())
    yield Spoiled("of a dtype that no op takes", tensor.view(_NEVER_TAKEN[tensor.itemsize]))
    yield Spoiled("conjugated", tensor.new_zeros(tensor.shape, dtype=torch.complex64).conj())
    yield Spoiled("negated", torch._neg_view(tensor))
    yield Spoiled(
        "sparse", torch.empty(tensor.shape, dtype=tensor.dtype, layout=torch.sparse_coo, device=tensor.device)
    )
    yield Spoiled("nested", torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(2, 2)], layout=torch.jagged))
    yield Spoiled("of rank 6", tensor[(None,) * (6 - tensor.ndim)])
    yield Spoiled("on the meta device", tensor.to("meta"))
    if not tensor.numel():
        return
    yield Spoiled("a wrapper without memory", _Wrapper(tensor))
    yield Spoiled("shrunk where it is", _shrunk_in_place(tensor))
    for size in (0, tensor.nbytes - 1):
        copy = tensor.clone()
        copy.untyped_storage().resize_(size)
        yield Spoiled(f"in a storage resized to {size} bytes", copy)
    if tensor.numel() > 1:
        yield Spoiled("expanded", tensor.as_strided(tensor.shape, [0] * tensor.ndim), is_written)
    if sum(size > 1 for size in tensor.shape) > 1:
        yield Spoiled("with rows that overlap", tensor.as_strided(tensor.shape, [1] * tensor.ndim), is_written)


def overlapping(first: torch.Tensor, second: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Like these two, in one piece of memory: from the same byte on, and with only their ends in common."""
    word = max(first.itemsize, second.itemsize)
    for offset in (0, (first.nbytes - 1) // word * word):
        memory = torch.zeros(first.nbytes + second.nbytes, dtype=torch.uint8, device=first.device)
        one, other = (
            memory[start : start + each.nbytes].view(each.dtype).view(each.shape)
            for start, each in ((0, first), (offset, second))
        )
        yield one, other


def _other_shapes_and_dtypes(tensor: torch.Tensor) -> Iterator[Spoiled]:
    for dtype in _DTYPES:
        if dtype != tensor.dtype:
            same_size = dtype.itemsize == tensor.itemsize and dtype != torch.bool
            yield Spoiled(
                f"{dtype}", tensor.view(dtype) if same_size else tensor.new_zeros(tensor.shape, dtype=dtype), False
            )
    yield Spoiled("with an axis more", tensor[None], False)
    for axis, size in enumerate(tensor.shape):
        if size:
            yield Spoiled(f"without axis {axis}", tensor.select(axis, 0), False)
            yield Spoiled(f"one shorter on axis {axis}", tensor.narrow(axis, 0, size - 1), False)
            yield Spoiled(f"empty on axis {axis}", tensor.narrow(axis, 0, 0), False)
            yield Spoiled(
                f"twice as long on axis {axis}", torch.cat([as_bits(tensor)] * 2, axis).view(tensor.dtype), False
            )


def _contents(kind: Tensor, call: Call, tensor: torch.Tensor) -> Iterator[Spoiled]:
    """The valid tensor itself, with one element changed until the next is asked for."""
    is_index = tensor.dtype in (torch.int32, torch.int64)
    if not tensor.numel() or not (kind.values or is_index):
        return
    low, high = kind.values.limits(call) if isinstance(kind.values, Between) else (-math.inf, math.inf)
    has_range = isinstance(kind.values, Between)
    if tensor.is_floating_point():
        wild: list[float] = [*_WILD_FLOATS, *([high * 1.01] if high < 1e38 else [])]
    else:
        limits = torch.iinfo(tensor.dtype)
        wild = [each for each in (low - 1, high + 1, *_WILD_INTEGERS) if limits.min <= each <= limits.max]
    elements = tensor.view(-1)
    for index, value in enumerate(wild):
        place = (-1, 0, len(elements) // 2)[index % 3]
        before = elements[place].clone()
        elements[place] = value
        yield Spoiled(f"with {value} in place {place}", tensor, has_range and not low <= value <= high)
        elements[place] = before


def _numbers(kind: Tensor) -> Iterator[Spoiled]:
    yield Spoiled("True", True)
    yield Spoiled("an int too long to print", 10**5000)
    yield from (Spoiled(f"{each}", each) for each in (*_WILD_FLOATS, 1e39, 1e-50, 2**127 * 3, -1))
    yield Spoiled("1.0", 1.0, is_invalid=not kind.number)


def _options(kind: Integer | Real | Flag | OneOf, value: Any) -> Iterator[Spoiled]:
    """Python finds 1, 1.0 and True equal, and so would a careless cache."""
    invalid: list[Any]
    doubtful: list[Any]
    if isinstance(kind, Integer):
        invalid = [kind.min - 1, kind.max + 1, 2**64, float(value or 1), True, False, math.nan]
        doubtful = [
            kind.min,
            kind.max,
            kind.max - 1,
            *(each for each in (3, 1000, 2**31, 2**32 + 1) if each < kind.max),
        ]
    elif isinstance(kind, Real):
        invalid, doubtful = [math.nan, math.inf, -math.inf, 1e39, True, 2**128], [kind.min, kind.max, 0]
    elif isinstance(kind, Flag):
        invalid, doubtful = [0, 1, 0.0, 1.0], [not value]
    else:
        invalid, doubtful = ["", "\0", 0, True, torch.float64], [each for each in kind.choices if each != value]
    yield from (Spoiled(repr(each), each) for each in invalid)
    yield from (Spoiled(repr(each), each, False) for each in doubtful)


def _shrunk_in_place(tensor: torch.Tensor) -> torch.Tensor:
    """What is left when the allocator gives a shrunk storage its old address."""
    short = tensor.new_empty(0).set_(tensor.untyped_storage()[: tensor.nbytes - 1])
    return torch.ops.aten._reshape_alias(short, tensor.shape, tensor.stride())


class _Wrapper(torch.Tensor):
    """As DTensor and torchao's quantized tensors are."""

    @staticmethod
    def __new__(cls, like: torch.Tensor) -> "_Wrapper":
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *rest: Any, **options: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{operator} on a wrapper")
