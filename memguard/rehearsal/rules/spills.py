"""Rules for ``memguard.spill``, and which calls take memory that it can move."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from memguard import adapters
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call, Rules
from memguard.rehearsal.model.findings import ByteRange
from memguard.values.tables import is_table
from memguard.words import names

# These go through a Python object for each value.
_BY_OBJECTS = names(
    "json_normalize read_excel read_html read_json read_sql read_sql_query read_sql_table read_xml"
    " to_dict to_json to_list to_pydict to_pylist tolist"
)
# More than the objects that a library makes of one value.
_BYTES_FOR_A_TEXT = 2000


def most_in_objects(call: Call, context: RunContext, *, is_native: bool) -> float:
    """The most of a call's working memory that may be in other things than large arrays."""
    if call.module.startswith("memguard.readers"):
        return 0
    by_objects = call.name in _BY_OBJECTS or call.kwargs.get("parse_dates") is not None
    if by_objects or not adapters.traits_of(call.library).spills:
        return math.inf
    if is_native:
        return 0
    operands = list(call.operands())
    if any(map(callable, operands)) or not (tables := list(filter(is_table, operands))):
        return math.inf
    # It is given a column of text or objects.
    return _BYTES_FOR_A_TEXT * max(map(context.scaled_shapes.rows_of, tables))


def _spill(call: Call, context: RunContext) -> Any:
    if not call.args:
        context.log.sizing().spills = True
        return contextlib.nullcontext()
    moved = sum(map(context.spillable_bytes, call.args))
    context.ledger.add_unseen(ByteRange.within(-moved))
    return None


RULES: Rules = [("memguard", "spill", _spill)]
