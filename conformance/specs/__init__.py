"""What each op's schema cannot say. A spec registers as its module is imported, so each module is named here."""

from kernproof._harness import Recipe, Spec
from kernproof._harness.spec import spec_for
from kernproof._schema import Op
from kernproof.conformance.outside_ops import find_any_op
from kernproof.conformance.specs import (
    activations,
    apply_penalties,
    causal_conv1d,
    copies,
    dequant,
    fake_quant,
    fused_moe,
    gated_delta_rule,
    int4_products,
    kv_gather,
    kv_write,
    logits_masks,
    logits_truncation,
    lora,
    merge_attention,
    mla_attention,
    moe_align,
    moe_route,
    norms,
    paged_attention,
    products,
    quant_asymmetric,
    quant_blocks,
    quant_symmetric,
    rejection_sample,
    repack_int4,
    rotary,
    sample,
    token_logprobs,
)


def spec_of(op: str | Op) -> Spec:
    return spec_for(op if isinstance(op, Op) else find_any_op(op))


def parse_line(line: str) -> Recipe:
    op, _, settings = line.strip().partition(":")
    return spec_of(op.strip()).parse(settings)
