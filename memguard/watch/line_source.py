"""The statements on the line that a frame is at, and the sizes that they state."""

from __future__ import annotations

import ast
import functools
import linecache
import operator
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

from memguard.watch import frames

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_MAY_NOT_RUN = (ast.If, ast.IfExp, ast.BoolOp, ast.While, ast.Lambda, ast.FunctionDef)
_HIGHEST_POWER = 100
_POINTER = 8


def nodes(frame: FrameType, line: int | None = None) -> Iterator[ast.AST]:
    """The parts of a line that surely run with it. A line must be whole Python by itself."""
    text = linecache.getline(frame.f_code.co_filename, line or frame.f_lineno, frame.f_globals)
    queue: list[ast.AST] = [_parse(text.strip())]
    for node in queue:
        if not isinstance(node, _MAY_NOT_RUN):
            yield node
            queue += ast.iter_child_nodes(node)


def variables(frame: FrameType) -> Mapping[str, Any]:
    """The local and global variables that the frame's code sees."""
    return ChainMap(frames.local_variables(frame, while_traced=True), frame.f_globals)


def integer(node: ast.AST, values: Mapping[str, Any]) -> int | None:
    """The value of plain arithmetic, if it is a whole number. It runs none of the user's code."""
    found = _number(node, values)
    return found if type(found) is int else None


def _number(node: ast.AST, values: Mapping[str, Any]) -> Any:
    found: Any = None
    with suppress(TypeError, ValueError, ArithmeticError):  # A part is None, or out of range.
        match node:
            case ast.Constant(value):
                found = value
            case ast.Name(name):
                found = values.get(name)
            case ast.Call(ast.Name("int"), [operand], []):
                found = int(_number(operand, values))
            case ast.UnaryOp(ast.USub(), operand):
                found = -_number(operand, values)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                first, second = _number(left, values), _number(right, values)
                if type(sign) is not ast.Pow or second <= _HIGHEST_POWER:
                    found = _OPERATORS[type(sign)](first, second)
    return found if type(found) in (int, float) else None


def largest_size(frame: FrameType) -> int:
    """The most bytes that the line asks for in so many words, as in ``[0] * n``."""
    values, sizes = variables(frame), [0]
    for node in nodes(frame):
        match node:
            case ast.BinOp(ast.List(), ast.Mult(), count):
                sizes.append((integer(count, values) or 0) * _POINTER)
            case ast.BinOp(ast.Constant(str() | bytes()), ast.Mult(), count):
                sizes.append(integer(count, values) or 0)
            case ast.Call(ast.Name("bytearray" | "range"), [count]):
                sizes.append(integer(count, values) or 0)
    return max(sizes)


@functools.lru_cache(maxsize=256)
def _parse(line: str) -> ast.Module:
    for text in (line, line.removeprefix("try:").strip()):
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            continue
    return ast.Module([], [])
