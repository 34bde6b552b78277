"""The calls that read a table, whichever reader they use."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from memguard.fixes.script import Script
from memguard.fixes.text import argument
from memguard.rehearsal.findings import Glimpse, Sighting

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
class Load:
    """A whole read by pandas, or by one of memguard's readers."""

    call: ast.Call
    # The pandas function that it is, or stands for.
    reader: str
    lean: bool
    # It is `read_many`, and `source` is its list.
    many: bool
    source: ast.expr
    sighting: Sighting | None

    @property
    def frame(self) -> Glimpse | None:
        return self.sighting.result if self.sighting else None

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


def load_at(script: Script, node: ast.AST | None) -> Load | None:
    if not isinstance(node, ast.Call):
        return None
    function, sighting = script.function(node.func), script.seen(node)
    many = function == "memguard.read_many"
    reader = reader_named(script, argument(node, 1, "reader") if many else node.func)
    if not reader:
        return None
    source = argument(node, 0, "paths" if many else READERS[reader])
    in_pieces = any(option.arg in ("chunksize", "iterator") for option in node.keywords)
    if source is None or in_pieces or (sighting and sighting.facts.get("chunked")):
        return None
    if len(node.args) > 1 + (many or reader.startswith("read_sql")):
        return None
    return Load(node, reader, function.startswith("memguard."), many, source, sighting)


def loads(script: Script) -> Iterator[Load]:
    """The reads that are large enough to matter."""
    for node in script.nodes():
        if load := load_at(script, node):
            times = load.sighting.times if load.sighting else 1
            timed = script.lines[load.call.lineno - 1].lstrip().startswith("%time")
            if timed or (
                load.frame and (script.is_notable(load.frame.nbytes * times) or _has_text(load))
            ):
                yield load


def _has_text(load: Load) -> bool:
    """The size of a glimpse leaves out the objects that its columns point to."""
    frame = load.frame
    return frame is not None and "object" in frame.dtypes and frame.shape[0] > 20_000


def lean_call(script: Script, load: Load) -> str | None:
    """The name of the lean function that takes the same arguments as a read, if there is one."""
    if load.reader in ("read_csv", "read_parquet") and not load.many:
        return f"{script.module('memguard')}.{load.reader}"
    return None
