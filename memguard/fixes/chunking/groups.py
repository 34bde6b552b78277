"""A groupby of sums, counts, means and extremes, built up a chunk at a time."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

from memguard.cells.editing import argument, literal
from memguard.fixes.chunking.totals import ChunkLoop, Total, merged
from memguard.fixes.expressions import is_numeric
from memguard.fixes.script import UNKNOWN, Script

# How the results of the chunks are reduced again, and what to call the running total.
_AGAIN = {
    "sum": ("sum", "sums"),
    "count": ("sum", "counts"),
    "size": ("sum", "sizes"),
    "min": ("min", "lowest"),
    "max": ("max", "highest"),
    "first": ("first", "firsts"),
    "last": ("last", "lasts"),
}
_FUNCTIONS = {*_AGAIN, "mean"}
_MOST_NAMED = 6
_PASSED_ON = ("sort", "dropna", "observed")


@dataclass
class _ResultColumn:
    """One column of a groupby's result: its label, the column that it reduces, and how."""

    label: Any
    column: Any
    function: str


@dataclass
class _GroupbyCode:
    """A groupby's code in two halves: before and after a chunk's frame."""

    loop: ChunkLoop
    node: ast.Call
    table: str
    grouping: str
    regrouping: str
    dtypes: dict[Any, str]
    keys: list[Any]

    def total(self, function: str, columns: Any, *, as_floats: bool = False) -> Total:
        """``columns`` is a label, a list of them, or None for the whole frame."""
        listed = columns if isinstance(columns, list) else [columns]
        # Whole numbers would overflow where pandas' own mean doesn't.
        casts = {c: "float64" for c in listed if as_floats and self.dtypes[c] != "float64"}
        table = f"{self.table}.astype({literal(casts)})" if casts else self.table
        chosen = "" if columns is None else f"[{literal(columns)}]"
        again, name = _AGAIN[function]
        only = "numeric_only=True" * any(o.arg == "numeric_only" for o in self.node.keywords)
        part = f"{table}{self.grouping}{chosen}.{function}({only * (function != 'count')})"
        return self.loop.folded(self.node, name, part, f"{self.regrouping}.{again}()")

    def total_of_floats(self) -> Total:
        """The sums of all the columns but the keys, without naming each."""
        others = f"{self.table}.columns.drop({literal(self.keys)})"
        part = f'{self.table}.astype(dict.fromkeys({others}, "float64")){self.grouping}.sum()'
        return self.loop.folded(self.node, "sums", part, f"{self.regrouping}.sum()")

    def combines(self, function: str, column: Any) -> bool:
        dtype = self.dtypes.get(column, "")
        if function in ("count", "size"):
            return True
        if function == "mean":
            return (
                is_numeric(dtype)
                and dtype.isalnum()
                and dtype.islower()
                and column not in self.keys
            )
        return is_numeric(dtype) or (
            function != "sum" and dtype.startswith(("datetime", "timedelta"))
        )


def grouped_total(loop: ChunkLoop, table: ast.expr) -> Total | None:
    script = loop.rows.script
    attribute = script.parents[table]
    call = script.parents.get(attribute)
    if getattr(attribute, "attr", "") != "groupby" or not isinstance(call, ast.Call):
        return None
    observation = script.seen(call)
    whole = observation.operands[0] if observation and observation.operands else None
    options = {o.arg: script.constant(o.value) for o in call.keywords if o.arg != "by"}
    if whole is None or not whole.columns or len(call.args) > 1:
        return None
    if set(options) - {*_PASSED_ON, "as_index"} or UNKNOWN in options.values():
        return None
    dtypes = dict(zip(whole.columns, whole.dtypes, strict=True))
    keys = _keys(loop, argument(call, 0, "by"), dtypes)
    chosen, reduction = _reduction(script, call, dtypes)
    if keys is None or reduction is None or len(dtypes) < len(whole.columns):
        return None
    by, labels = keys
    passed = "".join(f", {name}={options[name]}" for name in _PASSED_ON if name in options)
    levels = "0" if len(labels) == 1 else str(list(range(len(labels))))
    grouping = _GroupbyCode(
        loop,
        reduction,
        loop.inside(table),
        f".groupby({by}{passed})",
        f".groupby(level={levels}{passed})",
        dtypes,
        labels,
    )
    single, outputs = _outputs(script, reduction, chosen, grouping)
    if script.result(reduction) is None:
        return None
    if not outputs or not all(grouping.combines(o.function, o.column) for o in outputs):
        return None
    categorical = loop.rows.categorical or any(dtypes.get(key) == "category" for key in labels)
    if categorical and not _suits_categories(options, outputs):
        return None
    total = _single(grouping, outputs, chosen) if single else _several(grouping, outputs)
    if options.get("as_index", True) is False:
        if None in labels or any(output.label in labels for output in outputs):
            return None
        total.result += (
            '.reset_index(name="size")' if outputs[0].column is None else ".reset_index()"
        )
    return total


