"""`speed_page.py RESULTS.json...` writes each backend's table in docs/speed.md anew, from `kernproof bench --peers`."""

import re
import sys
from pathlib import Path

from kernproof._bench.summary import nearest_forms, summarize
from kernproof._harness.results import BenchRow
from kernproof._report import units
from kernproof._report.store import read_run

PAGE = Path(__file__).parent.parent / "docs/speed.md"
TARGETS = {
    ("mm_w4a8", "16x14336x4096-q4_0"): 1.3,
    ("mm_w4a8", "512x14336x4096-q4_0"): 1.3,
    ("scaled_mm_int8", "16x4096x4096"): 1.2,
    ("mm_w4a16", "512x4096x4096"): 1.1,
    ("scaled_mm_fp8", "512x4096x4096"): 1.1,
    ("fused_moe", "512x8-experts"): 1.3,
    ("paged_attention", "decode-1x2048"): 1.5,
    ("paged_attention", "prefill-256of2048"): 1.5,
    ("quant_nvfp4", "2048x4096"): 40,
}
"""Every other case should be level with its fastest peer."""


def line(row: BenchRow, peers: list[BenchRow], names_op: bool) -> str:
    target, peer, ratio = TARGETS.get((row.op, row.case), 1), "", ""
    if row.speedup:
        rivals = [each for each in peers if (each.op, each.case) == (row.op, row.case)]
        fastest = min(rivals, key=lambda each: abs(each.seconds - row.seconds * row.speedup))
        peer = fastest.backend.removeprefix("peer:")
        ratio = units.speedup(row) if row.speedup >= target else f"**{units.speedup(row)}**"
    op, wanted = f"`{row.op}`" * names_op, f"{target}x" * (target != 1)
    return f"| {' | '.join((op, row.case, units.time(row), peer, ratio, wanted, units.share(row)))} |"


def table(backend: str, timings: list[BenchRow]) -> str:
    rows, peers = (
        [row for row in nearest_forms(timings) if row.backend == backend],
        [row for row in timings if row.peer],
    )
    (summary,) = (each.partition(": ")[2] for each in summarize(timings) if each.startswith(f"{backend}:"))
    lines = [line(row, peers, index == 0 or rows[index - 1].op != row.op) for index, row in enumerate(rows)]
    heading = ["| Op | Case | Time | Fastest peer | Ratio | Target | Share of the roofline |", "|---" * 7 + "|"]
    return "\n".join([f"{summary[0].upper()}{summary[1:]}.", "", *heading, *lines])


if __name__ == "__main__":
    timings, page = [row for path in sys.argv[1:] for row in read_run(Path(path)).timings], PAGE.read_text()
    for backend in {row.backend for row in nearest_forms(timings) if not row.peer}:
        between = re.compile(rf"(<!-- {backend} -->\n).*?(<!-- end -->)", re.DOTALL)
        if not (found := between.search(page)):
            sys.exit(f"{PAGE.name} has no place for {backend}: add a section with <!-- {backend} --> and <!-- end -->")
        page = page[: found.end(1)] + table(backend, timings) + "\n" + page[found.start(2) :]
    PAGE.write_text(page)
