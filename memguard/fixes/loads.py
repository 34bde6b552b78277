"""The calls that read a table, whichever reader they use."""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from memguard.cells.editing import Edit, argument, keyword, literal, wrapped
from memguard.fixes.script import Script
from memguard.rehearsal.model.details import ReadInChunks
from memguard.rehearsal.model.findings import CallObservation, TableSummary

_HEAD_ROWS = 200
_LONGEST_INLINE_MAP = 50
_OBJECT_BYTES = 50
# A loop holds one chunk while it reads the next, and makes temporaries from it.
# Parsing a chunk of text can take seven times its size.
_CHUNK_SHARE_OF_FREE = 1 / 25
_PEAK_SHARE = 0.75
_LARGEST_CHUNK = 128_000_000
_FEWEST_CHUNK_ROWS = 100
# pandas' readers that memguard can stream, and the name of each one's first parameter.
READERS = {
    "read_csv": "filepath_or_buffer",
    "read_table": "filepath_or_buffer",
    "read_parquet": "path",
    "read_json": "path_or_buf",
    "read_sql": "sql",
    "read_sql_query": "sql",
    "read_sql_table": "table_name",
}


@dataclass(frozen=True)
class ReadCall:
    """A whole read by pandas, or by one of memguard's readers."""

    call: ast.Call
    # The pandas function that it is, or stands for.
    reader: str
    lean: bool
    # It is `read_many`, and `source` is its list.
    many: bool
    source: ast.expr
    observation: CallObservation | None

    @property
    def frame(self) -> TableSummary | None:
        return self.observation.result if self.observation else None

    @property
    def given(self) -> set[str]:
        """The names of its options. A `**mapping` counts as ``"**"``."""
        own = (READERS[self.reader], "paths", "reader")
        named = {option.arg or "**" for option in self.call.keywords if option.arg not in own}
        return named | ({"con"} if self._connection else set())

    @property
    def _connection(self) -> ast.expr | None:
        return self.call.args[1] if len(self.call.args) == 2 and not self.many else None

    def options(self, script: Script, without: tuple[str, ...] = ()) -> list[str]:
        """Its options as keyword arguments, in the user's words."""
        own = (READERS[self.reader], "paths", "reader", *without)
        named = [script.of(option) for option in self.call.keywords if option.arg not in own]
        return [f"con={script.argument(self._connection)}", *named] if self._connection else named

    def pandas_reader(self, script: Script) -> str:
        if self.many:
            return script.of(argument(self.call, 1, "reader") or self.call)
        if self.lean:
            return f"{script.module('pandas')}.{self.reader}"
        return script.of(self.call.func)


def reader_named(script: Script, node: ast.AST | None) -> str:
    """``"read_csv"`` for any spelling of pandas' or memguard's function of that name."""
    library, _, name = script.function(node).partition(".") if node else ("", "", "")
    return name if library in ("pandas", "memguard") and name in READERS else ""


def load_at(script: Script, node: ast.AST | None) -> ReadCall | None:
    if not isinstance(node, ast.Call):
        return None
    function, observation = script.function(node.func), script.seen(node)
    many = function == "memguard.read_many"
    reader = reader_named(script, argument(node, 1, "reader") if many else node.func)
    if not reader:
        return None
    source = argument(node, 0, "paths" if many else READERS[reader])
    in_pieces = any(option.arg in ("chunksize", "iterator") for option in node.keywords)
    if source is None or in_pieces or (observation and observation.detail(ReadInChunks)):
        return None
    if len(node.args) > 1 + (many or reader.startswith("read_sql")):
        return None
    return ReadCall(node, reader, function.startswith("memguard."), many, source, observation)


def loads(script: Script) -> Iterator[ReadCall]:
    """The reads that are large enough to matter."""
    for node in script.nodes():
        if load := load_at(script, node):
            times = load.observation.times if load.observation else 1
            timed = script.lines[load.call.lineno - 1].lstrip().startswith("%time")
            if timed or (load.frame and script.is_notable(size_of(load.frame) * times)):
                yield load


def lean_call(script: Script, load: ReadCall) -> str | None:
    """The name of the lean function that takes the same arguments as a read, if there is one."""
    if load.reader in ("read_csv", "read_parquet") and not load.many:
        return f"{script.module('memguard')}.{load.reader}"
    return None