def _suits_categories(options: dict[str | None, Any], outputs: list[_ResultColumn]) -> bool:
    """A chunk's empty group has a sum of 0, but a null for a minimum, which changes its dtype."""
    import pandas as pd

    observed = options.get("observed", int(pd.__version__.partition(".")[0]) >= 3)
    additive = all(output.function in ("sum", "count", "size", "mean") for output in outputs)
    return bool(observed or (additive and options.get("sort", True)))


def _keys(
    loop: ChunkLoop, by: ast.expr | None, dtypes: dict[Any, str]
) -> tuple[str, list[Any]] | None:
    """The keys as the loop writes them, and their labels: None for one that is computed."""
    if by is None:
        return None
    script = loop.rows.script
    if (value := script.constant(by)) is not UNKNOWN:
        labels = value if isinstance(value, list) else [value]
        known = labels and all(type(label) in (str, int) and label in dtypes for label in labels)
        return (script.of(by), labels) if known else None
    labels = []
    for key in by.elts if isinstance(by, ast.List) else [by]:
        label = script.constant(key)
        if type(label) in (str, int) and label in dtypes:
            labels.append(label)
        elif loop.rows.holds(key):
            column = script.result(key)
            loop.rows.categorical |= column is None or column.dtypes == ("category",)
            labels.append(None)
        else:
            return None
    return loop.inside(by), labels


def _reduction(
    script: Script, call: ast.Call, dtypes: dict[Any, str]
) -> tuple[Any, ast.Call | None]:
    """The columns chosen from the groups, if any, and the call that reduces them."""
    chosen, node = None, script.parents[call]
    if isinstance(node, ast.Subscript) and node.value is call:
        chosen, node = script.constant(node.slice), script.parents[node]
        labels = chosen if isinstance(chosen, list) else [chosen]
        if not all(type(label) in (str, int) and label in dtypes for label in labels):
            return None, None
    elif isinstance(node, ast.Attribute) and isinstance(script.parents[node], ast.Attribute):
        if node.attr not in dtypes:
            return None, None
        chosen, node = node.attr, script.parents[node]
    outer = script.parents.get(node)
    is_call = isinstance(node, ast.Attribute) and isinstance(outer, ast.Call) and outer.func is node
    return chosen, outer if is_call and isinstance(outer, ast.Call) else None


