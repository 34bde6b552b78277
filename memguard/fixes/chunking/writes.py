"""A table that is written to a file a chunk at a time."""

from __future__ import annotations

import ast
import os
from dataclasses import replace
from fnmatch import fnmatch

from memguard.fixes.chunking.totals import Loop, Total
from memguard.fixes.loads import real_arguments
from memguard.fixes.script import UNKNOWN, Script
from memguard.fixes.text import argument, literal

_APPENDABLE = (".csv", ".tsv", ".txt", ".gz")
_CSV_OPTIONS = {
    "path_or_buf",
    "index",
    "sep",
    "columns",
    "float_format",
    "date_format",
    "na_rep",
    "decimal",
    "quoting",
    "index_label",
    "lineterminator",
    "header",
    "encoding",
}


def written(loop: Loop, table: ast.expr) -> Total | None:
    """The total's result is empty if nothing is left for the cell's statement to do."""
    script = loop.rows.script
    method = getattr(script.parents[table], "attr", "")
    call = script.parents.get(script.parents[table])
    if method not in ("to_csv", "to_parquet") or not isinstance(call, ast.Call):
        return None
    path = argument(call, 0, "path_or_buf" if method == "to_csv" else "path")
    if not isinstance(script.parents[call], ast.Expr) or len(call.args) > 1 or path is None:
        return None
    options = {option.arg: script.constant(option.value) for option in call.keywords}
    target, source = path_of(script, path), real_arguments(loop.rows.load)
    if source is None or not spares(source[0], target):
        return None
    if any(v is UNKNOWN for k, v in options.items() if k not in ("path", "path_or_buf")):
        return None
    dtypes, file = _dtypes_written(loop, table), os.path.realpath(os.path.expanduser(target))
    if method == "to_parquet":
        # A chunk in which a column of objects is all null doesn't tell its type.
        fixed = not loop.rows.wavering and not {"object", "category"} & dtypes
        known = set(options) <= {"path", "index", "compression"}
        total = _parquet(loop, table, call, path, options) if fixed and known else None
        return total and replace(total, file=file)
    # pandas leaves out the time of day where a chunk has only midnights.
    timed = any("time" in dtype for dtype in dtypes) and "date_format" not in options
    if timed or set(options) - _CSV_OPTIONS or not target.lower().endswith(_APPENDABLE):
        return None
    if target.lower().endswith(".gz") and "encoding" in options:
        return None
    first = loop.new_name("first")
    header = f"{first} and {literal(options['header'])}" if "header" in options else first
    kept = [script.of(o) for o in call.keywords if o.arg not in ("header", "path_or_buf")]
    arguments = [script.of(path), *kept, f'mode="w" if {first} else "a"', f"header={header}"]
    step = [f"{loop.inside(table)}.to_csv({', '.join(arguments)})", f"{first} = False"]
    shows_index = options.get("index", True) is not False
    return Total(call, [f"{first} = True"], step, "", shows_index, True, [first], file)


def _parquet(
    loop: Loop, table: ast.expr, call: ast.Call, path: ast.expr, options: dict[str | None, object]
) -> Total:
    script = loop.rows.script
    arrow, parquet = script.module("pyarrow"), script.module("pyarrow.parquet")
    writer, piece = loop.new_name("writer"), loop.new_name("piece")
    index = options.get("index") is not False
    compression = (
        f", compression={literal(options['compression'])}" if "compression" in options else ""
    )
    opening = f"{parquet}.ParquetWriter({script.of(path)}, {piece}.schema{compression})"
    step = [
        f"{piece} = {arrow}.Table.from_pandas({loop.inside(table)}, preserve_index={index})",
        f"{writer} = {writer} or {opening}",
        f"{writer}.write_table({piece})",
    ]
    return Total(call, [f"{writer} = None"], step, f"{writer}.close()", index, True, [piece])


def _dtypes_written(loop: Loop, table: ast.expr) -> set[str]:
    """The table's dtypes, or where it is a variable, all those that its steps have had."""
    script = loop.rows.script
    if known := script.result(table):
        return set(known.dtypes)
    start, end = script.start(loop.rows.load.call), script.start(table)
    results = (script.result(n) for n in script.nodes() if start <= script.start(n) <= end)
    return {dtype for result in results if result for dtype in result.dtypes}


def path_of(script: Script, node: ast.expr) -> str:
    """The text of a path; empty if it can't be told without running the cell."""
    value = script.constant(node)
    value = script.lookup(node) if value is UNKNOWN else value
    if isinstance(value, str) or type(value).__module__.startswith("pathlib"):
        return str(value)
    match node:
        case ast.BinOp(left, ast.Div(), right):
            pieces = [left, right]
        case ast.Call(function, pieces, []) if script.function(function) in (
            "posixpath.join",
            "ntpath.join",
            "pathlib.Path",
        ):
            pass
        case _:
            return ""
    texts = [path_of(script, piece) for piece in pieces]
    return os.path.join(*texts) if texts and all(texts) else ""


def spares(sources: list[str], target: str) -> bool:
    """Writing over a file while it is still being read would destroy it."""
    if not target or "://" in target:
        return False
    target = os.path.realpath(os.path.expanduser(target))
    for source in map(os.path.realpath, sources):
        # polars takes a source for a pattern.
        if f"{target}{os.sep}".startswith(f"{source}{os.sep}") or fnmatch(target, source):
            return False
        if os.path.exists(target) and os.path.exists(source) and os.path.samefile(source, target):
            return False
    return True
