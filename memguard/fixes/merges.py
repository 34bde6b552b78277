"""The calls that merge two frames on columns, however they are spelled."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from memguard.cells.editing import argument
from memguard.fixes.script import Script
from memguard.rehearsal.model.details import JoinKeys
from memguard.rehearsal.model.findings import TableSummary


@dataclass(frozen=True)
class MergeSide:
    """One frame of a merge, and the labels of its key."""

    node: ast.expr
    table: TableSummary
    keys: list[Any]

    def dtype(self, label: Any) -> str:
        return self.table.dtypes[self.table.columns.index(label)]


@dataclass(frozen=True)
class Merge:
    """A merge that the rehearsal has seen."""

    call: ast.Call
    left: MergeSide
    right: MergeSide
    how: object
    keys: JoinKeys


def merges(script: Script) -> Iterator[Merge]:
    for call, seen in script.calls("pandas", "merge"):
        is_function = script.function(call.func) == "pandas.merge"
        left = argument(call, 0, "left") if is_function else getattr(call.func, "value", None)
        right, keys = argument(call, is_function, "right"), seen.detail(JoinKeys)
        tables = [table for table in seen.operands if table and table.columns]
        if not (left and right and keys and keys.on and len(tables) == 2):
            continue
        if any(option.arg is None or option.arg.endswith("_index") for option in call.keywords):
            continue
        given = (keys.on, seen.arguments.get("right_on", keys.on))
        sides = [
            MergeSide(node, table, list(on) if isinstance(on, list | tuple) else [on])
            for node, table, on in zip((left, right), tables, given, strict=True)
        ]
        how = seen.arguments.get("how", seen.arguments.get(1 + is_function, "inner"))
        if all(key in side.table.columns for side in sides for key in side.keys):
            yield Merge(call, sides[0], sides[1], how, keys)
