"""The static look: which variables a cell can reach, and whether it needs a rehearsal at all."""

from __future__ import annotations

import ast
import math
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from memguard.rehearsal.cell import Cell, ipython_call
from memguard.rehearsal.functions import definition_of, global_names, own_functions_of
from memguard.rehearsal.words import names

# Up to these, even all pairs of a value's rows take only a few megabytes.
_SMALL_LENGTH = 1000
_SMALL_CELLS = 100_000
_SMALL_PRODUCT = 1_000_000
_MAX_FUNCTIONS = 200

_SCALARS = (type(None), bool, complex, slice)
_MODEST_LIBRARIES = names(
    "IPython asyncio builtins collections copy dataclasses datetime decimal enum fractions "
    "functools gc itertools json math matplotlib numpy operator os pandas pathlib posixpath pprint "
    "random re statistics string sys textwrap time typing warnings"
)
# Small inputs don't make these small.
_OPEN_ENDED = names(
    "asfreq combinations combinations_with_replacement count cycle bincount crosstab eval exec "
    "factorial fromfile from_product genfromtxt getattr imread indices join kron "
    "memmap merge meshgrid open permutations pivot pivot_table popen product reindex repeat "
    "resample system unstack Grouper ExcelFile HDFStore __import__"
)
_OPEN_ENDED_PARTS = ("read", "load", "_range", "spawn", "fork", "create_subprocess")
_GROUPING = names("groupby value_counts")


@dataclass
class Look:
    # The namespace's variables that the cell, or a function that it uses, names.
    variables: set[str] = field(default_factory=set)
    # Every name and attribute in the cell and those functions.
    words: set[str] = field(default_factory=set)
    # Column names that the cell groups by, most used first.
    grouping_keys: list[tuple[str, ...]] = field(default_factory=list)
    # The globals of the user's functions, which may not be the namespace itself.
    scopes: list[dict[str, Any]] = field(default_factory=list)
    small: bool = True
    uses_polars: bool = False

    @property
    def reads(self) -> bool:
        return any(word.startswith(("read_", "load")) for word in self.words)


def take_a_look(cell: Cell, namespace: dict[str, Any]) -> Look:
    look = Look()
    trees: list[ast.AST] = [cell.tree]
    seen: set[types.CodeType] = set()
    pending = {node.id for node in _walk(cell.tree) if isinstance(node, ast.Name)}
    while pending:
        name = pending.pop()
        if name in look.variables or name not in namespace:
            continue
        look.variables.add(name)
        for function in own_functions_of(namespace[name]):
            if function.__code__ in seen or len(seen) > _MAX_FUNCTIONS:
                continue
            seen.add(function.__code__)
            pending |= global_names(function.__code__)
            if all(function.__globals__ is not scope for scope in look.scopes):
                look.scopes.append(function.__globals__)
            definition = definition_of(function)
            trees += [definition] if definition else []
            at_home = function.__globals__.get("__name__") == namespace.get("__name__")
            look.small &= definition is not None and at_home and not function.__closure__
            look.small &= "get_ipython" not in global_names(function.__code__)
    nodes = [node for tree in trees for node in _walk(tree)]
    look.words = {word for node in nodes if (word := _word(node))}
    look.grouping_keys = _grouping_keys(nodes, namespace)
    values = [namespace[name] for name in look.variables]
    look.uses_polars = "polars" in sys.modules and (
        "polars" in look.words or any(_is_from_polars(value) for value in values)
    )
    look.small = (
        look.small
        and not any(_is_open_ended(word) for word in look.words)
        and all(_is_modest(node) for node in nodes)
        and all(_is_small(namespace[name], 0) for name in look.variables)
        and _largest_product(nodes, look.variables, namespace) <= _SMALL_PRODUCT
    )
    return look


def _walk(tree: ast.AST) -> Iterator[ast.AST]:
    """Every node but those of `!` and `%` lines, which are never rehearsed."""
    pending = [tree]
    while pending:
        if not ipython_call(node := pending.pop()):
            yield node
            pending += ast.iter_child_nodes(node)


def _is_from_polars(value: object) -> bool:
    name = value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__
    return name.partition(".")[0] == "polars"


def _word(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.keyword):
        return node.arg if node.arg == "nrows" else None
    if isinstance(node, ast.Attribute):
        # `", ".join` and `os.path.join` are no table join.
        harmless = isinstance(node.value, ast.Constant) or getattr(node.value, "attr", "") == "path"
        return None if harmless else node.attr
    return node.name.rsplit(".")[-1] if isinstance(node, ast.alias) else None


def _is_open_ended(word: str) -> bool:
    return word in _OPEN_ENDED or any(part in word for part in _OPEN_ENDED_PARTS)


