"""Tells which expressions give the same rows whether a table is taken whole or in chunks.

Everything here is a list of what is known to be safe. Anything else is not row-wise.
"""

from __future__ import annotations

import ast
import re

from memguard.fixes.expressions import (
    TEXT_METHODS,
    TIME_PARTS,
    UFUNCS,
    are_iso_dates,
    is_column,
    is_frame_attribute,
    is_numeric,
    is_steady,
)
from memguard.fixes.flow import free_names
from memguard.fixes.loads import Load, head_of
from memguard.fixes.script import UNKNOWN, Script
from memguard.fixes.text import argument, keyword
from memguard.rehearsal.findings import Glimpse
from memguard.rehearsal.words import names

_ELEMENTWISE = names(
    "abs round clip isna notna isnull notnull between copy to_frame add sub mul div truediv "
    "floordiv mod pow eq ne lt le gt ge add_prefix add_suffix select_dtypes"
)
# Their dtype depends on the values: integers turn into floats where there is a null.
_WAVERING = names("where mask fillna clip floordiv mod")
_ACROSS_COLUMNS = names("sum mean min max prod any all count std var median")
_TEXT_COUNTS = names("len count find")
_TIME_FLAGS = names("date time is_month_start is_month_end is_leap_year")
_TIME_METHODS = names(
    "floor ceil round normalize strftime day_name month_name to_period total_seconds tz_convert"
)
_FILTERS = names("query dropna")
# Comparisons, arithmetic and `in`, on columns and `@variables`, with no call or attribute.
_QUERY_LITERALS = re.compile(r"'[^']*'|\"[^\"]*\"|`[^`]*`")
_QUERY_CALL = re.compile(r"[A-Za-z_)\]]\w*\s*\.|\b(?!(?:and|or|not|in)\b)\w+\s*[(\[]")


