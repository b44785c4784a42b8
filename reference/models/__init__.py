"""A small Llama made of the reference layers, and enough of an engine to run it."""

from kernproof.reference.models.llama import LlamaForCausalLM
from kernproof.reference.models.running import generate, prompt_logits

__all__ = [
    "LlamaForCausalLM",
    "generate",
    "prompt_logits",
]
