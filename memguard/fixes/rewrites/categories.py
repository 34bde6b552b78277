"""Hold repetitive text as categories."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from memguard.cells.editing import Edit
from memguard.fixes.loads import head_of, loads, with_dtypes
from memguard.fixes.proposal import Proposal, joined, listed
from memguard.fixes.retyping import frames_to_retype, with_types
from memguard.fixes.script import Script
from memguard.fixes.tables import left_behind
from memguard.fixes.wide_columns import wide_columns

_MOST_DISTINCT = 0.3
_ROWS_LOOKED_AT = 2000


def propose(script: Script) -> Iterator[Proposal]:
    edits: list[Edit] = []
    columns: list[Any] = []
    remarks: list[str] = []
    for load in loads(script):
        # Files with different categories would be joined as text again.
        once = not load.many and script.flow.runs_once(load.call)
        head = head_of(load) if once and "parse_dates" not in load.given else None
        dtypes, remark = ({}, "") if head is None else _categories(script, load.call, head)
        if dtypes and (given := with_dtypes(script, load, dtypes)):
            edits += given
            columns += dtypes
            remarks.append(remark)
    for name, frame in [] if edits else frames_to_retype(script):
        rows = frame.iloc[:: max(len(frame) // _ROWS_LOOKED_AT, 1)]
        dtypes, remark = _categories(script, name, rows)
        if dtypes:
            edits.append(with_types(script, name, dtypes))
            columns += dtypes
            remarks += [remark, left_behind(script, name)]
    changes = (
        f"{listed(columns)} {'becomes' if len(columns) == 1 else 'become'} categorical, which in "
        "later cells refuses new values, may sort in another order, and counts or encodes values "
        "that a filter has removed"
    )
    yield Proposal("Hold repeated text as categories", edits, joined(changes, *remarks))


def _categories(script: Script, frame: ast.expr | str, rows: Any) -> tuple[dict[Any, str], str]:
    """A ``dtype`` map for the repetitive columns that can change, and a remark on the others."""
    import pandas as pd

    changes = {
        label: (str(column.dtype), "category")
        for label, column in rows.items()
        if isinstance(label, str)
        # The nullable "string" compares a gap as NA, and categories compare it as False.
        and str(column.dtype) in ("object", "str")
        and pd.api.types.infer_dtype(column) == "string"
        and column.nunique() <= column.count() * _MOST_DISTINCT
    }
    wide = wide_columns(script, frame, changes)
    dtypes = {label: "category" for label in changes if label not in wide.uses}
    return dtypes, wide.caveat(script, changes)
