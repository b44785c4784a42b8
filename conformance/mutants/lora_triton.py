"""lora_shrink and lora_expand as people write them in Triton, with one fault switched on at a time."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from kernproof.conformance.mutants import right, wrong


@triton.jit
def _token_kernel(
    results: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    results_token: tl.tensor,
    results_output: tl.tensor,
    rows_token: tl.tensor,
    rows_input: tl.tensor,
    weights_adapter: tl.tensor,
    weights_output: tl.tensor,
    weights_input: tl.tensor,
    ids_token: tl.tensor,
    ADDS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FAULT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    adapter = tl.load(ids + token * ids_token)
    if FAULT != "offsets_in_32_bits":
        adapter = adapter.to(tl.int64)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = tl.zeros((OUTPUTS,), tl.float32)
    if adapter >= 0 or FAULT == "reads_adapter_minus_one":
        matrix = weights + adapter * weights_adapter + output[:, None] * weights_output
        for start in range(0, inputs, INPUTS):
            step = start + tl.arange(0, INPUTS)
            inside = step < inputs
            row = tl.load(rows + token * rows_token + step * rows_input, mask=inside, other=0.0)
            wanted = (output < outputs)[:, None] & (inside | (FAULT == "masks_only_one_factor"))[None, :]
            block = tl.load(matrix + step[None, :] * weights_input, mask=wanted, other=0.0)
            part = tl.sum(row.to(tl.float32)[None, :] * block.to(tl.float32), axis=1)
            sums = part if FAULT == "keeps_only_the_last_block" else sums + part
    sums = tl.where(adapter >= 0, sums, 0.0)
    place = results + token * results_token + output * results_output
    if ADDS:
        sums += tl.load(place, mask=output < outputs, other=0.0).to(tl.float32)
    tl.store(place, sums, mask=output < outputs + (FAULT == "store_mask_off_by_one"))


def _launch(results: torch.Tensor, *tensors: torch.Tensor, adds: bool, fault: str) -> None:
    outputs, inputs = tensors[1].shape[1:]
    blocks = (2048, 16) if adds else (32, 1024)
    strides = [stride for each in (results, *tensors) for stride in each.stride()]
    grid = (len(results), triton.cdiv(outputs, blocks[0]))
    _token_kernel[grid](results, *tensors, outputs, inputs, *strides, adds, *blocks, fault)


def _candidates(fault: str) -> dict[str, Callable[..., Any]]:
    def shrink(x: torch.Tensor, a: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> None:
        _launch(out, x, a, ids, adds=False, fault=fault)

    def expand(y: torch.Tensor, h: torch.Tensor, b: torch.Tensor, ids: torch.Tensor) -> None:
        _launch(y, h, b, ids, adds=True, fault=fault)

    return {"lora_shrink": shrink, "lora_expand": expand}


_FAULTS = (
    "offsets_in_32_bits",
    "reads_adapter_minus_one",
    "masks_only_one_factor",
    "keeps_only_the_last_block",
    "store_mask_off_by_one",
)

for _op, _candidate in _candidates("none").items():
    right(_op, "triton_program_per_token")(_candidate)
for _fault in _FAULTS:
    for _op, _candidate in _candidates(_fault).items():
        wrong(_op, f"triton_{_fault}")(_candidate)
