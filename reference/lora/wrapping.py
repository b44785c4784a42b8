"""Gives a model's layers slots, and works out what an adapter puts into each."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from kernproof.reference.layers import LogitsProcessor, MLAAttention, ParallelLMHead
from kernproof.reference.loaders.auto import listing
from kernproof.reference.loaders.names import maybe_prefix
from kernproof.reference.loaders.stages import PLACEHOLDERS
from kernproof.reference.lora import linear
from kernproof.reference.lora.adapter import LoRAModel
from kernproof.reference.lora.base import BaseLayerWithLoRA
from kernproof.reference.lora.config import LoRAConfig
from kernproof.reference.lora.vocabulary import LogitsProcessorWithLoRA, VocabParallelEmbeddingWithLoRA

_CLASSES: tuple[type[BaseLayerWithLoRA], ...] = (
    VocabParallelEmbeddingWithLoRA,
    linear.ReplicatedLinearWithLoRA,
    linear.ColumnParallelLinearWithLoRA,
    linear.MergedColumnParallelLinearWithLoRA,
    linear.QKVParallelLinearWithLoRA,
    linear.MergedQKVParallelLinearWithLoRA,
    linear.RowParallelLinearWithLoRA,
    linear.ColumnParallelLinearWithShardedLoRA,
    linear.MergedColumnParallelLinearWithShardedLoRA,
    linear.QKVParallelLinearWithShardedLoRA,
    linear.MergedQKVParallelLinearWithShardedLoRA,
    linear.RowParallelLinearWithShardedLoRA,
)


class Filling(NamedTuple):
    """The arguments of `set_lora`, after the slot."""

    lora_a: Any
    lora_b: Any
    embeddings_tensor: torch.Tensor | None
    lora_bias: Any


class _Site(NamedTuple):
    layer: BaseLayerWithLoRA
    parts: list[str]
    """The names under which an adapter has weights for it, one for each slice."""
    table: Any = None
    """The embedding or the head, whose matrix an adapter may have saved with added tokens."""


def from_layer(
    layer: nn.Module, max_loras: int, lora_config: LoRAConfig, packed_modules_list: list[str], model_config: Any = None
) -> nn.Module:
    """The layer with empty slots around it, or the layer itself if it cannot take an adapter."""
    for kind in _CLASSES:
        if kind.can_replace_layer(layer, lora_config, packed_modules_list, model_config):
            wrapped = kind(layer)
            wrapped.create_lora_weights(max_loras, lora_config, model_config)
            return wrapped
    return layer


class WrappedModel:
    """Replaces the layers of `model`, all of them or none. `sites` is by the name of the module that was replaced."""

    def __init__(self, model: nn.Module, config: LoRAConfig) -> None:
        modules = dict(model.named_modules())
        if any(isinstance(each, BaseLayerWithLoRA) for each in modules.values()):
            raise ValueError("the model already has adapter slots")
        packed = getattr(model, "packed_modules_mapping", {})
        self.elsewhere = tuple(f"{name}." for name, each in modules.items() if isinstance(each, PLACEHOLDERS))
        self.sites: dict[str, _Site] = {}
        # These run on cached latents, whose rows are not the batch's tokens.
        left_alone = {model, *(each.kv_b_proj for each in modules.values() if isinstance(each, MLAAttention))}
        for name, module in modules.items():
            parent, _, last = name.rpartition(".")
            parts = packed.get(last) or [last]
            wrapped = module if module in left_alone else from_layer(module, config.max_loras, config, parts)
            if isinstance(wrapped, BaseLayerWithLoRA):
                table = module if isinstance(wrapped, VocabParallelEmbeddingWithLoRA) else None
                self.sites[name] = _Site(wrapped, [maybe_prefix(parent, each) for each in parts], table)
            elif isinstance(module, LogitsProcessor) and name:
                self._wrap_logits(name, module, modules[parent], config)
        if not self.sites:
            raise ValueError(f"no layer inside this {type(model).__name__} can take an adapter")
        wrappers = {site.layer.base_layer: site.layer for site in self.sites.values()}
        for name, module in list(model.named_modules(remove_duplicate=False)):
            if module in wrappers:
                model.set_submodule(name, wrappers[module])

    def _wrap_logits(self, name: str, processor: LogitsProcessor, parent: nn.Module, config: LoRAConfig) -> None:
        """The head's adapter lives in the processor beside it, which does the multiplying."""
        heads = [(last, each) for last, each in parent.named_children() if isinstance(each, ParallelLMHead)]
        if len(heads) == 1:
            last, head = heads[0]
            wrapped = LogitsProcessorWithLoRA(processor, head.embedding_dim, head.params_dtype, head.weight.device)
            wrapped.create_lora_weights(config.max_loras, config)
            self.sites[name] = _Site(wrapped, [maybe_prefix(name.rpartition(".")[0], last)], head)

    def fillings(self, adapter: LoRAModel) -> dict[str, Filling]:
        """What goes into each site that the adapter changes. Raises ValueError unless all of it fits."""
        self._check_names(adapter)
        added = self._added_tokens(adapter)
        fillings = {}
        for name, site in self.sites.items():
            weights = [adapter.loras.get(part) for part in site.parts]
            if any(weights) or name in added:
                columns = [[getattr(each, kind, None) for each in weights] for kind in ("lora_a", "lora_b", "bias")]
                a, b, bias = columns if len(weights) > 1 else (column[0] for column in columns)
                fillings[name] = Filling(a, b, added.get(name), bias)
                site.layer.check_lora(*fillings[name])
        return fillings

    def _check_names(self, adapter: LoRAModel) -> None:
        names = [part for site in self.sites.values() for part in site.parts]
        known = f"Adapters can change {listing(sorted({name.rpartition('.')[2] for name in names}))}"
        if unknown := self._not_among(adapter.loras, names):
            problem = f"the model has no {listing(unknown)} that takes an adapter"
            raise ValueError(f"{problem}: is this one for another model? {known}")
        tables = [site.parts[0] for site in self.sites.values() if site.table is not None]
        if whole := self._not_among(adapter.saved_embeddings, tables):
            raise ValueError(f"it replaces the weights of {listing(whole)}, which is not supported")
        if (config := adapter._config) is None:
            return
        for target in config.target_modules:
            matches = [name for name in (*names, *adapter.loras) if f".{name}".endswith(f".{target}")]
            if not matches and not any(f".{name}".endswith(f".{target}.") for name in self.elsewhere):
                raise ValueError(f"the target module {target!r} of its config does not exist. {known}")
            missing = [name for name in matches if name not in adapter.loras]
            if missing and config.targets_every_layer:
                raise ValueError(
                    f"it targets {target}, but has no weights for {listing(missing)}: is it for another model?"
                )

    def _not_among(self, given: Iterable[str], names: list[str]) -> list[str]:
        """Modules of other pipeline stages are theirs to check."""
        return [name for name in sorted(set(given).difference(names)) if not f"{name}.".startswith(self.elsewhere)]

    def _added_tokens(self, adapter: LoRAModel) -> dict[str, torch.Tensor]:
        """The rows beyond the base vocabulary, by site. A tied pair may be saved under either name."""
        tables = {name: site for name, site in self.sites.items() if site.table is not None}
        added = {}
        for name, site in tables.items():
            tied = [other for other in tables.values() if other.table.weight is site.table.weight]
            saved = [adapter.saved_embeddings.get(each.parts[0]) for each in (site, *tied)]
            if (matrix := next((each for each in saved if each is not None), None)) is not None:
                _require_base_rows(site.parts[0], site.table, matrix)
                if len(matrix) > site.table.org_vocab_size:
                    added[name] = matrix[site.table.org_vocab_size :]
        return added


def _require_base_rows(name: str, table: Any, matrix: torch.Tensor) -> None:
    """PEFT saves the whole matrix beside an adapter of it. Slots have no room for changes to the original rows."""
    if matrix.ndim != 2 or len(matrix) < table.org_vocab_size or matrix.shape[1] != table.embedding_dim:
        wanted = [table.org_vocab_size, table.embedding_dim]
        raise ValueError(f"its copy of {name} is {list(matrix.shape)}, not {wanted}: is it for another model?")
    span = table.org_span
    ours, theirs = table.weight[: span.length], matrix[span.start : span.start + span.length]
    rounding = max(torch.finfo(each.dtype).eps for each in (ours, theirs))
    blocks = zip(ours.split(4096), theirs.split(4096), strict=True)
    differs = not all(torch.allclose(a.float(), b.to(a.device).float(), rounding, 2.0**-24) for a, b in blocks)
    if table.tp_group.device_group is not None:  # the ranks must agree on which adapters they have
        differs = bool(table.tp_group.all_reduce(torch.tensor(int(differs), device=ours.device), "max"))
    if differs:
        raise ValueError(f"its copy of {name} differs from the model's: it is for another model, or replaces weights")
