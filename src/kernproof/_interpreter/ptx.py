"""Inline PTX that computes on registers, without branches or memory."""

import re
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from triton.runtime import interpreter

from kernproof._integers import ceil_div
from kernproof._interpreter.lockstep import require_turns
from kernproof._interpreter.ptx_instructions import compute
from kernproof._interpreter.ptx_types import FLOATS, encode, is_type, joined, split, width
from kernproof._interpreter.watch import CannotInterpret

# Launches run one after another here, and so do the accesses of a program.
_WITHOUT_EFFECT = ("griddepcontrol", "fence", "membar", "nanosleep")


class _Statement(NamedTuple):
    guard: str
    opcode: str
    operands: list[str]


def inline_asm(builder: Any, text: str, constraints: str, inputs: Any, types: Any, is_pure: bool, pack: int) -> Any:
    """One instance takes `pack` elements of each tensor. Those of under 32 bits share registers."""
    blocks = np.broadcast_arrays(*(each.data for each in inputs))
    shape = blocks[0].shape if blocks else (1,)
    size = int(np.prod(shape))
    if size % pack:  # an instance would span two programs
        require_turns()
    instances = ceil_div(size, pack)
    given = [register for each in blocks for register in _to_registers(each, instances, pack)]
    kinds = [each.strip() for each in constraints.split(",") if "~" not in each]
    first_input = sum(each.startswith("=") for each in kinds)
    registers = {}
    for index, register in enumerate(given, first_input):
        registers[f"${index}"] = register
        if kinds[index].isdigit():  # tied to that output
            registers[f"${kinds[index]}"] = register
    for statement in _parse(text):
        _execute(statement, registers, instances)

    outputs = (registers.get(f"${index}", np.zeros(instances, np.uint64)) for index in range(first_input))
    results = []
    for dtype in (each.scalar for each in types):
        stored = np.dtype(interpreter._get_np_dtype(dtype))
        together = _per_register(stored, pack)
        lanes = [lane for _ in range(pack // together) for lane in split(next(outputs), together, 8 * stored.itemsize)]
        elements = np.stack(lanes, 1).astype(f"u{stored.itemsize}").view(stored)
        results.append(interpreter.TensorHandle(elements.ravel()[:size].reshape(shape), dtype))
    return SimpleNamespace(get_result=results.__getitem__)


def _per_register(dtype: np.dtype, pack: int) -> int:
    return min(max(4 // dtype.itemsize, 1), pack)


def _to_registers(data: np.ndarray, instances: int, pack: int) -> list[np.ndarray]:
    lanes = list(np.resize(data.ravel().view(f"u{data.itemsize}"), (instances, pack)).astype(np.uint64).T)
    together = _per_register(data.dtype, pack)
    return [joined(lanes[start : start + together], 8 * data.itemsize) for start in range(0, pack, together)]


@cache
def _parse(text: str) -> list[_Statement]:
    statements = []
    for line in re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL).split(";"):
        guard, opcode, rest = re.findall(r"^[\s{}]*(?:@(\S+)\s+)?([^\s{]*)(.*)", line, re.DOTALL)[0]
        if opcode and not opcode.startswith((".reg", *_WITHOUT_EFFECT)):
            statements.append(_Statement(guard, opcode, re.findall(r"\{[^}]*\}|[^,\s]+", rest)))
    return statements


def _execute(statement: _Statement, registers: dict[str, np.ndarray], instances: int) -> None:
    name, *suffixes = statement.opcode.split(".")
    types = [each for each in suffixes if is_type(each)]
    refusal = f"the instruction {statement.opcode} in inline assembly"
    if not types or not statement.operands:
        raise CannotInterpret(refusal)

    def read(operand: str) -> np.ndarray:
        if operand.startswith("{"):
            parts = operand.strip("{}").split(",")
            return joined([read(each.strip()) for each in parts], width(types[0]) // len(parts))
        if operand.startswith("!"):
            return read(operand[1:]) ^ np.uint64(1)
        if operand in registers:
            return registers[operand]
        try:
            return np.full(instances, _literal(operand, types[-1]), np.uint64)
        except ValueError:
            raise CannotInterpret(f"{refusal}, with the operand {operand}") from None

    target, *sources = statement.operands
    result = compute(name, set(suffixes) - set(types), types, [read(each) for each in sources])
    if result is None:
        raise CannotInterpret(refusal)
    names = [each.strip() for each in target.strip("{}").split(",")]
    parts = split(result, len(names), width(types[0]) // len(names)) if len(names) > 1 else [result]
    for each, part in zip(names, parts, strict=True):
        registers[each] = np.where(read(statement.guard), part, registers.get(each, part)) if statement.guard else part


def _literal(text: str, kind: str) -> int:
    """Its bits. 0f and 0d start those of a float."""
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    if kind in FLOATS and not text.lower().startswith("0x"):
        return int(encode(np.array([float(text)]), kind)[0])
    return int(text.removesuffix("U"), 0) % 2**64
