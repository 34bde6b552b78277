"""``batches``: shuffled training batches from files that don't fit in memory together."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from typing import Any

import pandas as pd

from memguard import host
from memguard.readers.batch_forms import Frames, Pairs, row_bytes
from memguard.readers.calls import naming, quiet
from memguard.readers.chunking import chunks, streams_of
from memguard.readers.discovery import paths_in
from memguard.readers.epochs import Batches
from memguard.readers.long_integers import FLOAT64_LIMIT, bounds_of
from memguard.readers.parts import NotLean, arrays_of
from memguard.readers.progress import LoadProgress
from memguard.readers.spool import Spool
from memguard.readers.streams import Stream
from memguard.sizes import MB, parse_size

DEFAULT_BUFFER = 64 * MB
_SHARE_OF_FREE = 1 / 4
_LEAST_BUFFER = 4 * MB
_LEAST_BLOCKS_IN_BUFFER = 512
# Parsing a piece of text takes several times the memory of its rows.
_PIECES_IN_BUFFER = 8
_PIECE_BYTES = (MB // 4, 8 * MB)
HEAD_ROWS = 200
_HEAD_FILES = 3


def batches(
    source: Any,
    *,
    target: Hashable | list[Hashable] | None = None,
    columns: Sequence[Hashable] | None = None,
    batch_size: int = 256,
    shuffle: bool = True,
    seed: int = 0,
    buffer: str | int | None = None,
    reader: Callable[..., Any] | None = None,
    **options: Any,
) -> Batches:
    """Training batches from CSV, Parquet or JSON-lines files. Each loop over them is one epoch.

    An epoch has every row once, in a new order that ``seed`` decides, and ``len()`` batches.
    With ``target``, a column or a list of them, a batch is ``(X, y)``: NumPy arrays, with
    ``columns`` (by default all the others) as float32, which must hold their whole numbers.
    Without it a batch is a DataFrame.

    The files are parsed now, once, into a temporary file on disk. An epoch draws small blocks from
    all over that, and mixes them in ``buffer`` of memory: a size such as ``"200MB"``, by default
    64 MB or a quarter of what is free if that is less. ``source``, ``reader`` and ``options`` are
    as for ``chunks``.
    """
    check_arguments(target, columns, batch_size, seed, options)
    size = buffer_bytes(buffer)
    features = None if columns is None else list(columns)
    wanted = columns_to_read(target, features)
    if isinstance(source, Iterator) and not hasattr(source, "read"):
        # As from `Path.glob`, whose order is the file system's.
        source = sorted(source)
    source = source if reader is None else with_glob_expanded(source)
    several = isinstance(source, list | tuple) and len(source) > 1
    name = f"{source[0]} (and {len(source) - 1:,} more)" if several else str(source)[:200]

    def spooled(frames: Iterable[pd.DataFrame]) -> Batches:
        spool = Spool(size // _LEAST_BLOCKS_IN_BUFFER)
        form: Frames | Pairs | None = None
        with LoadProgress(name, None, " rows") as bar:
            done = 0
            for frame in frames:
                if len(frame):
                    form = form or form_for(frame, target, features, name)
                    spool.append(*form.pack(frame))
                    bar.reach(done := done + len(frame))
                del frame
        if form is None:
            raise ValueError(f"{name} has no rows.")
        if isinstance(form, Pairs):
            form.check_integers()
        return Batches(spool, form, int(batch_size), int(seed) if shuffle else None, size)

    try:
        first = paths_in(source)[:_HEAD_FILES] if reader is None else source
        head = head_of(streams_of(first, wanted, reader, options, HEAD_ROWS))
        rows = piece_rows(size, 1 if head is None else row_bytes(head))
        if target is not None:
            try:
                return spooled(_numbers(streams_of(source, wanted, reader, options, rows), wanted))
            except _NeedsSurvey:
                pass
        return spooled(chunks(source, rows=rows, columns=wanted, reader=reader, **options))
    except NotLean as reason:
        raise ValueError(f"{name} can't be read in batches: {reason}.") from None
    except (TypeError, ValueError) as error:
        if str(error).startswith("chunks "):
            error.args = (str(error).replace("chunks", "batches", 1),)
        raise


def with_glob_expanded(source: Any) -> Any:
    """A ``reader`` takes one file at a time. Text that matches no file may be a query."""
    pattern = isinstance(source, str | os.PathLike) and not os.path.exists(source)
    found = pattern and glob.glob(os.path.expanduser(source), recursive=True)
    return paths_in(source) if found else source


def check_arguments(
    target: Any, columns: Any, batch_size: Any, seed: Any, options: dict[str, Any]
) -> None:
    if not (pd.api.types.is_integer(batch_size) and batch_size > 0):
        raise ValueError(f"batch_size= takes a positive whole number, not {batch_size!r}.")
    if not (pd.api.types.is_integer(seed) and seed >= 0):
        raise ValueError(f"seed= takes a whole number, 0 or more, not {seed!r}.")
    if isinstance(columns, str):
        raise TypeError(f"columns= takes a list, such as [{columns!r}].")
    if isinstance(columns, Sized) and not len(columns):
        raise ValueError("columns= is empty. Leave it out to get them all.")
    if not isinstance(target, Hashable) and not (isinstance(target, list) and target):
        raise TypeError("target= takes the name of a column, or a list of names.")
    for name in {"chunksize", "iterator", "rows"} & options.keys():
        raise TypeError(f"batches takes batch_size= instead of {name}=.")


def buffer_bytes(buffer: str | int | None) -> int:
    if buffer is None:
        return max(min(DEFAULT_BUFFER, int(host.budget().free * _SHARE_OF_FREE)), _LEAST_BUFFER)
    size = parse_size(buffer)
    return max(size.resolve(detected=host.budget().limit if size.kind == "share" else 0, used=0), 1)


def columns_to_read(target: Any, features: list[Hashable] | None) -> list[Hashable] | None:
    if features is None or target is None:
        return features
    return list(dict.fromkeys([*features, *(target if isinstance(target, list) else [target])]))


def form_for(
    model: pd.DataFrame, target: Any, features: list[Hashable] | None, source: str
) -> Frames | Pairs:
    return Frames(model) if target is None else Pairs(model, target, features, source)


def piece_rows(buffer: int, bytes_a_row: float) -> int:
    """How many rows are parsed at a time."""
    least, most = _PIECE_BYTES
    return max(int(min(max(buffer / _PIECES_IN_BUFFER, least), most) / bytes_a_row), 1)


def head_of(streams: list[Stream]) -> pd.DataFrame | None:
    for stream in streams:
        with quiet(), naming(stream.name), closing(stream.frames()) as frames:
            head = next(frames)
        stream.rewind()
        if len(head):
            return head
    return None


class _NeedsSurvey(Exception):
    """The files aren't all alike and all numbers, so `chunks` has to settle their dtypes first."""


