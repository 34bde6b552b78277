"""Keeps a sample of what the cell saves, so that a later line can read it back without a file."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.rehearsal.sampling.scale import spread_positions
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.rehearsal.sampling.variables import large_values
from memguard.rehearsal.variable_samples import with_samples
from memguard.sources import Cost, Load
from memguard.sources.documents import Document
from memguard.sources.whole import OpaqueLoad
from memguard.values import tables
from memguard.values.objects import object_bytes
from memguard.words import names

READS_OWN_WRITE = "it reads a file that the cell writes"
# Writers whose files give back the very value, and those whose files must be parsed.
_KEEPING = names("to_pickle dump save")
_CONVERTING = names("to_csv to_json to_parquet to_feather write_table write_feather")
_MOST_FILES, _MOST_ROWS = 12, 8_192
_SIZE_ERROR = 0.05


@dataclass
class _Saved:
    """A writer's call, with a copy of its value and the real length of each long part of that."""

    call: Call
    target: Any
    value: Any
    lengths: list[tuple[Any, int]]


class _SavedFiles(dict[str, _Saved | None]):
    """By absolute path. None is for a file that is written in several steps."""


class Reopened(io.RawIOBase):
    """A saved file that the cell has opened again. It can only be handed to a reader."""

    def __init__(self, name: str) -> None:
        self.name = name

    def read(self, *_: object) -> NoReturn:
        raise CannotRehearse(READS_OWN_WRITE)

    readline = readinto = read


def path_of(file: Any) -> str | None:
    """The absolute path of a file that is open, or is given by its name."""
    path = getattr(file, "name", None) if hasattr(type(file), "readline") else file
    return os.path.abspath(path) if isinstance(path, str | os.PathLike) else None


def forget(path: str, context: RunContext) -> None:
    """The file is being written anew, or added to."""
    context.state_of(_SavedFiles).pop(path, None)


def keep(call: Call, target: Any, context: RunContext) -> None:
    """Remember what a writer's call is given."""
    files, path = context.state_of(_SavedFiles), path_of(target)
    if path is None:
        return
    if call.name == "save" and not path.endswith(".npy") and not isinstance(target, io.IOBase):
        path += ".npy"
    adds = "a" in str(call.kwargs.get("mode", getattr(target, "mode", "")))
    adds |= path in files and isinstance(target, io.IOBase)
    files[path] = None
    value = next((operand for operand in call.operands() if operand is not target), None)
    known = call.name in _KEEPING | _CONVERTING and (
        call.name != "save" or type(value) is np.ndarray
    )
    if adds or not known or len(files) > _MOST_FILES or context.meter.busy:
        return
    before, copies, lengths = context.meter.settle(), {}, []
    for part in large_values(value):
        shape = context.scaled_shapes.of(part)
        if shape is None or shape.sample[1:] != shape.full[1:]:
            return
        rows = shape.sample[0]
        copies[id(part)] = tables.take_rows(part, spread_positions(rows, min(rows, _MOST_ROWS)))
        # What is read back must line up with what was saved.
        context.scale.settle(round(shape.full[0]), rows)
        lengths.append((copies[id(part)], round(shape.full[0])))
    if lengths:
        saved = files[path] = _Saved(call, target, with_samples(value, copies), lengths)
        # The call mustn't keep the cell's value alive.
        saved.call = _with(call, value, saved.value)
        context.ledger.add_unseen(before - context.meter.settle(), saved)


def _with(call: Call, old: Any, new: Any) -> Call:
    """The call with another value for one of its operands."""
    args = tuple(new if arg is old else arg for arg in call.args)
    kwargs = {name: new if arg is old else arg for name, arg in call.kwargs.items()}
    return replace(call.on(new) if call.receiver is old else call, args=args, kwargs=kwargs)


def is_kept(file: Any, context: RunContext) -> bool:
    return bool(context.state_of(_SavedFiles).get(path_of(file) or ""))


def read_back(call: Call, context: RunContext) -> Load | Call:
    """For a reader of a saved file: its source, or the same call on a buffer with a sample."""
    file = next((operand for operand in call.operands() if is_kept(operand, context)), None)
    if file is None or call.kwargs.get("mmap_mode"):
        return call
    saved = context.state_of(_SavedFiles)[path_of(file) or ""]
    assert saved
    if saved.call.name in _KEEPING:
        return _as_document(saved)
    writing = _with(saved.call, saved.target, buffer := io.BytesIO())
    if "parquet" not in writing.name:
        writing.kwargs.pop("compression", None)
    context.meter.unhooked(writing.run)
    buffer.seek(0)
    ((table, rows),) = saved.lengths
    context.scaled_shapes.remember(buffer, ScaledShape((len(table),), (rows,), carried=True))
    reading = _with(call, file, buffer)
    reading.kwargs.pop("compression", None)
    return reading


def _as_document(saved: _Saved) -> Load:
    cut = {id(part): (part, rows - tables.all_rows(part).size, 0.0) for part, rows in saved.lengths}
    size = sum(
        (tables.shallow_bytes(part) + object_bytes(part)) * rows / max(rows - cut[id(part)][1], 1)
        for part, rows in saved.lengths
    )
    cost = Cost(0, 0, round(size * _SIZE_ERROR), cause="what the cell saved is loaded again")
    load = OpaqueLoad(size, _SIZE_ERROR, cost, "a sample of what the cell saved", "")
    load.read, load.from_metadata = lambda _: Document(saved.value, cut, False), False
    return load
