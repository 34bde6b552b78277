"""The pandas steps that Dask DataFrame does alike. Anything that isn't listed is left to pandas."""

from __future__ import annotations

import ast
import os
import re

from memguard.cells.editing import Edit, argument, keyword
from memguard.fixes.chunking.writes import path_of, spares
from memguard.fixes.deferral import Deferral
from memguard.fixes.expressions import (
    TEXT_METHODS,
    TIME_PARTS,
    UFUNCS,
    is_column,
    is_numeric,
    is_steady,
)
from memguard.fixes.script import UNKNOWN, Script
from memguard.libraries.dask.rewritten_groups import grouped, is_total
from memguard.rehearsal.model.findings import TableSummary
from memguard.words import names

# Methods with plain arguments, and the options that they may have. The second kind moves rows.
_BY_ROW = {
    "abs": "", "round": "decimals", "clip": "lower upper", "isna": "", "isnull": "", "notnull": "",
    "between": "inclusive", "isin": "", "fillna": "value", "copy": "", "to_frame": "name",
    "drop": "columns", "rename": "columns", "astype": "",
}  # fmt: skip
_MOVING = {
    "dropna": "subset how",
    "query": "",
    "sort_values": "by ascending",
    "drop_duplicates": "",
    "reset_index": "drop",
}
_BY_KEYWORD = names("drop rename dropna drop_duplicates reset_index")
_MERGE_OPTIONS = names("how on left_on right_on suffixes")
_JOINS = names("inner left right outer")
_EXACT_KEYS = re.compile("time|date|duration|bool")
_TIME_METHODS = names("floor normalize strftime day_name month_name total_seconds")
_CSV_OPTIONS = names("index sep float_format date_format")


