"""Scan files and join lazily with polars, so that it holds only what the cell's steps keep."""

from __future__ import annotations

import ast
import importlib.metadata
from collections.abc import Iterator

from memguard.cells.editing import Edit, keyword
from memguard.fixes.chunking.writes import path_of, spares
from memguard.fixes.deferral import Deferral
from memguard.fixes.loads import size_of
from memguard.fixes.proposal import Proposal, Ranked, joined, listed
from memguard.fixes.script import Script
from memguard.words import names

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
# A lazy join saves little if more than this share of it is kept.
_KEPT_SHARE = 0.7


def propose(script: Script) -> Iterator[Proposal]:
    reads = {
        call: size_of(observation.result)
        for call, observation in script.calls("polars", "read_csv read_parquet read_ipc")
        if observation.result and script.is_notable(size_of(observation.result))
        if _can_scan(script, call, observation.arguments)
    }
    largest = sorted(reads, key=lambda call: -reads[call])
    # A smaller table that the cell needs whole can stay as it is.
    for chosen in (largest, largest[:1]) if reads else ():
        query = _LazySteps(script, chosen, max(reads.values()) * _SMALL_SHARE)
        if query.follow():
            yield Proposal("Scan it lazily", query.edits, query.changes())
            return


def lazy_joins(script: Script) -> Iterator[Proposal]:
    joins = {
        call: size_of(observation.result)
        for call, observation in script.calls("polars", "join")
        if observation.result and script.is_notable(size_of(observation.result))
    }
    if not joins:
        return
    largest = max(joins.values())
    query = _LazySteps(script, list(joins), largest * _SMALL_SHARE)
    if query.follow():
        results = (query.table(node) for node in query.computed)
        if all(size_of(table) < largest * _KEPT_SHARE for table in results if table):
            yield Proposal("Join it lazily", query.edits, query.changes())


def _can_scan(script: Script, call: ast.Call, arguments: dict[int | str, object]) -> bool:
    known = all(option.arg in _OPTIONS for option in call.keywords)
    columns = script.constant(keyword(call, "columns")) if keyword(call, "columns") else []
    named = isinstance(columns, list) and all(isinstance(label, str) for label in columns)
    return known and named and len(call.args) == 1 and isinstance(arguments.get(0), str | list)


class _LazySteps(Deferral):
    """The steps after a read, or from a join of frames on, that polars can do lazily."""

    def __init__(self, script: Script, reads: list[ast.Call], small: float) -> None:
        seen = filter(None, map(script.seen, reads))
        given = [observation.arguments[0] for observation in seen if observation.name != "join"]
        files = [str(path) for one in given for path in (one if isinstance(one, list) else [one])]
        super().__init__(script, reads, files, small)
        version = tuple(map(int, importlib.metadata.version("polars").split(".")[:2]))
        self.COMPUTE = '.collect(engine="streaming")' if version >= (1, 25) else ".collect()"

    def lazily(self, node: ast.expr) -> list[Edit] | None:
        match node:
            case ast.Name(name):
                return [] if name in self.names else None
            case ast.Call(ast.Attribute(owner, "join"), [other, *rest], options):
                left, right = self.lazily(owner), self.lazily(other)
                if left is None and node in self.reads and not self.touches(owner):
                    left = [self.script.append(owner, ".lazy()")]
                if right is None and not self.touches(other):
                    right = [self.script.append(other, ".lazy()")]
                if left is None or right is None or any(map(self.touches, [*rest, *options])):
                    return None
                return left + right
            case ast.Call() if node in self.reads:
                return self._scan(node) if self._is_a_read(node) else None
            case ast.Call(ast.Attribute(ast.Call(ast.Attribute(owner, "group_by")) as by, name)):
                plain = self._has_plain_arguments(by) and self._has_plain_arguments(node)
                return self.lazily(owner) if name in _OF_GROUPS and plain else None
            case ast.Call(ast.Attribute(owner, name)) if name in _LAZY:
                return self.lazily(owner) if self._has_plain_arguments(node) else None
        return None

    def _has_plain_arguments(self, call: ast.Call) -> bool:
        """Whether no argument is a table.

        A Series or a mask lines up with the whole frame, and not with a batch of it.
        """
        given = [*call.args, *call.keywords]
        observation = self.script.seen(call)
        tables = observation is not None and any(observation.operands[1:])
        return not tables and not any(map(self.touches, given))

    def _is_a_read(self, call: ast.Call) -> bool:
        return self.script.function(call.func).startswith("polars.read_")

    def _scan(self, call: ast.Call) -> list[Edit]:
        script, observation = self.script, self.script.seen(call)
        assert observation is not None
        scan = f"{script.module('polars')}.{observation.name.replace('read', 'scan')}"
        columns = keyword(call, "columns")
        others = [script.of(option) for option in call.keywords if option.arg != "columns"]
        arguments = ", ".join([script.argument(call.args[0]), *others])
        text = f"{scan}({arguments})" + (f".select({script.argument(columns)})" if columns else "")
        edit = script.replace(call, text) if columns else script.replace(call.func, scan)
        if observation.name != "read_csv":
            return [edit]
        check = [
            "# A scan of some columns lets a bad row pass, so every column is parsed first.",
            f"{text}.null_count(){self.COMPUTE}",
        ]
        return [script.before(script.flow.statement_of(call), check), edit]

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
        self.note_write(call.args[0])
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
            *self.notes,
        )


OTHER_RESULT = (Ranked(170, propose, on_disk=True), Ranked(24, lazy_joins))
