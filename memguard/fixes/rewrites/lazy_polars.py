"""Scan files with polars, so that it holds only what the cell's steps keep."""

from __future__ import annotations

import ast
import importlib.metadata
from collections.abc import Iterator

from memguard.fixes.chunking.writes import path_of, spares
from memguard.fixes.lazy.deferral import Deferral
from memguard.fixes.loads import size_of
from memguard.fixes.proposal import Proposal, joined, listed
from memguard.fixes.script import Script
from memguard.fixes.text import Edit, keyword
from memguard.rehearsal.words import names

# The options that scanning takes too, and `columns`, which becomes a `select`.
_OPTIONS = names(
    "separator has_header null_values n_rows skip_rows try_parse_dates schema schema_overrides "
    "infer_schema infer_schema_length ignore_errors decimal_comma quote_char hive_partitioning "
    "comment_prefix columns"
)
_LAZY = names(
    "filter select drop head tail limit slice sum mean min max median std var count null_count "
    "unique drop_nulls with_columns rename sort cast fill_null fill_nan explode unpivot top_k "
    "bottom_k with_row_index"
)
_OF_GROUPS = names("agg len sum mean min max median first last n_unique")
_REORDERING = names("group_by join unique sort top_k bottom_k unpivot")
_SINKS = {"write_parquet": "sink_parquet", "write_csv": "sink_csv"}
# A result under this share of the largest read is collected where the cell makes it.
_SMALL_SHARE = 0.1


def propose(script: Script) -> Iterator[Proposal]:
    reads = {
        call: size_of(sighting.result)
        for call, sighting in script.calls("polars", "read_csv read_parquet read_ipc")
        if sighting.result and script.is_notable(size_of(sighting.result))
        if _can_scan(script, call, sighting.arguments)
    }
    largest = sorted(reads, key=lambda call: -reads[call])
    # A smaller table that the cell needs whole can stay as it is.
    for chosen in (largest, largest[:1]) if reads else ():
        query = _Query(script, chosen, max(reads.values()) * _SMALL_SHARE)
        if query.follow():
            yield Proposal("Scan it lazily", query.edits, query.changes())
            return


def _can_scan(script: Script, call: ast.Call, arguments: dict[int | str, object]) -> bool:
    known = all(option.arg in _OPTIONS for option in call.keywords)
    columns = script.constant(keyword(call, "columns")) if keyword(call, "columns") else []
    named = isinstance(columns, list) and all(isinstance(label, str) for label in columns)
    return known and named and len(call.args) == 1 and isinstance(arguments.get(0), str | list)


class _Query(Deferral):
    def __init__(self, script: Script, reads: list[ast.Call], small: float) -> None:
        given = [sighting.arguments[0] for read in reads if (sighting := script.seen(read))]
        files = [str(path) for one in given for path in (one if isinstance(one, list) else [one])]
        super().__init__(script, reads, files, small)
        version = tuple(map(int, importlib.metadata.version("polars").split(".")[:2]))
        self.COMPUTE = '.collect(engine="streaming")' if version >= (1, 25) else ".collect()"

    def lazily(self, node: ast.expr) -> list[Edit] | None:
        match node:
            case ast.Name(name):
                return [] if name in self.names else None
            case ast.Call() if node in self.reads:
                return self._scan(node)
            case ast.Call(ast.Attribute(owner, "join"), [other, *rest], options):
                left, right = self.lazily(owner), self.lazily(other)
                if right is None and not self.touches(other):
                    right = [self.script.append(other, ".lazy()")]
                if left is None or right is None or any(map(self.touches, [*rest, *options])):
                    return None
                return left + right
            case ast.Call(ast.Attribute(ast.Call(ast.Attribute(owner, "group_by")) as by, name)):
                plain = self._has_plain_arguments(by) and self._has_plain_arguments(node)
                return self.lazily(owner) if name in _OF_GROUPS and plain else None
            case ast.Call(ast.Attribute(owner, name)) if name in _LAZY:
                return self.lazily(owner) if self._has_plain_arguments(node) else None
        return None

    def _has_plain_arguments(self, call: ast.Call) -> bool:
        """A Series or a mask lines up with the whole frame, and not with a batch of it."""
        given = [*call.args, *call.keywords]
        sighting = self.script.seen(call)
        tables = sighting is not None and any(sighting.operands[1:])
        return not tables and not any(map(self.touches, given))

    def _scan(self, call: ast.Call) -> list[Edit]:
        script, sighting = self.script, self.script.seen(call)
        assert sighting is not None
        scan = f"{script.module('polars')}.{sighting.name.replace('read', 'scan')}"
        columns = keyword(call, "columns")
        if columns is None:
            return [script.replace(call.func, scan)]
        others = [script.of(option) for option in call.keywords if option.arg != "columns"]
        arguments = ", ".join([script.argument(call.args[0]), *others])
        return [script.replace(call, f"{scan}({arguments}).select({script.argument(columns)})")]

    def is_the_result(self, name: str, statement: ast.stmt) -> bool:
        return not self.is_used_after(name, statement)

    def reduced(self, table: ast.expr) -> list[Edit] | None:
        script, (call, name) = self.script, self.method_on(table) or (None, "")
        if call is None or name not in _SINKS or len(call.args) != 1:
            return None
        if {option.arg for option in call.keywords} - {"compression", "separator"}:
            return None
        if not spares(self.files, path_of(script, call.args[0])):
            return None
        return [Edit(script.end(call.func) - len(name), script.end(call.func), _SINKS[name])]

    def changes(self) -> str:
        members = (n for s in self.statements for n in ast.walk(s) if isinstance(n, ast.Attribute))
        reorders = any(member.attr in _REORDERING for member in members)
        left = sorted(self.names)
        return joined(
            f"{listed(left)} {'is a LazyFrame' if len(left) == 1 else 'are LazyFrames'}"
            * bool(left),
            "rows of groups, joins and ties may come in another order" * reorders,
            "sums may round differently",
        )
