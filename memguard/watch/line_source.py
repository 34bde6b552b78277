"""The statements on the line that a frame is at, and the sizes that they state."""

from __future__ import annotations

import ast
import functools
import linecache
import operator
from collections import ChainMap
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_HIGHEST_POWER = 100
_POINTER = 8


def nodes(frame: FrameType) -> Iterator[ast.AST]:
    """All parts of the line's statements. There are none if it isn't whole Python by itself."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
    return ast.walk(_parse(line.strip()))


def variables(frame: FrameType) -> Mapping[str, Any]:
    return ChainMap(frame.f_locals, frame.f_globals)


def integer(node: ast.AST, values: Mapping[str, Any]) -> int | None:
    """The value of arithmetic on whole numbers. It runs none of the user's code."""
    found: Any = None
    match node:
        case ast.Constant(value):
            found = value
        case ast.Name(name):
            found = values.get(name)
        case ast.UnaryOp(ast.USub(), operand):
            found = integer(ast.BinOp(ast.Constant(0), ast.Sub(), operand), values)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            first, second = integer(left, values), integer(right, values)
            is_slow = type(sign) is ast.Pow and (second or 0) > _HIGHEST_POWER
            if first is not None and second and not is_slow:
                found = _OPERATORS[type(sign)](first, second)
    return found if type(found) is int else None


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
    for text in (line, line.partition(":")[2].strip()):  # The second is for `try: x = ...`.
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            continue
    return ast.Module([], [])
