"""Summarises a cell for its rehearsal: the variables, functions and libraries that it reaches."""

from __future__ import annotations

import ast
import itertools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from memguard import adapters
from memguard.cells import small
from memguard.cells.bindings import binds, root_name
from memguard.cells.functions import definition_of, global_names, is_own_module, package_of
from memguard.cells.keys import Labels, keys_of
from memguard.cells.parsing import Cell, ipython_call
from memguard.cells.walk import FunctionFollower, walk, word_of

# Of a value, its parts, and theirs.
_PARTS_LOOKED_AT = (1000, 40, 4, 0)
_QUERY_VARIABLE = re.compile(r"@(\w+)")
_LONGEST_QUERY = 1000
_READERS = ("read_", "load")


@dataclass
class CellSummary:
    """What a cell uses, itself or through the user's functions."""

    # The namespace's variables that the cell, or a function that it uses, names.
    variables: set[str] = field(default_factory=set)
    # Every name and attribute in the cell and those functions.
    words: set[str] = field(default_factory=set)
    # Column names that the cell groups or joins by, best first for a sample of whole groups.
    keys: list[Labels] = field(default_factory=list)
    # The globals of the user's functions, which may not be the namespace itself.
    scopes: list[dict[str, Any]] = field(default_factory=list)
    # The modules that the cell and those functions import.
    imports: set[str] = field(default_factory=set)
    # Whether it is sure to take only a few megabytes.
    small: bool = True
    # False if it uses a library that would wait for threads which a fork doesn't have.
    can_fork: bool = True
    # Whether it may call a function that reads a file.
    reads: bool = False


def summarise_cell(cell: Cell, namespace: dict[str, Any]) -> CellSummary:
    nodes = _nodes_of([cell.tree])
    variables, functions = _reached_from(nodes, namespace)
    definitions = list(map(definition_of, functions))
    nodes += _nodes_of(filter(None, definitions))
    # Of the keywords, only `nrows` says something of a size.
    named = (node for node in nodes if not isinstance(node, ast.keyword) or node.arg == "nrows")
    words = set(filter(None, map(word_of, named)))
    scopes = list({id(each.__globals__): each.__globals__ for each in functions}.values())
    imports = {module for node in nodes for module in _imported_by(node)}
    reached = [*(namespace[name] for name in variables), *scopes, *map(sys.modules.get, imports)]
    used = {each for value in reached if value is not namespace for each in _libraries(value, 0)}
    all_seen = all(definitions) and all(small.sees_only(each, namespace) for each in functions)
    return CellSummary(
        variables=variables,
        words=words,
        keys=keys_of(nodes, namespace),
        scopes=scopes,
        imports=imports,
        small=all_seen and small.is_small(nodes, words, variables, namespace),
        can_fork=all(adapters.traits_of(library).survives_fork for library in used),
        reads=_may_read_files(nodes, namespace),
    )


def _nodes_of(trees: Iterable[ast.AST]) -> list[ast.AST]:
    """Every node, last to first, but those of `!` and `%` lines, which are never rehearsed."""
    nodes = []

    def collect(node: ast.AST) -> list[ast.AST]:
        if ipython_call(node):
            return []
        nodes.append(node)
        return [*ast.iter_child_nodes(node)][::-1]

    walk(trees, collect)
    return nodes


def _reached_from(
    nodes: list[ast.AST], namespace: dict[str, Any]
) -> tuple[set[str], list[types.FunctionType]]:
    """The variables and the user's functions that some code names, directly or through those."""
    variables: set[str] = set()
    functions, follower = [], FunctionFollower()
    pending = {name for node in nodes for name in _variables_in(node)}
    while pending:
        if (name := pending.pop()) in variables or name not in namespace:
            continue
        variables.add(name)
        if type(namespace[name]) is str:
            pending.update(_QUERY_VARIABLE.findall(namespace[name], 0, _LONGEST_QUERY))
        for function in follower.new_in(namespace[name]):
            functions.append(function)
            pending |= global_names(function.__code__)
    return variables, functions


def _variables_in(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name):
            return [name]
        case ast.Constant(str(text)):
            return _QUERY_VARIABLE.findall(text)
    return []


def _imported_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(str(module), aliases, 0):
            return [module, *(f"{module}.{alias.name}" for alias in aliases)]
    return []


def _libraries(value: Any, depth: int) -> Iterator[str]:
    """The packages of a value, and of what a container or the user's object or module holds."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        yield str(vars(value).get("__name__")).partition(".")[0]
    else:
        yield package_of(value if issubclass(kind, type | types.FunctionType) else kind)
    if kind in (dict, list, tuple):
        parts = value.values() if kind is dict else value
    elif kind is types.SimpleNamespace or kind.__module__ == "__main__" or is_own_module(value):
        parts = getattr(value, "__dict__", {}).values()
    else:
        return
    for part in itertools.islice(parts, _PARTS_LOOKED_AT[depth]):
        yield from _libraries(part, depth + 1)


def _may_read_files(nodes: list[ast.AST], namespace: dict[str, Any]) -> bool:
    """Whether a reader is called or handed on. Data with a name such as `load` is no reader."""
    readers = [node for node in nodes if (word_of(node) or "").startswith(_READERS)]
    if not readers:
        return False
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    defined = binds(*(node for node in nodes if isinstance(node, ast.alias | ast.FunctionDef)))

    def is_code(name: str | None) -> bool:
        value = namespace.get(name or "")
        return name in defined or callable(value) or type(value) is types.ModuleType

    return any(
        isinstance(node, ast.alias) or node in called or is_code(root_name(node))
        for node in readers
        if not isinstance(node, ast.keyword)
    )
