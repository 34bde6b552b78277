"""For ``chunks``: the columns and dtypes of a table that lies in several files."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from memguard.readers.calls import quiet
from memguard.readers.concat import convert
from memguard.readers.parts import Array, ColumnPieces, Dtype, NotLean, missing_values, put_together
from memguard.readers.streams import Seen, SettledTypes, Stream


def without_padding(layouts: list[SettledTypes]) -> list[Hashable] | None:
    """The real columns, where separators at the end of every line make nameless, empty ones."""
    real = []
    for layout in layouts:
        seen = [column for column in layout.seen if not column.in_index]
        while (
            len(seen) > 1 and seen[-1].label == f"Unnamed: {len(seen) - 1}" and not seen[-1].valid
        ):
            seen.pop()
        real.append([column.label for column in seen])
    padded = any(len(some) < len(one.labels) for some, one in zip(real, layouts, strict=True))
    return real[0] if padded and all(set(some) == set(real[0]) for some in real) else None


def as_concat(layouts: list[SettledTypes]) -> tuple[pd.Index, list[Dtype]]:
    """The columns and dtypes that ``pd.concat`` of the whole files would have."""
    if len(layouts) == 1:
        return layouts[0].labels, layouts[0].dtypes[len(layouts[0].index_names) :]
    models = []
    for layout in layouts:
        rows = min(len(layout.counted), 1)
        pairs = zip(layout.seen, layout.dtypes, strict=True)
        row = [[_example(seen, dtype)[:rows]] for seen, dtype in pairs if not seen.in_index]
        models.append(put_together(ColumnPieces(layout.labels, pd.RangeIndex(rows), row)))
    with quiet():
        model = pd.concat(models)
    _check_objects_keep_their_types(models, model)
    return model.columns, list(model.dtypes)


def _check_objects_keep_their_types(models: list[pd.DataFrame], joined: pd.DataFrame) -> None:
    """On its way to objects, ``pd.concat`` may make numbers of one file's booleans."""
    for label in joined.columns[(joined.dtypes == np.dtype(object)).to_numpy()].unique():
        flags = sum(len(one) for one in models if label in one and _is_boolean(one[label]))
        if sum(isinstance(value, bool) for value in np.ravel(joined[label])) < flags:
            raise NotLean(f"column {label!r} is booleans in one file and numbers in another")


def _is_boolean(column: Any) -> bool:
    return isinstance(column, pd.Series) and column.dtype == np.dtype(bool)


def _example(seen: Seen, dtype: Dtype) -> Array:
    """One value of a column: null only if the column is known to have nothing else."""
    if seen.valid or len(seen.blank[0]):
        return convert((seen.valid or seen.blank)[0], dtype)
    return np.zeros(1, dtype) if isinstance(dtype, np.dtype) else missing_values(1, dtype)


def agreed(
    streams: list[Stream], layouts: list[SettledTypes], columns: list[Hashable] | None
) -> tuple[pd.Index, list[Dtype]]:
    """One dtype for each column of shards that must make one table."""
    labels, first = layouts[0].labels, streams[0].name
    if len(layouts) == 1:
        return as_concat(layouts)
    if all(stream.has_optional_columns for stream in streams):
        labels = labels.append([layout.labels for layout in layouts[1:]]).unique()
    else:
        wanted = labels if columns is None else pd.Index(columns)
        for stream, layout in zip(streams, layouts, strict=True):
            if len(absent := wanted.difference(layout.labels, sort=False)):
                beside = f", which {first} has" if absent[0] in labels else ""
                raise ValueError(f"{stream.name} has no column {absent[0]!r}{beside}.")
            if columns is None and len(extra := layout.labels.difference(labels, sort=False)):
                raise ValueError(
                    f"{stream.name} has a column {extra[0]!r}, which {first} lacks."
                    " Pass columns= to choose those that they share."
                )
    if columns is not None:
        labels = labels[labels.isin(columns)]
    return labels, [_agreed_dtype(label, streams, layouts) for label in labels]


def _agreed_dtype(label: Hashable, streams: list[Stream], layouts: list[SettledTypes]) -> Dtype:
    whole, origin = Seen(label, in_index=False), ""
    for stream, layout in zip(streams, layouts, strict=True):
        if not len(layout.counted):
            continue
        if label not in layout.labels:
            whole.note(np.full(1, np.nan))
            continue
        position = len(layout.index_names) + layout.labels.get_loc(label)
        seen, dtype = layout.seen[position], layout.dtypes[position]
        example = _example(seen, dtype)
        whole.widen(seen.low, seen.high)
        if seen.valid or not len(seen.blank[0]):
            whole.note(example, valid=True)
            origin = origin or f"{dtype} in {stream.name}"
        else:
            whole.note(example)
        try:
            _shared_dtype(whole)
        except NotLean:
            raise ValueError(
                f"Column {label!r} is {dtype} in {stream.name} but {origin}."
                " Pass dtype= to choose one, or columns= to leave it out."
            ) from None
    return _shared_dtype(whole) if whole.valid or whole.blank else np.dtype(object)


def _shared_dtype(whole: Seen) -> Dtype:
    """Numbers with no other type in common are floats, until it is known that those would round."""
    try:
        return whole.whole_dtype()
    except NotLean:
        if all(example.dtype.kind in "iuf" for example in whole.valid):
            return np.dtype(np.float64)
        raise
