"""Arithmetic on integers that a null turns into floats, which happens only in that null's chunk.

pandas would work on the whole column in floats. The other chunks stay integer, and can overflow.
"""

from __future__ import annotations

import ast
import math
import re
from typing import Any, NamedTuple

from memguard.fixes.script import Script
from memguard.rehearsal.findings import Glimpse
from memguard.rehearsal.words import names

# The values of a 64-bit column aren't known. They are taken to be counts, prices or ids.
_USUAL = 2**31
_TIME_PARTS = {
    **dict.fromkeys(names("month day hour minute second quarter"), 60),
    **dict.fromkeys(names("dayofweek day_of_week weekday dayofyear day_of_year"), 366),
    "year": 9999,
    "seconds": 86_400,
}
_MAKING_NULLS = names("where mask clip floordiv mod")
_MAKING_INTEGERS = names("len count find map apply to_numeric days")
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow", ast.LShift: "shift",
    ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Div: "div",
}  # fmt: skip
_INTEGER = re.compile(r"u?int(\d+)")


class _Whole(NamedTuple):
    """An integer operand: its largest size, and the most that its dtype holds."""

    size: float
    room: float
    wavers: bool


def overflowing(script: Script, first: ast.stmt, last: ast.stmt) -> ast.expr | ast.stmt | None:
    """The first step from ``first`` to ``last`` that may overflow in some chunks only."""
    block, widths = script.flow.block_of(first), _Widths(script)
    for statement in block[block.index(first) : block.index(last) + 1]:
        widths.follow(statement)
    return widths.found


def _of_dtype(dtype: str, *, wavers: bool) -> _Whole | None:
    if not (match := _INTEGER.fullmatch(dtype)):
        return None
    room = 2.0 ** (int(match[1]) - 1)
    return _Whole(min(room - 1, _USUAL), room, wavers)


def _of_table(table: Glimpse | None, *, wavers: bool) -> _Whole | None:
    found = (_of_dtype(dtype, wavers=wavers) for dtype in (table.dtypes if table else ()))
    return min(filter(None, found), key=lambda whole: whole.room, default=None)


class _Widths:
    def __init__(self, script: Script) -> None:
        self._script = script
        # The columns and variables that waver, by label or name.
        self._known: dict[Any, _Whole | None] = {}
        self.found: ast.expr | ast.stmt | None = None

    def follow(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Subscript(ast.Attribute(_, "loc"), ast.Tuple([_, key]))], value):
                # A value of another type changes the dtype only where the mask picks a row.
                self._of(value)
                if type(self._script.constant(value)) is not int:
                    self._known[self._script.constant(key)] = _of_dtype("int64", wavers=True)
            case ast.Assign([target], value):
                self._known[self._label(target)] = self._of(value)
            case ast.AugAssign(target, operator, value):
                operands = [self._of(target), self._of(value)]
                name = _OPERATORS.get(type(operator), "")
                self._known[self._label(target)] = self._worked(statement, name, operands)
            case _:
                self._of(statement)

    def _label(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Subscript):
            label = self._script.constant(node.slice)
            return label if isinstance(label, str | int) else node
        return getattr(node, "id", None) or getattr(node, "attr", node)

    def _of(self, node: ast.AST) -> _Whole | None:
        """None for what is not an integer in any chunk."""
        script = self._script
        if type(value := script.constant(node)) is int:
            return _Whole(abs(value), 0, False)
        match node:
            case ast.BinOp(left, operator, right):
                name = _OPERATORS.get(type(operator), "")
                return self._worked(node, name, [self._of(left), self._of(right)])
            case ast.Attribute(ast.Attribute(_, "dt"), part) if part in _TIME_PARTS:
                return _Whole(_TIME_PARTS[part], 2**31, True)
            case ast.Attribute(ast.Attribute(_, "dt"), "days"):
                return _of_dtype("int64", wavers=True)
            case ast.Call(ast.Attribute(owner, name)):
                return self._called(node, owner, name)
        inner = [self._of(child) for child in ast.iter_child_nodes(node)]
        if isinstance(node, ast.Name | ast.Subscript | ast.Attribute):
            known = self._known.get(self._label(node))
            return known if known and known.wavers else _of_table(script.result(node), wavers=False)
        return inner[-1] if isinstance(node, ast.UnaryOp | ast.Lambda | ast.keyword) else None

    def _called(self, call: ast.Call, owner: ast.expr, name: str) -> _Whole | None:
        script, sighting = self._script, self._script.seen(call)
        is_function = bool(script.function(call.func))
        operands = [self._of(given) for given in [owner, *call.args][is_function:]]
        named = {option.arg: self._of(option) for option in call.keywords}
        tables = (*sighting.operands, None, None) if sighting else (None, None)
        if name == "assign":
            self._known.update(named)
        elif name == "merge" and tables[1] and sighting and sighting.arguments.get("how") == "left":
            own = tables[0].columns if tables[0] else ()
            for label, dtype in zip(tables[1].columns, tables[1].dtypes, strict=False):
                self._known[label] = None if label in own else _of_dtype(dtype, wavers=True)
        elif name in (*_OPERATORS.values(), "power") and len(operands) == 2:
            return self._worked(call, name.removesuffix("er"), operands)
        elif name == "square":
            return self._worked(call, "mul", operands[:1] * 2)
        elif name in _MAKING_INTEGERS:
            return _of_dtype("int64", wavers=True)
        elif name != "astype" and operands and operands[0]:
            return operands[0]._replace(wavers=operands[0].wavers or name in _MAKING_NULLS)
        return _of_table(script.result(call), wavers=False)

    def _worked(
        self, node: ast.expr | ast.stmt, name: str, operands: list[_Whole | None]
    ) -> _Whole | None:
        left, right = operands
        if left is None or right is None or name == "div":
            return None
        power = min(right.size, 64)
        sizes = {
            "add": left.size + right.size,
            "sub": left.size + right.size,
            "mul": left.size * right.size,
            "pow": math.exp(min(math.log(max(left.size, 1)) * power, 700)),
            "shift": left.size * 2.0**power,
        }
        size, room = sizes.get(name, left.size), max(left.room, right.room)
        wavers = left.wavers or right.wavers
        if wavers and size >= room:
            self.found = self.found or node
        # Dividing by a column makes a null or an infinity of its zeros.
        return _Whole(size, room, wavers or (name in _MAKING_NULLS and right.room > 0))
