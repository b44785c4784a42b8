"""An answer's `ModelNew` as a candidate."""

from collections.abc import Mapping
from typing import Any

import torch

from kernproof._backends.triton import has_gpu
from kernproof._errors import UsageError
from kernproof._harness.buffers import explain
from kernproof._harness.candidates import Candidate, Loaded, Unavailable, fitted, function_candidate, import_for
from kernproof._problems.problem import Problem
from kernproof._problems.source import built
from kernproof._schema import Op
from kernproof._virtual_gpu import chosen
from kernproof._virtual_gpu.reach import reaches_triton


def answer_candidate(reference: str, problem: Problem, settings: Mapping[str, Any]) -> Candidate:
    """`reference` is FILE.py, or FILE.py:CLASS."""
    device = settings.get("device") or ("cuda" if has_gpu() else None)

    def load(op: Op) -> Loaded:
        models = {}
        make = import_for(device, f"{reference}:ModelNew" if reference.lower().endswith(".py") else reference)
        for scale in problem.scales:
            module, own = problem.at(scale)
            try:
                model = built(make, module)
            except (Exception, SystemExit) as error:
                raise UsageError(f"{reference} cannot build its model: {explain(error)}") from None
            models[scale.shapes] = scale, model, _counterparts(own, model)
            if has_gpu():
                model.to(device)

        def answer(*tensors: torch.Tensor) -> Any:
            scale, model, parameters = models[tuple(each.shape for each in tensors)]
            for parameter, tensor in zip(parameters, tensors[len(scale.inputs) :], strict=True):
                parameter.data = tensor
            with torch.no_grad():
                return model(*scale.in_order(tensors))

        is_triton = bool(chosen.get()) or any(map(reaches_triton, model.modules()))
        return fitted(op, answer, {**settings, **({"device": device} if device else {})}, is_triton)

    return Candidate(reference, load, function_candidate(reference, list, settings, ("--impl", reference)).flags)


def _counterparts(own: torch.nn.Module, answer: torch.nn.Module) -> list[torch.nn.Parameter]:
    """For each of the problem's parameters, the answer's of its name, or else the first that starts with its values."""
    left = dict(answer.named_parameters())
    wanted = dict(own.named_parameters())
    found = {name: left.pop(name) for name, each in wanted.items() if name in left and left[name].shape == each.shape}
    for name in (each for each in wanted if each not in found):
        equal = (
            key for key, each in left.items() if each.dtype == wanted[name].dtype and each.cpu().equal(wanted[name])
        )
        if (key := next(equal, None)) is None:
            raise Unavailable(f"it has no parameter with the name and shape, or the first values, of Model's {name}")
        found[name] = left.pop(key)
    return [found[name] for name in wanted]
