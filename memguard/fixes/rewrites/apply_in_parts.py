"""For an `apply` that holds a Series for every row: a part of the rows at a time."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.editing import argument
from memguard.fixes.maps import round_down
from memguard.fixes.proposal import Proposal
from memguard.fixes.row_functions import gives_fixed_fields
from memguard.fixes.script import Script
from memguard.rehearsal.model.details import SeriesPerRow

_PART_ROWS = 2_000
_MOST_PARTS = 500


def propose(script: Script) -> Iterator[Proposal]:
    """`apply` holds a Series for every row until it has them all."""
    edits, same = [], True
    for call, observation in script.calls("pandas", "apply progress_apply"):
        table, held = getattr(call.func, "value", None), observation.detail(SeriesPerRow)
        if table is None or not held or held.rows < 4 * _PART_ROWS or not _is_cheap(table):
            continue
        size, start = max(_PART_ROWS, round_down(held.rows / _MOST_PARTS)), script.fresh("start")
        part = script.of(call, [script.append(table, f".iloc[{start} : {start} + {size}]")])
        starts = f"range(0, len({script.of(table)}), {size})"
        concat = f"{script.module('pandas')}.concat([{part} for {start} in {starts}])"
        edits.append(script.replace(call, concat))
        function = argument(call, 0, "func")
        same &= held.all_numbers and gives_fixed_fields(script, function)
    changes = "each part infers its own dtypes and columns, so these or their order may differ"
    yield Proposal("Apply it to a part at a time", edits, "" if same else changes)


def _is_cheap(table: ast.expr) -> bool:
    """It is worked out again for every part."""
    return all(
        isinstance(
            node, ast.Name | ast.Attribute | ast.Subscript | ast.Constant | ast.List | ast.Load
        )
        for node in ast.walk(table)
    )
