"""After `pip install ./examples/backend_package`: pytest conformance/ --backend acme"""

import torch

import kernproof


def quant_int8(x):
    scales = (x.float().abs().amax(dim=1, keepdim=True) / 127.5).clamp(min=1e-10)
    return (x.float() / scales).round().clamp(-128, 127).to(torch.int8), scales


def kv_write(key, value, key_cache, value_cache, slots):
    named = slots >= 0
    for source, cache in ((key, key_cache), (value, value_cache)):
        cache.flatten(0, 1)[slots[named]] = source[named]


backend = kernproof.Backend("acme", device="cpu")
backend.register("quant_int8", quant_int8, conventions={"int8_divisor": 127.5, "scale_floor": 1e-10})
backend.register("kv_write", kv_write, dtypes="f16,bf16", contiguous=True)
