"""Helpers for dtypes, strides, threads, devices and custom operators, and those of the KV cache."""

from kernproof.reference.kv_cache import (
    MODELOPT_TO_VLLM_KV_CACHE_DTYPE_MAP,
    STR_DTYPE_TO_TORCH_DTYPE,
    create_kv_caches_with_random,
    create_kv_caches_with_random_flash,
    get_kv_cache_quant_algo_string,
    get_kv_cache_torch_dtype,
    is_quantized_kv_cache,
    kv_cache_dtype_str_to_dtype,
    kv_cache_uses_per_token_head_scales,
    nvfp4_kv_cache_full_dim,
    nvfp4_split_data_scale,
    resolve_kv_cache_dtype_string,
)
from kernproof.reference.torch_utils.aliases import (
    get_accelerator_view_from_cpu_tensor,
    weak_ref_tensor,
    weak_ref_tensors,
)
from kernproof.reference.torch_utils.custom_ops import LayerName, LayerNameType, direct_register_custom_op
from kernproof.reference.torch_utils.dtypes import (
    TORCH_DTYPE_TO_NUMPY_DTYPE,
    common_broadcastable_dtype,
    get_dtype_size,
    is_lossless_cast,
    set_default_torch_dtype,
)
from kernproof.reference.torch_utils.padding import make_ndarray_with_pad, make_tensor_with_pad
from kernproof.reference.torch_utils.seeds import set_random_seed
from kernproof.reference.torch_utils.streams import aux_stream, current_stream, guard_cuda_initialization
from kernproof.reference.torch_utils.strides import (
    canonicalize_singleton_dim_strides,
    is_meta_module,
    is_non_overlapping_and_dense,
    is_strictly_contiguous,
)
from kernproof.reference.torch_utils.threads import (
    OMP_NUM_THREADS_SET_BY_LAUNCHER,
    available_cpu_count,
    set_default_torch_num_threads,
    set_torch_threads_for_runtime,
    startup_omp_num_threads,
)
from kernproof.reference.torch_utils.transfers import async_tensor_h2d, np_to_pinned_tensor
from kernproof.reference.torch_utils.transfers import can_pin_memory as _can_pin_memory
from kernproof.reference.torch_utils.versions import is_torch_equal, is_torch_equal_or_newer, supports_xpu_graph

__all__ = [
    "MODELOPT_TO_VLLM_KV_CACHE_DTYPE_MAP",
    "OMP_NUM_THREADS_SET_BY_LAUNCHER",
    "PIN_MEMORY",
    "STR_DTYPE_TO_TORCH_DTYPE",
    "TORCH_DTYPE_TO_NUMPY_DTYPE",
    "LayerName",
    "LayerNameType",
    "async_tensor_h2d",
    "aux_stream",
    "available_cpu_count",
    "canonicalize_singleton_dim_strides",
    "common_broadcastable_dtype",
    "create_kv_caches_with_random",
    "create_kv_caches_with_random_flash",
    "current_stream",
    "direct_register_custom_op",
    "get_accelerator_view_from_cpu_tensor",
    "get_dtype_size",
    "get_kv_cache_quant_algo_string",
    "get_kv_cache_torch_dtype",
    "guard_cuda_initialization",
    "is_lossless_cast",
    "is_meta_module",
    "is_non_overlapping_and_dense",
    "is_quantized_kv_cache",
    "is_strictly_contiguous",
    "is_torch_equal",
    "is_torch_equal_or_newer",
    "kv_cache_dtype_str_to_dtype",
    "kv_cache_uses_per_token_head_scales",
    "make_ndarray_with_pad",
    "make_tensor_with_pad",
    "np_to_pinned_tensor",
    "nvfp4_kv_cache_full_dim",
    "nvfp4_split_data_scale",
    "resolve_kv_cache_dtype_string",
    "set_default_torch_dtype",
    "set_default_torch_num_threads",
    "set_random_seed",
    "set_torch_threads_for_runtime",
    "startup_omp_num_threads",
    "supports_xpu_graph",
    "weak_ref_tensor",
    "weak_ref_tensors",
]

PIN_MEMORY: bool
"""Whether host memory can be pinned for an accelerator. It is worked out when read, as that starts the driver."""


def __getattr__(name: str) -> bool:
    if name == "PIN_MEMORY":
        return _can_pin_memory()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
