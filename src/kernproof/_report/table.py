"""The conformance table of other libraries' kernels, as a page and as Markdown."""

import re
import shlex
from collections import Counter
from typing import NamedTuple

from kernproof._files import Kind
from kernproof._harness.results import CheckRow, Failure
from kernproof._report.page import templates
from kernproof._report.store import MAX_BYTES, Run, page_kind
from kernproof.conformance.candidates import PREFIX
from kernproof.conformance.peers.findings import KINDS, kind_and_reason, reviewed_of

TITLE = "Conformance of public kernel libraries"
PAGE = page_kind("a conformance table of kernproof", TITLE)
TEXT = Kind(PAGE.name, lambda path: path.stat().st_size <= MAX_BYTES and path.read_text().startswith(f"# {TITLE}"))


class Labelled(NamedTuple):
    kind: str
    reason: str
    failure: Failure


class Entry:
    """One kernel."""

    def __init__(self, row: CheckRow) -> None:
        self.row, self.name, self.op = row, row.backend.removeprefix(PREFIX), row.op
        self.library, _, self.version = row.version.partition(" ")
        labelled = (Labelled(*kind_and_reason(row, each), each) for each in row.failures)
        self.failures = sorted(labelled, key=lambda each: list(KINDS).index(each.kind))
        self.verdict = self.failures[0].kind if self.failures else row.status
        self.declared = shlex.join(row.declared)
        self.unseen = [each for each in reviewed_of(row) if all(each.case != seen.case for seen in row.failures)]
        """Reviewed failures that did not recur, as after a new release or on another processor."""


class Table:
    def __init__(self, run: Run, before: Run | None = None) -> None:
        entries = sorted(map(Entry, run.checks), key=lambda each: (each.library.lower(), each.op, each.name))
        self.ran = [each for each in entries if each.row.cases or each.failures]
        self.absent = [each for each in entries if not (each.row.cases or each.failures)]
        largest_first = Counter(each.library for each in self.ran).most_common()
        self.libraries = {name: [each for each in self.ran if each.library == name] for name, _ in largest_first}
        self.ops, self.environment = sorted({each.op for each in self.ran}), run.environment
        self.profiles = sorted({each.row.profile for each in self.ran})
        self.changes = None if before is None else _changes(Table(before).ran, self.ran)

    @property
    def summary(self) -> str:
        counts = Counter(each.verdict for each in self.ran)
        verdicts = ", ".join(f"{counts[each]} {each}" for each in ("pass", *KINDS) if counts[each])
        return f"{len(self.ran)} kernels from {len(self.libraries)} libraries" + f": {verdicts}." * bool(verdicts)

    def render(self, template: str) -> str:
        environment = templates()
        environment.autoescape = template.endswith(".html")
        environment.filters |= {"text": _as_text, "code": _as_code}
        return environment.get_template(template).render(table=self, title=TITLE, kinds=KINDS)


def _changes(before: list[Entry], after: list[Entry]) -> list[str]:
    old, new = ({(each.name, each.op): each for each in entries} for entries in (before, after))
    changes = []
    for key in sorted(old.keys() | new.keys()):
        name = f"{key[1]} on {key[0]}"
        if key not in old or key not in new:
            changes.append(f"{name} is new: {new[key].verdict}" if key in new else f"{name} no longer runs")
            continue
        one, other = old[key], new[key]
        if one.version != other.version:
            changes.insert(0, f"{other.library} went from {one.version} to {other.version}")
        was, now = ({each.failure.case for each in entry.failures} for entry in (one, other))
        changes += [f"{name} went from {one.verdict} to {other.verdict}"] if one.verdict != other.verdict else []
        changes += [f"{name} no longer fails {case}" for case in sorted(was - now)]
        changes += [f"{name} now fails {case}" for case in sorted(now - was)]
    return list(dict.fromkeys(changes))


def _as_text(value: object) -> str:
    return re.sub(r"([\\`*<>\[\]|&#]|(?<!\w)_)", r"\\\1", " ".join(str(value).split()))


def _as_code(value: object) -> str:
    return "`" + " ".join(str(value).split()).replace("`", "'").replace("|", "\\|") + "`"
