"""Says where a chunk's dtypes may make the result differ from the whole table's."""

from __future__ import annotations

import ast

from memguard.fixes.chunking.rowwise import ChunkRows
from memguard.fixes.chunking.totals import Total
from memguard.fixes.chunking.widths import overflowing


def doubt(rows: ChunkRows, first: ast.stmt, last: ast.stmt, totals: list[Total]) -> str:
    """A caveat for the steps from ``first`` to ``last``; empty if they are exact."""
    import pandas as pd

    if rows.wavering and (risky := overflowing(rows, first, last)):
        return (
            f"{rows.script.quote(risky)} stays integer in a chunk without nulls, where large "
            "values may overflow or keep digits that pandas would round"
        )
    if rows.unproved:
        return f"a column that `{rows.unproved}` makes may get another dtype"
    if rows.wavering and any(total.shows_dtypes for total in totals):
        return "a computed column with nulls may be written as 1 in some rows and 1.0 in others"
    # pandas 2 ignores the dtypes of an empty chunk when it joins them.
    if rows.filtered_after_wavering and int(pd.__version__.partition(".")[0]) < 3:
        return "a computed column stays integer if only rows that are filtered out had nulls"
    return ""
