"""The parts of the private API of `datasets` that memguard uses, and what varies by version."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from memguard.rehearsal.model.findings import CannotRehearse

# Any name will do: a given one spares hashing the table or the function.
FINGERPRINT = "rehearsal"
# The attributes through which a cell can reach the whole Arrow table.
TABLE_ATTRIBUTES = ("data", "_data")
_FORMAT = ("_format_type", "_format_kwargs", "_format_columns", "_output_all_columns")


def _attribute(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise CannotRehearse("memguard can't take rows from this version of datasets") from None


def arrow_slice(dataset: Any, rows: slice) -> Any:
    """An Arrow table of some neighbouring rows, which shares the dataset's buffers."""
    if rows.start == rows.stop:
        return _attribute(dataset.data, "table").slice(0, 0)
    query = _attribute(sys.modules.get("datasets.formatting"), "query_table")
    return query(dataset.data, rows, indices=_attribute(dataset, "_indices"))


def with_table(dataset: Any, table: Any) -> Any:
    """A dataset in memory with that table's rows, and this one's features and format."""
    in_memory = _attribute(sys.modules.get("datasets.table"), "InMemoryTable")(table)
    made = type(dataset)(in_memory, dataset.info, dataset.split, fingerprint=FINGERPRINT)
    for name in _FORMAT:
        setattr(made, name, _attribute(dataset, name))
    return made


def dataset_of(table: Any, features: Any) -> Any:
    """A dataset in memory of that table's rows, cast to the features if there are any."""
    datasets = sys.modules["datasets"]
    table = table.replace_schema_metadata()
    if features:
        table = _attribute(datasets.table, "table_cast")(table, features.arrow_schema)
    return datasets.Dataset(table, fingerprint=FINGERPRINT)


def parts_of(split: Any, lengths: dict[str, int]) -> list[tuple[str, int]]:
    """The splits that `train[:10%]+test` or the like names, and the rows that it takes of each."""
    reading = _attribute(sys.modules["datasets"], "ReadInstruction")
    spec = "+".join(lengths) if str(split) == "all" else str(split)
    parts = _attribute(reading.from_spec(spec), "to_absolute")(lengths)
    return [(p.splitname, len(range(lengths[p.splitname])[p.from_ : p.to])) for p in parts]


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Keep a builder from asking the Hub anything, telling it of a load, or locking the cache."""
    config, builders = sys.modules["datasets"].config, sys.modules["datasets"].builder
    before = _attribute(config, "HF_HUB_OFFLINE"), _attribute(builders, "FileLock")
    config.HF_HUB_OFFLINE, builders.FileLock = True, contextlib.nullcontext
    try:
        yield
    finally:
        config.HF_HUB_OFFLINE, builders.FileLock = before


def starts_one_worker() -> bool:
    """Whether `num_proc=1` starts a process. Before datasets 4.1 it meant the kernel itself."""
    major, minor, *_ = sys.modules["datasets"].__version__.split(".")
    return (int(major), int(minor)) >= (4, 1)
