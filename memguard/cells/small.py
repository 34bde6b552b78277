"""Decides whether a cell is sure to be small, so that its forecast needs no rehearsal."""

from __future__ import annotations

import ast
import math
import sys
import types
from collections.abc import Collection
from typing import Any

from memguard.cells.flow import names_in
from memguard.cells.functions import global_names, own_functions_of, package_of
from memguard.words import names

# Up to these, even all pairs of a value's rows take only a few megabytes.
_SMALL_LENGTH = 1000
_SMALL_CELLS = 100_000
_SMALL_PRODUCT = 1_000_000
# Each round of a loop may keep a dict or an object, which is far larger than a number.
_SMALL_ROUNDS = 30_000
# A container in a container may be this many times shorter.
_NESTING = 30
_MOST_AXES = 4

_SCALARS = (type(None), bool, int, float, complex, slice)
_KNOWN_LIBRARIES = names(
    "IPython asyncio builtins collections copy dataclasses datetime decimal enum fractions "
    "functools gc itertools json math matplotlib numpy operator os pandas pathlib posixpath pprint "
    "random re statistics string sys textwrap time typing warnings"
)
# Small inputs don't make these small.
_OPEN_ENDED = names(
    "asfreq combinations combinations_with_replacement count cycle bincount crosstab eval exec "
    "factorial fromfile from_product genfromtxt getattr globals imread indices join kron "
    "locals memmap merge meshgrid open permutations pivot pivot_table popen product reindex repeat "
    "resample system unstack vars Grouper ExcelFile HDFStore __import__"
)
_OPEN_ENDED_PARTS = ("read", "load", "_range", "spawn", "fork", "create_subprocess")


def is_small(
    nodes: list[ast.AST], words: Collection[str], variables: set[str], namespace: dict[str, Any]
) -> bool:
    """Whether code of these nodes can make only a few megabytes of these variables."""
    has_loop = any(isinstance(node, ast.For | ast.comprehension) for node in nodes)
    most = _SMALL_ROUNDS if has_loop else _SMALL_PRODUCT
    return (
        not any(map(_is_open_ended, words))
        and all(map(_is_bounded, nodes))
        and all(_is_small(namespace[name], 0) for name in variables)
        and _largest_product(nodes, variables, namespace) <= most
    )


def sees_only(function: types.FunctionType, namespace: dict[str, Any]) -> bool:
    """Whether all that a function can reach, besides its arguments, is in the namespace."""
    at_home = function.__globals__.get("__name__") == namespace.get("__name__")
    uses_magics = "get_ipython" in global_names(function.__code__)
    return at_home and not function.__closure__ and not uses_magics


def _is_open_ended(word: str) -> bool:
    return word in _OPEN_ENDED or any(part in word for part in _OPEN_ENDED_PARTS)


def _is_bounded(node: ast.AST) -> bool:
    match node:
        case ast.While():
            return False
        case ast.Import(aliases):
            return all(_is_cheap_import(alias.name) for alias in aliases)
        case ast.ImportFrom(module):
            return _is_cheap_import(module or "")
        case ast.BinOp(_, ast.Pow() | ast.LShift(), right):
            return isinstance(right, ast.Constant) and right.value in (0.5, 2)
        case ast.For(body=body):
            # A value that feeds on itself can double in every round.
            return not any(_feeds_itself(inner) for part in body for inner in ast.walk(part))
        case ast.FunctionDef(name):
            return name not in names_in(node)
    return True


def _feeds_itself(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign(_, ast.Mult()):
            return True
        case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), _, value):
            return name in names_in(value)
        case ast.Call(ast.Attribute(ast.Name(name)), arguments):
            return any(getattr(argument, "id", None) == name for argument in arguments)
    return False


def _is_cheap_import(module: str) -> bool:
    library = module.partition(".")[0]
    cheap = module in sys.modules or library in sys.stdlib_module_names
    return cheap and library in _KNOWN_LIBRARIES


def _is_small(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind in _SCALARS:
        return True
    if kind in (str, bytes, range):
        return len(value[: _SMALL_CELLS + 1]) <= (_SMALL_LENGTH if kind is range else _SMALL_CELLS)
    is_standard = package_of(kind) in ("builtins", "collections")
    if is_standard and isinstance(value, list | tuple | set | frozenset | dict):
        items = value.values() if isinstance(value, dict) else value
        allowed = _SMALL_LENGTH // _NESTING**depth
        return len(value) <= allowed and all(_is_small(item, depth + 1) for item in items)
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _KNOWN_LIBRARIES
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
        if any(own_functions_of(value)):
            return depth == 0
        return package_of(value) in _KNOWN_LIBRARIES and not _is_open_ended(value.__name__)
    if _is_array_or_frame(kind):
        small = max(value.shape, default=0) <= _SMALL_LENGTH
        return small and math.prod(value.shape) <= _SMALL_CELLS
    return package_of(kind) in ("datetime", "decimal", "pathlib", "re")


def _is_array_or_frame(kind: type) -> bool:
    """Not any table: `_OPEN_ENDED` knows the methods of these two libraries only."""
    return package_of(kind) in ("numpy", "pandas") and hasattr(kind, "shape")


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
    return max(math.prod(sorted(sizes)[-_MOST_AXES:]), max(sizes, default=0) ** (1 + squared))


def _magnitude(value: Any, *, lengths: bool) -> float:
    if type(value) in (int, float):
        size = min(abs(value), 1e30)
        # A tiny step makes a long range.
        return max(size, 1 / size) if size > 0 else 1
    if type(value) in (tuple, list, dict) and lengths:
        items = value.values() if type(value) is dict else value
        numbers = sorted(_magnitude(item, lengths=True) for item in items)
        return max(len(value) ** 0.5, math.prod(numbers[-_MOST_AXES:]))
    shape = value.shape if _is_array_or_frame(type(value)) else None
    if shape == ():
        return _magnitude(value.item(), lengths=False)
    return max(1, math.prod(shape)) ** 0.5 if isinstance(shape, tuple) else 1
