"""The attributes of a ModelOpt quantizer, as a `QuantizerConfig`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from kernproof.reference.fake_quant.config import Extent, QuantizerConfig, QuantizerError

_OURS = [each.name for each in fields(QuantizerConfig)]
_MAPPED = ("num_bits", "axis", "block_sizes", "type", "use_constant_amax")
_WITHOUT_EFFECT = ("effective_bits", "trt_high_precision_dtype")
_ONLY_AT = {
    **dict.fromkeys(("unsigned", "narrow_range", "learn_amax", "rotate"), False),
    **dict.fromkeys(("bias", "backend", "backend_extra_args")),
    "fake_quant": True,
    "pass_through_bwd": True,
    "calibrator": "max",
}
_ELEMENTS = {"8": "int8", "4": "int4", "e4m3": "e4m3fn", "e5m2": "e5m2", "e2m1": "e2m1"}
_BLOCK_FORMATS = {
    ("e2m1", "e4m3", (1, 16)): "nvfp4",
    ("e2m1", "e8m0", (1, 32)): "mxfp4",
    ("e4m3", "e8m0", (1, 32)): "mxfp8",
    ("e5m2", "e8m0", (1, 32)): "mxfp8_e5m2",
}
_ROWS, _COLUMNS = ("0", "-2"), ("1", "-1")  # as text, since JSON has no other keys


def config_from(given: Any) -> QuantizerConfig:
    """From a format's name, or from a mapping of our fields or of ModelOpt's attributes."""
    if isinstance(given, QuantizerConfig):
        return given
    if isinstance(given, str):
        return QuantizerConfig(given)
    if not isinstance(given, Mapping):
        raise QuantizerError(f"expected a format's name, a dict or a QuantizerConfig, got {type(given).__name__}")
    for key, value in given.items():
        if key not in (*_OURS, *_MAPPED, *_WITHOUT_EFFECT, *_ONLY_AT):
            raise QuantizerError(f"unknown setting {key!r}. Known: {', '.join([*_OURS, *_MAPPED])}")
        if key in _ONLY_AT and value != _ONLY_AT[key]:
            raise QuantizerError(f"ModelOpt's {key}={value!r} has no counterpart here")
    ours = {key: given[key] for key in _OURS if key in given}
    if not any(key in given for key in _MAPPED):
        return QuantizerConfig(**ours)
    if clashes := [key for key in ("format", "granularity", "dynamic") if key in ours]:
        raise QuantizerError(f"{clashes[0]} cannot be mixed with ModelOpt's {', '.join(_MAPPED)}")
    if given.get("use_constant_amax"):
        ours["constant_amax"] = 448.0
    return QuantizerConfig(**_translated(given) | ours)


def _translated(given: Mapping[str, Any]) -> dict[str, Any]:
    sizes = given.get("block_sizes") or {}
    if not isinstance(sizes, Mapping):
        raise QuantizerError(f"block_sizes must be a dict, got {sizes!r}")
    blocks = {str(key): value for key, value in sizes.items()}
    types = given.get("type", "static"), blocks.pop("type", "static")
    if any(each not in ("static", "dynamic") for each in types):
        raise QuantizerError(f"type must be 'static' or 'dynamic', got {types[0]!r} and, for blocks, {types[1]!r}")
    bits, scale_bits = _bits(given.get("num_bits", 8)), blocks.pop("scale_bits", None)
    if bits not in _ELEMENTS:
        raise QuantizerError(f"unknown format: num_bits is {bits}. Known: {', '.join(_ELEMENTS)}")
    extent = QuantizerConfig(granularity=_extent(given.get("axis"), blocks)).extent
    if scale_bits is None:
        return {"format": _ELEMENTS[bits], "granularity": extent, "dynamic": "dynamic" in types}
    name = next((name for key, name in _BLOCK_FORMATS.items() if key == (bits, _bits(scale_bits), extent)), None)
    if name is None or types[1] != "dynamic":
        raise QuantizerError(
            f"unknown format: {bits} with {types[1]} {_bits(scale_bits)} scales for blocks of {extent}"
        )
    # ModelOpt rounds an MX scale up, so that nothing saturates.
    return {"format": name} | ({"dynamic": types[0] == "dynamic"} if name == "nvfp4" else {"scale_rule": "ceil"})


def _bits(bits: Any) -> str:
    return f"e{bits[0]}m{bits[1]}" if isinstance(bits, tuple | list) and len(bits) == 2 else str(bits).lower()


def _extent(axis: Any, blocks: Mapping[str, Any]) -> Extent:
    if blocks and axis is not None:
        raise QuantizerError("axis cannot be combined with block_sizes")
    axes = [str(each) for each in (axis if isinstance(axis, tuple | list) else [axis]) if each is not None]
    if others := [each for each in (*axes, *blocks) if each not in _ROWS + _COLUMNS]:
        raise QuantizerError(f"{others[0]!r} is no axis of a matrix")
    sizes, otherwise = (blocks, 1) if blocks else (dict.fromkeys(axes, 1), None)
    rows, columns = (next((sizes[key] for key in keys if key in sizes), otherwise) for keys in (_ROWS, _COLUMNS))
    return rows, columns
