"""An `ops` object that has the candidate's kernels answer a model's calls, and keeps their verdicts."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from kernproof._harness.finding import Finding
from kernproof._harness.results import CheckRow, Failure
from kernproof._harness.runner import Runner
from kernproof._harness.worker import Crashed
from kernproof._model.call import layout_like
from kernproof._schema import Op, dtype_name
from kernproof._schema.op import as_returned
from kernproof.reference import ops as reference
from kernproof.reference.formulas import all_ops

INTERPRETED_CALLS = {"quick": 2, "full": 8, "nightly": 64}
"""For each op and step. A call of a real model's size takes seconds in Triton's interpreter."""
_INTERPRETED_ELEMENTS = 2**22
_SECONDS_PER_ELEMENT = {False: 2e-6, True: 1e-4}


class Probe:
    """Checks the ops that have a row. All other calls, and those that a kernel cannot answer, go to the reference.

    A wrong result is passed on, so that its effect on the logits shows. Each call is judged on its own inputs.
    """

    def __init__(self, runner: Runner, rows: Mapping[str, CheckRow], report: Callable[[str], None]) -> None:
        self.runner, self.rows, self.report = runner, rows, report
        self.first_failure: str | None = None
        self.called: set[str] = set()
        self._crashed: set[str] = set()
        self.wrong_calls: Counter[str] = Counter()
        self.begin("loading")

    def begin(self, step: str) -> None:
        self._step, self._calls_in_step = step, dict.fromkeys(self.rows, 0)
        self.report(step)

    def for_layer(self, layer: str) -> SimpleNamespace:
        return SimpleNamespace(**{name: partial(self._call, op, layer) for name, op in all_ops().items()})

    def _call(self, op: Op, layer: str, /, *positional: Any, **options: Any) -> Any:
        self.called.add(op.name)
        arguments = op.defaults | dict(zip(op.required, positional, strict=False)) | options
        if other := _as_an_engine_would(op.name, arguments):
            self._call(all_ops()[other[0]], layer, **other[1])
        got = self._examine(op, layer, arguments) if op.name in self.rows else None
        if got is None:
            return getattr(reference, op.name)(*positional, **options)
        for name in op.mutated:
            if name in got:
                arguments[name].copy_(got[name])
        return as_returned([got[name] for name in op.results])

    def _examine(self, op: Op, layer: str, arguments: dict[str, Any]) -> dict[str, torch.Tensor] | None:
        row = self.rows[op.name]
        tensors = {name: each for name, each in arguments.items() if isinstance(each, torch.Tensor)}
        elements, interpreted = sum(each.numel() for each in tensors.values()), row.how == "interpreted"
        if op.name in self._crashed:
            return _count(row.left_out, "calls after the crash")
        if interpreted and self._calls_in_step[op.name] >= INTERPRETED_CALLS[row.profile]:
            return _count(row.capped, "later calls in the interpreter")
        if interpreted and elements > _INTERPRETED_ELEMENTS:
            return _count(row.capped, "calls too large for the interpreter")
        self.report(self._step)
        layouts = {name: layout_like(each) for name, each in tensors.items()}
        patience = self.runner.limits.timeout + elements * _SECONDS_PER_ELEMENT[interpreted]
        try:
            finding, got = self.runner.ask(op.name, patience, "examine", arguments, layouts, row.cases)
        except Crashed as crash:
            finding, got = Finding("crash", str(crash)), None
        if finding and finding.kind in ("unsupported", "no room"):
            return _count(row.left_out, finding.what)
        row.cases += 1
        row.how = "interpreted" if self.runner.interpreted else row.how
        self._calls_in_step[op.name] += 1
        if finding:
            self._record(row, finding, f"{layer}, {self._step}", tensors)
        return got

    def _record(self, row: CheckRow, finding: Finding, where: str, tensors: Mapping[str, torch.Tensor]) -> None:
        self.wrong_calls[row.op] += 1
        self.first_failure = self.first_failure or f"{row.op} in {where}"
        if finding.kind in ("crash", "memory", "float mode"):
            self.runner.worker.stop()  # a stray write may have hit more than the guard band
        if finding.kind == "crash":
            self._crashed.add(row.op)
        if row.failure is None:
            shapes = ", ".join(f"{name} {dtype_name(each.dtype)}{list(each.shape)}" for name, each in tensors.items())
            row.status = "crash" if finding.kind == "crash" else "fail"
            row.failure = Failure(
                finding.what, f"{where}: {shapes}", "", finding.causes, {}, finding.shape, finding.error_map
            )


def _as_an_engine_would(op: str, given: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """A call that an engine makes on the same tensors, and the reference does not. Its result is only checked."""
    match op:
        case "fused_add_rms_norm":
            return "rms_norm_quant", given | {"residual": given["residual"].clone()}
        case "act_and_mul":
            return "act_and_mul_quant", given
        case "fused_moe":
            return "moe_align", {"topk_ids": given["topk_ids"], "num_experts": len(given["w13"]), "block_size": 16}
    return None


def _count(reasons: dict[str, int], reason: str) -> Any:
    reasons[reason] = reasons.get(reason, 0) + 1
