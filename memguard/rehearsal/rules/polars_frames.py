"""Eager polars. Its allocator is invisible, so a step's cost is the buffers that are new in it."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import all_rows, is_polars, tables_in
from memguard.rehearsal.calls import PASS, Call, Ruling
from memguard.rehearsal.findings import Amount, Halt
from memguard.rehearsal.rules import joins, positions
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count, names

_VIEWS = names("head tail slice limit")
# Bytes for each row going in: row numbers, hashes and group lists.
_WORKING = {"join": 8, "sort": 16, "agg": 14, "unique": 24, "pivot": 24, "filter": 1}
# jemalloc gives freed memory back only after some seconds.
_LINGERS = 0.7


class _Buffer:
    """Lives for as long as some frame of the rehearsal uses the buffer at its address."""


def perform(call: Call, stage: Stage) -> Any:
    if call.library != "polars":
        return PASS
    if call.name.startswith(("collect", "sink_", "scan_", "fetch", "read_")):
        raise Halt("polars works this out lazily, where a rehearsal can't see")
    if call.name in ("__getattr__", "__len__"):
        return PASS
    if type(call.receiver).__name__ in ("Expr", "Col"):
        return call.run()
    for table in (table for operand in call.operands() for table in tables_in(operand)):
        _adopt(table, stage, counted=False)
    ruling = _ruling(call, stage)
    result = stage.measure(call, ruling)
    if call.name in ("group_by", "groupby"):
        result._memguard_keys = _keys(call.receiver, [*call.args, *call.kwargs.get("by", ())])
    new = sum(_adopt(table, stage, counted=call.name not in _VIEWS) for table in tables_in(result))
    rows = max((extent.full[0] for extent in stage.meter.extents_of(call)), default=0)
    if is_polars(result):
        rows = max(rows, stage.extents.rows_of(result)) if call.name == "join" else rows
        working = _WORKING.get(call.name, 0) * rows + new * 0.05
        cause = ruling.cause or stage.log.describe(result)
        stage.use_briefly(Amount.within(working, 1.8), cause, "its new buffers in a sample", new)
    return result


def from_load(sample: Any) -> Any:
    frame = sys.modules["polars"].from_arrow(sample)
    return frame[all_rows(frame)]


def note_loaded(frame: Any, size: float, stage: Stage) -> None:
    """The source has given the size of the frame, which its columns share by their widths."""
    _adopt(frame, stage, counted=True, total=size)


def _adopt(table: Any, stage: Stage, *, counted: bool, total: float | None = None) -> float:
    """Keep a frame's buffers in the ledger for as long as it lives. Returns the new bytes."""
    extent = stage.extents.of(table) if is_polars(table) else None
    if extent is None or id(table) in stage.native_frames:
        return 0
    held, new = [], []
    for column in table.get_columns() if len(table.shape) == 2 else [table]:
        for chunk in column.get_chunks():
            exported = chunk.to_arrow(compat_level=sys.modules["polars"].CompatLevel.newest())
            for part in filter(None, exported.buffers()):
                buffer = stage.native_buffers.get(part.address)
                if buffer is None:
                    buffer = stage.native_buffers[part.address] = _Buffer()
                    new.append((buffer, part.size))
                held.append(buffer)
    stage.native_frames[id(table)] = held
    weakref.finalize(table, stage.native_frames.pop, id(table), None).atexit = False
    sample_bytes = sum(size for _, size in new)
    ratio = extent.ratio if total is None else total / max(sample_bytes, 1)
    for buffer, size in new if counted else ():
        lingering = size * ratio * _LINGERS
        stage.ledger.add_unseen(Amount.within(size * ratio - lingering, extent.doubt), buffer)
        stage.ledger.add_unseen(
            Amount(lingering, lingering / extent.doubt * 0.7, lingering * extent.doubt * 1.2)
        )
    return sample_bytes * ratio if counted else 0


def _keys(frame: Any, keys: Any) -> list[pd.Series]:
    listed = [
        key for given in keys for key in (given if isinstance(given, list | tuple) else [given])
    ]
    return [column.to_pandas() for column in frame.select(listed).get_columns()]


def _ruling(call: Call, stage: Stage) -> Ruling:
    frame = call.receiver
    rows = stage.extents.rows_of(frame)
    ruling: Any = PASS
    if call.name == "join" and is_polars(frame):
        ruling = _join(call, stage)
    elif "_memguard_keys" in getattr(frame, "__dict__", ()) and call.name not in (
        "head",
        "tail",
        "map_groups",
    ):
        groups, doubt = stage.keys.distinct(
            frame._memguard_keys, rows or len(frame._memguard_keys[0]), 200
        )
        ruling = Ruling(
            shape=(groups,), doubt=doubt, cause=f"makes a row for each of {count(groups)} groups"
        )
    elif is_polars(frame) and rows > len(frame):
        ruling = _on_a_sample(call, stage, rows)
    return ruling if isinstance(ruling, Ruling) else Ruling()


def _on_a_sample(call: Call, stage: Stage, rows: float) -> Any:
    frame = call.receiver if len(call.receiver.shape) == 2 else call.receiver.to_frame()

    def distinct(keys: Any) -> tuple[float, float]:
        return stage.keys.distinct(_keys(frame, [keys]), rows, 200)

    if call.name in ("unique", "value_counts"):
        found, doubt = distinct(call.argument(0, "subset") or frame.columns[:6])
        return Ruling(shape=(found,), doubt=doubt)
    if call.name == "pivot":
        (height, doubt), (width, more) = (
            distinct(call.kwargs["index"]),
            distinct(call.argument(0, "on")),
        )
        in_sample = frame.select(call.argument(0, "on")).n_unique()
        cause = f"{count(height)} rows x {count(width)} columns, filled or not"
        return Ruling(
            shape=lambda wide: (height, wide.width * width / in_sample),
            doubt=doubt * more,
            cause=cause,
        )
    if call.name == "to_dummies":
        labels = call.argument(0, "columns") or frame.columns
        listed = [labels] if isinstance(labels, str) else labels
        missing = sum(distinct(label)[0] - frame[label].n_unique() for label in listed)
        return Ruling(shape=lambda wide: (rows, wide.width + missing), doubt=1.1)
    if call.name in ("filter", "drop_nulls"):
        return Ruling(shape=lambda kept: (max(len(kept), 0.5) * rows / len(frame),), doubt=1.05)
    return (
        positions.first_rows(call, stage) if call.name in (*_VIEWS - {"slice"}, "sample") else PASS
    )


def _join(call: Call, stage: Stage) -> Any:
    """pandas' rule does the counting, on the same rows."""
    polars, how = sys.modules["polars"], call.argument(2, "how", "inner")
    if how in ("semi", "anti"):
        return PASS
    originals = (call.receiver, call.argument(0, "other"))
    tables = [frame.to_pandas() for frame in originals]
    for table, frame in zip(tables, originals, strict=True):
        if extent := stage.extents.of(frame):
            stage.extents.remember(table, extent)
    labels = [call.kwargs.get(side) or call.argument(1, "on") for side in ("left_on", "right_on")]

    def run(*sides: Any) -> Any:
        left, right = (
            polars.from_pandas(s).cast(dict(o.schema))
            for s, o in zip(sides, originals, strict=True)
        )
        return call.on(left).with_argument(0, "other", right).run()

    ruling = joins.join(stage, tables, labels, how, run)
    ruling.working, ruling.hashing, ruling.ratio = Amount(), None, 1
    return ruling
