"""What a statement that stays after the loop may do, which code that moves past it would miss."""

from __future__ import annotations

import ast
import types
from collections.abc import Iterator

from memguard.fixes.chunking.rowwise import ChunkRows
from memguard.fixes.expressions import is_steady
from memguard.fixes.script import Script
from memguard.fixes.variables import value_given

_LAZY = ("builtins.map", "builtins.filter", "builtins.zip", "builtins.iter", "builtins.reversed")


def _acting_calls(rows: ChunkRows, statement: ast.stmt) -> Iterator[ast.Call]:
    for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
        harmless = is_steady(call) or rows.script.function(call.func) == "builtins.print"
        if not harmless and not rows.touches(call.func):
            yield call


def may_touch_files(rows: ChunkRows, statement: ast.stmt) -> bool:
    """Whether a later write has to wait for a statement, as for ``os.makedirs``."""
    return isinstance(statement, ast.Assert) or any(_acting_calls(rows, statement))


def changed_by_calls(rows: ChunkRows, statement: ast.stmt) -> set[str]:
    script, changed = rows.script, set()
    for call in _acting_calls(rows, statement):
        if is_steady(ast.Call(call.func, [], [])) and rows.touches(call):
            continue
        for part in (call.func, *call.args, *call.keywords):
            changed |= set() if rows.touches(part) else script.flow.reads(part)
    return {name for name in changed if not isinstance(_value(script, name), types.ModuleType)}


def is_used_up(script: Script, name: str) -> bool:
    """Whether a name holds an iterator, which only the first chunk would see."""
    for statement in (node for node in script.parents if isinstance(node, ast.stmt)):
        match value_given(statement, name):
            case ast.GeneratorExp():
                return True
            case ast.Call(function) if script.function(function) in _LAZY:
                return True
    return isinstance(_value(script, name), Iterator)


def _value(script: Script, name: str) -> object:
    return script.lookup(ast.Name(name, ast.Load()))
