"""What the lean readers need beyond their result, for the forecaster."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from memguard.lean import parquet_fill, readers
from memguard.lean.calls import split_call
from memguard.lean.parquet_plan import Plan
from memguard.sizes import MB


def working_memory(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> int | None:
    """The resident bytes that a call of a lean reader needs at its peak beyond its result.

    None if the call will be handed to pandas. Reads only metadata and the heads of files.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if function is readers.read_many:
                paths, options = split_call(function, args, kwargs)
                reader = readers.pandas_reader(options.pop("reader"))
                options.pop("ignore_index", None)
                if reads_part_by_part(reader, options):
                    return 0
            else:
                reader = readers.pandas_reader(function)
                path, options = split_call(reader, args, kwargs)
                paths = [path]
            if reader is pd.read_parquet:
                plans = [Plan(path, options) for path in paths]
                return parquet_fill.workers_for(plans[0].rows) * parquet_fill.WORKER_BYTES
            for path in paths:
                readers.stream_for(reader, path, options)
            return 30 * MB
    except readers.PARQUET_FAILURES:
        return None


def reads_part_by_part(reader: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    """Whether ``read_many`` calls this reader on each path, instead of a lean one of its own."""
    return readers.pandas_reader(reader) not in (pd.read_parquet, pd.read_csv, pd.read_table)
