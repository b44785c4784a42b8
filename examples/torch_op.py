"""kernproof check --op quant_fp8 --impl examples/torch_op.py:torch.ops.example.quant_fp8

The operator's schema names `scale`, so static scales are checked too.
"""

import torch

torch.library.define("example::quant_fp8", "(Tensor x, Tensor? scale=None) -> (Tensor, Tensor)")


@torch.library.impl("example::quant_fp8", "default")
def _quant_fp8(x, scale=None):
    if scale is None:
        scale = (x.float().abs().amax(dim=1, keepdim=True) / 448).clamp(min=2.0**-126)
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale.clone()
