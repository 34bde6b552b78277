"""Arithmetic on integers that a null turns into floats, which happens only in that null's chunk.

pandas would work on the whole column in floats. The other chunks stay integer, and give the same
numbers only while those are small: within their dtype, and within what a float holds exactly.
"""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from memguard.cells.bindings import binds
from memguard.cells.editing import keyword
from memguard.fixes.chunking.arithmetic import choices_of
from memguard.fixes.chunking.own_functions import bindings_in
from memguard.fixes.chunking.rowwise import ChunkRows
from memguard.fixes.chunking.state import OwnCall
from memguard.fixes.script import UNKNOWN
from memguard.fixes.tables import is_frame
from memguard.rehearsal.model.findings import TableSummary
from memguard.words import names

# A float holds every integer under this.
_EXACT_IN_FLOATS = 2.0**53
_INT64_ROOM = 2.0**63
_TIME_PARTS = {
    **dict.fromkeys(names("month day hour minute second quarter"), 60),
    **dict.fromkeys(names("dayofweek day_of_week weekday dayofyear day_of_year"), 366),
    "year": 9999,
    "seconds": 86_400,
}
_MAKING_NULLS = names("where mask clip floordiv mod")
_TEXT_COUNTS = names("len count find")
_LONGEST_TEXT = _MOST_DAYS = 2**31
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow", ast.LShift: "shift",
    ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Div: "div",
}  # fmt: skip
_REFLECTED = {f"r{name}": name for name in ("add", "sub", "mul", "pow", "div")}
_SPELLINGS = {
    **{name: name for name in _OPERATORS.values()}, **_REFLECTED,
    "power": "pow", "multiply": "mul", "subtract": "sub", "floor_divide": "floordiv",
    "remainder": "mod", "fmod": "mod", "divide": "div", "truediv": "div", "rtruediv": "div",
}  # fmt: skip
_INTEGER = re.compile(r"u?int(\d+)")


class _IntegerOperand(NamedTuple):
    """An integer operand: its largest size, and the most that its dtype holds."""

    size: float
    room: float
    wavers: bool


def overflowing(rows: ChunkRows, first: ast.stmt, last: ast.stmt) -> ast.expr | ast.stmt | None:
    """The first step from ``first`` to ``last`` with integers too large to pass for floats."""
    block, widths = rows.script.flow.block_of(first), _Widths(rows)
    for statement in block[block.index(first) : block.index(last) + 1]:
        widths.follow(statement)
    return widths.found


def _of_dtype(dtype: str, *, wavers: bool) -> _IntegerOperand | None:
    if not (match := _INTEGER.fullmatch(dtype)):
        return None
    room = 2.0 ** (int(match[1]) - 1)
    return _IntegerOperand(room * 2 if dtype.startswith("u") else room, room, wavers)


def _of_table(table: TableSummary | None, *, wavers: bool) -> _IntegerOperand | None:
    return _widest(_of_dtype(dtype, wavers=wavers) for dtype in (table.dtypes if table else ()))


def _widest(wholes: Iterable[_IntegerOperand | None]) -> _IntegerOperand | None:
    """What holds for each of several columns."""
    found = list(filter(None, wholes))
    if not found:
        return None
    sizes, rooms, wavering = zip(*found, strict=True)
    return _IntegerOperand(max(sizes), min(rooms), any(wavering))


