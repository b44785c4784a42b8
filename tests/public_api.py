"""Describes all that is public. `python tests/public_api.py` adds what is new to data/public-api.json."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import SimpleNamespace

import typer

import kernproof
from kernproof import _cli, _pytest_plugin, reference

ROOT = Path(__file__).parent.parent
PINNED = ROOT / "tests/data/public-api.json"
HELPERS = {
    "kernproof.conformance.ranks": ["run_on_ranks"],
    "kernproof.conformance.loaders.properties": ["LOADER_PROPERTIES", "STACKED", "check_loader", "check_renaming"],
}
PROMISING_NOTHING = ("architecture", "extending", "divergences")
# What these are depends on the version of torch, or reading them starts a driver.
NAMES_ONLY = ("LayerNameType", "PIN_MEMORY")


def documented_words():
    """Those in the code of the pages for users. No other name is promised."""
    pages = [each for each in (ROOT / "README.md", *ROOT.glob("docs/*.md")) if each.stem not in PROMISING_NOTHING]
    code = [each for page in pages for each in re.findall(r"```.*?```|`[^`]*`", page.read_text(), re.DOTALL)]
    return {*re.findall(r"\w+", " ".join(code)), *kernproof.__all__}


def python_names():
    """Each one's parameters, or None where it has none."""
    packages = [f"kernproof.reference.{each.name}" for each in iter_modules(reference.__path__)]
    packages.remove("kernproof.reference.formulas")
    modules = {name: import_module(name).__all__ for name in ("kernproof", "kernproof.ops", *packages)} | HELPERS
    found, shown = {}, documented_words()
    for module, names in modules.items():
        for name in shown.intersection(names):
            value = None if name in NAMES_ONLY else getattr(import_module(module), name)
            found[f"{module}.{name}"] = parameters(value)
            found |= {f"{module}.{name}.{member}": parameters(each) for member, each in members(value, shown)}
    return found


def members(cls, shown):
    own = [base for base in getattr(cls, "__mro__", ()) if base.__module__.startswith("kernproof")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    return [(name, getattr(cls, name)) for name in sorted(names & shown)]


def parameters(value):
    function = value.__init__ if inspect.isclass(value) else value
    inner = inspect.unwrap(getattr(function, "__func__", function))
    if not (inspect.isfunction(inner) and inner.__module__.startswith("kernproof")):
        return None
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty, default=stable(each.default)) for each in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))[1:-1]


def stable(default):
    is_plain = default is inspect.Parameter.empty or re.fullmatch(r"[\w.'()\-]*", repr(default))
    return default if is_plain else ...


def command_line():
    commands = typer.main.get_command(_cli.make_app()).commands
    flags = [f"kernproof {name} {flag}" for name in commands for each in commands[name].params for flag in each.opts]
    options = []
    group = SimpleNamespace(addoption=lambda name, **settings: options.append(f"pytest {name}"))
    _pytest_plugin.pytest_addoption(SimpleNamespace(getgroup=lambda name: group))
    makefiles = "\n".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("make/*.mk")))
    targets = [f"make {name}" for name in re.findall(r"^([a-z][\w-]*):(?!=)", makefiles, re.MULTILINE)]
    return dict.fromkeys([*(each for each in flags if " -" in each), *options, *targets])


def keeps_working(old, new):
    """Old calls mean the same: only options were added, and no positional parameter moved."""
    if old is None or new is None:
        return old is None
    (old_leading, old_named), (new_leading, new_named) = split(old), split(new)
    added = [*new_leading[len(old_leading) :], *(new_named - old_named)]
    is_optional = all("=" in each or each.startswith("*") for each in added)
    return new_leading[: len(old_leading)] == old_leading and old_named <= {*new_named, *new_leading} and is_optional


def split(parameters):
    each = parameters.split(", ") if parameters else []
    star = next((index for index, name in enumerate(each) if name.startswith("*")), len(each))
    return each[:star], set(each[star:]) - {"*"}


if __name__ == "__main__":
    pinned, now = json.loads(PINNED.read_text()), python_names() | command_line()
    pinned |= {name: new for name, new in now.items() if keeps_working(pinned.get(name), new)}
    PINNED.write_text(json.dumps(pinned, indent=0, sort_keys=True) + "\n")
