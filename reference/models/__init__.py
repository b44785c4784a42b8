"""Llama and Qwen, made of the reference layers, and enough of an engine to run them."""

from kernproof.reference.models.llama import LlamaForCausalLM
from kernproof.reference.models.qwen import Qwen2ForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM
from kernproof.reference.models.running import generate, prompt_logits

__all__ = [
    "LlamaForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "generate",
    "prompt_logits",
]
