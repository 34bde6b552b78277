"""Hold repetitive text as categories."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from memguard.fixes.loads import head_of, loads, with_dtypes
from memguard.fixes.proposal import Proposal, joined, listed
from memguard.fixes.script import Script
from memguard.fixes.tables import bytes_of, inputs, is_frame, left_behind
from memguard.fixes.text import Edit, keyword, literal

_MOST_DISTINCT = 0.3
_ROWS_LOOKED_AT = 2000


def propose(script: Script) -> Iterator[Proposal]:
    edits: list[Edit] = []
    columns: list[Any] = []
    parted: list[str] = []
    for load in loads(script):
        # Files with different categories would be joined as text again.
        once = not load.many and script.flow.runs_once(load.call)
        head = head_of(load) if once and "parse_dates" not in load.given else None
        found = [] if head is None else _repetitive(head)
        if found and (given := with_dtypes(script, load, dict.fromkeys(found, "category"))):
            edits, columns = edits + given, columns + found
    for name, frame in [] if edits else inputs(script):
        if is_frame(frame) and script.is_notable(bytes_of(frame)):
            found = _repetitive(frame.iloc[:: max(len(frame) // _ROWS_LOOKED_AT, 1)])
            first = next(s for s in script.body if script.flow.may_read(s, name))
            line = f"{name} = {name}.astype({literal(dict.fromkeys(found, 'category'))})"
            edits, columns = edits + [script.before(first, [line])] * bool(found), columns + found
            parted += [left_behind(script, name)] * bool(found)
    changes = (
        f"{listed(columns)} {'becomes' if len(columns) == 1 else 'become'} categorical, which "
        "refuses new values, may sort in another order, and counts or encodes values that a filter "
        "has removed"
    )
    observed = _observed(script) if edits else []
    changes = joined(changes, "groups with no rows are left out" * bool(observed), *parted)
    yield Proposal("Hold repeated text as categories", edits + observed, changes)


def _repetitive(rows: Any) -> list[Any]:
    import pandas as pd

    return [
        label
        for label, column in rows.items()
        if isinstance(label, str)
        and str(column.dtype) in ("object", "str", "string")
        and pd.api.types.infer_dtype(column) == "string"
        and column.nunique() <= column.count() * _MOST_DISTINCT
    ]


def _observed(script: Script) -> list[Edit]:
    """pandas 2 would make a group for every combination of the categories."""
    import pandas as pd

    calls = [call for call, _ in script.calls("pandas", "groupby pivot_table")]
    silent = [
        call for call in calls if isinstance(call, ast.Call) and not keyword(call, "observed")
    ]
    old = int(pd.__version__.partition(".")[0]) < 3
    return [script.with_keyword(call, "observed", "True") for call in silent if old]
