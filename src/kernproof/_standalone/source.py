"""Copies a peer's adapter out of kernproof as source, with the definitions that it uses and no others."""

import ast
import builtins
import copy
import inspect
import symtable
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

_STAND_INS = {
    "declare": """
def declare(pack=None, **limits):
    def attach(function):
        function.pack = pack or getattr(function, "pack", None)
        return function
    return attach"""
}


class Source:
    def __init__(self, taken: set[str]) -> None:
        """`taken` are the names that the rest of the script has."""
        self.imports: dict[str, None] = {}
        self.definitions: list[str] = []
        self._taken, self._names = set(taken), dict[Any, str]()

    def of(self, value: Any) -> str:
        """An expression for a function, or for what a closure holds."""
        if isinstance(value, partial):
            options = (f"{name}={self.of(each)}" for name, each in value.keywords.items())
            self.imports["from functools import partial"] = None
            return f"partial({', '.join((self.of(value.func), *map(self.of, value.args), *options))})"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.of(key)}: {self.of(each)}" for key, each in value.items()) + "}"
        if type(value) in (list, tuple):
            items = "".join(f"{self.of(each)}, " for each in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if not isinstance(value, FunctionType):
            return repr(value)
        if not value.__module__.startswith("kernproof."):
            self.imports[f"import {value.__module__}"] = None
            return f"{value.__module__}.{value.__qualname__}"
        module, cells = import_module(value.__module__), inspect.getclosurevars(value).nonlocals
        node = _node_of(value, module)
        if node in _tree(module).body:
            return self._global(module, value.__name__)
        known = {name: self._assigned(name, self.of(each)) for name, each in cells.items()}
        if isinstance(node, ast.Lambda):
            return f"({self._copied(node, module, known)})"
        known[value.__name__] = self._unused(value.__name__)
        self.definitions.append(self._copied(node, module, known))
        return known[value.__name__]

    def _assigned(self, wanted: str, expression: str) -> str:
        if expression in self._taken:
            return expression
        self.definitions.append(f"{(name := self._unused(wanted))} = {expression}")
        return name

    def _unused(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _global(self, module: ModuleType, name: str) -> str:
        """What the module's `name` is called in the script."""
        if (module, name) in self._names:
            return self._names[module, name]
        statement = next((each for each in _tree(module).body if name in _bound_by(each)), None)
        if statement is None:  # made by a package's __getattr__
            return self._global(import_module(getattr(module, name).__module__), name)
        if isinstance(statement, ast.Import | ast.ImportFrom):
            alias = next(each for each in statement.names if _name_of(each) == name)
            if isinstance(statement, ast.ImportFrom) and (statement.module or "").startswith("kernproof"):
                return self._global(import_module(statement.module or ""), alias.name)
            (alone := copy.copy(statement)).names = [alias]
            self.imports[ast.unparse(alone)] = None
            return name
        known = {each: self._unused(each) for each in _bound_by(statement)}
        self._names |= {(module, each): known[each] for each in known}
        self.definitions.append(_STAND_INS.get(name, "").strip() or self._copied(statement, module, known))
        return known[name]

    def _copied(self, node: Any, module: ModuleType, known: dict[str, str]) -> str:
        node = _Bare().visit(copy.deepcopy(node))
        if isinstance(node, ast.FunctionDef):  # the others register it
            node.decorator_list = [each for each in node.decorator_list if ast.unparse(each) == "cache"]
        names: dict[Any, str] = dict(known)
        for name in dict.fromkeys(_globals_of(symtable.symtable(ast.unparse(node), "", "exec"))):
            value = vars(module).get(name)
            if isinstance(value, ModuleType) and value.__name__.startswith("kernproof"):
                uses = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
                names |= {(name, x.attr): self._global(value, x.attr) for x in uses if ast.unparse(x.value) == name}
            elif name not in names and name in vars(module) and not hasattr(builtins, name):
                names[name] = self._global(module, name)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            node.name = names[node.name]
        return ast.unparse(_Renamed(names).visit(node))


class _Bare(ast.NodeTransformer):
    """Without a function's annotations, which would bring kernproof's types along."""

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)


class _Renamed(ast.NodeTransformer):
    def __init__(self, names: dict[Any, str]) -> None:
        self._names = names

    def visit_Name(self, node: ast.Name) -> ast.Name:
        return ast.Name(self._names.get(node.id, node.id), node.ctx)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        name = self._names.get((ast.unparse(node.value), node.attr))
        return ast.Name(name, node.ctx) if name else self.generic_visit(node)


@cache
def _tree(module: ModuleType) -> ast.Module:
    return ast.parse(inspect.getsource(module))


def _node_of(function: FunctionType, module: ModuleType) -> ast.FunctionDef | ast.Lambda:
    """Lambdas may share a line, so one is known by where its code lies."""
    code = function.__code__
    line, _, column, _ = [each for each in code.co_positions() if each[3]][-2:][0]
    found = [
        each
        for each in ast.walk(_tree(module))
        if isinstance(each, ast.FunctionDef | ast.Lambda)
        and getattr(each, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in (each, *getattr(each, "decorator_list", ()))) == code.co_firstlineno
        and (each.lineno, each.col_offset) <= (line, column) <= (each.end_lineno, each.end_col_offset)
    ]
    return found[0]


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return list(map(_name_of, statement.names))
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)]
    return []


def _globals_of(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
    for child in table.get_children():
        yield from _globals_of(child)
