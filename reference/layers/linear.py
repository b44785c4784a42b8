"""The linear layers. Each returns (output, the bias if `skip_bias_add` else None), or the output alone."""

from collections.abc import Sequence
from typing import Any

import torch

from kernproof.reference.layers.linear_base import LinearBase, Output, ShardId
from kernproof.reference.layers.methods import QuantizationConfig
from kernproof.reference.layers.shards import Span


def _whole(size: int) -> Span:
    return Span(size, 0, size)


class ReplicatedLinear(LinearBase):
    """Every rank holds all of the weights."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        skip_bias_add: bool = False,
        params_dtype: torch.dtype | None = None,
        quant_config: QuantizationConfig | None = None,
        prefix: str = "",
        *,
        return_bias: bool = True,
        disable_tp: bool = False,
        ops: Any = None,
    ) -> None:
        super().__init__(skip_bias_add, params_dtype, quant_config, prefix, return_bias, disable_tp, ops)
        self._create(_whole(input_size), {0: _whole(output_size)}, bias)

    def forward(self, x: torch.Tensor) -> Output:
        return self._with_bias(self.quant_method.apply(self, x, None if self.skip_bias_add else self.bias))


class ColumnParallelLinear(LinearBase):
    """Each rank computes its share of the outputs. With `gather_output`, every rank gets them all."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = False,
        skip_bias_add: bool = False,
        params_dtype: torch.dtype | None = None,
        quant_config: QuantizationConfig | None = None,
        prefix: str = "",
        *,
        return_bias: bool = True,
        disable_tp: bool = False,
        ops: Any = None,
    ) -> None:
        super().__init__(skip_bias_add, params_dtype, quant_config, prefix, return_bias, disable_tp, ops)
        self.gather_output = gather_output
        self._create(_whole(input_size), self._cut_outputs(output_size), bias)

    def _cut_outputs(self, output_size: int) -> dict[ShardId, Span]:
        return {0: self.share(output_size, "output_size")}

    def gather(self, output: torch.Tensor) -> torch.Tensor:
        """All ranks' outputs, in the order of the one-rank layer: part by part, not rank by rank."""
        parts = output.split(self.output_partition_sizes, dim=-1)
        return torch.cat([self.tp_group.all_gather(part) for part in parts], dim=-1)

    def forward(self, input_: torch.Tensor) -> Output:
        output = self.quant_method.apply(self, input_, None if self.skip_bias_add else self.bias)
        if not self.gather_output or self.tp_size == 1:
            return self._with_bias(output)
        output = self.gather(output)
        if self.return_bias and self.skip_bias_add and self.bias is not None:
            return output, self.gather(self.bias)
        return self._with_bias(output)


class MergedColumnParallelLinear(ColumnParallelLinear):
    """Several column-parallel layers on one input, such as gate and up. Their shard ids are 0, 1, ..."""

    def __init__(
        self,
        input_size: int,
        output_sizes: Sequence[int],
        bias: bool = True,
        gather_output: bool = False,
        skip_bias_add: bool = False,
        params_dtype: torch.dtype | None = None,
        quant_config: QuantizationConfig | None = None,
        prefix: str = "",
        *,
        return_bias: bool = True,
        disable_tp: bool = False,
        ops: Any = None,
    ) -> None:
        self.output_sizes = list(output_sizes)
        super().__init__(
            *(input_size, sum(output_sizes), bias, gather_output, skip_bias_add, params_dtype, quant_config, prefix),
            return_bias=return_bias,
            disable_tp=disable_tp,
            ops=ops,
        )

    def _cut_outputs(self, output_size: int) -> dict[ShardId, Span]:
        return {index: self.share(size, f"output_sizes[{index}]") for index, size in enumerate(self.output_sizes)}


class QKVParallelLinear(ColumnParallelLinear):
    """The shards "q", "k" and "v", cut by heads. With fewer KV heads than ranks, neighbours hold the same one."""

    def __init__(
        self,
        hidden_size: int,
        head_size: int,
        total_num_heads: int,
        total_num_kv_heads: int | None = None,
        bias: bool = True,
        skip_bias_add: bool = False,
        params_dtype: torch.dtype | None = None,
        quant_config: QuantizationConfig | None = None,
        prefix: str = "",
        *,
        return_bias: bool = True,
        disable_tp: bool = False,
        v_head_size: int | None = None,
        ops: Any = None,
    ) -> None:
        self.hidden_size, self.head_size, self.v_head_size = hidden_size, head_size, v_head_size or head_size
        self.total_num_heads = total_num_heads
        self.total_num_kv_heads = total_num_heads if total_num_kv_heads is None else total_num_kv_heads
        output_size = total_num_heads * head_size + self.total_num_kv_heads * (head_size + self.v_head_size)
        super().__init__(
            *(hidden_size, output_size, bias, False, skip_bias_add, params_dtype, quant_config, prefix),
            return_bias=return_bias,
            disable_tp=disable_tp,
            ops=ops,
        )

    def _cut_outputs(self, output_size: int) -> dict[ShardId, Span]:
        total = self.total_num_kv_heads
        if total < 1 or self.total_num_heads % total:
            raise ValueError(f"{self.label}: {self.total_num_heads} query heads cannot share {total} KV heads evenly")
        heads = self.share(self.total_num_heads, "the number of query heads")
        self.num_kv_head_replicas = self.tp_size // total if self.tp_size % total == 0 else 1
        if self.num_kv_head_replicas > 1:
            kv_heads = Span(total, self.tp_rank // self.num_kv_head_replicas, 1)
        else:
            kv_heads = self.share(total, "the number of KV heads")
        self.num_heads, self.num_kv_heads = heads.length, kv_heads.length
        parts = {"q": (heads, self.head_size), "k": (kv_heads, self.head_size), "v": (kv_heads, self.v_head_size)}
        self.output_sizes = [span.total * size for span, size in parts.values()]
        return {
            name: Span(span.total * size, span.start * size, span.length * size) for name, (span, size) in parts.items()
        }


class RowParallelLinear(LinearBase):
    """Each rank multiplies its share of the inputs, and the products are summed. Rank 0 adds the bias."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = True,
        skip_bias_add: bool = False,
        params_dtype: torch.dtype | None = None,
        reduce_results: bool = True,
        quant_config: QuantizationConfig | None = None,
        prefix: str = "",
        *,
        return_bias: bool = True,
        disable_tp: bool = False,
        ops: Any = None,
    ) -> None:
        super().__init__(skip_bias_add, params_dtype, quant_config, prefix, return_bias, disable_tp, ops)
        self.input_is_parallel, self.reduce_results = input_is_parallel, reduce_results
        self._create(self.share(input_size, "input_size"), {0: _whole(output_size)}, bias)

    def forward(self, input_: torch.Tensor) -> Output:
        if not self.input_is_parallel:
            if input_.shape[-1] != self.input_size:
                raise ValueError(f"{self.label} takes {self.input_size} inputs, got {input_.shape[-1]}")
            input_ = input_.narrow(-1, self.input_span.start, self.input_span.length)
        output = self.quant_method.apply(self, input_, None if self.skip_bias_add or self.tp_rank else self.bias)
        return self._with_bias(self.tp_group.all_reduce(output) if self.reduce_results else output)
