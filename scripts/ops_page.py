"""Prints docs/ops.md from the ops' formulas, schemas and specs."""

import math
import re
from collections.abc import Iterator
from inspect import getdoc

from kernproof._backends.kernel import expected_signature
from kernproof._harness.spec import Spec
from kernproof._schema import Convention
from kernproof._schema.conventions import Setting
from kernproof.conformance.arguments import described
from kernproof.conformance.specs import spec_of
from kernproof.reference.formulas import all_ops

INTRODUCTION = """\
# The ops

<!-- Written by `make docs`. To change it, edit the docstring of an op's formula or spec, or arguments.toml. -->

Each op is in `kernproof.ops`, and its PyTorch reference in `kernproof.reference.ops`. The text under a signature says
what the reference computes. The [contract](contracts.md) says what your kernel must do to pass; an element that is
"free" is not checked. The first setting of a convention is the default.

A `float` tensor is float32, float16 or bfloat16, and tensors may have any strides. Codes are quantized values. An
argument marked as a weight is constant between steps, so it can be [packed](matrix-products.md#packed-weights).
"""

CALLING = """\
## Calling an op

```python
import torch
from kernproof import ops

codes, scales = ops.quant_int8(torch.randn(16, 4096))  # the best backend for the device
codes, scales = ops.using("cpu-generic").quant_int8(codes * scales)  # this backend, or an error
```

- **Bad arguments** raise `kernproof.ArgumentError` before anything is written. On a CPU that includes out-of-range
  indices. On a GPU, kernels mask those instead; pass `validate=True` to synchronize and raise.
- **Ops have no gradient.** If an argument requires one, so do the float outputs, and backward through them raises.
  Writing to `out=` or in place follows torch's in-place rules, so run inference under `torch.no_grad()`.
- **Threads** can call ops concurrently, except under the Triton interpreter.
- **torch.compile** works with `fullgraph=True` and dynamic shapes, though `out=` then costs a copy. Call `ops.using`
  outside the compiled function. `make_fx`, `torch.jit.trace` and dispatch modes see each op as one torch operator.
"""


def page() -> str:
    index = ",\n".join(f"[`{name}`](#{name})" for name in all_ops())
    sections = (part for name in all_ops() for part in section(spec_of(name)))
    return "\n\n".join([INTRODUCTION.strip(), index, CALLING.strip(), *sections])


def section(spec: Spec) -> Iterator[str]:
    yield f"## {spec.name}"
    yield f"```\n{expected_signature(spec.op)}\n```"
    yield escaped(getdoc(spec.op.formula) or "")
    rows = (f"| `{each.name}` | {escaped(each.type)} | {escaped(each.meaning)} |" for each in described(spec.op))
    yield "\n".join(["| Name | Type | Meaning |", "|---|---|---|", *rows])
    contract = re.sub(r"scales\sand\scodes", r"[\g<0>](contracts.md#scales-and-codes)", escaped(spec.contract))
    yield f"**Contract.** {contract}"
    if spec.op.conventions:
        rows = (
            f"| `{each.name}` | {settings(each)} | {escaped(each.meaning)} |" for each in spec.op.conventions.values()
        )
        yield "\n".join(["| Convention | Settings | Meaning |", "|---|---|---|", *rows])
    yield f"Our kernels also promise: {', '.join(f'`{name}`' for name in spec.op.properties)}."


def settings(convention: Convention) -> str:
    named = ", ".join(map(spelled, convention.settings))
    return f"{named}, or any from {' to '.join(map(spelled, convention.span))}" if convention.span else named


def spelled(setting: Setting) -> str:
    if isinstance(setting, str):
        return f"`{setting}`"
    fraction, exponent = math.frexp(setting)
    return f"2^{exponent - 1}" if fraction == 0.5 and not 0 <= exponent <= 10 else f"{setting:.10g}"


def escaped(text: str) -> str:
    """Outside code, Markdown would take a pair of stars for emphasis, unless they stand between spaces."""
    parts = text.split("`")
    parts[::2] = [part.replace("*", r"\*").replace(r" \* ", " * ") for part in parts[::2]]
    return "`".join(parts)


if __name__ == "__main__":
    print(page())