def real_arguments(load: ReadCall) -> tuple[list[Any], dict[str, Any]] | None:
    """The files and options of a read that ran once, if all of them are plain data."""
    observation = load.observation
    if observation is None or observation.times > 1 or load.reader.startswith("read_sql"):
        return None
    options = {k: v for k, v in observation.arguments.items() if isinstance(k, str)}
    source = options.pop(
        "paths" if load.many else READERS[load.reader], observation.arguments.get(0)
    )
    paths = source if load.many and isinstance(source, list | tuple) else [source]
    local = all(isinstance(path, str) and os.path.exists(path) for path in paths)
    if not local or not paths or load.given - set(options):
        return None
    options.pop("ignore_index", None)
    return list(paths), options


def head_of(load: ReadCall, file: int = 0, rows: int = _HEAD_ROWS, **more: Any) -> Any:
    """The first rows of a text file as the read would give them, or None."""
    arguments = real_arguments(load)
    if arguments is None or load.reader not in ("read_csv", "read_table"):
        return None
    import pandas as pd

    options = {**arguments[1], **more, "nrows": rows}
    columns = options.pop("columns", None)
    if options.get("engine") == "pyarrow":
        del options["engine"]
    with warnings.catch_warnings(), suppress(ValueError, OSError, TypeError, LookupError):
        warnings.simplefilter("ignore")
        head = getattr(pd, load.reader)(arguments[0][file], **options)
        return head if columns is None else head[columns]
    return None


def in_chunks(script: Script, load: ReadCall) -> str | None:
    """A call of ``memguard.chunks`` that adds up to a read, with chunks sized to the budget."""
    if load.frame is None or load.frame.kind != "pandas.DataFrame":
        return None
    text = script.argument(load.source)
    if load.many and not isinstance(load.source, ast.List | ast.ListComp):
        called = script.function(load.source.func) if isinstance(load.source, ast.Call) else ""
        text = text if called in ("builtins.sorted", "glob.glob") else f"list({text})"
    room = min(script.forecast.budget.free * _CHUNK_SHARE_OF_FREE, _LARGEST_CHUNK)
    # The cell's peak counts long text and the steps' temporaries, which the frame's size doesn't.
    whole = max(size_of(load.frame), script.forecast.peak * _PEAK_SHARE, 1)
    rows = load.frame.shape[0] * min(room / whole, 1 / 8)
    rows = max(int(float(f"{rows:.0e}")), _FEWEST_CHUNK_ROWS)
    arguments = [text, f"reader={load.pandas_reader(script)}", f"rows={rows:_}"]
    arguments += load.options(script, without=("ignore_index",))
    return f"{script.module('memguard')}.chunks({', '.join(arguments)})"


def size_of(table: TableSummary) -> int:
    """A table's bytes, with a guess at the objects that its columns point to."""
    return table.nbytes + table.dtypes.count("object") * table.shape[0] * _OBJECT_BYTES


def renumbers(script: Script, load: ReadCall) -> bool:
    """Whether a read numbers its rows afresh, which its chunks don't."""
    given = keyword(load.call, "ignore_index")
    return load.many and given is not None and script.constant(given) is not False


def with_dtypes(script: Script, load: ReadCall, dtypes: dict[Any, str]) -> list[Edit]:
    """Give a read a ``dtype`` map. What the user's own map says still holds."""
    statement, given = script.flow.statement_of(load.call), keyword(load.call, "dtype")
    own = load.observation.arguments.get("dtype") if load.observation else None
    if given is not None and not isinstance(own, dict):
        return []
    items = [f"{literal(label)}: {literal(dtype)}" for label, dtype in dtypes.items()]
    items += [f"**{script.atom(given)}"] if given else []
    if len(inline := f"{{{', '.join(items)}}}") <= _LONGEST_INLINE_MAP:
        return [script.with_keyword(load.call, "dtype", inline)]
    number = sum(script.start(other.call) < script.start(load.call) for other in loads(script))
    name = script.fresh(f"dtypes_{number + 1}" if number else "dtypes")
    definition = script.before(statement, wrapped(f"{name} = {{", items, "}"))
    return [definition, script.with_keyword(load.call, "dtype", name)]
