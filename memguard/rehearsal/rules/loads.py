"""Reads of files: a sample of the rows stands in, and the source gives the real read's cost."""

from __future__ import annotations

import functools
import io
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from memguard import sources
from memguard.rehearsal import anatomy
from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Amount, Evidence, Halt
from memguard.rehearsal.repeats.rounds import Rounds
from memguard.rehearsal.rules import polars_frames
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.standins import Unopened
from memguard.sources import Cost, Load, Unsized

_CHUNKS_TRIED = 6


def load(call: Call, stage: Stage) -> Any:
    if call.name == "__getitem__" and type(call.receiver).__name__ == "NpzFile":
        call = replace(call, function=type(call.receiver).__getitem__)
    if not sources.is_reader(call.function):
        return PASS
    return read(call, stage, describe(call, stage))


def refuse_if_written(call: Call, stage: Stage) -> None:
    """The rehearsal saves nothing, so what is at such a path now isn't what the cell will read."""
    for value in call.operands():
        path = getattr(value, "name", None) if hasattr(type(value), "readline") else value
        if stage.written and isinstance(path, str | os.PathLike):
            path = os.path.abspath(path)
            for written in stage.written:
                inside = written.startswith(path + os.sep)
                if inside or path in (written, f"{written}.npy", f"{written}.npz"):
                    raise Halt("it reads a file that the cell writes")


def describe(call: Call, stage: Stage) -> Load:
    refuse_if_written(call, stage)
    before = stage.meter.settle()
    try:
        source: Load = replace(call, function=functools.partial(_source_of, call.function)).run()
        # A buffer that holds only the head of a file.
        buffers = (operand for operand in call.operands() if isinstance(operand, io.IOBase))
        ratio = max(map(stage.extents.row_ratio, buffers), default=1)
        if ratio > 1:
            source.prepare(source.rows)
            source.rows, source.rows_error = round(source.rows * ratio), 0.1
        if source.has_sample:
            source.prepare(_sample_rows(source, stage))
    except Unsized as reason:
        raise Halt(str(reason)) from None
    except MemoryError:
        raise
    except Exception as error:
        _note_missing_options(call, stage)
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"
        # The cell may have a handler for it.
        vars(error)["halt"] = Halt(f"the file can't be read ({cause})", final=not stage.written)
        raise
    # What the source keeps for its samples is no part of the cell.
    stage.ledger.add_unseen(before - stage.meter.settle(), source)
    for note in source.notes:
        stage.log.note(note)
    return source


def _source_of(function: Any, /, *args: Any, **kwargs: Any) -> Load:
    return sources.describe(function, args, kwargs)


def _note_missing_options(call: Call, stage: Stage) -> None:
    from memguard.sources.dialect import missing_options

    is_csv = call.library == "pandas" and call.name in ("read_csv", "read_table") and call.args
    if is_csv and (advice := missing_options(call.args[0], call.kwargs)):
        stage.log.note(advice)


def evidence_of(source: Load) -> Evidence:
    return Evidence.FILE if source.from_metadata else Evidence.SAMPLE


def _rows_at_once(source: Load) -> int:
    return min(source.chunk_rows or source.rows, source.rows)


def _sample_rows(source: Load, stage: Stage) -> int:
    sharing = math.prod(min(round(length), 16) for length in stage.loop_lengths)
    return stage.scale.rows(_rows_at_once(source), source.row_bytes, sharing=max(sharing, 1))


def read(call: Call, stage: Stage, source: Load, cost: Cost | None = None) -> Any:
    """What the call returns in the rehearsal. ``cost`` replaces the source's own."""
    if not source.has_sample:
        return _unopened(stage, source)
    if (call.library, call.name) == ("numpy", "load") and source.row_bytes > 64_000:
        wide = _wide_array(call, stage, source)
        if wide is not None:
            return wide
    if source.chunk_rows is None:
        return sample_of(call, stage, source, cost, source.rows)
    return in_chunks(call, stage, [source], source.chunk_rows, cost)


def _wide_array(call: Call, stage: Stage, source: Load) -> Any:
    """A few long signals, one to a row, are sampled along their length."""
    path = call.argument(0, "file")
    if not isinstance(path, str | os.PathLike) or call.argument(1, "mmap_mode"):
        return None
    mapped = np.load(path, mmap_mode="r")
    if not (axis := anatomy.long_axis(mapped)):
        return None
    length = mapped.shape[axis]
    stage.scale.rows(length, mapped.nbytes / length)
    positions = stage.scale.positions(length)
    ruling = Ruling(lambda: anatomy.take_rows(mapped, positions, axis), mapped.shape)
    ruling.working, ruling.basis = Amount(), source.basis
    ruling.evidence = evidence_of(source)
    return stage.measure(call, ruling)


