"""Which lines of a stopped cell took effect, and which variables their text may have changed."""

from __future__ import annotations

import ast
import math
import types
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from memguard.cells.bindings import DEFINITIONS, binds, changes_in_place, in_scope, root_name
from memguard.cells.flow import LOOPS
from memguard.cells.parsing import called_name, parse_cell
from memguard.records import Stop
from memguard.watch import GuardedCode
from memguard.words import names

_ONLY_LOOKING = names("print display len sleep head tail describe info show")
_CHANGING = names("fit fit_transform fit_predict partial_fit pop popitem popleft setdefault")
_UNCHANGEABLE = (types.ModuleType, types.FunctionType, type, int, float, str, bytes, type(None))
# A new value of one of these is always noticed.
_TELLING = (types.ModuleType, int, float, type(None))


def with_effects(stop: Stop, cell: GuardedCode, reached: int, *, ran_to_the_end: bool) -> Stop:
    """``stop`` with what the cell's text adds to it.

    ``reached`` is the line of the last top-level statement that began. It is below the stop's line
    where the cell caught the error and went on.
    """
    shift, last = cell.first_line - 1, max(stop.line or 0, reached)
    statements = parse_cell(cell.code).tree.body
    begun = [node for node in statements if node.lineno + shift <= last]
    is_located = bool(begun) and (begun[-1].end_lineno or 0) + shift >= last
    if is_located:
        is_whole = ran_to_the_end or stop.line is None
        done, part = (begun, []) if is_whole else (begun[:-1], begun[-1:])
        done = [node for node in done if not part or (node.end_lineno or 0) < part[0].lineno]
        stop = replace(stop, ran=_span(done, shift), ran_in_part=_span(part, shift))
    else:  # As under `%%capture`, which hides the line.
        begun = statements
    variables = cell.variables()
    suspects = dict.fromkeys(name for node in begun for name in _suspects(node, variables))
    # A new value may have got the id of the old one, which hides the change.
    reached_line = last - shift if is_located and not ran_to_the_end else math.inf
    for name in sorted(name for node in begun for name in _assigned_before(node, reached_line)):
        if not issubclass(type(variables.get(name)), _TELLING):
            suspects[name] = None
    known = {*stop.changed, *stop.created}
    return replace(stop, may_have_changed=tuple(name for name in suspects if name not in known))


def _span(statements: list[ast.stmt], shift: int) -> tuple[int, int] | None:
    if not statements:
        return None
    return statements[0].lineno + shift, (statements[-1].end_lineno or 0) + shift


def _assigned_before(statement: ast.stmt, line: float) -> Iterator[str]:
    """The names that it may have assigned by the time that a line is reached."""
    if isinstance(statement, LOOPS) or (statement.end_lineno or 0) < line:
        yield from binds(statement)
    elif not isinstance(statement, DEFINITIONS):
        for inner in ast.iter_child_nodes(statement):
            yield from _assigned_before(inner, line) if isinstance(inner, ast.stmt) else ()


def _suspects(statement: ast.stmt, variables: Mapping[str, Any]) -> Iterator[str]:
    """The variables whose items it sets, or that it hands to a call that is made for its effect."""
    found: list[str | None] = [*sorted(changes_in_place(statement))]
    yield from (name for name in found if name and issubclass(type(variables.get(name)), type))
    for node in in_scope(statement):
        match node:
            case ast.AugAssign(ast.Name(name)):
                found.append(name)
            case ast.Expr(ast.Call() as call) if called_name(call) not in _ONLY_LOOKING:
                receiver = root_name(call.func)
                is_method = not issubclass(type(variables.get(receiver or "")), _UNCHANGEABLE)
                given = [argument.id for argument in call.args if isinstance(argument, ast.Name)]
                found += [receiver] if is_method else given
            case ast.Call(func) if called_name(node) in _CHANGING:
                found.append(root_name(func))
            case ast.keyword("out", target):
                found.append(root_name(target))
    for name in filter(None, found):
        if not issubclass(type(variables.get(name)), _UNCHANGEABLE):
            yield name
