"""Tensor-parallel layers. Each takes an `ops` object, which is how a model runs on kernels."""

from kernproof.reference.layers.activation import SiluAndMul
from kernproof.reference.layers.attention import Attention, CrossAttention, EncoderOnlyAttention, allocate_kv_caches
from kernproof.reference.layers.base import process_weights_after_loading
from kernproof.reference.layers.batch import AttentionMetadata, PagedSequences
from kernproof.reference.layers.embedding import (
    LogitsProcessor,
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
    pad_vocab_size,
)
from kernproof.reference.layers.group import Group
from kernproof.reference.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from kernproof.reference.layers.linear_base import LinearBase
from kernproof.reference.layers.methods import LinearMethodBase, QuantizationConfig, UnquantizedLinearMethod
from kernproof.reference.layers.mla import MLAAttention
from kernproof.reference.layers.moe import FusedMoE, SharedFusedMoE
from kernproof.reference.layers.moe_method import UnquantizedFusedMoEMethod
from kernproof.reference.layers.moe_quantized import WeightOnlyFusedMoEMethod
from kernproof.reference.layers.norm import RMSNorm
from kernproof.reference.layers.parallel_state import (
    as_rank,
    destroy_model_parallel,
    get_dp_group,
    get_ep_group,
    get_pp_group,
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    get_tp_group,
    initialize_model_parallel,
    model_parallel_is_initialized,
    tensor_model_parallel_all_gather,
    tensor_model_parallel_all_reduce,
)
from kernproof.reference.layers.rotary import RotaryEmbedding
from kernproof.reference.layers.shards import set_weight_attrs
from kernproof.reference.layers.w4a16 import W4A16LinearMethod
from kernproof.reference.layers.w8a8 import Fp8LinearMethod, W8A8LinearMethod

__all__ = [
    "Attention",
    "AttentionMetadata",
    "ColumnParallelLinear",
    "CrossAttention",
    "EncoderOnlyAttention",
    "Fp8LinearMethod",
    "FusedMoE",
    "Group",
    "LinearBase",
    "LinearMethodBase",
    "LogitsProcessor",
    "MLAAttention",
    "MergedColumnParallelLinear",
    "PagedSequences",
    "ParallelLMHead",
    "QKVParallelLinear",
    "QuantizationConfig",
    "RMSNorm",
    "ReplicatedLinear",
    "RotaryEmbedding",
    "RowParallelLinear",
    "SharedFusedMoE",
    "SiluAndMul",
    "UnquantizedEmbeddingMethod",
    "UnquantizedFusedMoEMethod",
    "UnquantizedLinearMethod",
    "VocabParallelEmbedding",
    "W4A16LinearMethod",
    "W8A8LinearMethod",
    "WeightOnlyFusedMoEMethod",
    "allocate_kv_caches",
    "as_rank",
    "destroy_model_parallel",
    "get_dp_group",
    "get_ep_group",
    "get_pp_group",
    "get_tensor_model_parallel_rank",
    "get_tensor_model_parallel_world_size",
    "get_tp_group",
    "initialize_model_parallel",
    "model_parallel_is_initialized",
    "pad_vocab_size",
    "process_weights_after_loading",
    "set_weight_attrs",
    "tensor_model_parallel_all_gather",
    "tensor_model_parallel_all_reduce",
]
