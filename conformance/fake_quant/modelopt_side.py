"""What ModelOpt does. Importing it patches other libraries, so this runs in a process of its own."""

from typing import Any

import torch

from kernproof.conformance.peers.libraries import use_folder


def presets_and_outputs(names: list[str], weights: torch.Tensor) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """All of its presets, and the weights as the named ones round them."""
    use_folder("modelopt")
    from modelopt.torch.quantization import config, qtensor
    from modelopt.torch.quantization.model_calib import max_calibrate
    from modelopt.torch.quantization.nn import TensorQuantizer

    def rounded(preset: str) -> torch.Tensor:
        # On a CPU, its quantizer has none of the block formats. Its real quantizers do.
        if preset.startswith("NVFP4"):
            codes, scale, global_scale = qtensor.NVFP4QTensor.quantize(weights.clone(), 16)
            return codes.dequantize(torch.float32, scale=scale, double_scale=global_scale, block_sizes={-1: 16})
        if preset.startswith("MXFP4"):
            codes, scale = qtensor.MXFP4QTensor.quantize(weights.clone(), 32)
            return codes.dequantize(torch.float32, scale=scale, block_sizes={-1: 32})
        if preset.startswith("MXFP8"):
            codes, scale = qtensor.MXFP8QTensor.quantize(weights.clone())
            return codes.dequantize(torch.float32, scale=scale)
        entries = getattr(config, preset)["quant_cfg"]
        settings = next(each["cfg"] for each in entries if each["quantizer_name"] == "*weight_quantizer")
        quantizer = TensorQuantizer(config.QuantizerAttributeConfig(**settings))
        max_calibrate(quantizer, lambda each: each(weights))
        return quantizer(weights)

    return {name: getattr(config, name) for name in config.choices}, {name: rounded(name).clone() for name in names}
