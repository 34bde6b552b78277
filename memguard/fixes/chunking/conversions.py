"""Tells which casts, parsers and queries treat a chunk's values as they would the whole's."""

from __future__ import annotations

import ast
import re

from memguard.cells.editing import Edit, argument, keyword, literal
from memguard.fixes.chunking.state import RowState
from memguard.fixes.expressions import is_numeric, iso_format
from memguard.fixes.loads import head_of

# Comparisons, arithmetic and `in`, on columns and `@variables`, with no call or attribute.
_QUERY_LITERALS = re.compile(r"'[^']*'|\"[^\"]*\"|`[^`]*`")
_QUERY_CALL = re.compile(r"[A-Za-z_)\]]\w*\s*\.|\b(?!(?:and|or|not|in)\b)\w+\s*[(\[]")


def casts(rows: RowState, call: ast.Call) -> bool:
    """Categories come from the values, and so would differ from chunk to chunk."""
    observation = rows.script.seen(call)
    if not observation or not observation.result or not observation.operands[0] or call.keywords:
        return False
    pairs = zip(observation.operands[0].dtypes, observation.result.dtypes, strict=False)
    changes = [(old, new) for old, new in pairs if old != new]
    # As text, 1 and 1.0 differ, and so do times with and without their midnight.
    return all(
        is_numeric(new) or (new != "category" and not rows.wavering and "time" not in old + new)
        for old, new in changes
    )


def queries(rows: RowState, call: ast.Call) -> bool:
    text = rows.script.constant(call.args[0]) if len(call.args) == 1 else None
    if not isinstance(text, str):
        return False
    bare = _QUERY_LITERALS.sub("0", text)
    # `a in b` asks whether a value is anywhere in another column. `index` may start afresh.
    if _QUERY_CALL.search(bare) or re.search(r"\bin\s+[^\s\[(@]|\b(index|ilevel_0)\b", bare):
        return False
    variables = re.findall(r"(\bin\s+)?@(\w+)", bare)
    known = {name: rows.script.constant_named(name, call) for _, name in variables}
    return all(
        name not in rows.names and (within or isinstance(known[name], str | int | float))
        for within, name in variables
    )


def converts(rows: RowState, call: ast.Call) -> bool:
    """Whether a call is of one of pandas' functions that converts a column value by value."""
    library, _, name = rows.script.function(call.func).partition(".")
    if library != "pandas" or not call.args or not rows.holds(call.args[0]):
        return False
    if rows.is_array(call.args[0]) or not all(map(rows.is_fixed, [*call.args[1:], *call.keywords])):
        return False
    if name == "to_numeric":
        return len(call.args) == 1 and not keyword(call, "downcast") and _parses_numbers(rows, call)
    if name == "cut":
        rows.categorical = True
        rows.wavering |= rows.script.constant(keyword(call, "labels")) is False
        return isinstance(rows.script.constant(argument(call, 1, "bins")), list)
    return name in ("isna", "notna") or (name == "to_datetime" and _parses_dates(rows, call))


def _parses_numbers(rows: RowState, call: ast.Call) -> bool:
    """One float anywhere makes floats of the whole column, and the sample may show one."""
    result, end = rows.script.result(call), rows.script.end(call)
    if result and result.dtypes == ("float64",) and not rows.filters:
        rows.pins[call] = [Edit(end, end, '.astype("float64")')]
    else:
        rows.wavering = True
    return bool(rows.script.constant(keyword(call, "errors")) != "ignore")


def _parses_dates(rows: RowState, call: ast.Call) -> bool:
    """Without a format, pandas goes by the first value, and each chunk has another."""
    result = rows.script.result(call)
    # Offsets that differ are an error only where they meet in one chunk.
    zoned = result is None or not re.fullmatch(r"datetime64\[\w+\]", result.dtypes[0])
    if zoned and rows.script.constant(keyword(call, "utc")) is not True:
        return False
    if isinstance(rows.script.constant(keyword(call, "format")), str) or keyword(call, "unit"):
        return bool(rows.script.constant(keyword(call, "errors")) != "ignore")
    observation = rows.script.seen(call)
    column = observation.operands[0] if observation and observation.operands else None
    if column and column.dtypes and column.dtypes[0].startswith("datetime"):
        return True
    match call.args[0]:
        case ast.Subscript(ast.Name(), key):
            label = rows.script.constant(key)
        case ast.Attribute(ast.Name(), label):
            pass
        case _:
            return False
    head = head_of(rows.load)
    known = head is not None and isinstance(label, str | int) and label in head
    if known and not call.keywords and (layout := iso_format(head[label])):
        rows.pins[call] = [rows.script.with_keyword(call, "format", literal(layout))]
        return True
    return False