class DaskSteps(Deferral):
    """The steps after a read that Dask can do lazily.

    ``reads`` has the text of each Dask read. ``partition`` is the bytes aimed at for each.
    """

    COMPUTE = ".compute()"

    def __init__(
        self, script: Script, reads: dict[ast.expr, str], files: list[str], partition: float
    ) -> None:
        super().__init__(script, reads, files, small=2 * partition)
        self._texts, self._partition = reads, partition
        # Columns can be combined only where they have the same rows: those of the same origin.
        self._origins: dict[str, object] = {}

    def bind(self, name: str, value: ast.expr) -> None:
        self._origins[name] = self._origin(value)
        super().bind(name, value)

    def _origin(self, node: ast.expr) -> object:
        """The last step that made or moved the rows of a lazy expression."""
        match node:
            case ast.Name(name):
                return self._origins.get(name)
            case ast.Call() if node in self.reads:
                return node
            case ast.Subscript(_, key) if self.touches(key):
                return node
            case ast.Call(ast.Attribute(_, name)) if name in _MOVING or name == "merge":
                return node
        inner = (child for child in ast.iter_child_nodes(node) if self.touches(child))
        return next((self._origin(c) for c in inner if isinstance(c, ast.expr)), node)

    def lazily(self, node: ast.expr) -> list[Edit] | None:
        match node:
            case ast.Name(name):
                return [] if name in self.names else None
            case ast.Call() if node in self.reads:
                return [self.script.replace(node, self._texts[node])]
            case ast.BinOp(left, operator, right) if not isinstance(operator, ast.MatMult):
                return self._together([left, right])
            case ast.Compare(left, [ast.In() | ast.NotIn() | ast.Is() | ast.IsNot()]):
                return None
            case ast.Compare(left, [_], [right]):
                return self._together([left, right])
            case ast.UnaryOp(ast.Invert() | ast.USub(), operand):
                return self.lazily(operand)
            case ast.Subscript(ast.Attribute(owner, "loc"), ast.Tuple([mask, columns])):
                return self._masked(owner, mask) if self._is_labels(columns) else None
            case ast.Subscript(ast.Attribute(owner, "loc"), key):
                return self._masked(owner, key)
            case ast.Subscript(owner, key):
                picks = self._is_labels(key) and self._is_frame(owner)
                return self.lazily(owner) if picks else self._masked(owner, key)
            case ast.Attribute(ast.Attribute(owner, "dt"), part):
                return self.lazily(owner) if part in TIME_PARTS else None
            case ast.Attribute(owner, label):
                own = is_column(self.script, node, label) and label not in ("divisions", "expr")
                return self.lazily(owner) if own else None
            case ast.Call(ast.Attribute(ast.Attribute(owner, "str" | "dt" as kind), name)):
                known = name in (TEXT_METHODS if kind == "str" else _TIME_METHODS)
                return self.lazily(owner) if known and self._is_plain(node) else None
            case ast.Call(function) if self.script.function(function):
                return self._function(node)
            case ast.Call(ast.Attribute(owner, name)):
                return self._method(node, owner, name)
        return None

    def _together(self, operands: list[ast.expr]) -> list[Edit] | None:
        """The edits for operands that are all lazy columns of one origin, or single values."""
        moving = [operand for operand in operands if self.touches(operand)]
        single = all(self._is_single(operand) for operand in operands if operand not in moving)
        edits = [self.lazily(operand) for operand in moving]
        if not single or None in edits or len({self._origin(one) for one in moving}) != 1:
            return None
        return [edit for some in edits for edit in some or ()]

    def _is_single(self, node: ast.expr) -> bool:
        value = self.script.constant(node)
        value = self.script.lookup(node) if value is UNKNOWN else value
        if value is UNKNOWN and isinstance(node, ast.Call):
            return self.script.function(node.func) in ("pandas.Timestamp", "pandas.Timedelta")
        dated = type(value).__name__ in ("Timestamp", "Timedelta", "datetime")
        return dated or isinstance(value, str | int | float)

    def _masked(self, owner: ast.expr, mask: ast.expr) -> list[Edit] | None:
        table = self.table(mask) if self.touches(mask) and self.touches(owner) else None
        is_mask = table is not None and table.kind == "pandas.Series" and table.dtypes == ("bool",)
        return self._together([owner, mask]) if is_mask else None

    def _is_frame(self, node: ast.expr) -> bool:
        table = self.table(node)
        return table is not None and table.kind == "pandas.DataFrame"

    def _is_labels(self, node: ast.expr | None) -> bool:
        value = self.script.constant(node)
        return all(type(label) is str for label in (value if type(value) is list else [value]))

    def _is_plain(self, call: ast.Call, options: str | None = None) -> bool:
        known = options is None or {o.arg for o in call.keywords} <= set(options.split())
        values = [*call.args, *(option.value for option in call.keywords)]
        return known and all(
            self.script.constant(value) is not UNKNOWN
            or self._is_single(value)
            or self.script.function(value).startswith(("builtins.", "numpy."))
            for value in values
        )

    def _on_dask(self, function: ast.expr, name: str) -> Edit:
        return self.script.replace(function, f"{self.script.module('dask.dataframe')}.{name}")

    def _function(self, call: ast.Call) -> list[Edit] | None:
        library, _, name = self.script.function(call.func).partition(".")
        if library == "numpy" and name in UFUNCS - {"clip", "round"} and not call.keywords:
            return self._together(call.args)
        edits = None
        if (library, name) == ("pandas", "merge") and len(call.args) == 2:
            edits = self._merged(call, *call.args)
        elif (library, name) == ("pandas", "to_datetime") and len(call.args) == 1:
            # Without a format, each partition would go by its own first value.
            formatted = [option.arg for option in call.keywords] == ["format"]
            edits = self.lazily(call.args[0]) if formatted else None
        return None if edits is None else [self._on_dask(call.func, name), *edits]

    def _method(self, call: ast.Call, owner: ast.expr, name: str) -> list[Edit] | None:
        script = self.script
        if name == "merge" and len(call.args) == 1 and self.touches(owner):
            return self._merged(call, owner, call.args[0])
        if name == "merge" and len(call.args) == 1 and isinstance(owner, ast.Name):
            edits = self._merged(call, owner, call.args[0])
            opening = f"{script.module('dask.dataframe')}.merge({owner.id}, "
            return None if edits is None else [
                Edit(script.start(call), script.start(call.args[0]), opening),
                *edits,
            ]  # fmt: skip
        if name == "assign" and not call.args and all(option.arg for option in call.keywords):
            values = [option.value for option in call.keywords]
            return self._together([owner, *values]) if self.touches(owner) else None
        edits = self.lazily(owner)
        if name == "notna" and edits is not None:
            end = script.end(call.func)
            return [*edits, Edit(end - len(name), end, "notnull")]
        options = _BY_ROW.get(name, _MOVING.get(name))
        if options is None or not self._is_plain(call, options):
            return None
        if (name in _BY_KEYWORD and call.args) or not self._suits(call, owner, name):
            return None
        if name == "astype" and edits is not None and not self._is_operand(call):
            return [*edits, self._fence(call)]
        return edits

    def _is_operand(self, column: ast.expr) -> bool:
        """Whether it goes straight into arithmetic or a frame, and so isn't filtered itself."""
        match self.script.parents[column]:
            case ast.BinOp() | ast.Compare() | ast.keyword() | ast.Assign([ast.Subscript()]):
                return True
        return False

    def _fence(self, call: ast.Call) -> Edit:
        """Keeps Dask's optimiser from moving a later filter ahead of a step that it depends on."""
        part = self.script.fresh("part")
        return self.followed_by(call, f".map_partitions(lambda {part}: {part})")

    def _suits(self, call: ast.Call, owner: ast.expr, name: str) -> bool:
        script, result, source = self.script, self.script.result(call), self.table(owner)
        if name == "astype" and result and source:
            # Categories and text depend on what else is in a partition.
            return all(is_numeric(new) or new in source.dtypes for new in result.dtypes)
        if name == "query":
            text = script.constant(argument(call, 0, "expr"))
            return isinstance(text, str) and not any(mark in text for mark in ("@", "(", "index"))
        if name == "reset_index":
            return script.constant(keyword(call, "drop")) is True
        if name == "sort_values" and source:
            # Each partition has categories of its own, in an order of its own.
            by = _labels(script.constant(argument(call, 0, "by")))
            if "category" in _dtypes_of(source, by):
                return False
        if name in ("sort_values", "dropna", "drop", "rename"):
            return self._is_frame(owner) or (name == "dropna" and not call.keywords)
        return name != "astype" and (name != "isin" or not self._is_frame(owner))

    def _merged(self, call: ast.Call, left: ast.expr, right: ast.expr) -> list[Edit] | None:
        options = {option.arg: self.script.constant(option.value) for option in call.keywords}
        if set(options) - _MERGE_OPTIONS or UNKNOWN in options.values():
            return None
        observation = self.script.seen(call)
        kinds = (
            {table and table.kind for table in observation.operands[:2]} if observation else set()
        )
        sides = [self.lazily(side) for side in (left, right) if self.touches(side)]
        if not sides or None in sides or kinds != {"pandas.DataFrame"}:
            return None
        how = options.get("how", "inner")
        if how not in _JOINS or not (is_steady(right) or self.touches(right)):
            return None
        if not observation or not _keys_hash_alike(observation.operands[:2], options):
            return None
        edits = [edit for side in sides for edit in side or ()]
        # Dask would take a filter on the right side's unsuffixed column into the left join.
        is_mistaken = how == "left" and not options.get("suffixes", "xy")[1]
        return [*edits, self._fence(call)] if is_mistaken else edits

    def changes_in_place(self, statement: ast.stmt) -> list[Edit] | None:
        match statement:
            case ast.Assign([ast.Subscript(ast.Name() as frame, ast.Constant(str()))], value):
                is_frame = frame.id in self.names and self._is_frame(frame)
                return self._together([frame, value]) if is_frame else None
        return None

    def reduced(self, table: ast.expr) -> list[Edit] | None:
        script, parent = self.script, self.script.parents[table]
        if isinstance(parent, ast.Call) and script.function(parent.func) == "builtins.len":
            return []
        if isinstance(parent, ast.Attribute) and parent.attr == "columns":
            return []
        if isinstance(parent, ast.Attribute) and parent.attr == "shape":
            named = isinstance(table, ast.Name) and self._is_frame(table)
            shape = f"(len({script.of(table)}), len({script.of(table)}.columns))"
            return [script.replace(parent, shape)] if named else None
        call, name = self.method_on(table) or (None, "")
        if call is None:
            return None
        if name in ("to_csv", "to_parquet"):
            return self._written(call, name)
        if not self._is_plain(call):
            return None
        if name == "groupby":
            return grouped(self, call, self._partition)
        if name == "head" and not call.keywords:
            count = script.constant(call.args[0]) if call.args else 0
            return None if type(count) is int and count < 0 else self._head(table, call)
        if name in ("nlargest", "nsmallest") and len(call.args) == 1 + self._is_frame(table):
            return None if call.keywords else [self.followed_by(call, self.COMPUTE)]
        if call.args or call.keywords or self._is_frame(table):
            return None
        if name == "value_counts":
            ordered = f'{self.COMPUTE}.sort_values(ascending=False, kind="stable")'
            return [self.followed_by(call, ordered)]
        column = self.table(table)
        if name != "nunique" and not (column and is_total(self, name, column.dtypes)):
            return None
        if name in ("min", "max") and column and column.dtypes[0].startswith(("int", "uint")):
            # An empty partition gives a null, with which Dask would make a float of the answer.
            keep = "nsmallest" if name == "min" else "nlargest"
            place = script.end(call.func) - len(name)
            return [Edit(place, place, f"{keep}(1){self.COMPUTE}.")]
        return [self.followed_by(call, self.COMPUTE)]

    def _head(self, table: ast.expr, call: ast.Call) -> list[Edit]:
        script, origin = self.script, self._origin(table)
        if origin is table or getattr(getattr(origin, "func", None), "attr", "") != "sort_values":
            return [script.with_keyword(call, "npartitions", "-1")]
        # Dask's shortcut for the head of a sort fails if the sort's key has since been dropped.
        count, part = "".join(map(script.of, call.args)), script.fresh("part")
        heads = f"map_partitions(lambda {part}: {part}.head({count})).compute().head"
        return [Edit(script.end(call.func) - len("head"), script.end(call.func), heads)]

    def _written(self, call: ast.Call, name: str) -> list[Edit] | None:
        script = self.script
        options = {option.arg: script.constant(option.value) for option in call.keywords}
        target = path_of(script, call.args[0]) if len(call.args) == 1 else ""
        if options.get("index") is not False or not spares(self.files, target):
            return None
        if name == "to_csv":
            plain = set(options) <= _CSV_OPTIONS and target.lower().endswith((".csv", ".tsv"))
            self.notes += ["numbers and times may be written in another form"] * plain
            self.note_write(call.args[0])
            return [script.with_keyword(call, "single_file", "True")] if plain else None
        # Dask would fail on a file of that name, and mix its parts with those in a folder.
        if set(options) - {"index", "compression"} or os.path.exists(os.path.expanduser(target)):
            return None
        self.notes.append(f"{script.quote(call.args[0])} is a folder of Parquet files")
        (index,) = (option for option in call.keywords if option.arg == "index")
        # Numbers of one length keep the parts in order.
        return [script.replace(index, 'write_index=False, name_function="{:06}.parquet".format')]


def _labels(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _dtypes_of(table: TableSummary, labels: list[object]) -> list[str]:
    dtypes = dict(zip(table.columns, table.dtypes, strict=False))
    return [dtypes.get(label, "") for label in labels]


def _keys_hash_alike(
    tables: tuple[TableSummary | None, ...], options: dict[str | None, object]
) -> bool:
    """Whether a merge's equal keys meet in one partition.

    Equal times in two units hash differently, so Dask would send them to other partitions.
    """
    left, right = filter(None, tables)
    shared = options.get("on") or [label for label in left.columns if label in right.columns]
    ours = _dtypes_of(left, _labels(options.get("left_on") or shared))
    theirs = _dtypes_of(right, _labels(options.get("right_on") or shared))
    pairs = zip(ours, theirs, strict=False)
    return all(one == other or not _EXACT_KEYS.search(one + other) for one, other in pairs)
