"""Any number of adapters, which take turns in a model's slots."""

from collections import OrderedDict
from collections.abc import Collection

from torch import nn

from kernproof.reference.lora.adapter import LoRAModel
from kernproof.reference.lora.base import BaseLayerWithLoRA
from kernproof.reference.lora.batch import LoRAMapping, PunicaWrapper
from kernproof.reference.lora.config import LoRAConfig
from kernproof.reference.lora.wrapping import Filling, WrappedModel


class LoRAModelManager:
    """Gives the layers of a loaded `model` slots, in place. Every rank must make the same calls.

    An adapter is added once, and is active while it has a slot. When none is free, the active adapter that was
    used least recently gives up its own. A call that raises has changed nothing.
    """

    def __init__(self, model: nn.Module, lora_config: LoRAConfig) -> None:
        self.model, self.lora_config = model, lora_config
        self._wrapped = WrappedModel(model, lora_config)
        self.modules: dict[str, BaseLayerWithLoRA] = {name: site.layer for name, site in self._wrapped.sites.items()}
        self.punica_wrapper = PunicaWrapper(next(model.parameters()).device)
        for layer in self.modules.values():
            layer.set_mapping(self.punica_wrapper)
        self._added: dict[int, tuple[LoRAModel, dict[str, Filling]]] = {}
        self._slots: OrderedDict[int, int] = OrderedDict()  # by adapter, the least recently used first
        self._pinned: set[int] = set()
        self._in_batch: Collection[int] = ()

    @property
    def lora_index_to_id(self) -> list[int | None]:
        """The adapter in each slot."""
        holders = {slot: adapter for adapter, slot in self._slots.items()}
        return [holders.get(slot) for slot in range(self.lora_config.max_loras)]

    def list_adapters(self) -> dict[int, LoRAModel]:
        return {adapter_id: adapter for adapter_id, (adapter, _) in self._added.items()}

    def get_adapter(self, adapter_id: int) -> LoRAModel | None:
        return self.list_adapters().get(adapter_id)

    def add_adapter(self, adapter: LoRAModel) -> bool:
        """Check that it fits the model and the slots, and keep it. False if this very adapter is here already."""
        if (present := self.get_adapter(adapter.id)) is adapter:
            return False
        if present is not None:
            raise ValueError(f"another adapter has the id {adapter.id}: remove that one first")
        try:
            self._added[adapter.id] = adapter, self._wrapped.fillings(adapter)
        except ValueError as error:
            raise ValueError(f"adapter {adapter.id}: {error}") from None
        return True

    def activate_adapter(self, adapter_id: int) -> bool:
        """Give it a slot, and count that as a use. False if it had one."""
        had_one = adapter_id in self._slots
        self._activate([adapter_id])
        return not had_one

    def pin_adapter(self, adapter_id: int) -> bool:
        """Activate it, and never evict it. It stays until it is deactivated or removed."""
        self._activate([adapter_id])
        self._pinned.add(adapter_id)
        return True

    def deactivate_adapter(self, adapter_id: int) -> bool:
        """Empty its slot. False if it had none."""
        if adapter_id not in self._slots:
            return False
        if adapter_id in self._in_batch:
            self.punica_wrapper.invalidate(f"adapter {adapter_id} of the current batch has left its slot")
        self._pinned.discard(adapter_id)
        slot = self._slots.pop(adapter_id)
        for layer in self.modules.values():
            layer.reset_lora(slot)
        return True

    def remove_adapter(self, adapter_id: int) -> bool:
        """Forget it. False if it was not here."""
        self.deactivate_adapter(adapter_id)
        return self._added.pop(adapter_id, None) is not None

    def remove_all_adapters(self) -> None:
        for adapter_id in list(self._added):
            self.remove_adapter(adapter_id)

    def set_adapter_mapping(self, mapping: LoRAMapping) -> None:
        """Activate the adapters of the next batch, and tell the layers each token's slot."""
        self._activate(mapping.adapter_ids)
        self.punica_wrapper.update_metadata(mapping, self.lora_index_to_id)
        self._in_batch = mapping.adapter_ids

    def _activate(self, wanted: list[int]) -> None:
        if unknown := [each for each in wanted if each not in self._added]:
            raise ValueError(f"there is no adapter {unknown[0]!r}; the ones added are {sorted(self._added)}")
        staying, room = self._pinned.union(wanted), self.lora_config.max_loras
        if len(staying) > room:
            pinned = f" beside the pinned {sorted(self._pinned)}" if len(staying) > len(wanted) else ""
            raise ValueError(
                f"the adapters {sorted(wanted)}{pinned} need {len(staying)} slots, but max_loras is {room}"
            )
        for adapter_id in wanted:
            if adapter_id not in self._slots:
                if len(self._slots) == room:
                    self.deactivate_adapter(next(each for each in self._slots if each not in staying))
                self._fill(self.lora_index_to_id.index(None), adapter_id)
            self._slots.move_to_end(adapter_id)

    def _fill(self, slot: int, adapter_id: int) -> None:
        fillings = self._added[adapter_id][1]
        for name, layer in self.modules.items():
            if name in fillings:
                layer.set_lora(slot, *fillings[name])
            else:  # an interrupted fill may have left something there
                layer.reset_lora(slot)
        self._slots[adapter_id] = slot
