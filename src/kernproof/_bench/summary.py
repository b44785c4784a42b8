"""A whole run in two figures: the lowest ratio, and the mean against hand-written native code."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean

from kernproof._harness.peers import PREFIX
from kernproof._harness.results import BenchRow

_ONE_KERNEL_IN_TORCH = {
    *("scaled_mm_int8", "scaled_mm_fp8", "mm_w4a16", "paged_attention"),
    *("kv_write", "kv_gather", "load_shard", "scatter_embeddings"),
}


def _is_native(row: BenchRow) -> bool:
    name = row.backend.removeprefix(PREFIX)
    is_torch = name == "torch" or name.startswith("torch-")
    return name.startswith(("vllm-cpp", "xgrammar")) or (is_torch and row.op in _ONE_KERNEL_IN_TORCH)


def summarize(rows: Sequence[BenchRow]) -> list[str]:
    """A line for each backend that had a peer. Every op weighs the same, however many cases it has."""
    has_native_peer = {(row.op, row.case) for row in rows if row.peer and _is_native(row)}
    raced: dict[str, list[tuple[float, str, str]]] = defaultdict(list)
    for row in rows:
        if row.speedup is not None:
            raced[row.backend].append((row.speedup, row.op, row.case))
    lines = []
    for backend, ratios in raced.items():
        by_op = defaultdict(list)
        for ratio, op, case in ratios:
            if (op, case) in has_native_peer:
                by_op[op].append(ratio)
        line = "{}: lowest ratio {:.2f}x ({} {})".format(backend, *min(ratios))
        if by_op:
            mean = geometric_mean(map(geometric_mean, by_op.values()))
            line += f"; geometric mean {mean:.2f}x over the {len(by_op)} op(s) that have a native peer"
        lines.append(line)
    return lines
