"""Rules for memguard's own readers, which give pandas' result at a cost of their own."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from memguard import readers, sources
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse, Evidence
from memguard.rehearsal.rules import loads
from memguard.sources import Cost, Load
from memguard.values import lazy_pandas as pd
from memguard.values import pandas_compat, tables
from memguard.words import count

# Of more files than this, only so many are opened, and their sizes give the rest.
_FILES_TRIED = 12
_FEWEST_FILES_TRIED = 3
# The share of a run's time that opening files may take. Joining their samples takes as long again.
_OPENING_SHARE = 0.15
_ROWS_TIMED = 64
_COSTLY_OPTIONS = ("report", "categories")
_FREE = Cost(0, 0, 0)
_SHRINK_ERROR = 1.5
_READ_MANY_ERROR = 1.3


def load(call: Call, context: RunContext) -> Any:
    if not call.module.startswith("memguard.readers"):
        return PASS
    if call.name == "shrink":
        return _shrink(call, context)
    if call.name == "read_many":
        return _many(call, context)
    if call.name == "chunks":
        return _chunks(call, context)
    working = readers.working_memory(call.function, call.args, call.kwargs)
    return _one(call, context, None if working is None else _cost(working))


def _shrink(call: Call, context: RunContext) -> Any:
    """Size `shrink` by its own formula: it works in pieces, so a sample's memory doesn't scale."""
    from memguard.readers import shrinking

    frame, quiet = call.argument("frame"), call.with_argument("report", False)
    if not isinstance(frame, pd.DataFrame):
        return context.measure(quiet)
    options = {name: bool(call.kwargs.get(name, name == "report")) for name in _COSTLY_OPTIONS}
    rows = round(context.scaled_shapes.rows_of(frame))
    working = ByteRange.within(shrinking.working_bytes(frame, rows, **options), _SHRINK_ERROR)
    if pandas_compat.copies_on_write():
        # A sample doesn't show whether the frame is a slice, which would be copied.
        working += ByteRange(high=context.full_bytes(frame))
    return context.measure(quiet, SizeOverride(working=working))


def _cost(working: int, cause: str = "the frame is filled in place") -> Cost:
    return Cost(working, working // 2, working * 3 // 2, 0, cause)


def _as_pandas(call: Call) -> tuple[Call, Any]:
    """pandas' own call, and the dtypes that only memguard's Parquet reader takes."""
    if not call.module.startswith("memguard"):
        return call, None
    options = dict(call.kwargs)
    dtypes = options.pop("dtype", None) if call.name == "read_parquet" else None
    return Call.of(call.site, getattr(pd, call.name), call.args, options), dtypes


def _one(call: Call, context: RunContext, cost: Cost | None) -> Any:
    plain, dtypes = _as_pandas(call)
    source = loads.describe(plain, context)
    if not dtypes:
        return loads.read(plain, context, source, cost)
    with context.uncounted():
        wide = loads.read(plain, context, source, _FREE)
        narrow = copy_of(call, context, wide.astype(dtypes), context.scaled_shapes.rows_of(wide))
        del wide
    context.read(cost or _FREE, source.basis, context.full_bytes(narrow), loads.evidence_of(source))
    return narrow


def copy_of(call: Call, context: RunContext, frame: Any, rows: float) -> Any:
    def copy() -> Any:
        return tables.take_rows(frame, tables.all_rows(frame))

    override = SizeOverride(copy, (rows,), ratio=1, working=ByteRange())
    return context.meter.measure(replace(call, args=(), kwargs={}), override).result


def _affordable(call: Call, context: RunContext, open_one: Callable[[], object]) -> int:
    """How many files there is time to open, which is the same in runs that are lined up."""
    passes, key = context.config.passes, ("files tried", call.site)
    if key not in passes:
        started = context.clock.now()
        open_one()
        each = max(context.clock.now() - started, 1e-3)
        passes[key] = int(context.config.seconds * _OPENING_SHARE / each)
    return int(min(max(passes[key], _FEWEST_FILES_TRIED), _FILES_TRIED))


def _some_of(paths: list[Any], most: int = _FILES_TRIED) -> tuple[list[Any], float]:
    """The paths to open, and how many times more there is in all of them."""
    tried = paths[:: math.ceil(len(paths) / most)]
    try:
        sizes = [sum(os.path.getsize(path) for path in listed) for listed in (paths, tried)]
    except (OSError, TypeError, ValueError):
        sizes = [len(paths), len(tried)]
    return tried, sizes[0] / max(sizes[1], 1) if len(tried) < len(paths) else 1


def _many(call: Call, context: RunContext) -> Any:
    paths, reader = list(call.argument("paths")), call.argument("reader")
    if not paths:
        raise CannotRehearse("it has no files to read", final=True)
    options = {k: v for k, v in call.kwargs.items() if k not in ("paths", "reader", "ignore_index")}
    working = readers.working_memory(call.function, (paths, reader), options)
    by_part = working is None or readers.reads_part_by_part(reader, options)
    most = _FILES_TRIED
    if not by_part and len(paths) > _FEWEST_FILES_TRIED:
        first = _as_pandas(Call.of(call.site, reader, (paths[0],), options))[0]
        most = _affordable(call, context, lambda: _read_first_rows(first))
    tried, ratio = _some_of(paths, most)
    # The parts are never all there beside the result, as they would be with `concat`.
    with context.uncounted():
        calls = [Call.of(call.site, reader, (path,), options) for path in tried]
        parts, one_part = _parts(calls, context, by_part=by_part)
        rows = ratio * sum(
            context.scaled_shapes.rows_of(part) for part in parts if part is not None
        )
        joined = pd.concat(parts, ignore_index=call.kwargs.get("ignore_index", False))
        if not by_part and len(paths) > 1:
            # Like the real result, a copy has one block for each dtype, which `to_numpy` can share.
            joined = joined.copy()
        result = copy_of(call, context, joined, rows)
        del joined, parts
    size = context.full_bytes(result)
    extra = one_part.at_least(
        ByteRange.within(size if working is None else working, _READ_MANY_ERROR)
    )
    cause = f"{count(rows)} rows, filled in place"
    context.add_working_memory(
        extra, cause, "file metadata and a sample of rows", size, Evidence.FILE
    )
    context.log.forget_observation(call)
    context.log.observe(call, result)
    return result


def _read_first_rows(call: Call) -> None:
    # A file that can't be read is reported when its turn comes.
    with contextlib.suppress(Exception):
        sources.describe(call.function, call.args, call.kwargs).sample(_ROWS_TIMED)


def _parts(calls: list[Call], context: RunContext, *, by_part: bool) -> tuple[list[Any], ByteRange]:
    """A sample from each call, and the most that one takes if it is really made."""
    parts, most = [], ByteRange()
    context.loop_lengths.append(len(calls))
    try:
        for call in calls:
            before, context.log.recent_peak = context.growth(), ByteRange()
            if by_part:
                parts.append(context.call(call.site, call.function, *call.args, **call.kwargs))
                most = most.at_least(context.log.recent_peak - before)
            else:
                parts.append(_one(call, context, _FREE))
    finally:
        context.loop_lengths.pop()
    return parts, most


def _chunks(call: Call, context: RunContext) -> Any:
    options = dict(call.kwargs)
    given = call.args[0] if call.args else options.pop("source")
    reader, rows = options.pop("reader", None), options.pop("rows", None)
    if reader is None or rows is None:
        raise CannotRehearse("`chunks` works out its own options and size when it runs")
    working = readers.working_memory(call.function, call.args, call.kwargs)
    if working is None:
        raise CannotRehearse("this read can't be made in chunks")
    tried, ratio = _some_of(list(given) if isinstance(given, list | tuple) else [given])
    calls = [_as_pandas(Call.of(call.site, reader, (path,), options))[0] for path in tried]
    parts: list[Load] = [loads.describe(each, context) for each in calls]
    cost = _cost(working, f"one chunk of {count(rows)} rows at a time")
    chunks = loads.in_chunks(call, context, parts, int(rows), cost)
    chunks.total = (chunks.total or 1) * ratio
    return chunks
