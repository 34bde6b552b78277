"""memguard's own readers, which give pandas' result at a cost of their own."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from memguard import lean, sources
from memguard.rehearsal import anatomy
from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.calls import PASS, Call, Ruling
from memguard.rehearsal.findings import Amount, Evidence, Halt
from memguard.rehearsal.rules import loads
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count
from memguard.sources import Cost, Load

# Of more files than this, only so many are opened, and their sizes give the rest.
_FILES_TRIED = 12
_FEWEST_FILES_TRIED = 3
# The share of a run's time that opening files may take. Joining their samples takes as long again.
_OPENING_SHARE = 0.15
_ROWS_GLANCED = 64
_FREE = Cost(0, 0, 0)


def load(call: Call, stage: Stage) -> Any:
    if not call.module.startswith("memguard.lean"):
        return PASS
    if call.name == "shrink":
        # It prints a table, and works on one column at a time.
        return stage.measure(call.with_argument(None, "report", False), Ruling(doubt=1.15))
    if call.name == "read_many":
        return _many(call, stage)
    if call.name == "chunks":
        return _chunks(call, stage)
    working = lean.working_memory(call.function, call.args, call.kwargs)
    return _one(call, stage, None if working is None else _cost(working))


def _cost(working: int, cause: str = "the frame is filled in place") -> Cost:
    return Cost(working, working // 2, working * 3 // 2, 0, cause)


def _as_pandas(call: Call) -> tuple[Call, Any]:
    """pandas' own call, and the dtypes that only memguard's Parquet reader takes."""
    if not call.module.startswith("memguard"):
        return call, None
    options = dict(call.kwargs)
    dtypes = options.pop("dtype", None) if call.name == "read_parquet" else None
    return Call.of(call.site, getattr(pd, call.name), call.args, options), dtypes


def _one(call: Call, stage: Stage, cost: Cost | None) -> Any:
    plain, dtypes = _as_pandas(call)
    source = loads.describe(plain, stage)
    if not dtypes:
        return loads.read(plain, stage, source, cost)
    with stage.off_the_record():
        wide = loads.read(plain, stage, source, _FREE)
        narrow = copy_of(call, stage, wide.astype(dtypes), stage.extents.rows_of(wide))
        del wide
    stage.read(cost or _FREE, source.basis, stage.full_bytes(narrow), loads.evidence_of(source))
    return narrow


def copy_of(call: Call, stage: Stage, frame: Any, rows: float) -> Any:
    def copy() -> Any:
        return anatomy.take_rows(frame, anatomy.all_rows(frame))

    ruling = Ruling(copy, (rows,), ratio=1, working=Amount())
    return stage.meter.measure(replace(call, args=(), kwargs={}), ruling).result


def _affordable(call: Call, stage: Stage, open_one: Callable[[], object]) -> int:
    """How many files there is time to open, which is the same in runs that are lined up."""
    passes, key = stage.direction.passes, ("files tried", call.site)
    if key not in passes:
        started = stage.clock.now()
        open_one()
        each = max(stage.clock.now() - started, 1e-3)
        passes[key] = int(stage.direction.seconds * _OPENING_SHARE / each)
    return int(min(max(passes[key], _FEWEST_FILES_TRIED), _FILES_TRIED))


def _some_of(paths: list[Any], most: int = _FILES_TRIED) -> tuple[list[Any], float]:
    """The paths to open, and how many times more there is in all of them."""
    tried = paths[:: math.ceil(len(paths) / most)]
    try:
        sizes = [sum(os.path.getsize(path) for path in listed) for listed in (paths, tried)]
    except (OSError, TypeError, ValueError):
        sizes = [len(paths), len(tried)]
    return tried, sizes[0] / max(sizes[1], 1) if len(tried) < len(paths) else 1


def _many(call: Call, stage: Stage) -> Any:
    paths, reader = list(call.argument(0, "paths")), call.argument(1, "reader")
    if not paths:
        raise Halt("it has no files to read", final=True)
    options = {k: v for k, v in call.kwargs.items() if k not in ("paths", "reader", "ignore_index")}
    working = lean.working_memory(call.function, (paths, reader), options)
    by_part = working is None or lean.reads_part_by_part(reader, options)
    most = _FILES_TRIED
    if not by_part and len(paths) > _FEWEST_FILES_TRIED:
        first = _as_pandas(Call.of(call.site, reader, (paths[0],), options))[0]
        most = _affordable(call, stage, lambda: _glance(first))
    tried, ratio = _some_of(paths, most)
    # The parts are never all there beside the result, as they would be with `concat`.
    with stage.off_the_record():
        calls = [Call.of(call.site, reader, (path,), options) for path in tried]
        parts, one_part = _parts(calls, stage, by_part=by_part)
        rows = ratio * sum(stage.extents.rows_of(part) for part in parts if part is not None)
        joined = pd.concat(parts, ignore_index=call.kwargs.get("ignore_index", False))
        if not by_part and len(paths) > 1:
            # Like the real result, a copy has one block for each dtype, which `to_numpy` can share.
            joined = joined.copy()
        result = copy_of(call, stage, joined, rows)
        del joined, parts
    size = stage.full_bytes(result)
    extra = one_part.at_least(Amount.within(size if working is None else working, 1.3))
    cause = f"{count(rows)} rows, filled in place"
    stage.use_briefly(extra, cause, "file metadata and a sample of rows", size, Evidence.FILE)
    stage.log.forget_sighting(call)
    stage.log.sight(call, result, {"rows": rows})
    return result


def _glance(call: Call) -> None:
    # A file that can't be read is reported when its turn comes.
    with contextlib.suppress(Exception):
        sources.describe(call.function, call.args, call.kwargs).sample(_ROWS_GLANCED)


def _parts(calls: list[Call], stage: Stage, *, by_part: bool) -> tuple[list[Any], Amount]:
    """A sample from each call, and the most that one takes if it is really made."""
    parts, most = [], Amount()
    stage.loop_lengths.append(len(calls))
    try:
        for call in calls:
            before, stage.log.recent_peak = stage.growth(), Amount()
            if by_part:
                parts.append(stage.call(call.site, call.function, *call.args, **call.kwargs))
                most = most.at_least(stage.log.recent_peak - before)
            else:
                parts.append(_one(call, stage, _FREE))
    finally:
        stage.loop_lengths.pop()
    return parts, most


def _chunks(call: Call, stage: Stage) -> Any:
    options = dict(call.kwargs)
    given = call.args[0] if call.args else options.pop("source")
    reader, rows = options.pop("reader", None), options.pop("rows", None)
    if reader is None or rows is None:
        raise Halt("`chunks` works out its own options and size when it runs")
    working = lean.working_memory(call.function, call.args, call.kwargs)
    if working is None:
        raise Halt("this read can't be made in chunks")
    tried, ratio = _some_of(list(given) if isinstance(given, list | tuple) else [given])
    calls = [_as_pandas(Call.of(call.site, reader, (path,), options))[0] for path in tried]
    parts: list[Load] = [loads.describe(each, stage) for each in calls]
    cost = _cost(working, f"one chunk of {count(rows)} rows at a time")
    chunks = loads.in_chunks(call, stage, parts, int(rows), cost)
    chunks.total = (chunks.total or 1) * ratio
    return chunks