def _outputs(
    script: Script, call: ast.Call, chosen: Any, grouping: _GroupbyCode
) -> tuple[bool, list[_ResultColumn]]:
    """Whether one function is applied to each chosen column, and the columns of the result."""
    method = getattr(call.func, "attr", "")
    given = [script.constant(value) for value in call.args]
    named = {option.arg: script.constant(option.value) for option in call.keywords}
    is_column = chosen is not None and not isinstance(chosen, list)
    columns = [chosen] if is_column else chosen
    if columns is None:
        # A computed key hides which column it uses, and a sample of JSON lines may lack a column.
        unsure = None in grouping.keys or grouping.loop.rows.load.reader == "read_json"
        names_them = set(named) - {"numeric_only"} or any(isinstance(g, dict) for g in given)
        if unsure and method != "size" and not names_them:
            return False, []
        columns = [label for label in grouping.dtypes if label not in grouping.keys]
    if method not in ("agg", "aggregate"):
        if named == {"numeric_only": True}:
            columns, named = [c for c in columns if is_numeric(grouping.dtypes[c])], {}
        if given or named:
            return False, []
        given = [method]
    outputs = []
    match given, named:
        case ["size"], {} if not named:
            return True, [_ResultColumn(None, None, "size")]
        case [str(function)], {} if not named:
            outputs = [_ResultColumn(column, column, function) for column in columns]
        case [list(functions)], {} if not named:
            outputs = [
                _ResultColumn(f if is_column else (c, f), c, f) for c in columns for f in functions
            ]
        case [dict(plan)], {} if not named and not is_column:
            nested = any(isinstance(functions, list) for functions in plan.values())
            for column, functions in plan.items():
                listed = functions if isinstance(functions, list) else [functions]
                outputs += [
                    _ResultColumn((column, f) if nested else column, column, f) for f in listed
                ]
        case [], _ if is_column:
            outputs = [_ResultColumn(label, chosen, function) for label, function in named.items()]
        case [], _ if all(isinstance(pair, tuple) and len(pair) == 2 for pair in named.values()):
            outputs = [_ResultColumn(label, *pair) for label, pair in named.items()]
    known = all(
        isinstance(o.function, str) and o.function in _FUNCTIONS and o.column in grouping.dtypes
        for o in outputs
    )
    return bool(given) and isinstance(given[0], str), outputs if known else []


def _mean(grouping: _GroupbyCode, sums: str, counts: str, labels: Any) -> str:
    result = grouping.loop.rows.script.result(grouping.node)
    assert result is not None
    made = dict(zip(result.columns or [labels], result.dtypes, strict=False))
    listed = labels if isinstance(labels, list) else [labels]
    narrow = {label: "float32" for label in listed if made.get(label) == "float32"}
    cast = narrow if isinstance(labels, list) else "float32"
    return f"({sums} / {counts})" + f".astype({literal(cast)})" * bool(narrow)


def _single(grouping: _GroupbyCode, outputs: list[_ResultColumn], chosen: Any) -> Total:
    function = outputs[0].function
    is_column = function == "size" or not isinstance(chosen, list | None)
    columns = chosen if is_column else [output.column for output in outputs]
    if function != "mean":
        return grouping.total(function, chosen)
    sums, counts = grouping.total("sum", columns, as_floats=True), grouping.total("count", columns)
    if chosen is None and not grouping.node.keywords and len(columns) > _MOST_NAMED:
        sums, counts = grouping.total_of_floats(), grouping.total("count", None)
    return merged(
        grouping.node, [sums, counts], _mean(grouping, sums.result, counts.result, columns)
    )


def _several(grouping: _GroupbyCode, outputs: list[_ResultColumn]) -> Total:
    def needs(output: _ResultColumn) -> list[tuple[str, bool]]:
        if output.function != "mean":
            return [(output.function, False)]
        return [("sum", grouping.dtypes[output.column] != "float64"), ("count", False)]

    columns: dict[tuple[str, bool], list[Any]] = {}
    for output in outputs:
        for need in needs(output):
            columns[need] = list(dict.fromkeys([*columns.get(need, []), output.column]))
    totals = {
        (function, floats): grouping.total(
            function, None if function == "size" else labels, as_floats=floats
        )
        for (function, floats), labels in columns.items()
    }
    items = []
    for output in outputs:
        chosen = "" if output.function == "size" else f"[{literal(output.column)}]"
        value, *counts = (totals[need].result + chosen for need in needs(output))
        value = _mean(grouping, value, counts[0], output.label) if counts else value
        items.append(f"{literal(output.label)}: {value}")
    script = grouping.loop.rows.script
    indent = script.indent(script.flow.statement_of(grouping.node))
    rows = "".join(f"{indent}    {item},\n" for item in items)
    frame = f"{grouping.loop.pandas}.DataFrame({{\n{rows}{indent}}})"
    return merged(grouping.node, list(totals.values()), frame)
