"""Quantize a plain checkpoint as it streams by, into what compressed-tensors would have stored."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernproof.reference.loaders.mapper import Weights
from kernproof.reference.quant import pack_gptq, quant_fp8, quant_int4, quant_int8

SCHEMES = ("w8a8", "fp8", "w4a16")


def config_for(scheme: str, hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """The `quantization_config` of the result: 8 bits by channel and by token, or 4 bits in groups of up to 128."""
    if hf_config.get("quantization_config"):
        raise ValueError(f"the model is already quantized, so it cannot be quantized to {scheme}")
    if scheme == "w4a16":
        group: dict[str, Any] = {"weights": {"num_bits": 4, "strategy": "group", "group_size": _group_size(hf_config)}}
    else:
        both = {"num_bits": 8, "type": "int" if scheme == "w8a8" else "float"}
        by_token = {"strategy": "token", "dynamic": True}
        group = {"weights": both | {"strategy": "channel"}, "input_activations": both | by_token}
    return {"quant_method": "compressed-tensors", "config_groups": {scheme: group | {"targets": ["re:.*_proj$"]}}}


def _group_size(hf_config: Mapping[str, Any]) -> int:
    sizes = (hf_config.get(name) for name in ("hidden_size", "intermediate_size", "head_dim"))
    return math.gcd(128, *(size for size in sizes if isinstance(size, int)))


def quantized(weights: Weights, scheme: str, hf_config: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Whole tensors are quantized before they are cut, so every number of ranks gets the same codes. Experts stay."""
    for name, tensor in weights:
        if not name.endswith("_proj.weight") or ".experts." in name or tensor.dim() != 2:
            yield name, tensor
        elif scheme == "w4a16":
            codes, scales, _ = quant_int4(tensor, group_size=_group_size(hf_config))
            yield from ((f"{name}_packed", pack_gptq(codes, dim=1)), (f"{name}_scale", scales))
        else:
            codes, scales = (quant_int8 if scheme == "w8a8" else quant_fp8)(tensor)
            yield from ((name, codes), (f"{name}_scale", scales))
