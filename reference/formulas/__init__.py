"""Every op's schema and formula. An op registers as its module is imported, so each module is named here."""

from kernproof._schema import Op
from kernproof._schema.registry import REGISTERED, unknown
from kernproof.reference.formulas import copies, lora, moe, recurrent
from kernproof.reference.formulas.decoder import activations, norms, rotary, routing
from kernproof.reference.formulas.kv_cache import attention, gather, latent, merge, write
from kernproof.reference.formulas.logits import logprobs, masks, penalties, rejection, sampling, truncation
from kernproof.reference.formulas.quant import asymmetric, blocks, dequantize, fake, int32_packing, products, symmetric


def all_ops() -> dict[str, Op]:
    return dict(sorted(REGISTERED.items()))


def find_op(name: str) -> Op:
    if name not in REGISTERED:
        raise unknown("op", name, all_ops())
    return REGISTERED[name]
