"""Scale images and other small integers to float32, where NumPy would make float64 of them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.editing import Edit, argument, keyword
from memguard.fixes.float32_uses import is_only_moved
from memguard.fixes.proposal import Proposal
from memguard.fixes.script import Script
from memguard.fixes.variables import assigned_name
from memguard.rehearsal.model.findings import TableSummary

_SMALL = ("uint8", "int8", "uint16", "int16", "bool")
_DOUBLE = ("builtins.float", "numpy.float64", "numpy.double", "float", "float64", "double")
_ARRAYS = ("numpy.array", "numpy.asarray")
_IN_PLACE = {ast.Div: "/", ast.Mult: "*", ast.Sub: "-"}
_PIXEL_SCALES = (255, 256, 127.5, 65535)


def propose(script: Script) -> Iterator[Proposal]:
    edits = []
    for node in script.nodes():
        if not isinstance(node, ast.BinOp | ast.Call):
            continue
        scales = isinstance(node, ast.BinOp) and _scales_pixels(script, node)
        given = _double_asked_for(script, node) if isinstance(node, ast.Call) else None
        if not (scales or given) or not is_only_moved(script, node):
            continue
        if isinstance(node, ast.BinOp):
            edits += [_as_float32(script, node.left), *_without_a_copy(script, node)]
        elif given:
            edits.append(script.replace(given, '"float32"'))
            edits += _without_a_copy(script, script.parents[node])
    changes = "the values are float32, with about seven digits, instead of float64"
    yield Proposal("Scale to float32", edits, changes)


def _is_small(table: TableSummary | None) -> bool:
    return table is not None and table.kind == "numpy.ndarray" and table.dtypes[0] in _SMALL


def _scales_pixels(script: Script, node: ast.BinOp) -> bool:
    if not isinstance(node.op, ast.Div | ast.Mult | ast.Sub):
        return False
    if observation := script.seen(node):
        source, other = (*observation.operands, None, None)[:2]
        doubles = observation.result is not None and observation.result.dtypes == ("float64",)
        return _is_small(source) and other is None and doubles
    # One image is too small for the rehearsal to note, but its scale gives it away.
    scaled = isinstance(node.op, ast.Div) and script.constant(node.right) in _PIXEL_SCALES
    return scaled and not isinstance(node.left, ast.BinOp) and not _dtype_of(script, node.left)


def _dtype_of(script: Script, node: ast.expr) -> ast.expr | None:
    """The dtype that a call converts to."""
    if not isinstance(node, ast.Call):
        return None
    if getattr(node.func, "attr", "") == "astype":
        return argument(node, 0, "dtype")
    return argument(node, 1, "dtype") if script.function(node.func) in _ARRAYS else None


def _as_float32(script: Script, pixels: ast.expr) -> Edit:
    if isinstance(pixels, ast.Call) and script.function(pixels.func) == "numpy.array":
        given = _dtype_of(script, pixels)
        if given is None:
            return script.with_keyword(pixels, "dtype", '"float32"')
    return script.append(pixels, '.astype("float32")')


def _without_a_copy(script: Script, node: ast.AST) -> list[Edit]:
    """Scale a new array in place. NumPy does so itself, unless the number is a wider float."""
    if not isinstance(node, ast.BinOp) or not isinstance(script.constant(node.right), int | float):
        return []
    statement, operator = script.parents[node], _IN_PLACE.get(type(node.op))
    name, number = assigned_name(statement), script.of(node.right)
    between = script.text[script.end(node.left) : script.start(node.right)].strip()
    last = isinstance(statement, ast.stmt) and script.end(node.right) == script.end(statement)
    if name and last and between == operator and _is_copy(script, node.left):
        assert isinstance(statement, ast.stmt)
        line = f"\n{script.indent(statement)}{name} {operator}= {number}"
        return [Edit(script.end(node.left), script.end(node.right), line)]
    return [script.replace(node.right, f"{script.module('numpy')}.float32({number})")]


def _is_copy(script: Script, node: ast.expr) -> bool:
    """Whether the conversion surely makes a new array, which no other variable can see."""
    alone = script.stands_alone(script.flow.statement_of(node))
    if isinstance(node, ast.Call) and _dtype_of(script, node):
        return alone and not keyword(node, "copy") and script.function(node.func) != "numpy.asarray"
    return alone


def _double_asked_for(script: Script, call: ast.Call) -> ast.expr | None:
    """``pixels.astype(float)`` and ``np.array(images, dtype=float)``."""
    given = _dtype_of(script, call)
    if given is None or (script.function(given) or script.constant(given)) not in _DOUBLE:
        return None
    parent, observation, result = script.parents[call], script.seen(call), script.result(call)
    scaled = isinstance(parent, ast.BinOp) and script.constant(parent.right) in _PIXEL_SCALES
    source = observation.operands[0] if observation and observation.operands else None
    if source and source.dtypes:
        # Wider integers may be ids or times, which float32 would merge.
        return given if _is_small(source) else None
    return given if scaled or (result and len(result.shape) > 2) else None
