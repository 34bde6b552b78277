"""How much memory a line would take by writing to arrays that are only reserved so far.

No limit applies to pages that are already mapped, and NumPy can't be interrupted in one call. So
such a line is sized just before it runs.
"""

from __future__ import annotations

import ast
import mmap
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from memguard.host import mappings
from memguard.watch import line_source

_FILLING_FUNCTIONS = ("copyto",)
_FILLING_METHODS = ("fill", "sort")
# A smaller write is left to the watcher.
_LARGE = 4 * 2**20


def exceed(arrays: Iterable[Any], room: int) -> bool:
    """Whether more than ``room`` of these arrays has yet to be written."""
    large = [array for array in arrays if array.nbytes >= _LARGE]
    return sum(array.nbytes for array in large) > room and sum(map(_growth, large)) > room


def would_exceed(frame: FrameType, room: int) -> bool:
    """Whether a line of the frame's code would take more than ``room``, as its variables are."""
    return any(growth(frame, line) > room for line in {n for *_, n in frame.f_code.co_lines() if n})


def growth(frame: FrameType, line: int | None = None) -> int:
    """The memory that the plain writes on the frame's line would take."""
    targets = {ast.dump(target): target for target in _writes(line_source.nodes(frame, line))}
    variables = line_source.variables(frame) if targets else {}
    views = (_view(target, variables) for target in targets.values())
    return sum(_growth(view) for view in views if view is not None)


def _writes(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    for node in nodes:
        match node:
            case ast.Assign(targets):
                yield from (target for target in targets if isinstance(target, ast.Subscript))
            case ast.AugAssign(target) | ast.keyword("out", target):
                yield target
            case ast.Call(ast.Attribute(target, name)) if name in _FILLING_METHODS:
                yield target
            case ast.Call(ast.Attribute(_, name), [target, *_]) if name in _FILLING_FUNCTIONS:
                yield target


def _view(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """The array that a name, an attribute or a slice of either stands for, or None."""
    found = _value(node.value if isinstance(node, ast.Subscript) else node, variables)
    if type(found) is not sys.modules["numpy"].ndarray:
        return None
    try:
        view = found[_index(node.slice, variables)] if isinstance(node, ast.Subscript) else found
    except (ValueError, TypeError, IndexError):
        return None
    return view if type(view) is type(found) else None


def _value(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(name):
            return variables.get(name)
        case ast.Attribute(owner, name):
            try:
                return object.__getattribute__(_value(owner, variables), "__dict__").get(name)
            except AttributeError:
                return None
    return None


def _index(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    match node:
        case ast.Tuple(parts):
            return tuple(_index(part, variables) for part in parts)
        case ast.Slice(lower, upper, step):
            return slice(*(part and _index(part, variables) for part in (lower, upper, step)))
        case ast.Constant(value) if value is ...:
            return value
    if (number := line_source.integer(node, variables)) is None:
        raise ValueError("Only a slice can be sized without copying the array.")
    return number


def _growth(view: Any) -> int:
    """The memory that writing all of ``view`` would take."""
    owner = view
    while type(owner) is type(view) and owner.base is not None:
        owner = owner.base
    if type(owner) is not type(view) or not view.size:  # It may be a mapped file.
        return 0
    axes = sorted((abs(stride), n) for stride, n in zip(view.strides, view.shape, strict=True))
    # Each stretch of the array takes its own pages, or shares them with its neighbours.
    span = touched = view.itemsize
    for stride, length in axes:
        span += stride * (length - 1)
        touched = min(span, max(touched, mmap.PAGESIZE) * length)
    if touched < _LARGE:
        return 0
    backwards = sum(s * (n - 1) for s, n in zip(view.strides, view.shape, strict=True) if s < 0)
    untouched = mappings.growth_if_written(view.__array_interface__["data"][0] + backwards, span)
    return max(0, untouched - (span - touched))
