"""Peers of quant_nvfp4, quant_mx and dequant."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernproof._backends import declare
from kernproof.conformance.peers import peer
from kernproof.conformance.peers.libraries import use_folder

Pair = tuple[Tensor, Tensor]
_TORCHAO_CODES = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2}
_TORCHAO_RULES = {"floor": "FLOOR", "ceil": "RCEIL", "rounded": "EVEN"}


def modelopt(module: str) -> ModuleType:
    use_folder("modelopt")
    return import_module(f"modelopt.torch.quantization.{module}")


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def torchao_nvfp4(wrap: Callable[..., Any] = lambda function: function) -> Callable[..., Any]:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    quantize = wrap(nvfp4_quantize)

    @declare(dtypes=["f32", "bf16"], contiguous=True, conventions={"block_scale_floor": 2.0**-6})
    def run(x: Tensor, global_scale: Tensor, scale_layout: str = "linear") -> Pair:
        scales, codes = quantize(x, 16, global_scale)
        return codes, to_blocked(scales) if scale_layout == "tiled" else scales

    return run


def torchao_mx() -> Callable[..., Any]:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    @declare(dtypes=["f32", "bf16"], contiguous=True)
    def run(x: Tensor, format: str = "mxfp4", scale_rule: str = "floor", scale_layout: str = "linear") -> Pair:
        rule = ScaleCalculationMode[_TORCHAO_RULES[scale_rule]]
        scales, codes = to_mx(x, _TORCHAO_CODES[format], 32, rule, scale_layout == "tiled")
        return codes, scales

    return run


def torchao_dequant(wrap: Callable[..., Any] = lambda function: function) -> Callable[..., Any]:
    from torchao.prototype.mx_formats.mx_tensor import to_dtype
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.quantization.quant_primitives import _dequantize_affine_float8, dequantize_affine

    def formula(codes: Tensor, scales: Tensor, zero_points: Any, global_scale: Any, format: str, dtype: Any) -> Tensor:
        if format == "nvfp4":
            return NVFP4Tensor(codes, scales, 16, dtype, global_scale).dequantize(dtype)
        if format in _TORCHAO_CODES:
            return to_dtype(codes, scales, _TORCHAO_CODES[format], 32, dtype)
        if codes.is_floating_point():
            return _dequantize_affine_float8(codes, scales, dtype)
        if format == "int4":
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
            zero_points = torch.full_like(scales, 8, dtype=torch.int32) if zero_points is None else zero_points
        block = (len(codes) if len(scales) == 1 else 1, codes.shape[1] // scales.shape[1])
        return dequantize_affine(codes, block, scales, zero_points, codes.dtype, output_dtype=torch.float32).to(dtype)

    dequantize = wrap(formula)

    @declare(contiguous=True)
    def run(codes: Tensor, scales: Tensor, zero_points: Any, global_scale: Any, format: str, dtype: Any) -> Tensor:
        return dequantize(codes, scales, zero_points, global_scale, format, dtype)

    return run


for _op, _adapter in (("quant_nvfp4", torchao_nvfp4), ("quant_mx", torchao_mx), ("dequant", torchao_dequant)):
    peer("torchao", _op, package="torchao")(_adapter)


# Inductor's CPU code has no e8m0, so MX cannot be compiled.
peer("torchao-compiled", "quant_nvfp4", package="torchao", timed_only=True)(partial(torchao_nvfp4, _compiled))


@peer("torchao-compiled", "dequant", package="torchao", timed_only=True)
def torchao_dequant_compiled() -> Callable[..., Any]:
    return declare(only={"format": ["int8", "int4", "e4m3fn", "nvfp4"]})(torchao_dequant(_compiled))


@peer("modelopt", "quant_nvfp4", package="nvidia-modelopt")
def modelopt_nvfp4() -> Callable[..., Any]:
    tensors = modelopt("qtensor")

    @declare(contiguous=True, conventions={"block_scale_floor": 2.0**-9})
    def run(x: Tensor, global_scale: Tensor) -> Pair:
        codes, scales, _ = tensors.NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=global_scale)
        return codes._quantized_data, scales

    return run


@peer("modelopt", "quant_mx", package="nvidia-modelopt")
def modelopt_mx() -> Callable[..., Any]:
    tensors = modelopt("qtensor")

    @declare(contiguous=True, conventions={"mx_scale_rule": "ceil"}, only={"format": ["mxfp4", "mxfp8"]})
    def run(x: Tensor, format: str = "mxfp4") -> Pair:
        codes, scales = tensors.MXFP4QTensor.quantize(x, 32) if format == "mxfp4" else tensors.MXFP8QTensor.quantize(x)
        return codes._quantized_data, scales.view(len(x), x.shape[1] // 32)

    return run


def _compressed_tensors(x: Tensor, scheme_name: str, global_scale: Tensor | None) -> Pair:
    """Its global scale is the reciprocal of ours."""
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, wide = preset_name_to_scheme(scheme_name, []).weights, x.float()
    reciprocal = None if global_scale is None else 1 / global_scale
    scales, zero_points = calculate_qparams(
        *wide.unflatten(1, (-1, scheme.group_size)).aminmax(dim=2), scheme, reciprocal
    )
    return pack_fp4_to_uint8(quantize(wide, scales, zero_points, scheme, global_scale=reciprocal)), scales


@peer("compressed-tensors", "quant_nvfp4", package="compressed-tensors")
def compressed_tensors_nvfp4() -> Callable[..., Any]:
    import_module("compressed_tensors")

    def run(x: Tensor, global_scale: Tensor) -> Pair:
        codes, scales = _compressed_tensors(x, "NVFP4A16", global_scale)
        return codes, scales.to(torch.float8_e4m3fn)

    return run


@peer("compressed-tensors", "quant_mx", package="compressed-tensors")
def compressed_tensors_mx() -> Callable[..., Any]:
    import_module("compressed_tensors")

    @declare(conventions={"mx_scale_rule": "rounded"})
    def run(x: Tensor) -> Pair:
        codes, scales = _compressed_tensors(x, "MXFP4A16", None)
        return codes, scales.to(torch.float8_e8m0fnu)

    return run
