"""Stand-ins for libdevice, whose functions return None in the interpreter."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

from kernproof._interpreter.narrow_floats import from_wide, to_wide
from kernproof._interpreter.watch import CannotInterpret


def _round_away(x: np.ndarray) -> np.ndarray:
    return np.copysign(np.floor(np.abs(x) + 0.5), x)


_SAME_NAME = "abs ceil copysign cos exp exp2 expm1 floor fmod log log10 log1p log2 rint sin sqrt tanh trunc"
_FLOAT_RESULT: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "div_rn": np.divide,
    "erf": np.vectorize(math.erf),
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "fast_logf": np.log,
    "ldexp": lambda x, power: x * np.exp2(power),
    "mul_rn": np.multiply,
    "nearbyint": np.rint,
    "pow": np.power,
    "rcp_rn": np.reciprocal,
    "round": _round_away,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_OTHER_RESULT: dict[str, tuple[Callable[..., np.ndarray], Any]] = {
    "finitef": (np.isfinite, tl.int1),
    "float2int_rn": (np.rint, tl.int32),
    "isinf": (np.isinf, tl.int1),
    "isnan": (np.isnan, tl.int1),
    "llrint": (np.rint, tl.int64),
    "llround": (_round_away, tl.int64),
    "signbit": (np.signbit, tl.int32),
}


def stand_in(name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **ignored: Any) -> Any:
        if name not in _FLOAT_RESULT and name not in _OTHER_RESULT:
            raise CannotInterpret(f"libdevice.{name}")
        tensors = [interpreter_semantic.to_tensor(each) for each in arguments]
        function, dtype = _OTHER_RESULT.get(name) or (_FLOAT_RESULT[name], tensors[0].dtype)
        values = function(*(to_wide(each.handle).data.astype(np.float64) for each in tensors))
        handle = TensorHandle(values, dtype) if dtype == tl.int1 else from_wide(values, dtype)
        is_block = any(each.type.is_block() for each in tensors)
        return tl.tensor(handle, tl.block_type(dtype, list(values.shape)) if is_block else dtype)

    return call
