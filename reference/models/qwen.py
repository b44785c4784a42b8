"""Qwen2, Qwen3 and Qwen3-MoE. Their configs switch on the few parts in which they differ from a Llama."""

from dataclasses import replace
from typing import ClassVar

from kernproof.reference.loaders import WeightsMapper
from kernproof.reference.models.llama import LlamaForCausalLM


class Qwen2ForCausalLM(LlamaForCausalLM):
    """With a bias on the query, key and value."""


class Qwen3ForCausalLM(LlamaForCausalLM):
    """With a norm on each head of the query and the key."""


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    """With experts in place of some or all MLPs. `FusedMoE` stacks their gates and ups itself."""

    hf_to_vllm_mapper: ClassVar[WeightsMapper] = replace(
        LlamaForCausalLM.hf_to_vllm_mapper,
        orig_to_new_stacked={
            **{f"{name}_proj": ("qkv_proj", name) for name in "qkv"},
            "mlp.gate_proj": ("mlp.gate_up_proj", 0),
            "mlp.up_proj": ("mlp.gate_up_proj", 1),
        },
    )
