"""Sizes a call of a pipeline from its largest batch, and adds the results for all its inputs."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.sizes import format_size
from memguard.values.objects import deep_bytes
from memguard.words import count

_RESULT_ERROR = 1.25
_TYPICAL_ITEMS = 4


def run_pipeline(call: Call, context: RunContext) -> Any:
    pipeline, inputs = call.receiver, call.args[0] if call.args else None
    if inputs is None or isinstance(inputs, str | dict):
        return PASS
    if type(inputs) is not list:
        raise CannotRehearse(f"a rehearsal can't feed a pipeline from a {type(inputs).__name__}")
    if not inputs:
        return PASS
    rows = context.scaled_shapes.rows_of(inputs)
    given = at_full_size(call.kwargs.get("batch_size")) or getattr(pipeline, "_batch_size", None)
    size = round(min(given or 1, rows))

    def run(items: list[Any], batch_size: int) -> Any:
        options = {**call.kwargs, "batch_size": batch_size, "num_workers": 0}
        return replace(call, args=(items, *call.args[1:]), kwargs=options).run()

    def measured(items: list[Any], batch_size: int, cause: str = "") -> Any:
        override = SizeOverride(lambda: run(items, batch_size), cause=cause, basis="one batch")
        return context.measure(replace(call, receiver=None, args=(), kwargs={}), override)

    # A batch is padded to its longest text, and the longest of all decides the peak.
    by_length = sorted(inputs, key=lambda item: len(item) if isinstance(item, str) else 0)
    step = max(len(inputs) // _TYPICAL_ITEMS, 1)
    typical = measured(by_length[step // 2 :: step], min(size, _TYPICAL_ITEMS))
    results = list(itertools.islice(itertools.cycle(typical), len(inputs)))
    context.scaled_shapes.remember(results, ScaledShape((len(results),), (rows,)))
    total = deep_bytes(typical, set()) / len(typical) * rows
    context.ledger.add_unseen(ByteRange.within(total, _RESULT_ERROR), results)
    cause = f"the results for {count(rows)} inputs take {format_size(total)}"
    context.add_working_memory(ByteRange(), cause, "a few of its inputs", total)
    longest = by_length[-1:] * size
    measured(longest, size, f"the model works on {count(size)} inputs at once (`batch_size`)")
    return results
