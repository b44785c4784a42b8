"""`kernproof check --model`."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from typer import Option

from kernproof._cli.progress import progress
from kernproof._errors import UsageError
from kernproof._harness.candidates import Candidate
from kernproof._harness.results import CheckRow
from kernproof._harness.runner import Limits, Runner
from kernproof._model.call import ModelHost, ModelJudge
from kernproof._model.check import Model, check_model
from kernproof._report.terminal import show_checks
from kernproof._schema.registry import unknown
from kernproof.reference.loaders.quantize import SCHEMES

Source = Annotated[
    str | None,
    Option("--model", metavar="DIR|HUB-NAME", help="Instead, run this model and check each op call that it makes."),
]
Quantize = Annotated[str | None, Option(metavar="|".join(SCHEMES), help="Quantize the model as it is loaded.")]
Prompt = Annotated[str | None, Option(metavar="TEXT", help="What the model reads.")]


def refuse(flags: Mapping[str, object]) -> None:
    for flag, value in flags.items():
        if value:
            raise UsageError(f"{flag} is for generated cases, so it cannot be combined with --model")


def check(
    source: str,
    quantize: str | None,
    prompt: str | None,
    jobs: Sequence[tuple[Candidate, Sequence[str]]],
    named_ops: Sequence[str],
    profile: str,
    limits: Limits,
) -> list[CheckRow]:
    scheme = quantize and quantize.strip().lower()
    if scheme is not None and scheme not in SCHEMES:
        raise unknown("quantization", quantize, SCHEMES)
    model = Model(source, scheme, prompt, named_ops)
    rows: list[CheckRow] = []
    with progress(len(jobs)) as update:
        for done, (candidate, ops) in enumerate(jobs):

            def report(step: str, name: str = candidate.name, done: int = done) -> None:
                update(f"{name}: {step}", done)

            with Runner(candidate, limits, host=ModelHost, judge=ModelJudge) as runner:
                rows += check_model(runner, model, ops, profile, report)
    show_checks(rows)
    return rows
