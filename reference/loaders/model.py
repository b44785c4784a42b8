"""Build a model by the name of its architecture, and fill it from a checkpoint."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kernproof.reference.layers.base import process_weights_after_loading
from kernproof.reference.loaders.auto import listing, unloaded_parameters
from kernproof.reference.loaders.checkpoint import Checkpoint, CheckpointError, read_json
from kernproof.reference.loaders.config import ModelConfig
from kernproof.reference.loaders.quantization import get_quant_config, with_gptq_file
from kernproof.reference.loaders.quantize import SCHEMES, config_for, quantized
from kernproof.reference.loaders.settings import end_tokens, refuse_misspelled

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_GPTQ_CONFIG = "quantize_config.json"
_REGISTERED: dict[str, Callable[..., nn.Module]] = {}


def register_model(architecture: str, model_cls: Callable[..., nn.Module]) -> None:
    """`model_cls(vllm_config=..., prefix=...)` must give a module with a `load_weights` method."""
    _REGISTERED[architecture] = model_cls


def init_vllm_registered_model(
    vllm_config: ModelConfig,
    *,
    prefix: str = "",
    hf_config: Mapping[str, Any] | None = None,
    architectures: Sequence[str] | None = None,
) -> nn.Module:
    """Build the first known architecture, with unwritten weights. An inner model passes its own `hf_config`."""
    config = vllm_config if hf_config is None else replace(vllm_config, hf_config=hf_config)
    named = architectures or config.hf_config.get("architectures") or []
    names = list(named) if isinstance(named, list | tuple) else [named]
    # Imported late, since the models are built on this package.
    models = import_module("kernproof.reference.models")
    known = {name: getattr(models, name) for name in models.__all__ if name.endswith("ForCausalLM")}
    known |= {"MistralForCausalLM": models.LlamaForCausalLM} | _REGISTERED
    for name in map(str, names):
        if name in known:
            config = replace(config, hf_config={**config.hf_config, "architectures": names})
            return known[name](vllm_config=config, prefix=prefix)
    raise ValueError(
        f"unknown architecture {', '.join(map(str, names)) or '(none is named)'}. Known: {', '.join(known)}"
    )


def load_model(
    source: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    quantization: str | None = None,
    ops: Any = None,
) -> Any:
    """This rank's part of the model in a folder or on the hub, ready to run. `dtype` is the checkpoint's by default.

    `quantization` ("w8a8", "fp8" or "w4a16") rounds a plain checkpoint's projections as they are loaded.
    A tensor with no place in the model, or a parameter that the checkpoint leaves unwritten, is an error.
    """
    if dtype not in (None, *_DTYPES.values()):
        raise ValueError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, got {dtype!r}")
    if quantization not in (None, *SCHEMES):
        raise ValueError(f"quantization must be one of {', '.join(SCHEMES)}, got {quantization!r}")
    checkpoint = Checkpoint(source)
    config_file = checkpoint.folder / "config.json"
    hf_config, stated_ends = read_json(config_file), _generation_ends(checkpoint.folder / "generation_config.json")
    try:
        if stated_ends and stated_ends != end_tokens(hf_config):
            hf_config["eos_token_id"] = list(stated_ends)
        if quantization:
            hf_config["quantization_config"] = config_for(quantization, hf_config)
        elif (checkpoint.folder / _GPTQ_CONFIG).exists():
            stated = hf_config.get("quantization_config")
            hf_config["quantization_config"] = with_gptq_file(stated, read_json(checkpoint.folder / _GPTQ_CONFIG))
        config = ModelConfig(hf_config, dtype or stored_dtype(hf_config), get_quant_config(hf_config), ops)
        with torch.device(device) if device else nullcontext():
            model = init_vllm_registered_model(config)
    except ValueError as error:
        raise CheckpointError(f"{config_file}: {error}") from error
    except RuntimeError as error:  # the allocator's
        raise CheckpointError(f"cannot build the model of {config_file}: {error}") from error
    if missing := unloaded_parameters(model, _fill(model, checkpoint, quantization, hf_config)):
        raise CheckpointError(f"{checkpoint.folder} has no weights for {listing(missing)}")
    try:
        process_weights_after_loading(model)
    except ValueError as error:
        raise CheckpointError(f"{checkpoint.folder}: {error}") from error
    return model.eval()


def _generation_ends(file: Path) -> tuple[int, ...]:
    """Its end tokens replace those of config.json, as in transformers. The rest are defaults for a sampler."""
    settings = read_json(file) if os.path.lexists(file) else {}
    try:
        refuse_misspelled(settings, ["eos_token_id"])
        return end_tokens(settings)
    except ValueError as error:
        raise CheckpointError(f"{file}: {error}") from None


def stored_dtype(hf_config: Mapping[str, Any]) -> torch.dtype:
    name = str(hf_config.get("dtype") or hf_config.get("torch_dtype") or "float32").lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(f"the dtype must be {', '.join(_DTYPES)}, got {name!r}")
    return _DTYPES[name]


def _fill(model: Any, checkpoint: Checkpoint, scheme: str | None, hf_config: Mapping[str, Any]) -> set[str]:
    where = str(checkpoint.folder)

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal where
        for name, tensor in checkpoint:
            where = f"{checkpoint.files[name]}, tensor {name}"
            yield name, tensor

    try:
        return model.load_weights(quantized(weights(), scheme, hf_config) if scheme else weights())
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"{where}: {error}") from error
