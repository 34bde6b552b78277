"""Marks the values that come from a step which gives other results on a sample than on all rows.

A result has the marks of the call that made it and of all its operands. A frame has those of any
of its columns.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from memguard.words import names


class Provenance(enum.Flag):
    """The kinds of step that a value was computed with."""

    NONE = 0
    # It counts rows as it goes, so a sample's numbers are close together where its rows are not.
    ROW_NUMBERS = enum.auto()
    # Each row got something by its key, such as the size of its group.
    LOOKUP = enum.auto()
    # It takes values from other rows, which a sample may lack, and leaves gaps where it finds none.
    GAPS = enum.auto()


@dataclass(frozen=True)
class WithoutNulls:
    """A frame has no nulls in these columns, though the whole columns behind them may."""

    labels: list[object]


_CALLS = {
    Provenance.ROW_NUMBERS: names("arange cumsum"),
    Provenance.LOOKUP: names("isin map transform"),
    Provenance.GAPS: names("concat diff join map merge pct_change reindex rolling shift"),
}


def provenance_of_call(name: str) -> Provenance:
    """The marks that a function or method of this name gives its result."""
    return Provenance(sum(mark.value for mark, calls in _CALLS.items() if name in calls))
