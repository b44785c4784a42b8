"""Python functions as torch operators, and the layer names that such operators take."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.library import Library

from kernproof.reference.torch_utils.versions import is_torch_equal_or_newer

_HAS_OPAQUE_TYPES = is_torch_equal_or_newer("2.11.0.dev")
_LIBRARY = Library("kernproof", "FRAGMENT")

if TYPE_CHECKING or not _HAS_OPAQUE_TYPES:
    _Opaque = object
else:
    from torch._opaque_base import OpaqueBase as _Opaque


class LayerName(_Opaque):
    """A name that torch.compile takes as an input, so layers that differ only in name share one compilation.

    Make it outside compiled code, as `LayerNameType(prefix)`, and read it inside the operator, as `str(name)`. That
    also works before torch 2.11, where `LayerNameType` is `str`. Compiled code may only pass it on: the compiler does
    not look at the name again, so a comparison there keeps the first layer's answer.
    """

    def __init__(self, value: str) -> None:
        self.value = str(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LayerName) and self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return f"LayerName({self.value!r})"


if _HAS_OPAQUE_TYPES:
    from torch._library.opaque_object import register_opaque_type

    # The compiler guards a "value" type by equality, even a hoisted one, and would trace again for each name.
    register_opaque_type(LayerName, typ="reference")

if TYPE_CHECKING:
    LayerNameType = LayerName
else:
    LayerNameType = LayerName if _HAS_OPAQUE_TYPES else str


def direct_register_custom_op(
    op_name: str,
    op_func: Callable[..., Any],
    mutates_args: Iterable[str] | None = None,
    fake_impl: Callable[..., Any] | None = None,
    target_lib: Library | None = None,
    dispatch_key: str | None = None,
    tags: tuple[torch.Tag, ...] = (),
) -> None:
    """Register `op_func` as `torch.ops.kernproof.<op_name>`, without the wrappers of `torch.library.custom_op`.

    The schema comes from the annotations. The operator serves every device unless `dispatch_key` names one, and has no
    gradient. `fake_impl` gives the compiler the results' shapes, if there are results. With a `target_lib`, the
    operator has that library's namespace and lives as long as it does.
    """
    library = _LIBRARY if target_lib is None else target_lib
    key = dispatch_key or "CompositeExplicitAutograd"
    # A definition cannot be taken back, so whatever can fail is tried before it.
    if not op_name.isidentifier():
        raise ValueError(f"an operator's name must be an identifier, got {op_name!r}")
    if torch._C._parse_dispatch_key(key) is None:
        raise ValueError(f"unknown dispatch key {key!r}; the usual ones are CPU, CUDA and XPU")
    if fake_impl is not None and not callable(fake_impl):
        raise TypeError(f"fake_impl must be a function, got {type(fake_impl).__name__}")
    if hasattr(getattr(torch.ops, library.ns), op_name):
        raise ValueError(f"torch.ops.{library.ns}.{op_name} exists already")
    schema = torch.library.infer_schema(op_func, mutates_args=tuple(mutates_args or ()))

    def without_fake_impl(*arguments: Any, **options: Any) -> None:
        # Otherwise torch would run op_func, which may follow raw pointers, on tensors that have no memory.
        if not schema.endswith("-> ()"):
            raise NotImplementedError(f"{op_name} returns something, so it needs a fake_impl to be traced")

    library.define(op_name + schema, tags=tags)
    library.impl(op_name, op_func, key)
    torch.library.register_fake(f"{library.ns}::{op_name}", fake_impl or without_fake_impl, lib=library)
