"""Text: fixed-width strings, where the longest sets the size of every other, and tables as text."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Amount, Evidence
from memguard.rehearsal.samples.keys import as_column
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count

# Wider than this, the sample's strings are cut short and the rest of their width is counted.
_MOST_SAMPLE_BYTES = 16_000_000
_PENDING_PIECES = 6_000_000


def _asks_for_fixed_width(dtype: Any) -> bool:
    return (
        dtype is str
        or dtype is np.str_
        or (isinstance(dtype, str) and dtype in ("str", "U", "<U", "unicode"))
    )


def _fixed_width(call: Call, stage: Stage) -> Any:
    method = call.receiver is not None
    values = call.receiver if method else call.argument(0, "object")
    position = 0 if method else 1
    dtype = call.argument(position, "dtype")
    implied = dtype is None and type(values) is list and bool(values) and type(values[0]) is str
    if not (implied or _asks_for_fixed_width(dtype)) or (
        call.name == "astype" and call.library == "pandas"
    ):
        return PASS
    ratio = stage.extents.row_ratio(values)
    column = None if ratio == 1 else as_column(values)
    if column is None or not len(column) or column.dtype.kind in "iufbM":
        return PASS
    if type(values) is list:
        column = pd.Series(values, dtype=object)
    stage.extents.remember(column, stage.extents.of(values))  # type: ignore[arg-type]
    lengths, share = stage.keys.reduce(column, "longest", _longest)
    longest, rows = max(max(lengths), 1), len(column) * ratio
    width = max(1, min(longest, _MOST_SAMPLE_BYTES // 4 // len(column)))
    ruling = Ruling(
        call.with_argument(position, "dtype", f"U{width}").run, doubt=1 if share > 0.97 else 1.5
    )
    ruling.cause = (
        f"every one of {count(rows)} strings takes the room of the longest, {count(longest)} "
        "characters"
    )
    ruling.basis, ruling.evidence = "the longest string", Evidence.RULE
    ruling.extra_working = beyond = Amount.within((longest - width) * 4 * rows, ruling.doubt)
    result = stage.measure(call, ruling)
    stage.ledger.add_unseen(beyond, result)
    return result


def _longest(part: pd.Series) -> int:
    lengths = part.str.len() if part.dtype != object else part.map(lambda cell: len(str(cell)))
    return int(lengths.max()) if lengths.notna().any() else 0


def _raw_bytes(call: Call, stage: Stage) -> Any:
    return Ruling(shape=(stage.full_bytes(call.receiver),))


def _as_json(call: Call, stage: Stage) -> Any:
    """Before Python 3.12 the pieces are joined now and then, which a sample is too short for."""
    if call.kwargs.get("indent") is not None or sys.version_info >= (3, 12):
        return PASS
    return _in_pieces(call, stage, call.argument(0, "obj"), copies=1)


def _as_csv(call: Call, stage: Stage) -> Any:
    """pandas formats 100,000 cells at a time, which is about all that a sample has."""
    return _in_pieces(call, stage, call.receiver, copies=1.4)


def _in_pieces(call: Call, stage: Stage, source: Any, copies: float) -> Any:
    if stage.extents.row_ratio(source) == 1:
        return PASS
    text = stage.measure(call, Ruling(working=Amount()))
    pieces = Amount.within(stage.extents.rows_of(text) * copies + _PENDING_PIECES, 1.4)
    stage.use_briefly(pieces, "the text is held twice while it is joined", "tried on a sample")
    return text


RULES: Rules = [
    ("json", "dumps", _as_json),
    ("pandas", "to_csv", _as_csv),
    ("numpy pandas", "array asarray astype to_numpy", _fixed_width),
    ("numpy", "tobytes", _raw_bytes),
]
