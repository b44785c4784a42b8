"""`kernproof list`."""

from inspect import getdoc

from kernproof._backends import all_backends
from kernproof._backends.kernel import expected_signature
from kernproof._cli import options
from kernproof._errors import UsageError
from kernproof._harness.candidates import backend_candidate
from kernproof._harness.fields import Choice, Size
from kernproof._harness.runner import Limits, Runner
from kernproof._report.terminal import plain, say, table
from kernproof.conformance.arguments import described
from kernproof.conformance.specs import spec_of


def list_ops(op: options.Ops = None) -> None:
    """Show which backend runs which op here, and why one cannot. With --op, describe that op too."""
    ops = options.chosen_ops(op)
    columns = {name: _column(name, ops) for name in all_backends()}
    cells = {name: [how or plain("-", "dim") for how, _ in column] for name, column in columns.items()}
    table(("op", *columns), zip(ops, *cells.values(), strict=True))
    reasons = dict.fromkeys(f"{name}: {why}" for name, column in columns.items() for _, why in column if why)
    for reason in ["", *reasons] if reasons else ():
        say(reason)
    for name in ops if op else ():
        _describe(name)


def _column(backend: str, ops: list[str]) -> list[tuple[str, str]]:
    """How each op runs, or why it does not."""
    try:
        with Runner(backend_candidate(backend), Limits()) as runner:
            supports = [runner.load(spec_of(op)) for op in ops]
    except UsageError as error:
        return [("", str(error))] * len(ops)
    return [("", each) if isinstance(each, str) else (each.how, "") for each in supports]


def _describe(name: str) -> None:
    spec = spec_of(name)
    say(f"\n{expected_signature(spec.op)}", "bold")
    for line in f"{getdoc(spec.op.formula)}\n\nContract: {spec.contract}".splitlines():
        say(f"  {line}")
    say("\nArguments and results:", "bold")
    for argument in described(spec.op):
        say(f"  {argument.name}: {'. '.join(filter(None, argument[1:]))}")
    say("\nConventions (the first setting is the reference's):" if spec.op.conventions else "\nNo conventions.", "bold")
    for each in spec.op.conventions.values():
        settings = [f"{setting:g}" if isinstance(setting, float) else setting for setting in each.settings]
        span = f", or any from {each.span[0]:g} to {each.span[1]:g}" if each.span else ""
        say(f"  {each.name}: {each.meaning}; {', '.join(settings)}{span}")
    say("\nFields of a case:", "bold")
    for key, field in spec.fields.items():
        if isinstance(field, Size):
            say(f"  {key}: {field.least} to {field.largest}")
        elif isinstance(field, Choice):
            say(f"  {key}: {', '.join(map(str, field.values))}")
    say(f"\nBenchmark cases: {', '.join(spec.benchmarks)}")
