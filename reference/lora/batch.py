"""Which adapter each token of a batch has, and in which slot that is."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch


@dataclass(frozen=True)
class LoRAMapping:
    """Adapter ids, with 0 for none: `index_mapping` for each token, `prompt_mapping` for each row of the logits."""

    index_mapping: Sequence[int]
    prompt_mapping: Sequence[int] = ()
    is_prefill: bool = False
    """Changes nothing here: the ops take tokens in any order."""

    def __post_init__(self) -> None:
        for name in ("index_mapping", "prompt_mapping"):
            try:
                ids = tuple(map(operator.index, getattr(self, name)))
            except TypeError:
                raise ValueError(f"{name} must be a sequence of whole numbers: adapter ids, or 0 for none") from None
            if min(ids, default=0) < 0:
                raise ValueError(f"{name} has the id {min(ids)}, but adapter ids are positive, and 0 is none")
            object.__setattr__(self, name, ids)

    @classmethod
    def for_requests(cls, adapter_ids: Sequence[int], token_counts: Sequence[int], *, last_only: bool = False) -> Self:
        """Requests one after the other. Logits are taken after every token, or after each request's last."""
        if len(adapter_ids) != len(token_counts) or min(token_counts, default=0) < 0:
            raise ValueError(
                f"the adapters {list(adapter_ids)} need one count of tokens each, got {list(token_counts)}"
            )
        requests = [(each, count) for each, count in zip(adapter_ids, token_counts, strict=True) if count]
        by_token = [each for each, count in requests for _ in range(count)]
        return cls(by_token, [each for each, _ in requests] if last_only else by_token)

    @property
    def adapter_ids(self) -> list[int]:
        """Those in use, each once."""
        return [each for each in dict.fromkeys((*self.index_mapping, *self.prompt_mapping)) if each]


class PunicaWrapper:
    """The slot of each token of the current batch, which all layers of a model share. At first nobody has one."""

    def __init__(self, device: torch.device | str | None = None) -> None:
        self.device = device
        self.token_lora_indices: torch.Tensor | None = None
        self.sampler_indices: torch.Tensor | None = None
        self.no_lora = True
        self._refusal: str | None = None

    def update_metadata(self, mapping: LoRAMapping, lora_index_to_id: Sequence[int | None]) -> None:
        """Call it for every batch, and again whenever an adapter of the batch changes its slot."""
        slots = {adapter: slot for slot, adapter in enumerate(lora_index_to_id) if adapter} | {0: -1}
        if missing := [each for each in mapping.adapter_ids if each not in slots]:
            raise ValueError(f"adapter {missing[0]} is in no slot; the slots hold {list(lora_index_to_id)}")
        self.token_lora_indices, self.sampler_indices = (
            torch.tensor([slots[each] for each in ids], dtype=torch.int64, device=self.device)
            for ids in (mapping.index_mapping, mapping.prompt_mapping)
        )
        self.no_lora, self._refusal = not mapping.adapter_ids, None

    def invalidate(self, reason: str) -> None:
        """Until the next update, layers raise instead of using a slot that holds something else by now."""
        self._refusal = reason

    def slots_of(self, rows: int, device: torch.device, *, logits: bool = False) -> torch.Tensor | None:
        """For a layer that was given so many rows: their slots, or None if no row has an adapter."""
        if self._refusal:
            raise RuntimeError(f"{self._refusal}: set the batch's mapping again")
        slots = self.sampler_indices if logits else self.token_lora_indices
        if self.no_lora or slots is None:
            return None
        if len(slots) != rows:
            name = "prompt_mapping" if logits else "index_mapping"
            raise ValueError(f"the batch has {rows} rows, but the LoRA {name} has {len(slots)}")
        return slots.to(device)
