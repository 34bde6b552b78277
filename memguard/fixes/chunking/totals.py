"""Reductions that can be built up a chunk at a time."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field

from memguard.cells.editing import STEP, keyword
from memguard.fixes.chunking.layout import unbracketed
from memguard.fixes.chunking.rowwise import ChunkRows
from memguard.fixes.expressions import is_numeric
from memguard.fixes.script import UNKNOWN
from memguard.rehearsal.model.findings import TableSummary


@dataclass
class Total:
    """Code for before the loop, for inside it, and to stand in place of ``node`` after it."""

    node: ast.expr
    start: list[str]
    step: list[str]
    result: str
    # Its value shows the labels of the rows, or each chunk's own dtypes.
    shows_index: bool = False
    shows_dtypes: bool = False
    # Names that are only of use in the loop.
    scratch: list[str] = field(default_factory=list)
    # The file that it writes, and the lines that then stand in place of the cell's statement.
    file: str = ""
    finish: list[str] = field(default_factory=list)


@dataclass
class ChunkLoop:
    """What the writer of a total needs from the loop that it goes in."""

    rows: ChunkRows
    # An expression as it reads inside the loop.
    inside: Callable[[ast.expr], str]
    new_name: Callable[[str], str]

    @property
    def pandas(self) -> str:
        return self.rows.script.module("pandas")

    def folded(self, node: ast.expr, name: str, part: str, again: str, result: str = "") -> Total:
        """A total that is joined with each chunk's part and then reduced again."""
        total = self.new_name(name)
        step = f"{total} = {self.pandas}.concat([{total}, {part}]){again}"
        return Total(node, [f"{total} = None"], [step], total + result)

    def added(self, node: ast.expr, name: str, part: str, zero: str = "0") -> Total:
        total = self.new_name(name)
        return Total(node, [f"{total} = {zero}"], [f"{total} += {part}"], total)


def merged(node: ast.expr, totals: list[Total], result: str) -> Total:
    start = [line for total in totals for line in total.start]
    return Total(node, start, [line for total in totals for line in total.step], result)


def total_of(loop: ChunkLoop, table: ast.expr) -> Total | None:
    """The reduction that the cell applies to ``table``, if it is one that combines."""
    script = loop.rows.script
    parent = script.parents[table]
    outer = script.parents.get(parent)
    match parent:
        case ast.Call(function, [_], []) if script.function(function) == "builtins.len":
            return loop.added(parent, "row_count", f"len({loop.inside(table)})")
        case ast.Attribute(_, "shape"):
            count = loop.added(parent, "row_count", f"len({loop.inside(table)})")
            if isinstance(outer, ast.Subscript) and script.constant(outer.slice) == 0:
                return merged(outer, [count], count.result)
            width = loop.new_name("width")
            count.step.append(f"{width} = {loop.inside(table)}.shape[1:]")
            return merged(parent, [count], f"({count.result}, *{width})")
        case ast.Attribute(_, "columns" | "dtypes"):
            return _subset(loop, table, "no_rows", ".head(0)")
        case ast.Attribute(_, method) if isinstance(outer, ast.Call) and outer.func is parent:
            observation = script.seen(outer)
            whole = observation.operands[0] if observation and observation.operands else None
            options = {option.arg: script.constant(option.value) for option in outer.keywords}
            if whole is None or any(value is UNKNOWN for value in options.values()):
                return None
            if method == "value_counts":
                return _value_counts(loop, table, outer, whole, options)
            return _by_subset(loop, table, outer, method, whole) or (
                None if outer.args else _by_arithmetic(loop, table, outer, method, whole, options)
            )
    return None


def _subset(loop: ChunkLoop, table: ast.expr, name: str, keep: str) -> Total:
    """Some of the rows give the same answer as all of them, so the cell's own call can stay."""
    return loop.folded(table, name, loop.inside(table) + keep, keep)


