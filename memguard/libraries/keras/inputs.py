"""Describes what a model is fed: a batch's shape, the rows, and the copies that Keras makes."""

from __future__ import annotations

import sys
import types
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.libraries.keras.shapes import bytes_of
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.values.tables import is_table

_INDEX_BYTES = 8
# The batches that are read ahead.
_AHEAD = 3


@dataclass(frozen=True)
class ModelInput:
    """The data of one call."""

    # Symbolic tensors, in the structure that the model takes.
    batch: Any
    batch_rows: int
    # All the rows, and those in the sample. None for a generator, which doesn't say.
    rows: float | None
    sample_rows: int
    # What Keras holds beside the data while the call runs.
    copies: float


def feed_of(data: Any, others: Any, batch_rows: float, context: RunContext) -> ModelInput:
    """``others`` are the targets, weights and validation data, which are converted too."""
    keras = sys.modules["keras"]
    if isinstance(data, keras.utils.PyDataset | types.GeneratorType):
        return _of_batches(data, context)
    arrays = keras.tree.flatten(data)
    if not arrays or not all(map(is_table, arrays)):
        raise CannotRehearse(f"a rehearsal can't take a batch from a {type(data).__name__}")
    rows = context.scaled_shapes.rows_of(arrays[0])
    size = round(min(batch_rows, rows))
    batch = keras.tree.map_structure(lambda array: _symbolic(array, size, context), data)
    everything = filter(is_table, keras.tree.flatten([data, others]))
    copies = sum(_cast_bytes(array, context) for array in everything)
    copies += rows * _INDEX_BYTES + min(_AHEAD, rows / size) * bytes_of(batch)
    return ModelInput(batch, size, rows, arrays[0].shape[0], copies)


def _of_batches(source: Any, context: RunContext) -> ModelInput:
    keras, is_generator = sys.modules["keras"], isinstance(source, types.GeneratorType)
    first = next(source) if is_generator else context.call(0, source.__getitem__, 0)
    data = first[0] if isinstance(first, tuple) else first
    size = round(context.scaled_shapes.rows_of(keras.tree.flatten(data)[0]))
    batch = keras.tree.map_structure(lambda array: _symbolic(array, size, context), data)
    if is_generator:
        return ModelInput(batch, size, None, size, _AHEAD * bytes_of(batch))
    queued = source.max_queue_size if source.workers > 1 or source.use_multiprocessing else 0
    batches = source.num_batches
    rows = batches and batches * size
    return ModelInput(batch, size, rows, size, (_AHEAD + queued) * bytes_of(batch))


def _symbolic(array: Any, rows: int, context: RunContext) -> Any:
    keras, scaled = sys.modules["keras"], context.scaled_shapes.of(array)
    rest = tuple(map(round, (scaled.full if scaled else array.shape)[1:]))
    if hasattr(array, "iloc"):
        # Keras gives a series a second axis.
        return keras.KerasTensor((rows, *(rest or (1,))), keras.config.floatx())
    is_integer = isinstance(array.dtype, np.dtype) and array.dtype.kind in "iu"
    return keras.KerasTensor((rows, *rest), "int32" if is_integer else keras.config.floatx())


def _cast_bytes(array: Any, context: RunContext) -> float:
    """Floats of another width than the model's are converted whole, before the first batch."""
    floatx = np.dtype(sys.modules["keras"].config.floatx())
    dtypes = set(array.dtypes) if hasattr(array, "columns") else {array.dtype}
    scaled = context.scaled_shapes.of(array)
    if scaled and any(getattr(each, "kind", "") == "f" and each != floatx for each in dtypes):
        return float(scaled.full_cells * floatx.itemsize)
    return 0
