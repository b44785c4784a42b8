"""The function that users call: it validates, allocates and launches, without torch's dispatcher.

A decode step takes a few microseconds. So whatever does not depend on the data is cached in a `Plan`, and the
path to it is written out for each op, as dataclasses do for `__init__`: loops over the arguments took twice as long.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch

from kernproof._errors import ArgumentError
from kernproof._schema.arguments import Call
from kernproof._schema.compiled import traceable
from kernproof._schema.op import Launch, Op, as_tuple
from kernproof._schema.plan import Plan

_MAX_PLANS = 4096

_TEMPLATE = """
def {name}({parameters}):
    if _is_compiling():
        return _traced({validate}, {out}, {arguments})
    {numbers}
    _key = None
    try:
        if {no_out}:
            _key, _addresses = ({key}), ({addresses})
        else:
            {results} = out
            _key, _addresses = ({key} {out_key}), ({addresses} {out_addresses})
        _plan = _plans[_key]
    except Exception:  # new, or not even the right kind of argument
        _plan = None
    if _plan is None or _addresses not in _plan.safe_addresses:
        _plan = _examine(_key, ({arguments}), {out})
    if _plan.checks_values and (_plan.on_cpu or {validate}):
        _plan.check_values(({arguments}))
    if {no_out}:
        {allocate}
    _plan.launch({arguments} {result_list})
    return {returned}
"""


def dispatcher(op: Op, backend: str, choose: Callable[[Op, Call], Launch]) -> Callable[..., Any]:
    plans: dict[Any, Plan] = {}

    def examine(key: Any, values: tuple[Any, ...], out: Any) -> Plan:
        """The slow path, for the first call with these shapes or at these addresses."""
        buffers = as_tuple(out) if len(op.results) > 1 or out is None else (out,)
        try:
            plan = Plan(op, values, None if out is None else buffers, choose) if _lacks(plans, key) else plans[key]
            plan.check_memory([*values, *buffers])
        except ArgumentError as error:
            raise ArgumentError(f"{op.name}: {error}") from None
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        if key is not None:
            plans[key] = plan
        return plan

    scope = {
        "_is_compiling": torch.compiler.is_compiling,
        "_traced": traceable(op, backend),
        "_empty": torch.empty,
        "_plans": plans,
        "_examine": examine,
        "_as_tensor": partial(_as_tensor, op),
        "torch": torch,
    }
    exec(compile(_source(op), f"<kernproof.{op.name}>", "exec"), scope)
    function: Any = scope[op.name]
    update_wrapper(function, op.formula)
    function.__signature__ = op.signature
    op.dispatchers[backend] = function
    return function


def _source(op: Op) -> str:
    def describe(name: str) -> str:
        if name not in op.tensors and name not in op.results:
            return f"{name}, type({name}),"
        return each_tensor(name, f"({name}.shape, {name}.stride(), {name}.dtype, {name}.device, {name}.is_neg()),")

    def each_tensor(name: str, expression: str) -> str:
        return f"None if {name} is None else {expression}" if name in op.defaults else expression

    takes = op.signature.parameters
    bare = op.signature.replace(parameters=[each.replace(annotation=each.empty) for each in takes.values()])
    result_list = "".join(f"{name}, " for name in op.results)
    allocations = (
        f"{name} = _empty(_plan.results[{index}].shape, dtype=_plan.results[{index}].dtype, device=_plan.device)"
        for index, name in enumerate(op.results)
    )
    conversions = (
        f"if type({name}) in (float, int): {name} = _as_tensor('{name}', {name}, {op.required[0]})"
        for name, kind in op.tensors.items()
        if kind.number
    )
    return _TEMPLATE.format(
        name=op.name,
        parameters=str(bare.replace(return_annotation=bare.empty))[1:-1],
        arguments="".join(f"{name}, " for name in op.arguments),
        validate="validate" if "validate" in takes else "False",
        out="out" if op.results else "None",
        numbers="\n    ".join(conversions),
        no_out="out is None" if op.results else "True",
        key=" ".join(map(describe, op.arguments)),
        out_key=" ".join(map(describe, op.results)),
        addresses=" ".join(each_tensor(name, f"{name}.data_ptr(),") for name in op.tensors),
        out_addresses=" ".join(f"{name}.data_ptr()," for name in op.results),
        results=", ".join(op.results) or "_",
        result_list=result_list,
        allocate="; ".join(allocations) or "pass",
        returned=", ".join(op.results) or "None",
    )


def _lacks(plans: dict[Any, Plan], key: Any) -> bool:
    try:
        return key not in plans
    except TypeError:  # an unhashable option, which the plan refuses by name
        return True


def _as_tensor(op: Op, name: str, number: float, first: Any) -> torch.Tensor:
    """A number in place of a tensor is checked on the host, whatever the device."""
    on_host = torch.tensor(float(number), dtype=torch.float32, device="cpu")
    make_check = op.tensors[name].values
    if make_check and (complaint := make_check(Call())(on_host)):
        raise ArgumentError(f"{op.name}: {name}{complaint}")
    if not isinstance(first, torch.Tensor) or first.is_cpu:
        return on_host
    return first.new_full((), on_host.item(), dtype=torch.float32)
