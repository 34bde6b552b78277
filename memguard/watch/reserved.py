"""Stopping a statement that would fill an array which was reserved before the run.

No limit applies to pages that are already mapped, and NumPy can't be interrupted in one call. So
where a cell writes all of such an array, that line is checked just before it runs.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from memguard.host import native

_MAY_WRITE = re.compile(r"\] *=|[-+*/|&^%]=|\bout *=|\.fill\(|copyto\(")


def risky_writes(
    code: str, variables: Mapping[str, Any], free: Callable[[], int]
) -> dict[int, ast.expr]:
    """The writes that are too large for what is ``free``, by line of ``code``."""
    if "numpy" not in sys.modules or not _MAY_WRITE.search(code):
        return {}
    room, kind = free(), getattr(sys.modules["numpy"], "ndarray", None)
    arrays = [value for value in list(variables.values()) if type(value) is kind]
    if sum(array.nbytes for array in arrays) <= room:
        return {}
    try:
        tree = ast.parse(re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", code))
    except (SyntaxError, ValueError):
        return {}
    sizes = {write: growth(write[1], variables) for write in _writes(tree)}
    if sum(sizes.values()) <= room:
        return {}
    return {line: target for (line, target), size in sizes.items() if size}


def growth(target: ast.expr, variables: Mapping[str, Any]) -> int:
    """The memory that writing all of ``target`` would take: a name, or literal slices of one."""
    name = target.value if isinstance(target, ast.Subscript) else target
    numpy = sys.modules["numpy"]
    array: Any = variables.get(name.id) if isinstance(name, ast.Name) else None
    owner = array
    while type(owner) is numpy.ndarray and owner.base is not None:
        owner = owner.base
    if type(owner) is not numpy.ndarray:  # It may be a mapped file.
        return 0
    try:
        view = array[_index(target.slice)] if isinstance(target, ast.Subscript) else array
    except (ValueError, TypeError, IndexError):
        return 0
    whole = type(view) is numpy.ndarray and (view.flags.c_contiguous or view.flags.f_contiguous)
    return native.untouched(view.ctypes.data, view.nbytes) if whole else 0


def _writes(tree: ast.AST) -> Iterator[tuple[int, ast.expr]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            yield from ((node.lineno, t) for t in node.targets if isinstance(t, ast.Subscript))
        elif isinstance(node, ast.AugAssign):
            yield node.lineno, node.target
        elif isinstance(node, ast.Call):
            yield from ((node.lineno, word.value) for word in node.keywords if word.arg == "out")
            if isinstance(node.func, ast.Attribute) and node.func.attr == "fill":
                yield node.lineno, node.func.value
            elif isinstance(node.func, ast.Attribute) and node.func.attr == "copyto" and node.args:
                yield node.lineno, node.args[0]


def _index(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple):
        return tuple(map(_index, node.elts))
    if isinstance(node, ast.Slice):
        return slice(*(part and _index(part) for part in (node.lower, node.upper, node.step)))
    value = ast.literal_eval(node)
    if value is not ... and not isinstance(value, int):
        raise ValueError("A list of positions would copy the array.")
    return value
