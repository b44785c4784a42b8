"""Options that several commands take."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kernproof._errors import UsageError
from kernproof._harness.candidates import Candidate, impl_candidate
from kernproof._harness.runner import Limits
from kernproof._problems.answer import answer_candidate
from kernproof._problems.problem import ProblemSpec
from kernproof._schema.registry import unknown
from kernproof.conformance.candidates import PREFIX, named_candidate, peer_candidate
from kernproof.conformance.mutants import all_variants
from kernproof.conformance.mutation import variant_candidate
from kernproof.conformance.outside_ops import all_op_names, find_any_op
from kernproof.conformance.specs import spec_of
from kernproof.reference.formulas import all_ops

Words = list[str] | None

Ops = Annotated[Words, Option("--op", metavar="NAME|FILE.py:FN", help="An op; repeat for several. Default: all.")]
Backends = Annotated[Words, Option("--backend", metavar="NAME", help="A backend or peer:NAME; repeat for several.")]
Impls = Annotated[
    Words,
    Option("--impl", metavar="FILE.py:FN", help="Your kernel. Also MODULE:FN, torch.ops.X.Y, an answer or a folder."),
]
Peers = Annotated[bool, Option("--peers", help="Other libraries' kernels too (see `make peers`).")]
Weights = Annotated[str | None, Option(metavar="DIR|HUB-NAME", help="Also check on this checkpoint's tensors.")]
Profile = Annotated[str | None, Option(metavar="NAME", help="quick, full or nightly.")]
Budget = Annotated[
    float | None,
    Option(min=0, max=1e6, metavar="SECONDS", help="For each check's large cases. Default: the profile's."),
]
Jobs = Annotated[int | None, Option(min=1, max=256, metavar="N", help="Checks at once. Default: up to 3 on a CPU.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the results as JSON.")]
Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Write the results as one page.")]
Junit = Annotated[Path | None, Option("--junit", metavar="FILE", help="Write the results as JUnit XML.")]
Known = Annotated[list[Path] | None, Option(metavar="FILE", help="A file of known failures.")]
Strict = Annotated[bool, Option("--strict", help="For scoring: only flags declare, and kernproof's ops are barred.")]
Timeout = Annotated[
    float, Option(min=0.1, max=86400, metavar="SECONDS", help="A small case that takes longer has hung.")
]
Memory = Annotated[
    float, Option("--memory-limit", min=0.1, max=1e6, metavar="GIB", help="A kernel that takes more has crashed.")
]
MEMORY_GIB = Limits.memory / 2**30

Dtypes = Annotated[Words, Option("--dtype", metavar="f32,f16,bf16", help="Declare the dtypes that it takes.")]
Multiples = Annotated[Words, Option("--multiple-of", metavar="K=16", help="Declare that a size must be a multiple.")]
Maxima = Annotated[Words, Option("--at-most", metavar="K=8192", help="Declare the largest size that it takes.")]
Only = Annotated[Words, Option("--only", metavar="FIELD=A,B", help="Declare the values that it takes of a field.")]
Contiguous = Annotated[
    str | None, Option(metavar="all|rows", help="Declare that tensors, or rows, must be contiguous.")
]
Device = Annotated[str | None, Option(metavar="cpu|cuda", help="Where its tensors must be.")]
Gpu = Annotated[str | None, Option(metavar="NAME", help="The virtual GPU: h100 (default), a100, b200 or mi300.")]
Sanitize = Annotated[bool, Option("--sanitize", help="On a GPU, also run small cases under compute-sanitizer.")]
Conventions = Annotated[Words, Option("--convention", metavar="NAME=VALUE", help="Declare a convention.")]
Properties = Annotated[Words, Option("--property", metavar="NAME", help="A further property, such as deterministic.")]


def declared(
    dtypes: Words,
    multiple_of: Words,
    at_most: Words,
    only: Words,
    contiguous: str | None,
    device: str | None,
    conventions: Words,
    properties: Words,
) -> dict[str, Any]:
    """The flags as arguments of `declare`."""
    settings = {
        "dtypes": ",".join(dtypes or ()),
        "multiple_of": _pairs("--multiple-of", multiple_of),
        "at_most": _pairs("--at-most", at_most),
        "only": _pairs("--only", only),
        "contiguous": contiguous,
        "device": device,
        "conventions": _pairs("--convention", conventions),
        "properties": ",".join(properties or ()),
    }
    return {name: value for name, value in settings.items() if value}


def chosen_ops(names: Words, impls: Words = None) -> list[str]:
    if impls and len(set(names or ())) != 1:
        raise UsageError(f"--impl needs exactly one --op, which is FILE.py:FUNCTION or one of: {', '.join(all_ops())}")
    return list(dict.fromkeys(find_any_op(name).name for name in names or all_op_names()))


def chosen_candidates(backends: Words, impls: Words, settings: dict[str, Any], op: str = "") -> list[Candidate]:
    names = list(dict.fromkeys(backends or ()))
    if settings and not impls and not any(name.startswith(PREFIX) for name in names):
        raise UsageError("support, conventions and properties are declared for --impl; a backend declares its own")
    named = [peer_candidate(name, settings) if name.startswith(PREFIX) else named_candidate(name) for name in names]
    references = dict.fromkeys(each for impl in impls or () for each in answers_in(impl) or [impl])
    if references and op and isinstance(spec := spec_of(op), ProblemSpec):
        return [*(answer_candidate(each, spec.problem, settings) for each in references), *named]
    return [*(impl_candidate(each, settings) for each in references), *named]


def answers_in(impl: str) -> list[str]:
    """For FOLDER or FOLDER/:FUNCTION, one reference for each Python file in it. A module's name has no slash."""
    folder, colon, name = impl.rpartition(":") if ":" in impl else (impl, "", "")
    if not folder or not os.path.isdir(folder) or (colon and os.sep not in folder):
        return []
    files = [each for each in sorted(Path(folder).glob("*.py")) if not each.name.startswith(("_", "."))]
    if not files:
        raise UsageError(f"the folder {folder} has no .py file")
    return [f"{each}{colon}{name}" for each in files]


def mutant_candidate(op: str, name: str) -> Candidate:
    variants = {each.name: each for each in all_variants() if each.op == op}
    if name not in variants:
        raise unknown(f"mutant of {op}", name, variants)
    return variant_candidate(variants[name])


def limits(timeout: float, gibibytes: float) -> Limits:
    return Limits(timeout, int(gibibytes * 2**30))


def _pairs(flag: str, words: Words) -> dict[str, str]:
    for word in words or ():
        if "=" not in word:
            raise UsageError(f"{flag} takes NAME=VALUE, got {word!r}")
    return {name.strip(): value.strip() for name, _, value in (word.partition("=") for word in words or ())}
