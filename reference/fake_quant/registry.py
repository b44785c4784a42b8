"""Turns a layer, in place, into a subclass of its own class that has quantizers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from kernproof.reference.fake_quant.config import FORMATS, QuantizerConfig, QuantizerError
from kernproof.reference.fake_quant.parallel import ParallelState, create_parallel_state
from kernproof.reference.fake_quant.quantizer import TensorQuantizer

Quant = TypeVar("Quant", bound=type["QuantModule"])


class QuantModule(nn.Module):
    """A mixin. `_setup` adds the quantizers; one named `<x>weight_quantizer` belongs to the parameter `<x>weight`."""

    parallel_state: ParallelState

    def _setup(self) -> None:
        raise NotImplementedError

    def _split(self, quantizer: str) -> tuple[int, list[int]] | None:
        """If tensor-parallel ranks share the matrix that a quantizer sees: the axis, and this rank's runs along it."""
        return None

    def _add_quantizer(self, name: str, num_experts: int | None = None) -> None:
        config = QuantizerConfig(granularity="channel" if name.endswith("weight_quantizer") else "tensor")
        quantizer = TensorQuantizer(config, num_experts=num_experts, ops=self.ops)
        if name.endswith("output_quantizer"):
            quantizer.disable()
        self.add_module(name, quantizer)

    def _quantizers(self) -> Iterator[tuple[str, TensorQuantizer, Any]]:
        """Each one's name, itself, and its weight or None."""
        for name, child in self.named_children():
            if isinstance(child, TensorQuantizer):
                is_of_weight = name.endswith("weight_quantizer")
                yield name, child, getattr(self, name.removesuffix("_quantizer")) if is_of_weight else None

    def _check_quantizers(self) -> None:
        for name, quantizer, weight in self._quantizers():
            config, split = quantizer.config, self._split(name)
            if not quantizer.is_enabled:
                continue
            if weight is None and config.needs_calibration and config.extent[0] is not None:
                raise QuantizerError(f"{quantizer.name}: scales by token cannot be calibrated. Add dynamic=True")
            block = FORMATS[config.format].block
            step = split and ((1, block) if block else config.extent)[split[0]]
            if split and step and any(run % step for run in split[1]):
                raise QuantizerError(f"{quantizer.name}: this rank's {split[1]} are no whole groups of {step}")

    @torch.no_grad()
    def fold_weight(self, keep_attrs: bool = False) -> None:
        """Quantize the weights in float32, overwrite them, and disable their quantizers. `keep_attrs` keeps amax."""
        for quantizer, weight in self._foldable():
            for expert, matrix in matrices(quantizer, weight):
                matrix.copy_(quantizer(matrix.float(), expert))
            quantizer._state = replace(quantizer._state, enabled=False, folded=True)
            if not keep_attrs:
                quantizer.reset_amax()

    def _foldable(self) -> list[tuple[TensorQuantizer, torch.Tensor]]:
        """It raises what folding would, before anything is overwritten."""
        pairs = [(each, weight) for _, each, weight in self._quantizers() if weight is not None and each.is_enabled]
        for quantizer, weight in pairs:
            if not quantizer._if_quant or quantizer._if_calib:
                raise QuantizerError(f"{quantizer.name} cannot be folded while it is being calibrated")
            for expert, matrix in matrices(quantizer, weight)[:1]:
                quantizer._range(matrix.flatten(0, -2), expert)
        return pairs


def matrices(quantizer: TensorQuantizer, weight: torch.Tensor) -> list[tuple[int | None, torch.Tensor]]:
    """A weight as its quantizer takes it: whole, or expert by expert."""
    return [(None, weight)] if quantizer.num_experts is None else list(enumerate(weight))


class _Registry:
    _classes: ClassVar[dict[type, type[QuantModule]]] = {}

    def register(self, cls_to_key: Mapping[type, str] | type) -> Callable[[Quant], Quant]:
        """A decorator for the `QuantModule` of a layer class, or of the keys of a dict, and of their subclasses."""

        def add(quant_cls: Quant) -> Quant:
            self._classes.update(dict.fromkeys([cls_to_key] if isinstance(cls_to_key, type) else cls_to_key, quant_cls))
            return quant_cls

        return add

    def unregister(self, cls: type) -> None:
        del self._classes[cls]

    def get(self, cls: Any) -> type[QuantModule] | None:
        """The class that a layer of `cls` becomes."""
        mixin: Any = next((self._classes[base] for base in cls.__mro__ if base in self._classes), None)
        return None if mixin is None or issubclass(cls, QuantModule) else _combined(mixin, cls)

    def __contains__(self, item: Any) -> bool:
        return self.get(item if isinstance(item, type) else type(item)) is not None

    def convert(self, module: Any, name: str = "") -> Any:
        """Add the quantizers: int8, yet to be calibrated, and on but for the outputs'. Errors begin with `name`."""
        name = name or getattr(module, "label", type(module).__name__)
        if isinstance(module, QuantModule):
            raise QuantizerError(f"{name} is already quantized")
        if (cls := self.get(type(module))) is None:
            raise QuantizerError(f"{name}: no QuantModule is registered for {type(module).__name__}")
        undo = undoing(module)
        try:
            module.__class__ = cls
            module.parallel_state = create_parallel_state()
            module._setup()
        except BaseException as error:
            undo()
            if isinstance(error, QuantizerError):
                raise QuantizerError(f"{name}: {error}") from None
            raise
        for attribute, quantizer, _ in module._quantizers():
            quantizer.name = f"{name}.{attribute}"
        return module


@cache
def _combined(mixin: Any, cls: type) -> Any:
    return type(f"Quant{cls.__name__}", (mixin, cls), {})


def undoing(module: nn.Module) -> Callable[[], None]:
    """A function that puts back the module's class, attributes and children as they are now."""
    cls, attributes = type(module), vars(module) | {"_modules": dict(module._modules)}

    def undo() -> None:
        module.__class__ = cls
        vars(module).clear()
        vars(module).update(attributes)

    return undo


QuantModuleRegistry = _Registry()
