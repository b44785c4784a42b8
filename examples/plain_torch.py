"""kernproof check --op quant_int8 --impl examples/plain_torch.py:quantize"""

import torch


def quantize(x):
    scales = (x.float().abs().amax(dim=1, keepdim=True) / 127).clamp(min=2.0**-126)
    return (x.float() / scales).round().to(torch.int8), scales