def _by_subset(
    loop: ChunkLoop, table: ast.expr, call: ast.Call, method: str, whole: TableSummary
) -> Total | None:
    script = loop.rows.script
    given = [script.constant(value) for value in (*call.args, *(k.value for k in call.keywords))]
    arguments = ", ".join(script.of(part) for part in (*call.args, *call.keywords))
    is_column = whole.kind == "pandas.Series"
    if method in ("head", "tail") and all(type(count) is int and count >= 0 for count in given):
        total = _subset(loop, table, f"{method}_rows", f".{method}({arguments})")
        total.node, total.shows_index = call, True
        return total
    if method in ("unique", "nunique") and is_column:
        return _subset(loop, table, "distinct", ".drop_duplicates()")
    if method == "drop_duplicates" and all(isinstance(value, str | list) for value in given):
        total = _subset(loop, table, "distinct", f".drop_duplicates({arguments})")
        total.node, total.shows_index = call, True
        return total
    ordered = is_column and whole.dtypes[0].startswith(("int", "float", "datetime", "timedelta"))
    if method in ("min", "max") and ordered and not given:
        name, keep = ("lowest", "nsmallest") if "min" in method else ("highest", "nlargest")
        return _subset(loop, table, name, f".dropna().{keep}(1)")
    return None


def _by_arithmetic(
    loop: ChunkLoop,
    table: ast.expr,
    call: ast.Call,
    method: str,
    whole: TableSummary,
    options: dict[str | None, object],
) -> Total | None:
    part, dtypes = loop.inside(table), whole.dtypes
    is_frame = whole.kind == "pandas.DataFrame"
    if options == {"numeric_only": True} and is_frame:
        part += '.select_dtypes(["number", "bool"], exclude="timedelta")'
        dtypes = tuple(filter(is_numeric, dtypes))
    elif options:
        return None
    if method == "count":
        return loop.added(call, "count", f"{part}.count()")
    # Nullable types have their own rules for the dtype of a result.
    if not dtypes or not all(
        is_numeric(dtype) and dtype.islower() and dtype.isalnum() for dtype in dtypes
    ):
        return None
    if method == "sum" and is_frame:
        # One row of sums keeps each column's dtype, where a Series would make floats of them all.
        return loop.folded(call, "sums", f'{part}.agg(["sum"])', '.agg(["sum"])', ".sum()")
    if method == "sum":
        return loop.added(call, "total", f"{part}.sum()", _zero(loop))
    if method == "mean":
        total = loop.added(call, "total", f'{part}.astype("float64").sum()')
        count = loop.added(call, "count", f"{part}.count()")
        result = loop.rows.script.result(call)
        narrow = (result.dtypes if result else dtypes) == ("float32",)
        mean = f"({total.result} / {count.result})" + '.astype("float32")' * narrow
        if not is_frame:
            mean = f'({unbracketed(mean)} if {count.result} else float("nan"))'
        return merged(call, [total, count], mean)
    if method in ("min", "max") and is_frame and "bool" not in dtypes:
        ends = loop.new_name("lowest" if method == "min" else "highest")
        step = [f"if len({part}):", f"{STEP}{ends}.append({part}.{method}())"]
        # With no rows at all, the answer is a null for each column.
        empty = loop.folded(call, "no_rows", f"{part}.head(0)", "")
        rows = f"({loop.pandas}.DataFrame({ends}) if {ends} else {empty.result})"
        return merged(call, [Total(call, [f"{ends} = []"], step, ""), empty], f"{rows}.{method}()")
    return None


def _zero(loop: ChunkLoop) -> str:
    """Before NumPy 2, a plain 0 and a uint64 add up to a float."""
    import numpy as np

    is_old = np.__version__.startswith("1.")
    return f"{loop.rows.script.module('numpy')}.uint8(0)" if is_old else "0"


def _value_counts(
    loop: ChunkLoop,
    table: ast.expr,
    call: ast.Call,
    whole: TableSummary,
    options: dict[str | None, object],
) -> Total | None:
    import pandas as pd

    if (
        whole.kind != "pandas.Series"
        or call.args
        or set(options) - {"normalize", "sort", "ascending"}
    ):
        return None
    observed = ", observed=True" * (whole.dtypes == ("category",))
    part = f"{loop.inside(table)}.value_counts(sort=False)"
    total = loop.folded(call, "counts", part, f".groupby(level=0, sort=False{observed}).sum()")
    counts = total.result
    if options.get("sort", True):
        # Ties must come out in pandas' own order.
        stable = ', kind="stable"' * (int(pd.__version__.partition(".")[0]) >= 3)
        total.result += f".sort_values(ascending={bool(options.get('ascending'))}{stable})"
    if keyword(call, "normalize") and options["normalize"]:
        total.result = f'({total.result} / {counts}.sum()).rename("proportion")'
    return total
