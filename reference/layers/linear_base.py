"""A linear layer's shards, and the one loader that serves every way of cutting and storing its weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from kernproof.reference.layers.base import Layer
from kernproof.reference.layers.methods import QuantizationConfig, UnquantizedLinearMethod, method_for
from kernproof.reference.layers.shards import Span, check_loadable, copy_span, new_parameter

ShardId = int | str
Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor | None]


class LinearBase(Layer):
    """`output_spans` has this rank's rows of each fused part, by shard id. `input_span` has its columns."""

    bias: nn.Parameter | None

    def __init__(
        self,
        skip_bias_add: bool,
        params_dtype: torch.dtype | None,
        quant_config: QuantizationConfig | None,
        prefix: str,
        return_bias: bool,
        disable_tp: bool,
        ops: Any,
    ) -> None:
        super().__init__(prefix, ops, disable_tp)
        self.skip_bias_add = skip_bias_add
        self.params_dtype = params_dtype or torch.get_default_dtype()
        self.quant_config = quant_config
        self.return_bias = return_bias

    def _create(self, inputs: Span, outputs: Mapping[ShardId, Span], bias: bool) -> None:
        self.input_span = inputs
        self.output_spans: dict[ShardId, Span] = {}
        self.output_partition_sizes: list[int] = []
        for shard_id, span in outputs.items():
            self.output_spans[shard_id] = replace(span, offset=sum(self.output_partition_sizes))
            self.output_partition_sizes.append(span.length)
        self.input_size, self.input_size_per_partition = inputs.total, inputs.length
        self.output_size = sum(span.total for span in outputs.values())
        self.output_size_per_partition = sum(self.output_partition_sizes)

        loading = {"weight_loader": self.weight_loader, "shard_ids": tuple(outputs)}
        self.quant_method = method_for(self, self.quant_config, self.prefix, UnquantizedLinearMethod())
        sizes = (inputs.length, self.output_partition_sizes, self.input_size, self.output_size)
        self.quant_method.create_weights(self, *sizes, self.params_dtype, **loading)
        self.register_parameter("bias", None)
        if bias:
            self.bias = new_parameter([self.output_size_per_partition], self.params_dtype, output_dim=0, **loading)

    def weight_loader(self, param: Any, loaded_weight: torch.Tensor, loaded_shard_id: ShardId | None = None) -> None:
        """Keep this rank's share of one whole part or, without a shard id, of all parts stacked in order."""
        if loaded_shard_id is not None and loaded_shard_id not in self.output_spans:
            raise ValueError(f"{self.label} has the shards {list(self.output_spans)}, not {loaded_shard_id!r}")
        shard_ids = list(self.output_spans) if loaded_shard_id is None else [loaded_shard_id]
        if getattr(param, "one_per_shard", False):
            return self._load_per_shard(param, loaded_weight, shard_ids)

        output_dim, input_dim = getattr(param, "output_dim", None), getattr(param, "input_dim", None)
        rows = [self.output_spans[each].in_units(getattr(param, "output_unit", 1)) for each in shard_ids]
        columns = self.input_span.in_units(getattr(param, "input_unit", 1))
        whole = {output_dim: sum(span.total for span in rows), input_dim: columns.total}
        check_loadable(loaded_weight, [whole.get(dim, size) for dim, size in enumerate(param.shape)], param.dtype)

        if input_dim is not None:
            loaded_weight = loaded_weight.narrow(input_dim, columns.start, columns.length)
        if output_dim is None:
            param.detach().copy_(loaded_weight)
            return
        for span, part in zip(rows, loaded_weight.split([span.total for span in rows], output_dim), strict=True):
            copy_span(self.ops, param, part, output_dim, span)

    def _load_per_shard(self, param: torch.Tensor, values: torch.Tensor, shard_ids: list[ShardId]) -> None:
        """One value for several parts, as a checkpoint of fused weights has, goes to all of them."""
        if getattr(param, "input_dim", None):
            check_loadable(values, [self.input_size], param.dtype)
            values = values.narrow(0, self.input_span.start, self.input_span.length)
        elif param.dim() == 1 and values.numel() == 1:
            check_loadable(values := values.reshape(()), [], param.dtype)
        else:
            check_loadable(values, param.shape[1:] or [len(shard_ids)], param.dtype)
        first = list(self.output_spans).index(shard_ids[0])
        param.detach()[first : first + len(shard_ids)] = values

    def _with_bias(self, output: torch.Tensor) -> Output:
        return (output, self.bias if self.skip_bias_add else None) if self.return_bias else output

    def extra_repr(self) -> str:
        sizes = f"in_features={self.input_size_per_partition}, out_features={self.output_size_per_partition}"
        return f"{sizes}, bias={self.bias is not None}, tp_size={self.tp_size}, {type(self.quant_method).__name__}"