class _Widths:
    """Follows how large a chunk's integers can get, step by step."""

    def __init__(self, rows: ChunkRows) -> None:
        self._rows, self._script = rows, rows.script
        table = rows.load.frame
        pairs = zip(table.columns, table.dtypes, strict=False) if table else ()
        # The columns and variables, by label or name.
        self._known: dict[Any, _IntegerOperand | None] = {
            c: _of_dtype(d, wavers=False) for c, d in pairs
        }
        # The sum of a chunk's values must not overflow either.
        self._most = min(_EXACT_IN_FLOATS, _INT64_ROOM / max(table.shape[0] if table else 1, 1))
        self.found: ast.expr | ast.stmt | None = None

    def follow(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Subscript(ast.Attribute(_, "loc"), ast.Tuple([_, key]))], value):
                # A value of another type changes the dtype only where the mask picks a row.
                label, given = self._script.constant(key), self._of(value)
                if column := self._known.get(label):
                    plain = type(self._script.constant(value)) is int
                    both = _widest([column, given and given._replace(room=column.room)])
                    self._known[label] = both if plain else self._wavering(statement, both)
            case ast.Assign([ast.Tuple()]) if bindings := bindings_in(self._script, statement):
                for name, value, converted in bindings:
                    whole = self._of(value)
                    self._known[name] = None if converted else whole
            case ast.Assign([target], value):
                self._known[self._label(target)] = self._of(value)
            case ast.AugAssign(target, operator, value):
                operands = [self._of(target), self._of(value)]
                name = _OPERATORS.get(type(operator), "")
                self._known[self._label(target)] = self._worked(statement, name, operands)
            case _:
                self._of(statement)

    def _wavering(
        self, node: ast.expr | ast.stmt, whole: _IntegerOperand | None
    ) -> _IntegerOperand | None:
        """``whole`` as a step leaves it that may make floats of it."""
        if whole and whole.size >= self._most:
            self.found = self.found or node
        return whole and whole._replace(wavers=True)

    def _label(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Subscript):
            label = self._script.constant(node.slice)
            return label if isinstance(label, str | int) else node
        return getattr(node, "id", None) or getattr(node, "attr", node)

    def _of(self, node: ast.AST) -> _IntegerOperand | None:
        """None for what is not an integer in any chunk."""
        whole = self._of_value(node)
        if isinstance(node, ast.expr) and node in self._rows.partial:
            return self._wavering(node, whole)
        return whole

    def _of_value(self, node: ast.AST) -> _IntegerOperand | None:
        script = self._script
        if type(value := script.constant(node)) is int:
            return _IntegerOperand(abs(value), 0, False)
        if node in self._rows.followed:
            return self._returned(self._rows.followed[node])
        match node:
            case ast.Attribute(owner, "values"):
                return self._of(owner)
            case ast.BinOp(left, operator, right):
                name = _OPERATORS.get(type(operator), "")
                return self._worked(node, name, [self._of(left), self._of(right)])
            case ast.Attribute(ast.Attribute(owner, "dt"), part) if part in (*_TIME_PARTS, "days"):
                self._of(owner)
                room = _INT64_ROOM if part == "days" else 2**31
                return _IntegerOperand(_TIME_PARTS.get(part, _MOST_DAYS), room, True)
            case ast.Call(ast.Attribute(owner, name) | (ast.Name(name) as owner)):
                return self._called(node, owner, name)
        inner = [self._of(child) for child in ast.iter_child_nodes(node)]
        if isinstance(node, ast.Name | ast.Subscript | ast.Attribute):
            table = script.result(node)
            if table and table.kind == "pandas.DataFrame":
                return _widest(
                    [*map(self._known.get, table.columns), _of_table(table, wavers=False)]
                )
            if isinstance(node, ast.Subscript) and self._label(node) is node:
                # Some rows of a column, or `.loc[mask, label]`.
                key = node.slice.elts[-1] if isinstance(node.slice, ast.Tuple) else None
                label = script.constant(key)
                return self._known.get(label) if isinstance(label, str | int) else inner[0]
            return self._known.get(self._label(node)) or _of_table(table, wavers=False)
        return inner[-1] if isinstance(node, ast.UnaryOp | ast.Lambda | ast.keyword) else None

    def _returned(self, call: OwnCall) -> _IntegerOperand | None:
        given = {name: self._of(value) for name, value in call.arguments.items()}
        own = binds(call.definition.args, *call.definition.body)
        outer = {name: self._known.get(name) for name in own}
        self._known.update(given)
        with self._script.assuming(call.constants):
            for statement in call.steps:
                self.follow(statement)
            result = self._of(call.result) if call.result else None
        # A column may have the name of one of the function's variables.
        self._known.update({name: _widest([self._known.get(name), outer[name]]) for name in own})
        return result

    def _called(self, call: ast.Call, owner: ast.expr, name: str) -> _IntegerOperand | None:
        script = self._script
        function = script.function(call.func)
        operands = [self._of(given) for given in [owner, *call.args][bool(function) :]]
        named = {option.arg: self._of(option.value) for option in call.keywords}
        plan = script.constant(call.args[0] if call.args else keyword(call, "columns"))
        if name == "assign":
            self._known.update(named)
        elif name == "rename" and isinstance(plan, dict):
            self._known.update({new: self._known.get(old) for old, new in plan.items()})
        elif name == "merge" and script.constant(keyword(call, "how")) == "left":
            self._note_merge(call)
        elif name in _SPELLINGS and len(given := [*operands, *named.values()]) >= 2:
            pair = given[1::-1] if name in _REFLECTED else given[:2]
            return self._worked(call, _SPELLINGS[name], pair)
        elif name == "square":
            return self._worked(call, "mul", operands[:1] * 2)
        elif name in _TEXT_COUNTS and getattr(owner, "attr", "") == "str":
            return _IntegerOperand(_LONGEST_TEXT, _INT64_ROOM, True)
        elif name == "map" and isinstance(plan, dict):
            sizes: list[float] = [abs(value) for value in plan.values() if isinstance(value, int)]
            return self._wavering(
                call, _IntegerOperand(max(sizes), _INT64_ROOM, True) if sizes else None
            )
        elif name == "to_numeric" and call not in self._rows.pins:
            return self._wavering(call, operands[0] or _of_dtype("int64", wavers=True))
        elif function in ("numpy.where", "numpy.select"):
            choices = operands[1:] if name == "where" else list(map(self._of, choices_of(call)))
            chosen = _widest(choices) if all(choices) else None
            return chosen and chosen._replace(room=chosen.room or _INT64_ROOM)
        elif name != "astype" and operands and operands[0]:
            fillers = [*operands[1 + (name != "clip") :], *named.values()]
            has_filler = bool(fillers) or name == "clip"
            if name in _MAKING_NULLS and not (has_filler and all(map(_is_number, fillers))):
                return self._wavering(call, operands[0])
            sizes = [whole.size for whole in (*operands, *named.values()) if whole]
            return operands[0]._replace(size=max(sizes))
        return _of_table(script.result(call), wavers=False)

    def _note_merge(self, call: ast.Call) -> None:
        """A row without a match gets nulls in the other table's columns."""
        script, observation = self._script, self._script.seen(call)
        left, merged = (
            (observation.operands[0], observation.result) if observation else (None, None)
        )
        right = observation.operands[1] if observation and len(observation.operands) > 1 else None
        if not (left and right and merged):
            self.found = self.found or call
            return
        table, keys = script.lookup(call.args[0]), script.constant(keyword(call, "on"))
        shared = [label for label in right.columns if label in left.columns]
        keys = shared if keys is UNKNOWN else keys if isinstance(keys, list) else [keys]
        added = [label for label in merged.columns if label not in left.columns]
        for label, dtype in zip(right.columns, right.dtypes, strict=False):
            whole = None if label in keys else _of_dtype(dtype, wavers=True)
            if whole and is_frame(table) and len(table):
                ends = table[label].min(), table[label].max()
                whole = whole._replace(size=max(abs(int(end)) for end in ends))
            if whole := self._wavering(call, whole):
                # A label that both tables have gets a suffix.
                named = [new for new in added if str(new).startswith(str(label))]
                self._known.update(dict.fromkeys(named if label in shared else [label], whole))

    def _worked(
        self, node: ast.expr | ast.stmt, name: str, operands: list[_IntegerOperand | None]
    ) -> _IntegerOperand | None:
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
            "mod": right.size,
        }
        size, room = sizes.get(name, left.size), max(left.room, right.room)
        wavers = left.wavers or right.wavers
        if wavers and size >= room:
            self.found = self.found or node
        whole = _IntegerOperand(size, room, wavers)
        # Dividing by a column makes a null or an infinity of its zeros.
        if wavers or (name in _MAKING_NULLS and right.room > 0):
            self._wavering(node, _widest(operands))
            return self._wavering(node, whole)
        return whole


def _is_number(whole: _IntegerOperand | None) -> bool:
    """Whether it is a plain integer, and not a column of them."""
    return whole is not None and whole.room == 0
