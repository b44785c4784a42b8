"""Mixture of experts: each expert is w2(activation(w1 x) * w3 x), with w1 and w3 fused as w13."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from kernproof.reference.formulas.decoder.routing import SCORING
from kernproof.reference.formulas.moe import ACTIVATIONS
from kernproof.reference.layers.base import Layer
from kernproof.reference.layers.methods import QuantizationConfig, method_for
from kernproof.reference.layers.moe_method import UnquantizedFusedMoEMethod
from kernproof.reference.layers.shards import (
    LoadedNames,
    Span,
    check_loadable,
    copy_span,
    default_weight_loader,
    set_weight_attrs,
)

_SHARDS = {"w13_weight": ("w1", "w3"), "w2_weight": ("w2",)}
_SPELLINGS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_STACKED_SPELLINGS = {"gate_up_proj": "w13_weight", "down_proj": "w2_weight"}
_ONE_EXPERT = re.compile(r"([0-9]+)\.(w[123]|gate_proj|up_proj|down_proj)\.weight")


class FusedMoE(Layer):
    """Ranks share each expert's intermediate axis or, with `enable_expert_parallel`, hold whole experts."""

    def __init__(
        self,
        num_experts: int,
        top_k: int,
        hidden_size: int,
        intermediate_size: int,
        params_dtype: torch.dtype | None = None,
        *,
        reduce_results: bool = True,
        renormalize: bool = True,
        use_grouped_topk: bool = False,
        num_expert_group: int | None = None,
        topk_group: int | None = None,
        quant_config: QuantizationConfig | None = None,
        prefix: str = "",
        custom_routing_function: Callable[..., tuple[torch.Tensor, torch.Tensor]] | None = None,
        scoring_func: str = "softmax",
        routed_scaling_factor: float = 1.0,
        e_score_correction_bias: torch.Tensor | None = None,
        activation: str = "silu",
        enable_expert_parallel: bool = False,
        disable_tp: bool = False,
        ops: Any = None,
    ) -> None:
        super().__init__(prefix, ops, disable_tp)
        for what, given, known in (("activation", activation, ACTIVATIONS), ("scoring_func", scoring_func, SCORING)):
            if given not in known:
                raise ValueError(f"{self.label}: {what} must be one of {', '.join(known)}, got {given!r}")
        self.groups = (num_expert_group or 0, topk_group or 0) if use_grouped_topk else None
        count, kept = self.groups or (1, 1)
        if not 0 < kept <= count or num_experts % count:
            raise ValueError(f"{self.label}: cannot keep {kept} of {count} equal groups of {num_experts} experts")
        if not 0 < top_k <= num_experts // count * kept:
            raise ValueError(f"{self.label}: top_k is {top_k}, but {num_experts // count * kept} experts compete")
        self.global_num_experts, self.top_k, self.hidden_size = num_experts, top_k, hidden_size
        self.reduce_results, self.renormalize, self.activation = reduce_results, renormalize, activation
        self.scoring_func, self.routed_scaling_factor = scoring_func, routed_scaling_factor
        self.custom_routing_function, self.e_score_correction_bias = custom_routing_function, e_score_correction_bias
        self.params_dtype = params_dtype or torch.get_default_dtype()

        self.use_ep = enable_expert_parallel and self.tp_size > 1
        if self.use_ep:
            first, end = (num_experts * rank // self.tp_size for rank in (self.tp_rank, self.tp_rank + 1))
            self.expert_span = Span(num_experts, first, end - first)
            self.intermediate_span = Span(intermediate_size, 0, intermediate_size)
        else:
            self.expert_span = Span(num_experts, 0, num_experts)
            self.intermediate_span = self.share(intermediate_size, "intermediate_size")
        self.local_num_experts = self.expert_span.length
        self.intermediate_size_per_partition = self.intermediate_span.length

        self.quant_method = method_for(self, quant_config, prefix, UnquantizedFusedMoEMethod())
        sizes = (self.local_num_experts, hidden_size, self.intermediate_size_per_partition)
        self.quant_method.create_weights(self, *sizes, self.params_dtype, weight_loader=self.weight_loader)
        for name, shards in _SHARDS.items():
            shard_ids = tuple((expert, shard) for expert in range(num_experts) for shard in shards)
            set_weight_attrs(self.get_parameter(name), {"shard_ids": shard_ids})

    def weight_loader(
        self, param: torch.Tensor, loaded_weight: torch.Tensor, weight_name: str, shard_id: str, expert_id: int
    ) -> None:
        """Keep this rank's share of one expert's "w1" (gate), "w3" (up) or "w2" (down)."""
        if shard_id not in ("w1", "w2", "w3") or not 0 <= expert_id < self.global_num_experts:
            raise ValueError(f"there is no {shard_id!r} of expert {expert_id} among {self.global_num_experts} experts")
        span, dim = self.intermediate_span, int(shard_id == "w2")
        shape = [self.hidden_size, span.total] if dim else [span.total, self.hidden_size]
        check_loadable(loaded_weight, shape, param.dtype)
        if 0 <= (local := expert_id - self.expert_span.start) < self.local_num_experts:
            span = replace(span, offset=span.length if shard_id == "w3" else 0)
            copy_span(self.ops, param[local], loaded_weight, dim, span)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        """Takes `3.gate_proj.weight`, `3.w1.weight` and the like, or all experts stacked as `gate_up_proj`..."""
        loaded = LoadedNames()
        for name, tensor in weights:
            if name not in _SHARDS and name in (others := self.state_dict(keep_vars=True)):
                loaded.note(name)
                getattr(others[name], "weight_loader", default_weight_loader)(others[name], tensor)
                continue
            for expert, shard, matrix in self._matrices(name, tensor):
                target = "w2_weight" if shard == "w2" else "w13_weight"
                loaded.note(target, [(expert, shard)])
                self.weight_loader(self.get_parameter(target), matrix, name, shard, expert)
        return loaded

    def _matrices(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[int, str, torch.Tensor]]:
        if match := _ONE_EXPERT.fullmatch(name):
            yield int(match[1]), _SPELLINGS.get(match[2], match[2]), tensor
        elif shards := _SHARDS.get(_STACKED_SPELLINGS.get(name, name)):
            hidden, width = self.hidden_size, self.intermediate_span.total
            shape = (hidden, width) if shards == ("w2",) else (2 * width, hidden)
            check_loadable(tensor, [self.global_num_experts, *shape], tensor.dtype)
            for expert, stacked in enumerate(tensor):
                yield from ((expert, *pair) for pair in zip(shards, stacked.chunk(len(shards)), strict=True))
        else:
            known = f"N.{{w1,w2,w3,{','.join(_SPELLINGS)}}}.weight, {', '.join([*_STACKED_SPELLINGS, *_SHARDS])}"
            raise ValueError(f"{self.label} has no weight named {name!r}. It takes {known}")

    def select_experts(
        self, hidden_states: torch.Tensor, router_logits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """(float32 weights, experts), both [T, top_k]. Experts are counted over all ranks."""
        if self.custom_routing_function:
            weights, experts = self.custom_routing_function(
                hidden_states=hidden_states, gating_output=router_logits, topk=self.top_k, renormalize=self.renormalize
            )
        else:
            weights, ids = self.call("moe_route", router_logits, self.top_k, **self._routing_options())
            experts = ids.long()
        return weights.float() * self.routed_scaling_factor, experts

    def _routing_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"scoring": self.scoring_func, "renormalize": bool(self.renormalize)}
        if self.e_score_correction_bias is not None:
            options["bias"] = self.e_score_correction_bias.float()
        return options | dict(zip(("num_groups", "top_groups"), self.groups or (), strict=False))

    def forward(self, hidden_states: torch.Tensor, router_logits: torch.Tensor) -> Any:
        wanted = [*hidden_states.shape[:-1], self.global_num_experts]
        if list(router_logits.shape) != wanted:
            raise ValueError(f"{self.label}: router_logits must have shape {wanted}, got {list(router_logits.shape)}")
        x = torch.atleast_2d(hidden_states).flatten(0, -2)
        weights, experts = self.select_experts(x, router_logits.reshape(-1, self.global_num_experts))
        local = experts - self.expert_span.start
        local = local.masked_fill((local < 0) | (local >= self.local_num_experts), -1)
        output = self.quant_method.apply(self, x, weights, local).reshape(hidden_states.shape)
        return self.tp_group.all_reduce(output) if self.reduce_results else output

    def extra_repr(self) -> str:
        return f"experts={self.local_num_experts} of {self.global_num_experts}, top_k={self.top_k}"


class SharedFusedMoE(FusedMoE):
    """Also runs `shared_experts` on every token, and returns (their output, the routed output).

    Their output is returned as it comes: whether it is summed over ranks is their own `reduce_results`.
    """

    def __init__(self, shared_experts: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.shared_experts = shared_experts

    def forward(self, hidden_states: torch.Tensor, router_logits: torch.Tensor) -> Any:
        shared = None if self.shared_experts is None else self.shared_experts(hidden_states)
        return shared, super().forward(hidden_states, router_logits)
