"""Read only the columns that the cell goes on to use."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from memguard.cells.bindings import binds
from memguard.cells.editing import Edit, argument, keyword, literal
from memguard.cells.flow import Fate
from memguard.fixes.expressions import is_column
from memguard.fixes.loads import ReadCall, head_of, loads, real_arguments
from memguard.fixes.proposal import Proposal, listed
from memguard.fixes.script import Script
from memguard.fixes.variables import assigned_name
from memguard.words import names

# Options under which leaving a column out changes nothing in the others.
_SAFE_OPTIONS = names(
    "sep delimiter encoding encoding_errors compression dtype nrows na_values keep_default_na "
    "decimal thousands low_memory parse_dates date_format dayfirst index_col usecols skiprows "
    "quotechar dtype_backend ignore_index engine filters columns"
)
# Methods that keep all the columns, with the argument that names those they look at.
_KEEPING = {
    "sort_values": "by", "dropna": "subset", "drop_duplicates": "subset", "set_index": "keys",
    "copy": "", "head": "", "tail": "", "sort_index": "", "reset_index": "",
}  # fmt: skip
_MOST_KEPT = 0.8


class _Unclear(Exception):
    """The cell may use any column."""


def propose(script: Script) -> Iterator[Proposal]:
    edits: list[Edit] = []
    narrowed: dict[str, None] = {}
    for load in loads(script):
        if load.reader not in ("read_csv", "read_table", "read_parquet") or not load.frame:
            continue
        if load.given - _SAFE_OPTIONS or (load.observation and load.observation.times > 1):
            continue
        try:
            uses = _ColumnUses(script, load)
            choice = _choosing(script, load, uses.needed)
        except _Unclear:
            continue
        edits += [*choice, *uses.edits]
        narrowed |= dict.fromkeys(uses.left)
    have = "has" if len(narrowed) == 1 else "have"
    changes = f"{listed(narrowed)} {have} only the columns that this cell uses" * bool(narrowed)
    yield Proposal("Read only the columns that it uses", edits, changes)


def _choosing(script: Script, load: ReadCall, needed: set[Any]) -> list[Edit]:
    """The edits that make a read keep only the ``needed`` columns."""
    columns = list(load.frame.columns) if load.frame else []
    kept = [column for column in columns if column in needed]
    if not kept or len(kept) > len(columns) * _MOST_KEPT:
        raise _Unclear
    if not all(isinstance(label, str) for label in columns):
        raise _Unclear
    if load.many and not _every_file_has(load, kept):
        raise _Unclear
    edits = [script.with_keyword(load.call, "columns", literal(kept))]
    if load.reader == "read_parquet":
        return edits
    # With `usecols`, pandas would accept a row that has too many fields.
    reader = argument(load.call, 1, "reader") if load.many else load.call.func
    edits.append(script.replace(reader or load.call, f"{script.module('memguard')}.read_csv"))
    if load.reader == "read_table" and not load.given & {"sep", "delimiter"}:
        edits.insert(0, script.with_keyword(load.call, "sep", r'"\t"'))
    return edits


def _every_file_has(load: ReadCall, columns: list[Any]) -> bool:
    """`concat` fills in nulls for a file that lacks a column, where choosing it is an error."""
    paths = (real_arguments(load) or ([], {}))[0]
    if load.reader == "read_parquet":
        import pyarrow.dataset

        found = (pyarrow.dataset.dataset(path, partitioning="hive").schema.names for path in paths)
    else:
        found = (getattr(head_of(load, file, 1), "columns", ()) for file in range(len(paths)))
    return bool(paths) and all(set(columns) <= set(labels) for labels in found)


class _ColumnUses:
    """Follows a loaded frame through the cell, and notes the columns that are looked at."""

    def __init__(self, script: Script, load: ReadCall) -> None:
        self._script = script
        self._columns = set(load.frame.columns if load.frame else ())
        self._many = load.many
        self._holders: set[str] = set()
        self.needed: set[Any] = set()
        self.edits: list[Edit] = []
        last = first = script.flow.statement_of(load.call)
        self._assign(first, [load.call])
        for last in script.flow.neighbours(first)[1]:
            self._assign(last, self._mentions(last))
        fates = {name: script.flow.fate(name, last) for name in sorted(self._holders)}
        if Fate.USED in fates.values():
            raise _Unclear
        self.left = [name for name, fate in fates.items() if fate is Fate.LEFT]

    def _mentions(self, statement: ast.stmt) -> list[ast.expr]:
        found: list[ast.expr] = []
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and node.id in self._holders:
                found += [node] * isinstance(node.ctx, ast.Load)
            elif isinstance(node, ast.Name) and any(
                self._script.flow.may_read(node, n) for n in self._holders
            ):
                raise _Unclear
        hidden = (self._script.flow.reads(statement) & self._holders) - {
            getattr(n, "id", "") for n in found
        }
        if hidden:
            raise _Unclear
        return found

    def _assign(self, statement: ast.stmt, mentions: list[ast.expr]) -> None:
        frames = [frame for mention in mentions if (frame := self._follow(mention))]
        name, value = assigned_name(statement), getattr(statement, "value", None)
        in_place = isinstance(value, ast.Call) and keyword(value, "inplace") is not None
        if any(frame is not value or not (name or in_place) for frame in frames):
            raise _Unclear
        if isinstance(statement, ast.Assign | ast.Delete):
            self._holders -= binds(statement)
        if name and frames:
            self._holders.add(name)

    def _need(self, node: ast.expr | None) -> list[Any]:
        value = self._script.constant(node)
        labels = value if isinstance(value, list) else [value]
        if not all(isinstance(label, str) for label in labels):
            raise _Unclear
        self.needed.update(labels)
        return labels

    def _follow(self, node: ast.expr) -> ast.expr | None:
        """The last expression that still has all the columns, or None once some are chosen."""
        script = self._script
        parent = script.parents[node]
        outer = script.parents.get(parent)
        match parent:
            case ast.Subscript(owner, key) if owner is node:
                if self._chooses_rows(parent, key):
                    return self._follow(parent)
                self._need(key)
            case ast.Call(function, [_], []) if script.function(function) == "builtins.len":
                pass
            case ast.Attribute(_, "loc") if isinstance(outer, ast.Subscript):
                if not isinstance(outer.slice, ast.Tuple):
                    return self._follow(outer) if self._chooses_rows(outer, outer.slice) else node
                self._need(outer.slice.elts[-1])
            case ast.Attribute(_, "shape") if isinstance(outer, ast.Subscript):
                return None if script.constant(outer.slice) == 0 else node
            case ast.Attribute(_, label) if is_column(script, parent, label) or label == "index":
                self.needed.add(label)
            case ast.Attribute(_, method) if isinstance(outer, ast.Call) and outer.func is parent:
                return self._method(outer, method)
            case _:
                return node
        return None

    def _chooses_rows(self, subscript: ast.Subscript, key: ast.expr) -> bool:
        observation = self._script.seen(subscript)
        mask = observation.operands[1] if observation and len(observation.operands) > 1 else None
        is_mask = mask is not None and mask.kind == "pandas.Series" and mask.dtypes == ("bool",)
        return isinstance(subscript.ctx, ast.Load) and (is_mask or isinstance(key, ast.Slice))

    def _method(self, call: ast.Call, method: str) -> ast.expr | None:
        if keyword(call, "axis") and method != "drop":
            raise _Unclear
        if method == "groupby":
            self._groups(call)
            return None
        if method == "drop" and not self._many:  # Other files may have other columns.
            self._drops(call)
            return None
        if method == "query":
            text = self._script.constant(argument(call, 0, "expr"))
            if not isinstance(text, str):
                raise _Unclear
            words = {re.sub(r"\W", "", str(column)): column for column in self._columns}
            self.needed |= {c for word, c in words.items() if word in re.sub(r"\W", "", text)}
        elif method not in _KEEPING:
            raise _Unclear
        elif _KEEPING[method]:
            self._need(argument(call, 9 if method == "dropna" else 0, _KEEPING[method]))
        return self._follow(call)

    def _drops(self, call: ast.Call) -> None:
        across = self._script.constant(keyword(call, "axis")) in (1, "columns")
        given = argument(call, 0, "labels") if across else keyword(call, "columns")
        before = set(self.needed)
        dropped = set(self._need(given))
        # The cell may raise for a column that isn't there, which `errors="ignore"` would hide.
        observation = self._script.seen(call)
        table = observation.operands[0] if observation and observation.operands else None
        if table is None or not dropped <= set(table.columns):
            raise _Unclear
        self.needed = before | (self._columns - dropped)
        self.edits.append(self._script.with_keyword(call, "errors", '"ignore"'))
        match call:
            case ast.Call(ast.Attribute(ast.Name(name))) if keyword(call, "inplace"):
                if isinstance(self._script.parents[self._script.parents[call]], ast.Module):
                    self._holders.discard(name)

    def _groups(self, call: ast.Call) -> None:
        script = self._script
        by = argument(call, 0, "by")
        for key in by.elts if isinstance(by, ast.List) else [by]:
            if key is None or script.result(key) is None:
                self._need(key)
        parent = script.parents[call]
        outer = script.parents.get(parent)
        match parent, outer:
            case ast.Subscript(_, key), _:
                self._need(key)
            case ast.Attribute(_, "size"), ast.Call():
                pass
            case ast.Attribute(_, label), ast.Attribute() if label in self._columns:
                self.needed.add(label)
            case ast.Attribute(_, "agg" | "aggregate"), ast.Call(_, [ast.Dict(keys)], []):
                for label_node in keys:
                    self._need(label_node)
            case ast.Attribute(_, "agg" | "aggregate"), ast.Call(_, [], named):
                for option in named:
                    self._need(
                        option.value.elts[0] if isinstance(option.value, ast.Tuple) else None
                    )
            case _:
                raise _Unclear
