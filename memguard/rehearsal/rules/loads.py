"""Reads of files: a sample of the rows stands in, and the source gives the cost of the real read."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from memguard import lean, sources
from memguard.rehearsal import anatomy
from memguard.rehearsal.calls import PASS, Call, Ruling
from memguard.rehearsal.findings import Amount, Halt
from memguard.rehearsal.rounds import Rounds
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.standins import Unopened
from memguard.rehearsal.words import count
from memguard.sources import Cost, Load, Unsized

_CHUNKS_TRIED = 6
_PARTS_TRIED = 4


def load(call: Call, stage: Stage) -> Any:
    if call.module.startswith("memguard.lean"):
        return _lean(call, stage)
    if not sources.is_reader(call.function):
        return PASS
    return _read(call, stage, _describe(call, stage))


def refuse_if_written(call: Call, stage: Stage) -> None:
    """The rehearsal saves nothing, so what is at such a path now isn't what the cell will read."""
    for value in call.operands():
        path = getattr(value, "name", None) if hasattr(type(value), "readline") else value
        if stage.written and isinstance(path, str | os.PathLike):
            path = os.path.abspath(path)
            if any(
                f"{written}{end}".startswith(path)
                for written in stage.written
                for end in ("", ".npy", ".npz")
            ):
                raise Halt("it reads a file that the cell writes")


def _describe(call: Call, stage: Stage) -> Load:
    refuse_if_written(call, stage)
    before = stage.meter.settle()
    try:
        source = replace(call, function=functools.partial(_source_of, call.function)).run()
        if source.has_sample:
            source.prepare(_sample_rows(source, stage))
    except Unsized as reason:
        raise Halt(str(reason)) from None
    except MemoryError:
        raise
    except Exception as error:
        _note_missing_options(call, stage)
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"
        raise Halt(f"the file can't be read ({cause})", final=not stage.written) from None
    # What the source keeps for its samples is no part of the cell.
    stage.ledger.add_unseen(before - stage.meter.settle(), source)
    for note in source.notes:
        stage.log.note(note)
    return source  # type: ignore[no-any-return]


def _source_of(function: Any, /, *args: Any, **kwargs: Any) -> Load:
    return sources.describe(function, args, kwargs)


def _note_missing_options(call: Call, stage: Stage) -> None:
    from memguard.sources.dialect import missing_options

    if call.name in ("read_csv", "read_table") and call.args:
        if advice := missing_options(call.args[0], call.kwargs):
            stage.log.note(advice)


def _rows_at_once(source: Load) -> int:
    return min(source.chunk_rows or source.rows, source.rows)


def _sample_rows(source: Load, stage: Stage) -> int:
    sharing = math.prod(min(round(length), 16) for length in stage.loop_lengths)
    return stage.scale.rows(_rows_at_once(source), source.row_bytes, sharing=max(sharing, 1))


def _read(call: Call, stage: Stage, source: Load, cost: Cost | None = None, rows: float = 0) -> Any:
    if not source.has_sample:
        return _unopened(stage, source)
    if source.chunk_rows is None:
        return _sample(call, stage, source, cost, rows or source.rows)
    total = math.ceil(source.rows / source.chunk_rows)
    at_once = _rows_at_once(source)
    sizes = (min(at_once, source.rows - index * at_once) for index in range(total))
    chunks = map(functools.partial(_sample, call, stage, source, cost), sizes)
    return Rounds(chunks, total, total, limit=_CHUNKS_TRIED if total > 2 * _CHUNKS_TRIED else None)


def _unopened(stage: Stage, source: Load) -> Unopened:
    size = source.result_bytes(None) or 0
    cost = source.cost(None, size)
    value = Unopened(
        "it uses the contents of a file that can't be sampled without running its code"
    )
    stage.ledger.add_unseen(Amount.within(size, 1.02 + source.rows_error), value)
    stage.use_briefly(Amount(cost.working, cost.low, cost.high), cost.cause, source.basis, size)
    return value


def _sample(call: Call, stage: Stage, source: Load, cost: Cost | None, rows: float) -> Any:
    whole = _rows_at_once(source)
    wanted = _sample_rows(source, stage)
    if rows < whole:
        wanted = max(1, round(wanted * rows / whole))
    doubt = 1 + source.rows_error
    before, loose_before = stage.meter.settle(), stage.ledger.loose()
    ruling = Ruling(lambda: source.sample(wanted), doubt=doubt, ratio=1, working=Amount())
    ruling.shape = (rows,) if wanted < rows else ()
    measured = stage.meter.measure(call, ruling)
    sample, grown = measured.result, measured.after - before
    known = source.result_bytes(sample)
    has_objects = not anatomy.is_table(sample) or any(
        part.dtype == object for part in anatomy.arrays_in(sample)
    )
    objects = max(0, stage.ledger.loose() - loose_before) if has_objects else 0
    if known is None:
        size = grown.best + (
            anatomy.object_bytes(sample) * (rows / max(wanted, 1) - 1) if objects else 0
        )
    else:
        size = known * rows / max(whole, 1)
    rest = Amount.within(size - grown.best, doubt * 1.1)
    if objects and rest.best > 0:
        stage.ledger.scale_loose(objects, rest + Amount.within(objects), rounded=True)
    else:
        stage.ledger.add_unseen(rest, sample)
    cost = cost or source.cost(sample, round(size))
    stage.heap.take_back()
    stage.use_briefly(Amount(cost.working, cost.low, cost.high), cost.cause, source.basis, size)
    stage.heap.retain(cost.retained)
    stage.log.sight(call, sample, {"rows": source.rows, "chunked": source.chunk_rows is not None})
    if isinstance(sample, pd.DataFrame) and wanted < rows == source.rows:
        stage.keys.add_origin(sample, source.rows, functools.partial(_whole_columns, source))
    return sample