def in_chunks(call: Call, stage: Stage, parts: list[Load], rows: int, cost: Cost | None) -> Rounds:
    sizes = (
        (source, min(rows, source.rows - start))
        for source in parts
        for start in range(0, max(source.rows, 1), rows)
    )
    chunks = (stage.tracing.run(False, sample_of, call, stage, s, cost, n) for s, n in sizes)
    total = sum(max(1, math.ceil(source.rows / rows)) for source in parts)
    return Rounds(chunks, total, total, limit=_CHUNKS_TRIED if total > 2 * _CHUNKS_TRIED else None)


def _unopened(stage: Stage, source: Load) -> Unopened:
    size = source.result_bytes(None) or 0
    value = Unopened("it uses a file's contents, which can't be sampled without running its code")
    stage.ledger.add_unseen(Amount.within(size, 1.02 + source.rows_error), value)
    stage.read(source.cost(None, size), source.basis, size, evidence_of(source))
    return value


def sample_of(call: Call, stage: Stage, source: Load, cost: Cost | None, rows: int) -> Any:
    """A scale model of ``rows`` of the source's rows."""
    whole = _rows_at_once(source)
    wanted = _sample_rows(source, stage)
    if rows < whole:
        wanted = max(1, round(wanted * rows / whole))
    if call.library == "polars":
        return _polars_sample(call, stage, source, wanted)
    doubt = 1 + source.rows_error
    before, loose_before = stage.meter.settle(), stage.ledger.loose()
    ruling = Ruling(lambda: source.sample(wanted), doubt=doubt, ratio=1, working=Amount())
    ruling.shape = (rows,) if wanted < rows else ()
    try:
        measured = stage.meter.measure(replace(call, args=(), kwargs={}), ruling)
    except Unsized as reason:
        raise Halt(str(reason)) from None
    sample, grown = measured.result, measured.after - before
    objects = max(0, stage.ledger.loose() - loose_before) if _has_objects(sample) else 0
    if (known := source.result_bytes(sample)) is not None:
        size = known * rows / max(whole, 1)
    else:
        size = grown.best + objects * (rows / max(wanted, 1) - 1)
    rest = Amount.within(size - grown.best, doubt * 1.05)
    if objects and rest.best > 0 and rows == source.rows:
        stage.ledger.scale_loose(objects, rest + Amount.within(objects), rounded=True)
    else:
        _hold(rest, sample, stage)
    stage.read(cost or source.cost(sample, round(size)), source.basis, size, evidence_of(source))
    stage.log.sight(call, sample, {"rows": source.rows, "chunked": rows < source.rows})
    if isinstance(sample, pd.DataFrame) and wanted < rows == source.rows:
        stage.keys.add_origin(sample, source.rows, functools.partial(_whole_columns, source))
    return sample


def _polars_sample(call: Call, stage: Stage, source: Load, wanted: int) -> Any:
    table = source.sample(wanted)
    frame = polars_frames.from_load(table)
    stage.extents.remember(
        frame, Extent(frame.shape, (source.rows, frame.width), 1 + source.rows_error)
    )
    size = source.result_bytes(table) or 0
    polars_frames.note_loaded(frame, size, stage)
    stage.read(source.cost(table, size), source.basis, size, evidence_of(source))
    stage.log.sight(call, frame, {"rows": source.rows, "chunked": False})
    stage.keys.add_origin(table.to_pandas(), source.rows, functools.partial(_whole_columns, source))
    return frame


def _has_objects(sample: Any) -> bool:
    return not anatomy.is_table(sample) or any(p.dtype == object for p in anatomy.arrays_in(sample))


def _hold(amount: Amount, sample: Any, stage: Stage) -> None:
    """A correction lasts as long as the sample's largest buffer."""
    owners = [anatomy.owner_of(part) for part in anatomy.arrays_in(sample)]
    stage.ledger.add_unseen(amount, max(owners, key=lambda owner: owner.nbytes, default=sample))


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
        yield [_as_series(part[:length]) for part in held]
        held = [part[length:] for part in held]


def _as_series(batch: Any) -> pd.Series:
    if pa.types.is_string(batch.type) or pa.types.is_large_string(batch.type):
        # Without a Python object for every row.
        return pd.Series(pd.arrays.ArrowExtensionArray(batch))
    return batch.to_pandas()


def _to_pandas(call: Call, stage: Stage) -> Any:
    from memguard.sources.tables import to_pandas

    table, rows = call.receiver, round(stage.extents.rows_of(call.receiver))
    if not isinstance(table, pa.Table) or rows == len(table) or call.kwargs.get("self_destruct"):
        return PASS
    before = stage.meter.settle()
    measured = stage.meter.measure(call, Ruling(ratio=1, working=Amount()))
    size, cost = to_pandas(table, measured.result, rows)
    _hold(Amount.within(size - (measured.after - before).best, 1.1), measured.result, stage)
    stage.read(cost, "tried on a sample and extended", size)
    stage.log.sight(call, measured.result, {})
    return measured.result


RULES: Rules = [("pyarrow", "to_pandas", _to_pandas)]
