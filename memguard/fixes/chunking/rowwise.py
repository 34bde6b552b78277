"""Tells which expressions give the same rows whether a table is taken whole or in chunks.

Everything here is a list of what is known to be safe. Anything else is not row-wise.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence

from memguard.cells.editing import argument, keyword
from memguard.cells.flow import free_names
from memguard.fixes.chunking import arithmetic, conversions, own_functions
from memguard.fixes.chunking.state import RowState
from memguard.fixes.expressions import (
    TEXT_METHODS,
    TIME_PARTS,
    is_column,
    is_frame_attribute,
    is_numeric,
    is_steady,
)
from memguard.fixes.script import UNKNOWN
from memguard.words import names

_ELEMENTWISE = names(
    "abs round clip isna notna isnull notnull between copy to_frame add sub mul div truediv "
    "floordiv mod pow eq ne lt le gt ge add_prefix add_suffix select_dtypes "
    "multiply divide subtract radd rsub rmul rdiv rtruediv rpow"
)
_OPTIONS = names("lower upper inclusive value other decimals include fill_value left right min max")
# Their dtype depends on the values: integers turn into floats where there is a null.
_WAVERING = names("where mask fillna clip floordiv mod")
_ACROSS_COLUMNS = names("sum mean min max prod any all count std var median")
_TEXT_COUNTS = names("len count find")
_TIME_FLAGS = names("date time is_month_start is_month_end is_leap_year")
_TIME_METHODS = names(
    "floor ceil round normalize strftime day_name month_name to_period total_seconds tz_convert"
)
_FILTERS = names("query dropna")


class ChunkRows(RowState):
    """Tells whether a step on the variables that hold a chunk's rows is row-wise."""

    def holds(self, node: ast.AST) -> bool:
        match node:
            case ast.Name(name):
                return name in self.names
            case ast.Call() if node is self.load.call:
                return True
            case ast.BinOp(left, operator, right) if not isinstance(operator, ast.MatMult):
                self.wavering |= isinstance(operator, ast.FloorDiv | ast.Mod)
                return self.combines(node, [left, right])
            case ast.Compare(left, [operator], [right]):
                whole = isinstance(operator, ast.In | ast.NotIn | ast.Is | ast.IsNot)
                return not whole and self.combines(node, [left, right])
            case ast.UnaryOp(ast.Invert() | ast.USub() | ast.UAdd(), operand):
                return self.holds(operand)
            case ast.Subscript(ast.Attribute(owner, "loc"), key):
                return self.holds(owner) and self.locates(key)
            case ast.Subscript(ast.Attribute(owner, "str"), key):
                return self.holds(owner) and isinstance(key, ast.Slice) and self.is_fixed(key)
            case ast.Subscript(owner, key):
                return self.holds(owner) and (self._masks(key) or self._picks_columns(owner, key))
            case ast.Attribute(ast.Attribute(owner, "dt"), part):
                self.wavering |= part in TIME_PARTS
                return part in TIME_PARTS | _TIME_FLAGS and self.holds(owner)
            case ast.Attribute(owner, "values"):
                return arithmetic.is_array_of(self, owner)
            case ast.Call(ast.Attribute(owner, "to_numpy"), [], []):
                return arithmetic.is_array_of(self, owner)
            case ast.Call() if call := own_functions.own_call(self.script, node):
                return call.result is not None and own_functions.follow(self, call)
            case ast.Attribute(owner, label):
                return self.holds(owner) and is_column(self.script, node, label)
            case ast.Call(ast.Attribute(ast.Attribute(owner, "str" | "dt" as accessor), method)):
                return self.holds(owner) and self._accessor(node, accessor, method)
            case ast.Call(ast.Attribute(owner, method)) if self.touches(owner):
                return self.holds(owner) and self.method(node, method)
            case ast.Call():
                return arithmetic.goes_by_element(self, node) or conversions.converts(self, node)
        return False

    def combines(
        self, node: ast.expr, operands: Sequence[ast.expr], options: Sequence[ast.expr] = ()
    ) -> bool:
        """Some are rows, and the others single values: a whole column wouldn't line up.

        The rehearsal has seen what the positional ``operands`` are, but not the ``options``.
        """
        moving = [operand for operand in operands if self.touches(operand)]
        others = [operand for operand in operands if operand not in moving]
        if not all(map(self.holds, moving)) or not all(map(is_steady, others)):
            return False
        observation = self.script.seen(node)
        if observation is None or not all(map(self.is_value, options)):
            return False
        seen = observation.operands
        # In `1 - column`, the column is listed as the receiver too.
        seen = seen[-len(operands) :] if observation.name.startswith("__") else seen
        tables = [table for table in seen[: len(operands)] if table]
        sizes = [*tables, *(self.size_of(option) for option in options if self.touches(option))]
        # Rows that were filtered differently would be aligned, and sorted, by their labels.
        shapes = {size.shape if size else None for size in sizes}
        return len(tables) == len(moving) and len(shapes) == 1 and None not in shapes

    def fills(self, table: ast.expr, value: ast.expr) -> bool:
        filters = self.filters
        if not self.is_value(value):
            return False
        if not self.touches(value):
            return True
        is_own = isinstance(table, ast.Name) and free_names(value) & self.names == {table.id}
        # Rows that the value lacks get nulls, though the sample may have none such.
        if self.filters > (filters if is_own else 0):
            self.wavering = True
            self.partial.add(value)
        # A chunk with no rows would take the value's.
        target, given = self.size_of(table), self.size_of(value)
        return is_own or bool(target and given and target.shape[0] == given.shape[0])

    def _masks(self, key: ast.expr) -> bool:
        if isinstance(key, ast.Call) and own_functions.own_call(self.script, key):
            return self._masks_by_function(key)
        mask = self.script.result(key)
        if mask is not None and not all(dtype.startswith("bool") for dtype in mask.dtypes):
            return False
        if mask is not None and mask.kind != "pandas.Series":
            return False
        if mask is None and not self._is_mask_variable(key):
            return False
        self._note_filter()
        wavering = self.wavering
        held = self.holds(key)
        self.wavering = wavering  # A mask's own dtype doesn't reach the result.
        return held

    def _masks_by_function(self, key: ast.expr) -> bool:
        self._note_filter()
        mask = self.size_of(key) if self.holds(key) else None
        return bool(mask and mask.kind == "pandas.Series" and mask.dtypes[0].startswith("bool"))

    def _note_filter(self) -> None:
        self.filters += 1
        self.filtered_after_wavering |= self.wavering

    def _is_mask_variable(self, key: ast.expr) -> bool:
        node = self.script.parents[key]
        observation = self.script.seen(
            self.script.parents[node] if isinstance(node, ast.Tuple) else node
        )
        operands = observation.operands if observation else ()
        if len(operands) > 1 and operands[1] is not None:
            return operands[1].kind == "pandas.Series" and operands[1].dtypes[0].startswith("bool")
        sources = [
            self.script.result(node.value)
            for node in self.script.parents
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ast.unparse(key)
        ]
        return bool(sources) and all(s and s.dtypes == ("bool",) for s in sources)

    def _picks_columns(self, owner: ast.expr, key: ast.expr) -> bool:
        observation = self.script.seen(self.script.parents[key])
        table = observation.operands[0] if observation and observation.operands else None
        return table is not None and table.kind == "pandas.DataFrame" and self.is_labels(key)

    def locates(self, key: ast.expr) -> bool:
        match key:
            case ast.Tuple([ast.Slice(None, None, None), columns]):
                return self.is_labels(columns)
            case ast.Tuple([mask, columns]):
                return self._masks(mask) and (
                    self.is_labels(columns) or ast.unparse(columns) == ":"
                )
        return self._masks(key)

    def _fixed_arguments(self, call: ast.Call) -> bool:
        spread = any(option.arg is None for option in call.keywords)
        return not spread and all(map(self.is_fixed, [*call.args, *call.keywords]))

    def _accessor(self, call: ast.Call, accessor: str, method: str) -> bool:
        self.wavering |= accessor == "str" and method in _TEXT_COUNTS
        known = TEXT_METHODS | _TEXT_COUNTS if accessor == "str" else _TIME_METHODS
        return method in known and self._fixed_arguments(call) and not keyword(call, "ambiguous")

    def method(self, call: ast.Call, method: str) -> bool:
        script, observation = self.script, self.script.seen(call)
        options = {o.arg: script.constant(o.value) for o in call.keywords if o.arg != "inplace"}
        in_place = keyword(call, "inplace") is not None
        if observation is None or (
            in_place != isinstance(script.parents[call], ast.Expr) and in_place
        ):
            return False
        across = options.get("axis") in (1, "columns")
        self.wavering |= method in _WAVERING
        if method in _FILTERS:
            self._note_filter()
        if method == "select_dtypes" and self.wavering:
            return False
        if method in _ELEMENTWISE | _WAVERING:
            return self._elementwise(call, method, set(options))
        if method == "assign":
            return not call.args and all(
                o.arg and self._assigns(call, o.value) for o in call.keywords
            )
        if method in ("map", "apply"):
            return self._maps(call)
        if not self._fixed_arguments(call):
            return False
        receiver = observation.operands[0] if observation.operands else None
        is_frame = receiver is not None and receiver.kind == "pandas.DataFrame"
        match method:
            case "isin":
                return not is_frame
            case "astype":
                return conversions.casts(self, call)
            case "drop":
                return is_frame and (set(options) - {"errors"} == {"columns"} or across)
            case "rename":
                return is_frame and not call.args and set(options) == {"columns"}
            case "dropna":
                return not call.args and set(options) <= {"subset", "how", "thresh"}
            case "set_index":
                return len(call.args) == 1 and self.is_labels(call.args[0])
            case "reset_index" if self.calls:
                # In the cell itself, it is better left until the rows are gathered.
                self.renumbered = True
                return not call.args and options == {"drop": True}
            case "replace":
                return self._replaces_floats(call)
            case "query":
                return conversions.queries(self, call)
            case "merge":
                return self._looks_up(call, options)
        return method in _ACROSS_COLUMNS and is_frame and across

    def _elementwise(self, call: ast.Call, method: str, options: set[str | None]) -> bool:
        if options - _OPTIONS:
            return False
        assert isinstance(call.func, ast.Attribute)
        if method in ("fillna", "where", "mask"):
            # pandas 2 turns a column of objects into numbers, if its values allow.
            seen = self.script.seen(call)
            if seen and seen.operands[0] and "object" in seen.operands[0].dtypes:
                filler = self.script.constant(call.args[-1]) if call.args else UNKNOWN
                self.unproved = self.unproved if isinstance(filler, str) else method
        named = [o.value for o in call.keywords if self.script.constant(o.value) is UNKNOWN]
        plain = all(self.script.constant(given) is not UNKNOWN for given in call.args)
        if plain and not named and method not in ("mask", "where"):
            return True
        return self.combines(call, [call.func.value, *call.args], named)

    def _replaces_floats(self, call: ast.Call) -> bool:
        """In a column of another type, the dtype depends on whether anything is replaced."""
        seen, new = self.script.seen(call), argument(call, 1, "value")
        if not (seen and seen.operands[0] and seen.result and new and self.is_single(new)):
            return False
        self.wavering = True
        dtypes = {*seen.operands[0].dtypes, *seen.result.dtypes}
        return dtypes == {"float64"} and isinstance(seen.arguments.get(1), int | float)

    def _assigns(self, call: ast.Call, value: ast.expr) -> bool:
        assert isinstance(call.func, ast.Attribute)
        if not isinstance(value, ast.Lambda):
            return self.fills(call.func.value, value)
        # Its steps run inside pandas, where the rehearsal doesn't see them.
        frame = value.args.args[0].arg if len(value.args.args) == 1 else ""
        return bool(frame) and self._is_arithmetic(value.body, frame)

    def _is_arithmetic(self, node: ast.expr, frame: str) -> bool:
        match node:
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.Pow(), right):
                return self._is_arithmetic(left, frame) and self._is_arithmetic(right, frame)
            case ast.Compare(
                left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() | ast.Eq()], [right]
            ):
                return self._is_arithmetic(left, frame) and self._is_arithmetic(right, frame)
            case ast.Subscript(ast.Name(name), ast.Constant(str())):
                return name == frame
            case ast.Attribute(ast.Name(name), label):
                return name == frame and not is_frame_attribute(label)
        return frame not in free_names(node) and self.is_single(node)

    def _maps(self, call: ast.Call) -> bool:
        observation = self.script.seen(call)
        table = observation.operands[0] if observation and observation.operands else None
        if not observation or not table or not (result := observation.result):
            return False
        if len(call.args) != 1 or result.kind != "pandas.Series":
            return False
        if table.kind == "pandas.DataFrame":
            # A chunk with no rows would give a frame.
            across = [self.script.constant(option.value) for option in call.keywords] == [1]
            if not (across and keyword(call, "axis")) or self.filters or self.renumbered:
                return False
        elif call.keywords or "category" in table.dtypes:
            return False
        given, lookup = call.args[0], observation.operands[-1]
        self.wavering = True
        if isinstance(self.script.constant(given), dict):
            self.unproved = self.unproved if is_numeric(result.dtypes[0]) else observation.name
            return True
        if observation.name == "map" and lookup and lookup.kind == "pandas.Series":
            self.unproved = self.unproved if lookup.dtypes == ("float64",) else observation.name
            return self.is_fixed(given)
        self.unproved = observation.name
        return own_functions.maps_values(self, given)

    def _looks_up(self, call: ast.Call, options: dict[str | None, object]) -> bool:
        """A left or inner merge with a table that stays whole keeps the order of the rows."""
        allowed = {"how", "on", "left_on", "right_on", "suffixes"}
        if len(call.args) != 1 or set(options) - allowed:
            return False
        self.renumbered = self.wavering = True
        return options.get("how", "inner") in ("left", "inner")
