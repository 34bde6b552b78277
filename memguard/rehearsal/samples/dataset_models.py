"""Scale models of Hugging Face datasets. Their pages are mapped from files, and cost nothing."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.rehearsal.anatomy import Array
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.stage import Stage

# Any name will do: a given one spares hashing the table or the function.
FINGERPRINT = "rehearsal"
# Python objects take several times what Arrow does.
_AS_OBJECTS = 2
_STRETCHES, _GLANCED_ROWS = 40, 8


@dataclass(frozen=True)
class Source:
    """What a model stands for."""

    # More of the same rows, for a trial: the real dataset, or what a trial made of it.
    rows: Any
    length: float
    on_disk: bool


# Only a forked rehearsal, which is thrown away, gets this far.
_SOURCES: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()
_MODELS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def kind_of(value: object) -> str:
    """`Dataset`, `DatasetDict`, `Column` and so on; empty for another library's value."""
    return type(value).__name__ if type(value).__module__.startswith("datasets.") else ""


def source_of(dataset: Any) -> Source:
    return _SOURCES.get(dataset) or Source(dataset, len(dataset), bool(dataset.cache_files))


def is_model(dataset: Any) -> bool:
    return dataset in _SOURCES


def arrow_rows(dataset: Any, positions: Array) -> Any:
    """An Arrow table of some rows, as slices of the dataset's own."""
    query = sys.modules["datasets.formatting"].query_table
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    slices = (slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run))
    parts = [query(dataset._data, part, indices=dataset._indices) for part in slices]
    return pa.concat_tables(parts) if parts else dataset._data.table.slice(0, 0)


def some_rows(dataset: Any, positions: Array) -> Any:
    """A dataset of those rows, in memory and in the same format."""
    table = sys.modules["datasets.table"].InMemoryTable(
        arrow_rows(dataset, positions).combine_chunks()
    )
    part = type(dataset)(table, dataset.info, dataset.split, fingerprint=FINGERPRINT)
    for name in ("_format_type", "_format_kwargs", "_format_columns", "_output_all_columns"):
        setattr(part, name, getattr(dataset, name))
    return part


def texts_of(dataset: Any, positions: Array) -> list[Any]:
    columns = arrow_rows(dataset, positions).columns
    texts = (part for part in columns if part.type in (pa.string(), pa.large_string()))
    return [text for part in texts for text in part.to_pylist()]


def row_bytes(dataset: Any) -> float:
    positions = np.unique(np.linspace(0, len(dataset) - 1, min(len(dataset), 64)).astype(int))
    return float(arrow_rows(dataset, positions).combine_chunks().nbytes / max(len(positions), 1))


def mean_bytes(dataset: Any, positions: Array) -> float:
    return float(arrow_rows(dataset, positions).nbytes / max(len(positions), 1))


def heaviest_stretch(dataset: Any, rows: int) -> tuple[Array, float]:
    """Where the rows are largest, as in a corpus of tweets and then books, and their mean size."""
    rows = min(rows, len(dataset))
    starts = np.unique(np.linspace(0, len(dataset) - rows, _STRETCHES).astype(int))
    sizes = [mean_bytes(dataset, start + np.arange(min(rows, _GLANCED_ROWS))) for start in starts]
    return starts[np.argmax(sizes)] + np.arange(rows), float(np.mean(sizes))


def stand_for(model: Any, source: Source, stage: Stage, doubt: float = 1) -> Any:
    _SOURCES[model] = source
    stage.extents.remember(model, Extent((len(model),), (source.length,), doubt, carried=True))
    return model


def model_of(source: Source, stage: Stage, doubt: float = 1) -> Any:
    """As long as the other scale models of its length, so that columns line up."""
    full, at_hand = round(source.length), len(source.rows)
    rows = stage.scale.rows(full, row_bytes(source.rows) * _AS_OBJECTS) if at_hand else 0
    positions = stage.scale.positions(full) if 0 < rows < full == at_hand else np.arange(rows)
    before = stage.meter.settle()
    model = some_rows(source.rows, positions % max(at_hand, 1))
    # The real rows are in a file, or were there before.
    stage.ledger.add_unseen(before - stage.meter.settle(), model)
    return stand_for(model, source, stage, doubt)


def modelled(value: Any, stage: Stage) -> Any:
    """The model of a dataset or of its column; any other value as it is."""
    kind = kind_of(value)
    if kind == "Column" and kind_of(value.source) == "Dataset":
        model = modelled(value.source, stage)
        column = value if model is value.source else model[value.column_name]
        stage.extents.remember(
            column, Extent((len(model),), (source_of(model).length,), carried=True)
        )
        return column
    if kind != "Dataset" or is_model(value):
        return value
    if value not in _MODELS:
        _MODELS[value] = model_of(source_of(value), stage)
    return _MODELS[value]
