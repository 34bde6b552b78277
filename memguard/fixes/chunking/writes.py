"""A table that is written a chunk at a time, to a draft that replaces its file once it is whole."""

from __future__ import annotations

import ast
import os
import stat
from dataclasses import replace
from fnmatch import fnmatch

from memguard.cells.editing import STEP, argument, literal
from memguard.fixes.chunking.totals import ChunkLoop, Total
from memguard.fixes.loads import real_arguments
from memguard.fixes.script import UNKNOWN, Script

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


def written(loop: ChunkLoop, table: ast.expr) -> Total | None:
    """The total for a call that writes ``table`` to a file, if the file can be added to."""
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
    if source is None or not spares(source[0], target) or not _can_be_replaced(target):
        return None
    if any(v is UNKNOWN for k, v in options.items() if k not in ("path", "path_or_buf")):
        return None
    dtypes = _dtypes_written(loop, table)
    if method == "to_parquet":
        # A chunk in which a column of objects is all null doesn't tell its type.
        fixed = not loop.rows.wavering and not {"object", "category"} & dtypes
        known = set(options) <= {"path", "index", "compression"}
        if not (fixed and known):
            return None
        draft = loop.new_name("draft")
        return _drafted(loop, _parquet(loop, table, call, draft, options), draft, path)
    # pandas leaves out the time of day where a chunk has only midnights.
    timed = any("time" in dtype for dtype in dtypes) and "date_format" not in options
    if timed or set(options) - _CSV_OPTIONS or not target.lower().endswith(_APPENDABLE):
        return None
    if target.lower().endswith(".gz") and "encoding" in options:
        return None
    first, draft = loop.new_name("first"), loop.new_name("draft")
    header = f"{first} and {literal(options['header'])}" if "header" in options else first
    kept = [script.of(o) for o in call.keywords if o.arg not in ("header", "path_or_buf")]
    arguments = [draft, *kept, f'mode="w" if {first} else "a"', f"header={header}"]
    step = [f"{loop.inside(table)}.to_csv({', '.join(arguments)})", f"{first} = False"]
    shows_index = options.get("index", True) is not False
    total = Total(call, [f"{first} = True"], step, "", shows_index, True, [first])
    return _drafted(loop, total, draft, path)


def _can_be_replaced(target: str) -> bool:
    """Whether putting a new file in its place does what writing into it would."""
    path = os.path.expanduser(target)
    folder = os.path.dirname(path) or "."
    if os.path.exists(folder) and not os.access(folder, os.W_OK):
        return False
    if not os.path.lexists(path):
        return True
    status = os.lstat(path)
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and os.access(path, os.W_OK)


def _drafted(loop: ChunkLoop, total: Total, draft: str, path: ast.expr) -> Total:
    """Give a write its ``draft``, which moves to ``path`` where the cell would have written."""
    script, folder = loop.rows.script, loop.new_name("drafts")
    paths, target, text = f"{script.module('os')}.path", path_of(script, path), script.of(path)
    text = f"{paths}.expanduser({text})" if target.startswith("~") else text
    home, name = f'{paths}.dirname({text}) or "."', f"{paths}.basename({text})"
    if isinstance(path, ast.Constant) and not target.startswith("~"):
        home, name = literal(os.path.dirname(target) or "."), literal(os.path.basename(target))
    start = [
        "# The rows go to a draft, so that a failure leaves the file as it was.",
        f"{folder} = {script.module('tempfile')}.TemporaryDirectory(dir={home})",
        f"{draft} = {paths}.join({folder}.name, {name})",
    ]
    finish = [
        f"if {paths}.exists({text}):",
        f"{STEP}{script.module('shutil')}.copymode({text}, {draft})",
        f"{script.module('os')}.replace({draft}, {text})",
        f"{folder}.cleanup()",
        f"del {folder}, {draft}",
    ]
    file = os.path.realpath(os.path.expanduser(target))
    return replace(total, start=start + total.start, finish=total.finish + finish, file=file)


def _parquet(
    loop: ChunkLoop, table: ast.expr, call: ast.Call, draft: str, options: dict[str | None, object]
) -> Total:
    script = loop.rows.script
    arrow, parquet = script.module("pyarrow"), script.module("pyarrow.parquet")
    writer, piece = loop.new_name("writer"), loop.new_name("piece")
    index = options.get("index") is not False
    compression = (
        f", compression={literal(options['compression'])}" if "compression" in options else ""
    )
    opening = f"{parquet}.ParquetWriter({draft}, {piece}.schema{compression})"
    step = [
        f"{piece} = {arrow}.Table.from_pandas({loop.inside(table)}, preserve_index={index})",
        f"{writer} = {writer} or {opening}",
        f"{writer}.write_table({piece})",
    ]
    finish = [f"{writer}.close()"]
    return Total(call, [f"{writer} = None"], step, "", index, True, [piece], finish=finish)


def _dtypes_written(loop: ChunkLoop, table: ast.expr) -> set[str]:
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
