"""Whether each row of a plain op's results follows from the same row of its arguments. Its shapes do not say."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernproof._harness.contracts import same_bits
from kernproof._plain.reference import Arguments, PlainOp, fresh, outputs_of

_ROUNDINGS = 16


def works_row_by_row(op: PlainOp, batched: Sequence[str], arguments: Arguments, others: Arguments) -> bool:
    """Going by two calls with the same shapes. A reference that refuses one of the experiments does not."""
    names = [name for name in batched if name in arguments]
    count = len(arguments[names[0]])

    def results(**rows: Tensor) -> list[Tensor]:
        with torch.no_grad():
            return list(outputs_of(op, fresh({**arguments, **rows})).values())

    try:
        whole = results()
        for row in (slice(each, each + 1) for each in range(min(count, 8))):
            own = {name: arguments[name][row] for name in names}
            among_others = results(
                **{name: others[name].slice_scatter(own[name], 0, row.start, row.stop) for name in names}
            )
            for result, alone, beside in zip(whole, results(**own), among_others, strict=True):
                if len(result) != count or not same_bits(beside[row], result[row]) or not _is_close(alone, result[row]):
                    return False
    except Exception:
        return False
    return count > 1


def _is_close(alone: Tensor, in_batch: Tensor) -> bool:
    """Another shape may be summed in another order."""
    if alone.shape != in_batch.shape or not in_batch.is_floating_point():
        return torch.equal(alone, in_batch)
    wide = in_batch.double()
    slack = _ROUNDINGS * torch.finfo(in_batch.dtype).eps * float(wide.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return torch.allclose(alone.double(), wide, rtol=0, atol=slack, equal_nan=True)
