"""What polars adds to a rehearsal: eager steps, lazy queries, and its own readers."""

from __future__ import annotations

import functools
import sys
from typing import Any

from memguard.libraries.polars import buffers, eager, lazy
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.rehearsal.rules.file_keys import whole_columns
from memguard.rehearsal.rules.lazy_plans import Engine
from memguard.rehearsal.rules.loads import evidence_of
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.sources import Load
from memguard.values.tables import all_rows


def _sample_of_file(call: Call, context: RunContext, source: Load, wanted: int) -> Any:
    if call.library != "polars":
        return PASS
    table = source.sample(wanted)
    frame = sys.modules["polars"].from_arrow(table)
    frame = frame[all_rows(frame)]
    context.scaled_shapes.remember(
        frame, ScaledShape(frame.shape, (source.rows, frame.width), 1 + source.rows_error)
    )
    size = source.result_bytes(table) or 0
    buffers.follow(frame, context, counted=True, total=size)
    context.read(source.cost(table, size), source.basis, size, evidence_of(source))
    context.log.observe(call, frame)
    context.keys.add_origin(
        table.to_pandas(), source.rows, functools.partial(whole_columns, source)
    )
    return frame


_ENGINE: Engine = lazy
RULE_SET = RuleSet(perform=eager.perform, lazy_engine=_ENGINE, sample_of_file=_sample_of_file)