def _whole_columns(source: Load, labels: Sequence[Any]) -> Iterator[list[pd.Series]] | None:
    columns = [source.column(label) for label in labels]
    return None if None in columns else _side_by_side(columns)


def _side_by_side(columns: list[Any]) -> Iterator[list[pd.Series]]:
    """Batches of equal length from columns whose own batches may differ."""
    held: list[Any] = [[] for _ in columns]
    while True:
        held = [
            part if len(part) else next(column, None)
            for part, column in zip(held, columns, strict=True)
        ]
        if any(part is None for part in held):
            return
        length = min(map(len, held))
        yield [part[:length].to_pandas() for part in held]
        held = [part[length:] for part in held]


def _lean(call: Call, stage: Stage) -> Any:
    """memguard's own readers give pandas' result at a cost of their own."""
    if call.name == "read_many":
        return _many(call, stage)
    if call.name not in ("read_parquet", "read_csv"):
        return PASS
    plain = replace(call, function=getattr(pd, call.name))
    source = _describe(plain, stage)
    working = lean.working_memory(call.function, call.args, call.kwargs)
    return _read(
        plain, stage, source, None if working is None else _lean_cost(working, source.rows)
    )


def _lean_cost(working: int, rows: float) -> Cost:
    return Cost(working, working // 2, working * 3 // 2, 0, f"{count(rows)} rows, loaded in place")


def _many(call: Call, stage: Stage) -> Any:
    given = call.argument(0, "paths")
    paths, reader = list(given), call.argument(1, "reader")
    options = {k: v for k, v in call.kwargs.items() if k not in ("paths", "reader", "ignore_index")}
    working = lean.working_memory(call.function, (paths, reader), options)
    if working is None or lean.reads_part_by_part(reader, options):
        return _part_by_part(call, stage, paths, reader, options, in_place=working is not None)
    if reader.__module__.startswith("memguard"):
        reader = getattr(pd, reader.__name__)
    # The sizes of the files give the rows of those that aren't opened.
    tried = paths[:: math.ceil(len(paths) / (4 * _PARTS_TRIED))]
    stage.loop_lengths.append(len(tried))
    try:
        calls = [Call.of(call.site, reader, (path,), options) for path in tried]
        parts = [_read(c, stage, _describe(c, stage), Cost(0, 0, 0)) for c in calls]
    finally:
        stage.loop_lengths.pop()
    return _joined(
        call, stage, parts, _size_of(paths) / _size_of(tried), Amount.within(working, 1.5)
    )


def _size_of(paths: list[Any]) -> int:
    return sum(max(1, os.path.getsize(path)) for path in paths)


def _part_by_part(
    call: Call,
    stage: Stage,
    paths: list[Any],
    reader: Any,
    options: dict[str, Any],
    *,
    in_place: bool,
) -> Any:
    tried = paths[:: math.ceil(len(paths) / (4 * _PARTS_TRIED))]
    parts, extra = [], Amount()
    stage.loop_lengths.append(len(tried))
    try:
        for path in tried:
            outer, stage.log.recent_peak = stage.log.recent_peak, Amount()
            before = stage.growth()
            parts.append(stage.call(call.site, reader, path, **options))
            extra = extra.at_least(stage.log.recent_peak - before)
            stage.log.recent_peak = stage.log.recent_peak.at_least(outer)
    finally:
        stage.loop_lengths.pop()
    ratio = len(paths) / len(tried)
    if not in_place:
        extra = Amount.within(ratio * sum(stage.full_bytes(part) for part in parts))
    return _joined(call, stage, parts, ratio, extra)


def _joined(call: Call, stage: Stage, parts: list[Any], ratio: float, working: Amount) -> Any:
    """The parts are never all there beside the result, as they would be with ``concat``."""
    rows = ratio * sum(stage.extents.rows_of(part) for part in parts)
    ignore_index = call.kwargs.get("ignore_index", False)
    joined = stage.meter.unhooked(lambda: pd.concat(parts, ignore_index=ignore_index))
    ruling = Ruling(lambda: anatomy.take_rows(joined, anatomy.all_rows(joined)), (rows,), ratio=1)
    result = stage.meter.measure(replace(call, args=(), kwargs={}), ruling).result
    del joined, ruling
    parts.clear()
    stage.heap.take_back()
    cost = _lean_cost(0, rows)
    stage.use_briefly(
        working, cost.cause, "file metadata and a sample of rows", stage.full_bytes(result)
    )
    stage.log.sight(call, result, {"rows": rows})
    return result
