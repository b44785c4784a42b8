"""What every layer with adapters does: it keeps slots, fills them, and knows the current batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from kernproof._schema import dtype_name
from kernproof.reference.lora.batch import PunicaWrapper
from kernproof.reference.lora.config import LoRAConfig, require_count


class BaseLayerWithLoRA(nn.Module):
    """Wraps `base_layer`, and has its public attributes. Slots are buffers that the state dict leaves out."""

    base_layer: Any
    lora_config: LoRAConfig

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.punica_wrapper = PunicaWrapper()
        self.max_loras = 0

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "base_layer":
                raise
            return getattr(self.base_layer, name)

    @classmethod
    def can_replace_layer(
        cls, source_layer: nn.Module, lora_config: LoRAConfig, packed_modules_list: list[str], model_config: Any = None
    ) -> bool:
        """`packed_modules_list` names the parts for which an adapter has separate weights, if there are several."""
        return False

    def create_lora_weights(self, max_loras: int, lora_config: LoRAConfig, model_config: Any = None) -> None:
        """Make `max_loras` empty slots."""
        require_count("max_loras", max_loras, 1)
        dtype, device = self._dtype_and_device()
        dtype = dtype if isinstance(lora_config.lora_dtype, str) else lora_config.lora_dtype
        for name, shape in self._slot_shapes(lora_config).items():
            self.register_buffer(name, torch.zeros(max_loras, *shape, dtype=dtype, device=device), persistent=False)
        self.max_loras, self.lora_config = max_loras, lora_config

    def set_mapping(self, punica_wrapper: PunicaWrapper) -> None:
        self.punica_wrapper = punica_wrapper

    def reset_lora(self, index: int) -> None:
        if type(index) is not int or not 0 <= index < self.max_loras:
            raise ValueError(f"{self._label} has {self.max_loras} slot(s), and so no slot {index!r}")
        for slots in self.buffers(recurse=False):
            slots[index] = 0

    def check_lora(self, lora_a: Any, lora_b: Any, embeddings_tensor: Any = None, lora_bias: Any = None) -> None:
        """Raise ValueError if `set_lora` would. Every rank comes to the same verdict."""
        if not self.max_loras:
            raise ValueError(f"{self._label} has no slots: call create_lora_weights first")
        try:
            self._check(lora_a, lora_b, embeddings_tensor, lora_bias)
        except ValueError as error:
            raise ValueError(f"{self._label}: {error}") from None

    @torch.no_grad()
    def set_lora(
        self, index: int, lora_a: Any, lora_b: Any, embeddings_tensor: Any = None, lora_bias: Any = None
    ) -> None:
        """Clear a slot, and store this rank's share of the whole A [in, r] and B [r, out], which is already scaled.

        A layer of several slices takes a list for each argument, with None for a slice that the adapter leaves alone.
        Weights that do not fit are refused, and the slot stays as it was.
        """
        self.check_lora(lora_a, lora_b, embeddings_tensor, lora_bias)
        self.reset_lora(index)
        self._store(index, lora_a, lora_b, embeddings_tensor, lora_bias)

    def slice_lora_a(self, lora_a: Any) -> Any:
        """This rank's share of A [in, r]."""
        return lora_a

    def slice_lora_b(self, lora_b: Any) -> Any:
        """This rank's share of B [r, out]."""
        return lora_b

    @property
    def _label(self) -> str:
        return getattr(self.base_layer, "prefix", "") or type(self).__name__

    def _dtype_and_device(self) -> tuple[torch.dtype, torch.device]:
        return self.base_layer.params_dtype, next(self.base_layer.parameters()).device

    def _slot_shapes(self, config: LoRAConfig) -> dict[str, tuple[int, ...]]:
        """One slot's shape in each buffer. All have `_a` and `_b`."""
        raise NotImplementedError

    def _check(self, lora_a: Any, lora_b: Any, embeddings_tensor: Any, lora_bias: Any) -> None:
        raise NotImplementedError

    def _store(self, index: int, lora_a: Any, lora_b: Any, embeddings_tensor: Any, lora_bias: Any) -> None:
        raise NotImplementedError

    def _check_tensor(self, name: str, tensor: Any, *shapes: Sequence[int | None]) -> None:
        """It has one of the `shapes`, where None is any size, and values that a slot can hold."""
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            raise ValueError(f"{name} must be a float tensor, got {getattr(tensor, 'dtype', type(tensor).__name__)}")
        if not any(_has_shape(tensor, shape) for shape in shapes):
            wanted = " or ".join(dict.fromkeys(str(list(shape)).replace("None", "any") for shape in shapes))
            raise ValueError(f"{name} must be {wanted}, got {list(tensor.shape)}: is the adapter for another model?")
        if not tensor.to(self._a.dtype).isfinite().all():
            raise ValueError(f"{name} has values that are not finite in {dtype_name(self._a.dtype)}")

    def _check_pair(self, lora_a: Any, lora_b: Any, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """`inputs` and `outputs` are the sizes that may be."""
        if lora_a is None and lora_b is None:
            return
        self._check_tensor("lora_a", lora_a, *((size, None) for size in inputs))
        rank, most = lora_a.shape[1], self.lora_config.max_lora_rank
        if rank > most:
            raise ValueError(f"the adapter has rank {rank}, which is above the slots' max_lora_rank of {most}")
        self._check_tensor("lora_b", lora_b, *((rank, size) for size in outputs))

    def _add_expanded(self, ops: Any, y: torch.Tensor, h: torch.Tensor, slots: torch.Tensor, **options: Any) -> None:
        """y += B h. Slots of another dtype make their sums apart, so that y is never rounded to theirs."""
        added = y if y.dtype == self._b.dtype else torch.zeros_like(y, dtype=self._b.dtype)
        ops.lora_expand(added, h, self._b, slots, **options)
        if added is not y:
            y += added


def _has_shape(tensor: torch.Tensor, shape: Sequence[int | None]) -> bool:
    return tensor.ndim == len(shape) and all(
        want in (None, size) for want, size in zip(shape, tensor.shape, strict=True)
    )


def put(slot: torch.Tensor, matrix: torch.Tensor | None) -> None:
    """Into the first rows and columns of a slot that is all zeros."""
    if matrix is not None:
        slot[: matrix.shape[0], : matrix.shape[1]] = matrix