def _is_modest(node: ast.AST) -> bool:
    match node:
        case ast.While():
            return False
        case ast.Import(aliases):
            return all(_is_modest_import(alias.name) for alias in aliases)
        case ast.ImportFrom(module):
            return _is_modest_import(module or "")
        case ast.BinOp(_, ast.Pow() | ast.LShift(), right):
            return isinstance(right, ast.Constant) and right.value in (0.5, 2)
        case ast.For(body=body):
            # A value that feeds on itself can double in every round.
            return not any(_feeds_itself(inner) for part in body for inner in ast.walk(part))
        case ast.FunctionDef(name):
            return all(getattr(inner, "id", None) != name for inner in ast.walk(node))
    return True


def _feeds_itself(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign(_, ast.Mult()):
            return True
        case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), _, value):
            return any(getattr(inner, "id", None) == name for inner in ast.walk(value))
        case ast.Call(ast.Attribute(ast.Name(name)), arguments):
            return any(getattr(argument, "id", None) == name for argument in arguments)
    return False


def _is_modest_import(module: str) -> bool:
    library = module.partition(".")[0]
    cheap = module in sys.modules or library in sys.stdlib_module_names
    return cheap and library in _MODEST_LIBRARIES


def _is_small(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind in _SCALARS or kind in (int, float):
        return True
    if kind in (str, bytes, range):
        return len(value[: _SMALL_CELLS + 1]) <= (_SMALL_LENGTH if kind is range else _SMALL_CELLS)
    if isinstance(value, list | tuple | set | frozenset | dict) and _library(kind) in (
        "builtins",
        "collections",
    ):
        items = value.values() if isinstance(value, dict) else value
        allowed = _SMALL_LENGTH // 30**depth
        return len(value) <= allowed and all(_is_small(item, depth + 1) for item in items)
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _MODEST_LIBRARIES
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
        if any(own_functions_of(value)):
            return depth == 0
        return _library(value) in _MODEST_LIBRARIES and not _is_open_ended(value.__name__)
    if _library(kind) in ("numpy", "pandas") and hasattr(kind, "shape"):
        small = max(value.shape, default=0) <= _SMALL_LENGTH
        return small and math.prod(value.shape) <= _SMALL_CELLS
    return _library(kind) in ("datetime", "decimal", "pathlib", "re")


def _library(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _largest_product(nodes: list[ast.AST], variables: set[str], namespace: dict[str, Any]) -> float:
    """The most elements that the cell's numbers and lengths could multiply out to."""
    sizes = []
    for node in nodes:
        if isinstance(node, ast.Constant):
            sizes.append(_magnitude(node.value, lengths=False))
        elif isinstance(node, ast.Name) and node.id in variables:
            sizes.append(_magnitude(namespace[node.id], lengths=True))
    builds = (ast.Call, ast.Mult, ast.Attribute, ast.JoinedStr)
    if not any(isinstance(node, builds) for node in nodes):
        return 0
    # A library may make a square of any one of them.
    squared = any(isinstance(node, ast.Attribute) for node in nodes)
    return max(math.prod(sorted(sizes)[-4:]), max(sizes, default=0) ** (1 + squared))


def _magnitude(value: Any, *, lengths: bool) -> float:
    if type(value) in (int, float):
        size = min(abs(value), 1e30)
        # A tiny step makes a long range.
        return max(size, 1 / size) if size > 0 else 1
    if type(value) in (tuple, list, dict) and lengths:
        items = value.values() if type(value) is dict else value
        numbers = sorted(_magnitude(item, lengths=True) for item in items)
        return max(len(value) ** 0.5, math.prod(numbers[-4:]))
    shape = getattr(value, "shape", None) if _library(type(value)) in ("numpy", "pandas") else None
    if shape == ():
        return _magnitude(value.item(), lengths=False)
    return max(1, math.prod(shape)) ** 0.5 if isinstance(shape, tuple) else 1


def _grouping_keys(nodes: list[ast.AST], namespace: dict[str, Any]) -> list[tuple[str, ...]]:
    keys = []
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(receiver, name), arguments) if name in _GROUPING:
                given = [*arguments, *(word.value for word in node.keywords if word.arg == "by")]
                keys.append(_labels(given[0] if given else receiver, namespace))
    keys = [key for key in keys if key]
    return sorted(dict.fromkeys(keys), key=keys.count, reverse=True)


def _labels(node: ast.AST, namespace: dict[str, Any]) -> tuple[str, ...]:
    match node:
        case ast.Constant(str(label)) | ast.Subscript(_, ast.Constant(str(label))):
            return (label,)
        case ast.Attribute(_, label):
            return (label,)
        case ast.List(items):
            return tuple(label for item in items for label in _labels(item, namespace))
        case ast.Name(name):
            value = namespace.get(name)
            listed = value if type(value) is list else [value]
            return tuple(label for label in listed[:8] if type(label) is str)
    return ()
