"""Which columns of a frame must keep their type, for a cell to give the same results.

A column may change type only if the cell does no more than move it, count it, show it or compare it
with a constant. Every use that isn't listed here keeps the columns that could reach it as they are.
"""

from __future__ import annotations

import ast
import enum
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from memguard.cells.editing import argument, keyword
from memguard.fixes.proposal import listed
from memguard.fixes.script import UNKNOWN, Script
from memguard.fixes.uses import UseTrace
from memguard.words import names

_SIZES = names("shape size ndim empty columns index")
_ABOUT_TYPES = names("dtype dtypes nbytes memory_usage")
_COUNTING = names("isna isnull notna notnull count size nunique duplicated info")
_MOVING = names("copy head tail drop dropna drop_duplicates reset_index sort_index take")
# pandas works these out in float64 for integers of any width.
_IN_DOUBLES = names("mean median std var describe")
_MERGE_KEYS = ("on", "left_on", "right_on")


class _ExpressionKind(enum.Enum):
    """What an expression that comes from the frame is."""

    # Its columns can be told apart by their labels.
    FRAME = enum.auto()
    GROUPS = enum.auto()
    # A column, a row or one value.
    PIECE = enum.auto()
    # It differs with the types, so it may only be shown.
    TYPES = enum.auto()


@dataclass(frozen=True)
class _Part:
    """A value in the cell, and the columns of the original frame whose new type it may have."""

    kind: _ExpressionKind
    columns: frozenset[Any]
    # A merge may have added a suffix to their labels.
    suffixed: bool = False

    def only(self, labels: Iterable[Any], kind: _ExpressionKind | None = None) -> _Part:
        labels = list(labels)
        found = {column for column in self.columns if column in labels}
        if self.suffixed:
            found |= {c for c in self.columns if any(str(n).startswith(str(c)) for n in labels)}
        return _Part(kind or self.kind, frozenset(found), self.suffixed)


@dataclass(frozen=True)
class Wide:
    """The columns that must keep their type, each with the first use that needs it."""

    uses: dict[Any, ast.AST]

    def caveat(self, script: Script, columns: Iterable[Any]) -> str:
        """Why those of ``columns`` that are left as they are were left so."""
        kept = [column for column in columns if column in self.uses]
        if not kept:
            return ""
        use = self.uses[kept[0]]
        place = next(n for n in (use, *script.flow.ancestors(use)) if hasattr(n, "lineno"))
        assert isinstance(place, ast.expr | ast.stmt)
        left = "keeps its type" if len(kept) == 1 else "keep their types"
        return f"{listed(kept)} {left}, or {script.quote(place)} could give another result"


def wide_columns(
    script: Script,
    frame: ast.expr | str,
    changes: Mapping[Any, tuple[str, str]],
    *,
    sorted_categories: bool = False,
) -> Wide:
    """``frame`` is an expression or a variable, and ``changes`` has each column's two dtypes.

    With ``sorted_categories`` a column may be a key of groups too, which stay the same ones.
    """
    trace = _ColumnTrace(script, changes, sorted_categories)
    whole = _Part(_ExpressionKind.FRAME, frozenset(changes))
    if isinstance(frame, str):
        trace.follow_name(frame, whole)
    else:
        trace.follow(frame, whole)
    return Wide(trace.uses)


def narrowable(labels: Iterable[Any], dtypes: Iterable[object]) -> dict[Any, tuple[str, str]]:
    """The 64-bit columns, each with its dtype and the 32-bit one of the same family."""
    signed = ("int64", "float64", "Int64", "Float64", "int64[pyarrow]", "double[pyarrow]")
    return {
        label: (old, old.replace("64", "32").replace("double", "float32"))
        for label, old in zip(labels, map(str, dtypes), strict=False)
        if old in signed and type(label) in (str, int)
    }


