"""One quantizer's entries in a state dict. They are all tensors, so safetensors can hold them.

    settings    uint8, the UTF-8 of a JSON object: version, enabled, folded and config (a QuantizerConfig's fields)
    amax, amin  float32, if it is calibrated; amin only if it is asymmetric

Every later release reads version 1. A field that is added gets a default that means what its absence meant.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

import torch

from kernproof.reference.fake_quant.config import QuantizerConfig, QuantizerError

VERSION = 1
KEYS = ("settings", "amax", "amin")
_MAX_SETTINGS_BYTES = 4096


@dataclass(frozen=True, eq=False)
class State:
    """All that decides a quantizer's output. It is replaced whole, so it is never half changed."""

    config: QuantizerConfig
    enabled: bool = True
    folded: bool = False
    amax: torch.Tensor | None = None
    amin: torch.Tensor | None = None


def to_tensors(state: State) -> dict[str, torch.Tensor]:
    settings = {"version": VERSION, "enabled": state.enabled, "folded": state.folded, "config": asdict(state.config)}
    text = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8, device="cpu")
    return {key: each for key, each in zip(KEYS, (text, state.amax, state.amin), strict=True) if each is not None}


def from_tensors(tensors: dict[str, Any], num_experts: int | None) -> State:
    settings = _parsed(tensors["settings"])
    if type(version := settings.get("version")) is not int or version != VERSION:
        raise QuantizerError(f"the saved state has version {version!r}, and this release reads version {VERSION}")
    try:
        config, enabled, folded = QuantizerConfig(**settings["config"]), settings["enabled"], settings["folded"]
    except (KeyError, TypeError) as error:
        raise QuantizerError(f"the saved settings are damaged: {error}") from None
    if not (isinstance(enabled, bool) and isinstance(folded, bool)):
        raise QuantizerError("the saved settings are damaged: enabled and folded must be true or false")
    amax, amin = (tensors.get(key) for key in KEYS[1:])
    if not all(end is None or (isinstance(end, torch.Tensor) and not end.is_complex()) for end in (amax, amin)):
        raise QuantizerError("a saved amax or amin must be a tensor of real numbers")
    if amin is not None and (amax is None or not config.asymmetric or amin.shape != amax.shape):
        raise QuantizerError("a saved amin needs an asymmetric config and an amax of its shape")
    ends = (None if amax is None else checked_range("amax", amax, config, num_experts),)
    return State(
        config,
        enabled,
        folded,
        *ends,
        None if amin is None else -checked_range("-amin", -amin.float(), config, num_experts),
    )


def checked_range(name: str, values: torch.Tensor, config: QuantizerConfig, num_experts: int | None) -> torch.Tensor:
    """A private float32 copy."""
    if not config.needs_calibration:
        raise QuantizerError(f"{name} does not apply to scales that are dynamic or constant")
    values, experts = values.detach().to(torch.float32, copy=True), () if num_experts is None else (num_experts,)
    fits = values.ndim == len(experts) + 2 and values.shape[:-2] == experts
    if not fits or any(step is None and size != 1 for step, size in zip(config.extent, values.shape[-2:], strict=True)):
        wanted = ", ".join([*map(str, experts), *("1" if step is None else "groups" for step in config.extent)])
        raise QuantizerError(f"{name} must have the shape [{wanted}], got {list(values.shape)}")
    if not (values.isfinite() & (values >= 0)).all():
        raise QuantizerError(f"{name} must be finite and not negative")
    return values.contiguous()


def _parsed(text: Any) -> dict[str, Any]:
    if not (isinstance(text, torch.Tensor) and text.dtype == torch.uint8 and text.numel() <= _MAX_SETTINGS_BYTES):
        raise QuantizerError(f"the saved settings must be a uint8 tensor of at most {_MAX_SETTINGS_BYTES} bytes")
    try:
        settings = json.loads(bytes(text.flatten().tolist()))
    except (ValueError, RecursionError) as error:
        raise QuantizerError(f"the saved settings are no JSON: {error}") from None
    if not isinstance(settings, dict):
        raise QuantizerError("the saved settings are no JSON object")
    return settings
