"""Notes what Arrow's tables and columns hold when they are made into Python objects."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.details import ArrowSource
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.values.tables import shape_of

# pandas makes the same of these whether or not they were Python objects in between.
_ALIKE = (pa.int64(), pa.float64(), pa.bool_(), pa.string(), pa.large_string(), pa.binary())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def source_detail(value: Any) -> ArrowSource:
    """What the rewrites need to know of a table or a column, given its sample."""
    if isinstance(value, pa.Table | pa.RecordBatch):
        columns = zip(value.schema.names, value.columns, strict=True)
        retyped = tuple(name for name, column in columns if not _is_alike(column))
        return ArrowSource(True, retyped, b"pandas" in (value.schema.metadata or {}))
    kind, depth = value.type, 0
    while isinstance(kind, _LISTS):
        kind, depth = kind.value_type, depth + 1
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    dtype = np.dtype(kind.to_pandas_dtype()).name if is_number else ""
    return ArrowSource(False, (), False, dtype, depth)


def _is_alike(column: Any) -> bool:
    # A list of only None gives pandas no type to find.
    return bool(column.type in _ALIKE and column.null_count < len(column))


def with_full_columns(result: Any, rows: float, context: RunContext) -> Any:
    """Record that each column of a dict stands for that many rows."""
    for column in result.values() if isinstance(result, dict) else ():
        if shape := shape_of(column):
            context.scaled_shapes.remember(column, ScaledShape(shape, (rows, *shape[1:])))
    return result


def _as_objects(call: Call, context: RunContext) -> Any:
    value = call.receiver
    if not isinstance(value, pa.Table | pa.RecordBatch | pa.Array | pa.ChunkedArray):
        return PASS
    if not (scaled_shape := context.scaled_shapes.of(value)):
        return PASS
    # A dict keeps only one of the columns that share a name.
    labels = getattr(value, "column_names", ())
    details: list[object] = [source_detail(value)] if len(set(labels)) == len(labels) else []
    result = context.measure(call, SizeOverride(details=details))
    return with_full_columns(result, scaled_shape.full[0], context)


RULES: Rules = [("pyarrow", "to_pydict to_pylist tolist", _as_objects)]
RULE_SET = RuleSet(RULES)