class _ColumnTrace(UseTrace[_Part]):
    """Finds, for each column, the first use that a narrower type could change."""

    def __init__(
        self, script: Script, changes: Mapping[Any, tuple[str, str]], may_group: bool
    ) -> None:
        super().__init__(script)
        self.uses: dict[Any, ast.AST] = {}
        self._changes, self._may_group = changes, may_group

    def report(self, use: ast.AST, value: _Part) -> None:
        for column in value.columns:
            self.uses.setdefault(column, use)

    def follow(self, node: ast.expr, value: _Part) -> None:
        if value.columns:
            super().follow(node, value)

    def step(self, node: ast.expr, parent: ast.AST, value: _Part) -> bool:
        if value.kind is _ExpressionKind.TYPES:
            return False
        is_frame = value.kind is _ExpressionKind.FRAME
        match parent:
            case ast.Attribute():
                return self._attribute(parent, value)
            case ast.Subscript(whole, key) if whole is node:
                return self._selection(parent, key, value)
            case ast.Compare(_, [ast.In() | ast.NotIn()], [holder]):
                return holder is node and is_frame
            case ast.Compare(left, [operator], [right]):
                other = self.script.constant(right if left is node else left)
                self._keep_unless(parent, value, lambda new: _compares_alike(new, operator, other))
                return True
            case ast.For() | ast.comprehension():
                return is_frame
            case ast.List() | ast.Tuple():
                return self._concat(parent, value)
            case ast.Call(function, given) if node in given[:2] and is_frame:
                seen = self.script.seen(parent)
                merges = seen and (seen.library, seen.name) == ("pandas", "merge")
                return bool(merges or self.script.function(function) == "pandas.merge") and (
                    self._merge(parent, value)
                )
        return False

    def _attribute(self, node: ast.Attribute, value: _Part) -> bool:
        import pandas as pd
        from pandas.api.typing import DataFrameGroupBy

        name, parent = node.attr, self.script.parents[node]
        owner = {_ExpressionKind.FRAME: pd.DataFrame, _ExpressionKind.GROUPS: DataFrameGroupBy}.get(
            value.kind
        )
        if owner and not hasattr(owner, name):
            return self._picked(node, value.only([name], _ExpressionKind.PIECE))
        if not isinstance(node.ctx, ast.Load):
            return False
        if isinstance(parent, ast.Call) and parent.func is node:
            known = self._method(parent, name, value)
            if not known:
                self.report(parent, value)
            return True
        if name in ("loc", "iloc") and isinstance(parent, ast.Subscript) and parent.value is node:
            return self._located(parent, name == "loc", value)
        if name in _ABOUT_TYPES:
            self.follow(node, replace(value, kind=_ExpressionKind.TYPES))
        return name in _SIZES or name in _ABOUT_TYPES

    def _picked(self, node: ast.Attribute | ast.Subscript, value: _Part) -> bool:
        """Follow a selection. One that is written to would have to hold the new values."""
        if isinstance(node.ctx, ast.Load):
            self.follow(node, value)
        else:
            self.report(self.script.parents[node], value)
        return True

    def _selection(self, node: ast.Subscript, key: ast.expr, value: _Part) -> bool:
        labels = None if value.kind is _ExpressionKind.PIECE else self._labels(key)
        updated = isinstance(self.script.parents[node], ast.AugAssign)
        replaced = not isinstance(node.ctx, ast.Load) and not updated
        if (
            replaced
            and value.kind is _ExpressionKind.FRAME
            and (labels is not None or _is_text(key))
        ):
            return True
        if labels is not None:
            several = isinstance(self.script.constant(key), list)
            return self._picked(
                node, value.only(labels, None if several else _ExpressionKind.PIECE)
            )
        return self._is_data(key) and self._picked(node, self._rows(node, key, value))

    def _located(self, node: ast.Subscript, by_label: bool, value: _Part) -> bool:
        rows, *rest = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if not all(map(self._is_data, (rows, *rest))):
            return False
        labels = self._labels(rest[0]) if by_label and len(rest) == 1 else None
        # On an index of several levels, `loc["a", "b"]` is a row.
        if labels is not None and value.kind is _ExpressionKind.FRAME and self._is_rows(rows):
            several = isinstance(self.script.constant(rest[0]), list)
            return self._picked(
                node, value.only(labels, None if several else _ExpressionKind.PIECE)
            )
        return self._picked(node, self._rows(node, node.slice, value))

    def _rows(self, node: ast.Subscript, key: ast.expr, value: _Part) -> _Part:
        result = self.script.result(node)
        whole = self._is_rows(key) or (result is not None and result.kind == "pandas.DataFrame")
        return value if whole else replace(value, kind=_ExpressionKind.PIECE)

    def _method(self, call: ast.Call, name: str, value: _Part) -> bool:
        is_frame = value.kind is _ExpressionKind.FRAME
        if name == "assign" and is_frame:
            return self._assign(call, value)
        if name == "select_dtypes" and is_frame:
            return self._select_dtypes(call, value)
        if name == "astype" and len(call.args) == 1:
            return self._widens(call, value)
        if name in ("agg", "aggregate") and value.kind is _ExpressionKind.GROUPS:
            return self._aggregate(call, value)
        if not all(map(self._is_data, [*call.args, *(option.value for option in call.keywords)])):
            return False
        if name in _MOVING or (name == "sample" and not keyword(call, "weights")):
            # Rows that are taken from groups make a frame again.
            self.follow(
                call,
                replace(value, kind=_ExpressionKind.PIECE)
                if value.kind is _ExpressionKind.GROUPS
                else value,
            )
        elif name in _IN_DOUBLES and not call.args and not keyword(call, "include"):
            self._keep_unless(call, value, _is_integer)
        elif name == "tolist":
            self._keep_unless(call, value, lambda new: new != "category")
        elif name in _ABOUT_TYPES:
            self.follow(call, replace(value, kind=_ExpressionKind.TYPES))
        elif name not in _COUNTING:
            return is_frame and self._with_keys(call, name, value)
        return True

    def _with_keys(self, call: ast.Call, name: str, value: _Part) -> bool:
        """Keys keep their types: they end up in the index, and ties can sort in another order."""
        if name == "merge":
            return self._merge(call, value)
        if name == "query" and isinstance(text := self._first(call, "expr"), str):
            # A label may be followed by a merge's suffix, so only its start is matched.
            starts = {column: rf"(?<!\w){re.escape(str(column))}" for column in value.columns}
            keys: list[Any] | None = [c for c, start in starts.items() if re.search(start, text)]
        elif name in ("groupby", "sort_values", "set_index") and not keyword(call, "axis"):
            keys = self._keys(argument(call, 0, "keys" if name == "set_index" else "by"))
        else:
            return False
        if keys is not None:
            if not (name == "groupby" and self._may_group and self._skips_empty_groups(call)):
                self.report(call, value.only(keys))
            self.follow(
                call, replace(value, kind=_ExpressionKind.GROUPS) if name == "groupby" else value
            )
        return keys is not None

    def _skips_empty_groups(self, call: ast.Call) -> bool:
        import pandas as pd

        if given := keyword(call, "observed"):
            return self.script.constant(given) is True
        return int(pd.__version__.partition(".")[0]) >= 3

    def _merge(self, call: ast.Call, value: _Part) -> bool:
        keys = [self._keys(given) for name in _MERGE_KEYS if (given := keyword(call, name))]
        if not keys or None in keys:
            return False
        self.report(call, value.only(label for some in keys for label in some or ()))
        self.follow(call, replace(value, suffixed=True))
        return True

    def _concat(self, frames: ast.List | ast.Tuple, value: _Part) -> bool:
        call = self.script.parents[frames]
        if not isinstance(call, ast.Call) or self.script.function(call.func) != "pandas.concat":
            return False
        options = {option.arg for option in call.keywords}
        labelled = options <= {"ignore_index", "sort"} or options <= {"axis", "sort"}
        self.follow(call, value if labelled else replace(value, kind=_ExpressionKind.PIECE))
        return call.args == [frames]

    def _assign(self, call: ast.Call, value: _Part) -> bool:
        for option in call.keywords:
            if isinstance(option.value, ast.Lambda) and len(option.value.args.args) == 1:
                self.follow_name(option.value.args.args[0].arg, value)
            elif option.arg is None or not self._is_data(option.value):
                return False
        self.follow(call, value)
        return True

    def _aggregate(self, call: ast.Call, value: _Part) -> bool:
        """``agg({"a": "sum"})`` and ``agg(total=("a", "sum"))`` use only the columns named."""
        pairs = [self.script.constant(option.value) for option in call.keywords]
        by_column = self.script.constant(call.args[0]) if call.args else {}
        if not isinstance(by_column, dict) or not all(type(p) is tuple and p for p in pairs):
            return False
        self.report(call, value.only([*by_column, *(pair[0] for pair in pairs)]))
        return True

    def _widens(self, call: ast.Call, value: _Part) -> bool:
        given = self.script.function(call.args[0]) or self.script.constant(call.args[0])
        if given not in ("builtins.float", "numpy.float64", "float", "float64"):
            return False
        self._keep_unless(call, value, lambda new: new != "category")
        return True

    def _select_dtypes(self, call: ast.Call, value: _Part) -> bool:
        """Ask pandas whether it would pick each column in both of its types, or in neither."""
        import pandas as pd

        def picks(dtype: str) -> bool:
            empty = pd.DataFrame({"column": pd.Series([], dtype=dtype)})
            return bool(len(empty.select_dtypes(*kinds).columns))

        given = (argument(call, 0, "include"), argument(call, 1, "exclude"))
        kinds = [self._dtypes(node) if node else None for node in given]
        try:
            picked = {dtypes: tuple(map(picks, dtypes)) for dtypes in set(self._changes.values())}
        except (TypeError, ValueError):
            return False
        outcomes = {column: picked[self._changes[column]] for column in value.columns}
        self.report(call, value.only(c for c, (old, new) in outcomes.items() if old != new))
        self.follow(call, value.only(column for column, (old, _) in outcomes.items() if old))
        return True

    def _dtypes(self, node: ast.expr) -> Any:
        if isinstance(node, ast.List | ast.Tuple):
            return [self._dtypes(item) for item in node.elts]
        found = self.script.lookup(node)
        return found if isinstance(found, type) else self.script.constant(node)

    def _keep_unless(self, use: ast.AST, value: _Part, harmless: Callable[[str], bool]) -> None:
        kept = frozenset(c for c in value.columns if not harmless(self._changes[c][1]))
        self.report(use, replace(value, columns=kept))

    def _first(self, call: ast.Call, name: str) -> Any:
        return self.script.constant(argument(call, 0, name))

    def _labels(self, key: ast.expr) -> list[Any] | None:
        """The labels that a key can be, if they are known."""
        found = self.script.constant(key)
        if found is UNKNOWN and isinstance(key, ast.Name) and not self._is_parameter(key):
            match self.stores_of(key.id):
                case [ast.For(_, over) | ast.comprehension(_, over) as loop]:
                    home = loop if isinstance(loop, ast.For) else self.script.parents[loop]
                    items = self.script.constant(over)
                    if isinstance(items, list | tuple) and home in self.script.flow.ancestors(key):
                        found = list(items)
        labels = found if isinstance(found, list) else [found]
        return labels if all(type(label) in (str, int) for label in labels) else None

    def _keys(self, node: ast.expr | None) -> list[Any] | None:
        """The labels among keys, which may also be columns that are worked out."""
        if node is None:
            return None
        if (labels := self._labels(node)) is not None:
            return labels
        if isinstance(node, ast.List):
            parts = [self._keys(item) for item in node.elts]
            return None if None in parts else [label for part in parts for label in part or ()]
        result = self.script.result(node)
        return [] if result and result.kind == "pandas.Series" else None

    def _is_rows(self, key: ast.expr) -> bool:
        result = self.script.result(key)
        is_mask = result is not None and result.dtypes == ("bool",)
        return is_mask or isinstance(key, ast.Slice | ast.Compare)

    def _is_data(self, node: ast.expr) -> bool:
        """Whether an argument is surely no function, which pandas would call with the frame."""
        match node:
            case ast.Compare() | ast.BinOp() | ast.UnaryOp() | ast.Slice() | ast.JoinedStr():
                return True
            case ast.List() | ast.ListComp():
                return True
            case ast.Tuple(items):
                return all(map(self._is_data, items))
        if self.script.constant(node) is not UNKNOWN or self.script.result(node) is not None:
            return True
        if not isinstance(node, ast.Name) or self._is_parameter(node):
            return False
        if not (stores := self.stores_of(node.id)):
            found = self.script.lookup(node)
            return found is not UNKNOWN and not callable(found)
        return self._labels(node) is not None or all(
            isinstance(store, ast.Assign)
            and not isinstance(store.value, ast.Name | ast.Tuple)
            and self._is_data(store.value)
            for store in stores
        )

    def _is_parameter(self, name: ast.Name) -> bool:
        return any(isinstance(n, ast.arg) and n.arg == name.id for n in self.script.parents)


def _is_integer(dtype: str) -> bool:
    return dtype.lower().startswith("int")


def _is_text(key: ast.expr) -> bool:
    match key:
        case ast.BinOp(left, ast.Add(), right):
            return _is_text(left) or _is_text(right)
    return isinstance(key, ast.JoinedStr) or isinstance(getattr(key, "value", None), str)


def _compares_alike(dtype: str, operator: ast.cmpop, other: object) -> bool:
    """NumPy rounds a number to float32 before it compares a float32 column with it."""
    import numpy as np

    if dtype == "category":
        return isinstance(operator, ast.Eq | ast.NotEq) and isinstance(other, str)
    if not isinstance(other, int | float) or not abs(other) < 2**31:
        return False
    return _is_integer(dtype) or float(np.float32(other)) == other