class Rows:
    """The variables that hold a chunk's rows, and what is known of the steps on them."""

    def __init__(self, script: Script, load: Load) -> None:
        self.script = script
        self.load = load
        self.names: set[str] = set()
        # What those variables would hold if the table were taken whole.
        self.sizes: dict[str, Glimpse | None] = {}
        # A chunk's dtype may be narrower than the whole's, until the chunks are joined.
        self.wavering = False
        self.filtered_after_wavering = False
        self.filters = 0
        # A step's dtype isn't proved to come out as the whole's even then.
        self.unproved: str = ""
        # A merge has numbered the rows afresh in each chunk.
        self.renumbered = False
        self.categorical = False

    def touches(self, node: ast.AST) -> bool:
        held = any(self.script.flow.may_read(node, name) for name in self.names)
        return held or any(inner is self.load.call for inner in ast.walk(node))

    def is_fixed(self, node: ast.AST) -> bool:
        """Whether an expression is the same for every chunk."""
        return not self.touches(node) and is_steady(node)

    def holds(self, node: ast.AST) -> bool:
        """Whether an expression is a frame or column with a row for some of the chunk's."""
        match node:
            case ast.Name(name):
                return name in self.names
            case ast.Call() if node is self.load.call:
                return True
            case ast.BinOp(left, operator, right) if not isinstance(operator, ast.MatMult):
                self.wavering |= isinstance(operator, ast.FloorDiv | ast.Mod)
                return self._operands(node, [left, right])
            case ast.Compare(left, [operator], [right]):
                whole = isinstance(operator, ast.In | ast.NotIn | ast.Is | ast.IsNot)
                return not whole and self._operands(node, [left, right])
            case ast.UnaryOp(ast.Invert() | ast.USub(), operand):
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
            case ast.Attribute(owner, label):
                return self.holds(owner) and is_column(self.script, node, label)
            case ast.Call(ast.Attribute(ast.Attribute(owner, "str" | "dt" as accessor), method)):
                return self.holds(owner) and self._accessor(node, accessor, method)
            case ast.Call(ast.Attribute(owner, method)) if self.touches(owner):
                return self.holds(owner) and self.method(node, method)
            case ast.Call():
                return self._function(node)
        return False

    def _operands(self, node: ast.expr, operands: list[ast.expr]) -> bool:
        """Some are rows, and the others single values: a whole column wouldn't line up."""
        moving = [operand for operand in operands if self.touches(operand)]
        others = [operand for operand in operands if operand not in moving]
        if not moving or not all(map(self.holds, moving)) or not all(map(is_steady, others)):
            return False
        sighting = self.script.seen(node)
        if sighting is None:
            return False
        tables = [glimpse for glimpse in sighting.operands if glimpse]
        # Rows that were filtered differently would be aligned, and sorted, by their labels.
        return len(tables) == len(moving) and len({table.shape for table in tables}) == 1

    def size_of(self, node: ast.expr) -> Glimpse | None:
        return self.script.result(node) or self.sizes.get(getattr(node, "id", ""))

    def fills(self, table: ast.expr, value: ast.expr) -> bool:
        """Whether a value can be assigned to a column of a table, a chunk at a time."""
        filters = self.filters
        if not self.is_value(value):
            return False
        if not self.touches(value):
            return True
        is_own = isinstance(table, ast.Name) and free_names(value) & self.names == {table.id}
        # Rows that the value lacks get nulls, though the sample may have none such.
        self.wavering |= self.filters > (filters if is_own else 0)
        # A chunk with no rows would take the value's.
        target, given = self.size_of(table), self.size_of(value)
        return is_own or bool(target and given and target.shape[0] == given.shape[0])

    def is_value(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(function, [_, _, _], []) if (
                self.script.function(function) == "numpy.where"
            ):
                return self._operands(node, node.args)
        return self.holds(node) if self.touches(node) else self._is_single(node)

    def _is_single(self, node: ast.expr) -> bool:
        value = self.script.constant(node)
        value = self.script.lookup(node) if value is UNKNOWN else value
        return value is None or isinstance(value, str | int | float)

    def _masks(self, key: ast.expr) -> bool:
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

    def _note_filter(self) -> None:
        self.filters += 1
        self.filtered_after_wavering |= self.wavering

    def _is_mask_variable(self, key: ast.expr) -> bool:
        node = self.script.parents[key]
        sighting = self.script.seen(
            self.script.parents[node] if isinstance(node, ast.Tuple) else node
        )
        operands = sighting.operands if sighting else ()
        if len(operands) > 1 and operands[1] is not None:
            return operands[1].kind == "pandas.Series" and operands[1].dtypes[0].startswith("bool")
        sources = [
            self.script.result(node.value)
            for node in self.script.parents
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ast.unparse(key)
        ]
        return bool(sources) and all(s and s.dtypes == ("bool",) for s in sources)

    def _picks_columns(self, owner: ast.expr, key: ast.expr) -> bool:
        sighting = self.script.seen(self.script.parents[key])
        table = sighting.operands[0] if sighting and sighting.operands else None
        return table is not None and table.kind == "pandas.DataFrame" and self.is_labels(key)

    def is_labels(self, key: ast.expr) -> bool:
        value = self.script.constant(key)
        labels = value if isinstance(value, list) else [value]
        return all(type(label) in (str, int) for label in labels)

    def locates(self, key: ast.expr) -> bool:
        """``[mask]``, ``[mask, columns]`` or ``[:, columns]``."""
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
        """Whether a method of a frame or column works row by row."""
        script, sighting = self.script, self.script.seen(call)
        options = {o.arg: script.constant(o.value) for o in call.keywords if o.arg != "inplace"}
        in_place = keyword(call, "inplace") is not None
        if sighting is None or (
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
        receiver = sighting.operands[0] if sighting.operands else None
        is_frame = receiver is not None and receiver.kind == "pandas.DataFrame"
        match method:
            case "isin":
                return not is_frame
            case "astype":
                return self._casts(call)
            case "drop":
                return is_frame and (set(options) - {"errors"} == {"columns"} or across)
            case "rename":
                return is_frame and not call.args and set(options) == {"columns"}
            case "dropna":
                return not call.args and set(options) <= {"subset", "how", "thresh"}
            case "set_index":
                return len(call.args) == 1 and self.is_labels(call.args[0])
            case "query":
                return self._queries(call)
            case "merge":
                return self._looks_up(call, options)
        return method in _ACROSS_COLUMNS and is_frame and across

    def _elementwise(self, call: ast.Call, method: str, options: set[str | None]) -> bool:
        if options - {"lower", "upper", "inclusive", "value", "other", "decimals", "include"}:
            return False
        named = all(self.script.constant(o.value) is not UNKNOWN for o in call.keywords)
        assert isinstance(call.func, ast.Attribute)
        if method in ("fillna", "where", "mask"):
            # pandas 2 turns a column of objects into numbers, if its values allow.
            seen = self.script.seen(call)
            if seen and seen.operands[0] and "object" in seen.operands[0].dtypes:
                filler = self.script.constant(call.args[-1]) if call.args else UNKNOWN
                self.unproved = self.unproved if isinstance(filler, str) else method
        plain = all(self.script.constant(given) is not UNKNOWN for given in call.args)
        return named and (
            (plain and method != "mask" and method != "where")
            or self._operands(call, [call.func.value, *call.args])
        )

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
        return frame not in free_names(node) and self._is_single(node)

    def _maps(self, call: ast.Call) -> bool:
        sighting = self.script.seen(call)
        result = sighting.result if sighting else None
        column = sighting.operands[0] if sighting and sighting.operands else None
        if not result or not column or {result.kind, column.kind} != {"pandas.Series"}:
            return False
        if len(call.args) != 1 or call.keywords or "category" in column.dtypes:
            return False
        given = call.args[0]
        if isinstance(given, ast.Lambda):
            pure = is_steady(given.body) and not self.touches(given)
        else:
            pure = isinstance(self.script.constant(given), dict)
        self.wavering = True
        if isinstance(given, ast.Lambda) or not is_numeric(result.dtypes[0]):
            self.unproved = sighting.name if sighting else ""
        return pure

    def _casts(self, call: ast.Call) -> bool:
        """Categories come from the values, and so would differ from chunk to chunk."""
        sighting = self.script.seen(call)
        if not sighting or not sighting.result or not sighting.operands[0] or call.keywords:
            return False
        pairs = zip(sighting.operands[0].dtypes, sighting.result.dtypes, strict=False)
        changes = [(old, new) for old, new in pairs if old != new]
        # As text, 1 and 1.0 differ, and so do times with and without their midnight.
        return all(
            is_numeric(new) or (new != "category" and not self.wavering and "time" not in old + new)
            for old, new in changes
        )

    def _queries(self, call: ast.Call) -> bool:
        text = self.script.constant(call.args[0]) if len(call.args) == 1 else None
        if not isinstance(text, str):
            return False
        bare = _QUERY_LITERALS.sub("0", text)
        # `a in b` asks whether a value is anywhere in another column. `index` may start afresh.
        if _QUERY_CALL.search(bare) or re.search(r"\bin\s+[^\s\[(@]|\b(index|ilevel_0)\b", bare):
            return False
        variables = re.findall(r"(\bin\s+)?@(\w+)", bare)
        known = {name: self.script.constant_named(name, call) for _, name in variables}
        return all(
            name not in self.names and (within or isinstance(known[name], str | int | float))
            for within, name in variables
        )

    def _looks_up(self, call: ast.Call, options: dict[str | None, object]) -> bool:
        """A left or inner merge with a table that stays whole keeps the order of the rows."""
        allowed = {"how", "on", "left_on", "right_on", "suffixes"}
        if len(call.args) != 1 or set(options) - allowed:
            return False
        self.renumbered = self.wavering = True
        return options.get("how", "inner") in ("left", "inner")

    def _function(self, call: ast.Call) -> bool:
        library, _, name = self.script.function(call.func).partition(".")
        if library in ("numpy", "builtins") and name in UFUNCS and not call.keywords:
            return self._operands(call, call.args)
        if library != "pandas" or not call.args or not self.holds(call.args[0]):
            return False
        if not all(map(self.is_fixed, [*call.args[1:], *call.keywords])):
            return False
        if name == "to_numeric":
            self.wavering = True
            return len(call.args) == 1 and not keyword(call, "downcast")
        if name == "cut":
            self.categorical = True
            self.wavering |= self.script.constant(keyword(call, "labels")) is False
            return isinstance(self.script.constant(argument(call, 1, "bins")), list)
        return name in ("isna", "notna") or (name == "to_datetime" and self._parses_dates(call))

    def _parses_dates(self, call: ast.Call) -> bool:
        """Without a format, pandas goes by the first value, and each chunk has another."""
        if isinstance(self.script.constant(keyword(call, "format")), str) or keyword(call, "unit"):
            return bool(self.script.constant(keyword(call, "errors")) != "ignore")
        sighting = self.script.seen(call)
        column = sighting.operands[0] if sighting and sighting.operands else None
        if column and column.dtypes and column.dtypes[0].startswith("datetime"):
            return True
        match call.args[0]:
            case ast.Subscript(ast.Name(), ast.Constant(label)) | ast.Attribute(ast.Name(), label):
                head = head_of(self.load)
                if head is not None and label in head and not call.keywords:
                    return are_iso_dates(head[label])
        return False
