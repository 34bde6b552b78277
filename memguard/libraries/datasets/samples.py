"""Samples of Hugging Face datasets, whose own pages are mapped from files and cost nothing."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.libraries.arrow.rules import source_detail
from memguard.libraries.datasets import compat
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.values.tables import Array

MAPPED = "its rows stay in mapped files"
# Python objects take several times what Arrow does.
_AS_OBJECTS = 2
_DECODED = ("decode=", "Json(", "Array2D(", "Array3D(", "Array4D(", "Array5D(")
_STRETCHES, _GLANCED_ROWS = 40, 8


@dataclass(frozen=True)
class Source:
    """The real dataset that a sample stands for."""

    # More of the same rows, for a trial: the real dataset, or what a trial made of it.
    rows: Any
    length: float
    on_disk: bool


_SOURCES: weakref.WeakKeyDictionary[Any, Source] = weakref.WeakKeyDictionary()
_SAMPLES: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def kind_of(value: object) -> str:
    """`Dataset`, `DatasetDict`, `Column` and so on; empty for another library's value."""
    return type(value).__name__ if type(value).__module__.startswith("datasets.") else ""


def source_of(dataset: Any) -> Source:
    return _SOURCES.get(dataset) or Source(dataset, len(dataset), bool(dataset.cache_files))


def is_sample(dataset: Any) -> bool:
    return dataset in _SOURCES


def arrow_rows(dataset: Any, positions: Array) -> Any:
    """An Arrow table of some rows, as slices of the dataset's own."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    slices = (slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run))
    parts = [compat.arrow_slice(dataset, part) for part in slices]
    return pa.concat_tables(parts) if parts else compat.arrow_slice(dataset, slice(0, 0))


def some_rows(dataset: Any, positions: Array) -> Any:
    """A dataset of those rows, in memory and in the same format."""
    return compat.with_table(dataset, arrow_rows(dataset, positions).combine_chunks())


def texts_of(dataset: Any, positions: Array) -> list[Any]:
    columns = arrow_rows(dataset, positions).columns
    texts = (part for part in columns if part.type in (pa.string(), pa.large_string()))
    return [text for part in texts for text in part.to_pylist()]


def arrow_source(value: Any, name: str | None = None) -> list[object]:
    """The detail for a call that takes all of a sample, or a column, just as Arrow has it."""
    if kind_of(value) == "Column":
        value, name = value.source, value.column_name
    if kind_of(value) != "Dataset" or value.format["type"] is not None:
        return []
    labels = [name] if name else value.column_names
    # Images and sounds are decoded on their way out, and a format may hide columns.
    if any(kind in repr(value.features[label]) for label in labels for kind in _DECODED):
        return []
    if not name and value.format["columns"] != labels:
        return []
    table = arrow_rows(value, np.arange(len(value)))
    return [source_detail(table[name] if name else table)]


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


def stand_for(sample: Any, source: Source, context: RunContext, error_factor: float = 1) -> Any:
    """Record that a sample stands for a source."""
    _SOURCES[sample] = source
    context.scaled_shapes.remember(
        sample, ScaledShape((len(sample),), (source.length,), error_factor, carried=True)
    )
    return sample


def sample_of(source: Source, context: RunContext, error_factor: float = 1) -> Any:
    """A sample of a source, as long as other samples of its length so that columns line up."""
    full, at_hand = round(source.length), len(source.rows)
    rows = context.scale.rows(full, row_bytes(source.rows) * _AS_OBJECTS) if at_hand else 0
    positions = context.scale.positions(full) if 0 < rows < full == at_hand else np.arange(rows)
    before = context.meter.settle()
    sample = some_rows(source.rows, positions % max(at_hand, 1))
    # The real rows are in a file, or were there before.
    context.ledger.add_unseen(before - context.meter.settle(), sample)
    return stand_for(sample, source, context, error_factor)


def sampled(value: Any, context: RunContext) -> Any:
    """The sample of a dataset or of its column; any other value as it is."""
    kind = kind_of(value)
    if kind == "Column" and kind_of(value.source) == "Dataset":
        sample = sampled(value.source, context)
        column = value if sample is value.source else sample[value.column_name]
        context.scaled_shapes.remember(
            column, ScaledShape((len(sample),), (source_of(sample).length,), carried=True)
        )
        return column
    if kind != "Dataset" or is_sample(value):
        return value
    if value not in _SAMPLES:
        _SAMPLES[value] = sample_of(source_of(value), context)
    return _SAMPLES[value]
