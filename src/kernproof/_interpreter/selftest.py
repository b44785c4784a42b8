"""Proves that the mended interpreter computes what a GPU would, on the points where the plain one does not."""

from functools import cache

import torch
import triton
import triton.language as tl

from kernproof._interpreter.watch import CannotInterpret, MemoryFault, Watch, watch


@triton.jit
def _probe(x: tl.tensor, results: tl.tensor) -> None:
    lanes = tl.arange(0, 16)
    values = tl.load(x + lanes)
    narrow = values.to(tl.bfloat16)
    square = tl.broadcast_to(narrow[:, None], (16, 16))
    tl.store(results + lanes, narrow.to(tl.float32))
    tl.store(results + 16 + lanes, (-(narrow + narrow)).to(tl.float32))
    tl.store(results + 32 + lanes, values.to(tl.float8e4nv).to(tl.float32))
    tl.store(results + 48 + lanes, tl.sum(square, axis=1).to(tl.float32))
    tl.store(results + 64 + lanes, tl.max(tl.dot(square, square), axis=1))
    tl.store(results + 80, 1 + tl.load(x, mask=tl.program_id(0) > 0, other=0))


@cache
def run() -> None:
    """It runs within a process's first launch, and is no part of that case."""
    with watch.using(**vars(Watch())):
        _test()


def _test() -> None:
    bfloat16 = 1.96875 + 2**-7
    x = torch.full((16,), 1.975, dtype=torch.float32, device="cpu")
    results = x.new_zeros(6, 16)
    try:
        _probe[(1,)](x, results)
        is_right = results[:, 0].tolist() == [bfloat16, -2 * bfloat16, 2.0, 16 * bfloat16, 16 * bfloat16**2, 1]
    except Exception as error:
        raise CannotInterpret(f"the interpreter of Triton {triton.__version__}, which raised {error!r}") from error
    try:
        _probe[(1,)](x[:15].clone(), results)
    except MemoryFault:
        if is_right:
            return
    raise CannotInterpret(f"the interpreter of Triton {triton.__version__}, which fails its self-test")
