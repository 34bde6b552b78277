"""Rules for fixed-width strings, which all take the room of the longest, and tables as text."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, Evidence
from memguard.rehearsal.sampling.key_counts import NEARLY_ALL
from memguard.rehearsal.sampling.keys import as_column
from memguard.values import lazy_pandas as pd
from memguard.words import count

# Wider than this, the sample's strings are cut short and the rest of their width is counted.
_MOST_SAMPLE_BYTES = 16_000_000
_PENDING_PIECES = 6_000_000
# For the longest string among only some of the rows.
_UNSEEN_STRINGS_ERROR = 1.5
# The copies of its text that `to_csv` holds while it joins the pieces.
_CSV_COPIES = 1.4
_PIECES_ERROR = 1.4


def _asks_for_fixed_width(dtype: Any) -> bool:
    return (
        dtype is str
        or dtype is np.str_
        or (isinstance(dtype, str) and dtype in ("str", "U", "<U", "unicode"))
    )


def _fixed_width(call: Call, context: RunContext) -> Any:
    method = call.receiver is not None
    values = call.receiver if method else call.first_argument()
    dtype = call.argument("dtype")
    implied = dtype is None and type(values) is list and bool(values) and type(values[0]) is str
    if not (implied or _asks_for_fixed_width(dtype)) or (
        call.name == "astype" and call.library == "pandas"
    ):
        return PASS
    ratio = context.scaled_shapes.row_ratio(values)
    column = None if ratio == 1 else as_column(values)
    if column is None or not len(column) or column.dtype.kind in "iufbM":
        return PASS
    if type(values) is list:
        column = pd.Series(values, dtype=object)
    context.scaled_shapes.remember(column, context.scaled_shapes.of(values))  # type: ignore[arg-type]
    lengths, share = context.keys.reduce(column, "longest", _longest)
    longest, rows = max(max(lengths), 1), len(column) * ratio
    width = max(1, min(longest, _MOST_SAMPLE_BYTES // 4 // len(column)))
    override = SizeOverride(
        call.with_argument("dtype", f"U{width}").run,
        error_factor=1 if share > NEARLY_ALL else _UNSEEN_STRINGS_ERROR,
    )
    override.cause = (
        f"every one of {count(rows)} strings takes the room of the longest, {count(longest)} "
        "characters"
    )
    override.basis, override.evidence = "the longest string", Evidence.RULE
    override.extra_working = beyond = ByteRange.within(
        (longest - width) * 4 * rows, override.error_factor
    )
    result = context.measure(call, override)
    context.ledger.add_unseen(beyond, result)
    return result


def _longest(part: pd.Series) -> int:
    lengths = part.str.len() if part.dtype != object else part.map(lambda cell: len(str(cell)))
    return int(lengths.max()) if lengths.notna().any() else 0


def _raw_bytes(call: Call, context: RunContext) -> Any:
    return SizeOverride(shape=(context.full_bytes(call.receiver),))


def _as_json(call: Call, context: RunContext) -> Any:
    """Size `json.dumps`. Before Python 3.12 it joins its pieces later than a sample shows."""
    if call.kwargs.get("indent") is not None:
        return PASS
    if sys.version_info >= (3, 12):
        # It fills one buffer, whose spare room is never written to.
        return SizeOverride(written=0)
    return _in_pieces(call, context, call.argument("obj"), copies=1)


def _as_csv(call: Call, context: RunContext) -> Any:
    """Size `to_csv`, which formats 100,000 cells at a time: about all that a sample has."""
    return _in_pieces(call, context, call.receiver, copies=_CSV_COPIES)


def _in_pieces(call: Call, context: RunContext, source: Any, copies: float) -> Any:
    if context.scaled_shapes.row_ratio(source) == 1:
        return PASS
    text = context.measure(call, SizeOverride(working=ByteRange()))
    pieces = ByteRange.within(
        context.scaled_shapes.rows_of(text) * copies + _PENDING_PIECES, _PIECES_ERROR
    )
    context.add_working_memory(
        pieces, "the text is held twice while it is joined", "tried on a sample"
    )
    return text


RULES: Rules = [
    ("json", "dumps", _as_json),
    ("pandas", "to_csv", _as_csv),
    ("numpy pandas", "array asarray astype to_numpy", _fixed_width),
    ("numpy", "tobytes", _raw_bytes),
]
