"""Calibrate a converted model, on one rank or on several."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from kernproof.reference.fake_quant.config import QuantizerError
from kernproof.reference.fake_quant.quantizer import TensorQuantizer, not_finite
from kernproof.reference.fake_quant.registry import QuantModule, matrices
from kernproof.reference.layers import Group
from kernproof.reference.loaders.auto import listing

ForwardLoop = Callable[[Any], object]


class CalibrationWarning(UserWarning):
    """An expert or a layer saw no data."""


class _Site(NamedTuple):
    layer: Any
    attribute: str
    quantizer: TensorQuantizer
    weight: Any


def quant_modules(model: nn.Module) -> list[QuantModule]:
    if not (layers := [each for each in model.modules() if isinstance(each, QuantModule)]):
        raise QuantizerError(f"{type(model).__name__} has no quantizers: convert it with quantize() first")
    return layers


@torch.no_grad()
def calibrate(model: nn.Module, forward_loop: ForwardLoop | None = None) -> dict[str, list[int]]:
    """Set the static ranges anew: the weights' from themselves, and the others from `forward_loop(model)`, unquantized.

    Every rank makes the same call. It returns the experts that saw no token, by quantizer, and warns of them: they get
    the widest range of their layer's other experts. After an error every quantizer is as it was.
    """
    layers = quant_modules(model)
    for layer in layers:
        layer._check_quantizers()
    sites = [_Site(layer, *each) for layer in layers for each in layer._quantizers() if each[1].is_enabled]
    static = [each for each in sites if each.quantizer.config.needs_calibration]
    weights = [each for each in static if each.weight is not None]
    activations = [each for each in static if each.weight is None and forward_loop]
    groups = list(dict.fromkeys(group for layer in layers for group in layer.parallel_state.shared_groups))
    device = next((each.device for each in model.parameters()), torch.empty(0).device)

    with _collecting(sites, device, [] if groups else None) as spoiled:
        for site in weights:
            site.quantizer.enable_calib()
            for expert, matrix in matrices(site.quantizer, site.weight):
                site.quantizer(matrix, expert)
            site.quantizer.disable_calib()
        for site in activations:
            site.quantizer.enable_calib()
        if forward_loop and activations:
            forward_loop(model)
        _raise_together([each.quantizer.name for each in weights + activations], spoiled or [], groups, device)
        idle = {site.quantizer.name: _finish(site) for site in weights + activations}
    return _report(idle)


@contextmanager
def _collecting(sites: list[_Site], device: torch.device, spoiled: list[str] | None) -> Iterator[list[str] | None]:
    before = [
        (each.quantizer, each.quantizer._state, each.quantizer._if_quant, each.quantizer._if_calib) for each in sites
    ]
    try:
        for quantizer, *_ in before:
            quantizer._if_quant, quantizer._if_calib, quantizer._statistics = False, False, None
            quantizer._spoiled = spoiled
            quantizer._collected(device)
        yield spoiled
    except BaseException:
        for quantizer, state, *_ in before:
            quantizer._state = state
        raise
    finally:
        for quantizer, _, if_quant, if_calib in before:
            quantizer._if_quant, quantizer._if_calib = if_quant, if_calib
            quantizer._statistics = quantizer._spoiled = None


def _raise_together(names: list[str], spoiled: list[str], groups: list[Group], device: torch.device) -> None:
    """NaN spreads, so the quantizer that saw it first is the one to name."""
    first = torch.tensor(names.index(spoiled[0]) if spoiled else len(names), device=device)
    for group in groups:
        first = group.all_reduce(first, "min")
    if first < len(names):
        raise not_finite(names[int(first)])


def _finish(site: _Site) -> list[int] | None:
    state, quantizer, split = site.layer.parallel_state, site.quantizer, site.layer._split(site.attribute)
    statistics = quantizer._collected()
    if site.weight is None:
        statistics.merge(state.data_parallel_group)
    if split is None or quantizer.config.extent[split[0]] is None:  # else no scale spans two ranks
        statistics.merge(state.tensor_parallel_group)
    if quantizer.num_experts is None:
        return quantizer._finish(Group())
    idle = quantizer._finish(state.expert_model_parallel_group)
    first = site.layer.expert_span.start if hasattr(site.layer, "expert_span") else 0
    return None if idle is None else [first + expert for expert in idle]


def _report(idle: dict[str, list[int] | None]) -> dict[str, list[int]]:
    if unused := [name for name, experts in idle.items() if experts is None]:
        warnings.warn(
            f"no data reached {listing(unused)}, so they were not calibrated", CalibrationWarning, stacklevel=4
        )
    without_tokens = {name: experts for name, experts in idle.items() if experts}
    if without_tokens:
        places = listing([f"{experts} of {name}" for name, experts in without_tokens.items()])
        message = f"some experts saw no token, and take the widest range of their layer: {places}"
        warnings.warn(message, CalibrationWarning, stacklevel=4)
    return without_tokens
