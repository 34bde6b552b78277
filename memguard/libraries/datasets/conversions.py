"""Sizes the conversion of local files into the Arrow cache, and samples their rows."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from memguard import sources
from memguard.sources import Cost, Unsized
from memguard.sources.calls import local_path
from memguard.sources.lines import Records, Splitter
from memguard.sources.runs import spread
from memguard.sources.text import open_text
from memguard.words import count

# The rows at hand for a trial of a map's function, and the files that they come from.
_SAMPLE_BYTES, _SAMPLE_ROWS, _SAMPLED_FILES = 3_000_000, 12_000, 6
# The shares below are empirical: see the `load_dataset` cells in benchmarks/cells.
_ANY_CONVERSION, _ERROR = 12e6, 1.35
# The copies of a chunk that are held at once. A JSON array is parsed whole.
_COPIES = {"csv": 2.1, "parquet": 2.4, "json": 5, "text": 5}
_ARRAY_COPIES = 6.5
# What Arrow's allocator holds on to, for each byte of the other chunks and at most.
_HELD_SHARE, _MOST_HELD = 1.5, 100e6
# The share of the peak that stays resident. pandas' parser gives its memory back.
_RETAINED = 0.65


@dataclass(frozen=True)
class Converted:
    """What some files come to."""

    sample: Any
    rows: float
    # The most rows that are converted at once, and the copies of them.
    chunk_rows: float
    copies: float

    @property
    def row_bytes(self) -> float:
        return float(self.sample.nbytes / max(len(self.sample), 1))


def convert(kind: str, config: Any, files: Sequence[str]) -> Converted:
    """Sample the files of one split, as the builder of that kind and config would read them."""
    if kind not in _COPIES:
        raise Unsized(f"a first `load_dataset` of {kind} files can't be sized")
    sizes = {path: os.path.getsize(path) for path in map(local_path, files)}
    chosen = spread(list(sizes), _SAMPLED_FILES)
    parts = [_convert_file(kind, config, path, 1 / len(chosen)) for path in chosen]
    ratio = sum(sizes.values()) / max(sum(map(sizes.__getitem__, chosen)), 1)
    return Converted(
        pa.concat_tables((part.sample for part in parts), promote_options="permissive"),
        sum(part.rows for part in parts) * ratio,
        max(part.chunk_rows for part in parts),
        max(part.copies for part in parts),
    )


def _convert_file(kind: str, config: Any, path: str, share: float) -> Converted:
    def wanted(row_bytes: float) -> int:
        return math.ceil(min(_SAMPLE_BYTES / max(row_bytes, 1), _SAMPLE_ROWS) * share)

    copies = _COPIES[kind]
    if kind == "parquet":
        options = {"columns": config.columns, "filters": getattr(config, "filters", None)}
        load = sources.describe(pq.read_table, (path,), options)
        groups = pq.read_metadata(path)
        chunk = groups.row_group(0).num_rows if groups.num_row_groups else 0
        return Converted(load.sample(wanted(load.row_bytes)), load.rows, chunk, copies)
    if kind == "csv":
        options = {**config.pd_read_csv_kwargs, "chunksize": None}
        load = sources.describe(pd.read_csv, (path,), options)
        sample = pa.Table.from_pandas(load.sample(wanted(load.row_bytes)), preserve_index=False)
        return Converted(sample, load.rows, min(config.chunksize or math.inf, load.rows), copies)
    if getattr(config, "field", None) or getattr(config, "sample_by", "line") != "line":
        raise Unsized("a first `load_dataset` with `field` or `sample_by` can't be sized")
    text = open_text(path, encoding=config.encoding)
    if kind == "text":
        records = Records(text, Splitter(keep_blank=True), 0)
        lines = records.read(wanted(records.record_bytes))
        texts = [line.decode(text.encoding or config.encoding, "replace") for line in lines]
        sample, rows = pa.table({"text": pa.array(texts, pa.string())}), records.rows
    else:
        is_array = text.read(0, 1) == b"["
        options = {"lines": not is_array, "dtype": False, "convert_dates": False}
        load = sources.describe(pd.read_json, (path,), options)
        frame, rows = load.sample(wanted(text.size / max(load.rows, 1))), load.rows
        sample = pa.Table.from_pandas(frame, preserve_index=False)
        if is_array:
            return Converted(sample, rows, rows, _ARRAY_COPIES)
    return Converted(sample, rows, rows * min(config.chunksize / max(text.size, 1), 1), copies)


def cost_of(kind: str, splits: Sequence[Converted]) -> Cost:
    """What converting the splits takes, one after the other."""
    largest = max(splits, key=lambda split: split.chunk_rows * split.row_bytes * split.copies)
    chunk = largest.chunk_rows * largest.row_bytes
    peak, retained = _ANY_CONVERSION + chunk * largest.copies, _ANY_CONVERSION
    if kind != "csv":
        others = sum(split.rows * split.row_bytes for split in splits) - chunk
        peak += min(others * _HELD_SHARE, _MOST_HELD)
        retained = peak * _RETAINED
    cause = f"the files are converted for the cache, {count(largest.chunk_rows)} rows at a time"
    low, high = round(peak / _ERROR), round(peak * _ERROR)
    return Cost(round(peak), low, high, round(retained), cause, reusable=False)