def _numbers(streams: list[Stream], wanted: list[Hashable] | None) -> Iterator[pd.DataFrame]:
    """Pieces with their own dtypes, which saves a pass over text files."""
    labels = None
    is_boolean: dict[Hashable, bool] = {}
    for stream in streams:
        if stream.needs_survey:
            raise _NeedsSurvey
        with naming(stream.name), closing(stream.frames()) as frames:
            for frame in frames:
                labels = set(wanted or frame.columns) if labels is None else labels
                chosen = frame if wanted is None else frame.loc[:, frame.columns.isin(labels)]
                plain = not len(frame) or _are_plain_numbers(chosen, is_boolean)
                if stream.stale or not plain or set(chosen.columns) != labels:
                    stream.rewind()
                    raise _NeedsSurvey
                yield chosen
                del frame, chosen


def _are_plain_numbers(piece: pd.DataFrame, is_boolean: dict[Hashable, bool]) -> bool:
    """Whether the other pieces can't change what this one's values are."""
    for label, values in zip(piece.columns, arrays_of(piece), strict=True):
        kind = values.dtype.kind
        if kind not in "biuf" or is_boolean.setdefault(label, kind == "b") != (kind == "b"):
            return False
        if max(map(abs, bounds_of(values))) >= FLOAT64_LIMIT:
            return False
    return True
