"""Keep images in the one byte a value that they came in, where the cell only gathers them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.bindings import bound_anywhere
from memguard.cells.editing import Edit, argument
from memguard.fixes.aliasing import is_new
from memguard.fixes.float32_uses import MoveTrace
from memguard.fixes.proposal import Proposal, joined
from memguard.fixes.script import Script
from memguard.fixes.variables import assigned_name, without_statement

_ARRAYS = ("numpy.array", "numpy.asarray")
_WRAPS = "the pixels are uint8, in which sums and differences wrap around"
_UNSCALED = "they still run from 0 to 255, so divide each batch by 255 where you use it"


def propose(script: Script) -> Iterator[Proposal]:
    edits, unscaled = [], False
    for call, observation in script.calls("numpy", "zeros empty"):
        array, given = observation.result, argument(call, 1, "dtype")
        if not array or array.dtypes[0] in ("uint8", "bool") or not script.is_notable(array.nbytes):
            continue
        if _is_only_gathered(script, call, filled=True):
            narrow = script.with_keyword(call, "dtype", '"uint8"')
            edits.append(script.replace(given, '"uint8"') if given else narrow)
    for node in script.nodes():
        match node:
            case ast.BinOp(pixels, ast.Div(), scale) if script.constant(scale) == 255:
                edit = _unscaled(script, node, pixels)
                unscaled |= edit is not None
            case ast.Call(ast.Attribute(_, "astype")) if _holds_bytes(script, node, 0):
                edit = _unscaled(script, node, node)
            case _:
                continue
        edits += [edit] if edit else []
    yield Proposal("Keep the images as uint8", edits, joined(_WRAPS, _UNSCALED * unscaled))


def _holds_bytes(script: Script, node: ast.expr, operand: int) -> bool:
    seen = script.seen(node)
    table = seen.operands[operand] if seen and operand < len(seen.operands) else None
    return table is not None and table.kind == "numpy.ndarray" and table.dtypes == ("uint8",)


def _unscaled(script: Script, node: ast.expr, pixels: ast.expr) -> Edit | None:
    """Put the pixels, as they were before any conversion, in place of an expression."""
    if not _is_only_gathered(script, node, filled=False):
        return None
    match pixels:
        case ast.Call(function, [items, *_]) if script.function(function) in _ARRAYS:
            if not argument(pixels, 1, "dtype") and not _may_hold_bytes(script, node):
                return None
            code = f"{script.of(function)}({script.argument(items)})"
            is_copy = script.function(function) == "numpy.array" or is_new(script, items)
            return script.replace(node, code + ".copy()" * (not is_copy and _repeats(script, node)))
        case ast.Call(ast.Attribute(source, "astype")):
            user: ast.expr = pixels
        case _:
            source, user = pixels, node
    if isinstance(source, ast.BinOp) or not _may_hold_bytes(script, user):
        return None
    statement = script.parents[node]
    if isinstance(source, ast.Name):
        # A cell that only converts what it was given would be left with nothing to do.
        if _is_from_another_cell(script, source):
            return None
        if isinstance(statement, ast.stmt) and assigned_name(statement) == source.id:
            return without_statement(script, statement)
    # The conversion made a new array, and the source may be a buffer that is filled again.
    reused = _repeats(script, node) and not is_new(script, source)
    return script.replace(node, script.atom(source) + ".copy()" * reused)


def _may_hold_bytes(script: Script, user: ast.expr) -> bool:
    """One image is too small for the rehearsal to note. Its scale of 255 then has to tell."""
    return script.seen(user) is None or _holds_bytes(script, user, 0)


def _is_from_another_cell(script: Script, use: ast.Name) -> bool:
    before = script.start(script.flow.statement_of(use))
    earlier = (node for node in script.parents if isinstance(node, ast.Name | ast.arg))
    return not any(use.id in bound_anywhere(n) and script.start(n) < before for n in earlier)


def _repeats(script: Script, node: ast.expr) -> bool:
    return any(
        isinstance(outer, ast.For | ast.While | ast.ListComp | ast.FunctionDef)
        for outer in script.flow.ancestors(node)
    )


def _is_only_gathered(script: Script, node: ast.expr, *, filled: bool) -> bool:
    trace = _ByteTrace(script, node)
    trace.follow(node, None)
    return not trace.computes and trace.is_filled == filled


class _ByteTrace(MoveTrace):
    """Also allows bytes to be stored in the array, and what the rewrite itself takes away."""

    is_filled = False

    def __init__(self, script: Script, start: ast.expr) -> None:
        super().__init__(script)
        self._own = set(ast.walk(start))

    def step(self, node: ast.expr, parent: ast.AST, value: None) -> bool:
        if isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Store):
            self.is_filled = True
            return parent.value is node and _holds_bytes(self.script, parent, 2)
        return parent in self._own or super().step(node, parent, value)
