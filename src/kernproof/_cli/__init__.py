"""The `kernproof` command."""

import sys
import traceback
from collections.abc import Iterable
from pkgutil import resolve_name

import typer

from kernproof._errors import UsageError
from kernproof._report.terminal import console, plain

_COMMANDS = {
    "list": "listing:list_ops",
    "check": "check:check",
    "replay": "check:replay",
    "bench": "bench:bench",
    "report": "report:report",
    "table": "table:table",
    "mutants": "mutants:mutants",
    "calibrate": "calibrate:calibrate",
}


def make_app(commands: Iterable[str] = _COMMANDS) -> typer.Typer:
    """Only the modules of these commands are imported."""
    app = typer.Typer(
        help="Tells whether an LLM-inference kernel is right, and how fast it is.",
        epilog="Exit 0: all that ran passed. Exit 1: a failure or crash. Exit 2: bad usage, or no verdict.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)  # or typer would make a lone command the program itself
    for name in commands:
        app.command(name)(resolve_name(f"{__name__}.{_COMMANDS[name]}"))
    return app


def main() -> None:
    try:
        make_app([name for name in sys.argv[1:2] if name in _COMMANDS] or _COMMANDS)(prog_name="kernproof")
    except UsageError as error:
        console(stderr=True).print(plain(f"kernproof: {error}", "red"), soft_wrap=True)
        sys.exit(2)
    except Exception:  # Python would exit 1, which says that a kernel failed
        traceback.print_exc()
        print("kernproof itself failed, which is no verdict", file=sys.stderr)
        sys.exit(2)
