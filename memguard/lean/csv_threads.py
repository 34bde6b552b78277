"""The pieces of a CSV, parsed ahead on several cores.

Each thread has a parser of pandas' own, which is shown the header and then some of the pieces. They
are the very pieces that one parser would cut, so values and types can't differ. Cuts are guessed by
counting lines, and each is proved by the parser stopping exactly there. From a wrong guess on, one
thread reads the rest; after an error, the ordinary parser takes over and raises it.

Threads retire as the frame grows, so that their buffers only use room that the frame takes later.
"""

from __future__ import annotations

import codecs
import math
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import pandas as pd
import pyarrow as pa
from pandas.io.common import infer_compression

from memguard.host import proc
from memguard.host.native import release_unused
from memguard.lean.calls import quiet
from memguard.lean.csv_text import Feed, piece_ends
from memguard.lean.parts import NotLean, arrays_of, is_flat

MIN_FILE_BYTES = 16 * 1024**2
# A thread that has ended leaves about this many pieces' worth in its heap, where it can't be freed.
_PIECES_LEFT_BEHIND = 1.3
# The share of the frame that threads beyond the second may leave behind.
_EXTRA_SHARE = 0.03
_MAX_THREADS = 8
# More rows than a parser looks at to understand the header.
_HEAD_ROWS = 4
_PARSER_A_FIELD = 16
_STACK = 8 * 1024**2
# A guess, until the first piece has been seen.
_BYTES_A_VALUE = 8
_SERIAL_ONLY = ("nrows", "converters", "lineterminator", "memory_map")


def thread_count() -> int:
    """The cores that Arrow would use, within pandas' own setting."""
    allowed = getattr(pd.options.mode, "max_threads", None)
    return int(min(pa.cpu_count(), allowed or _MAX_THREADS))


def can_split(path: str, size: int, options: Mapping[str, Any]) -> bool:
    """Whether a parser can start in the middle of this file, and it is worth having one do so."""
    skipped, compression = options.get("skiprows"), options.get("compression", "infer")
    return (
        size >= MIN_FILE_BYTES
        and thread_count() > 1
        and all(options.get(name) in (None, False) for name in _SERIAL_ONLY)
        and (skipped is None or pd.api.types.is_integer(skipped))
        # The warning gives a line's number.
        and options.get("on_bad_lines", "error") in ("error", "skip")
        and codecs.lookup(options.get("encoding") or "utf-8").name in ("utf-8", "utf-8-sig")
        and not isinstance(compression, Mapping)
        and infer_compression(path, compression) is None
        and not _is_marked_twice(path)
    )


def _is_marked_twice(path: str) -> bool:
    """pandas' decoder drops one byte-order mark and its parser another. A feed has no decoder."""
    with open(path, "rb") as file:
        return file.read(6) == 2 * codecs.BOM_UTF8


def working_memory(fields: int, values: int, text: int, pieces: float) -> int:
    """The bytes beyond the frame, for pieces with so many fields, values kept and bytes of text."""
    piece = _BYTES_A_VALUE * values
    left_behind = _PIECES_LEFT_BEHIND * piece * (_most_lanes(pieces) - 2)
    return _lane_bytes(fields, text, piece) + int(left_behind)


def _most_lanes(pieces: float) -> int:
    return min(2 + int(_EXTRA_SHARE * pieces / _PIECES_LEFT_BEHIND), thread_count())


def _lane_bytes(fields: int, text: int, piece: int) -> int:
    """A parser's copy of the text and its offsets, a piece being made and one being taken."""
    return _PARSER_A_FIELD * fields + text + 2 * piece


def piece_at_a_time(engine: Any) -> Any:
    """Spare pandas' C parser the joining of pieces that it won't have. Gives its native reader."""
    engine.low_memory = False
    if hasattr(engine._reader, "trim_after_read"):  # from pandas 3.1
        engine._reader.trim_after_read = False
    return engine._reader


class _WrongCut(Exception):
    """The lines of a piece weren't a row each."""


class _Lane:
    """A parser and the thread that runs it.

    The parser is never closed, only dropped: after a second interrupt its thread may still run.
    """

    def __init__(self, path: str) -> None:
        self._file = open(path, "rb")  # noqa: SIM115
        self._thread = ThreadPoolExecutor(1, "memguard-csv")
        self.feed = Feed(self._file)
        self.waiting = 0
        self._native: Any = None

    def open(self, open_parser: Callable[[Feed], Any]) -> None:
        self._native = piece_at_a_time(self._call(open_parser, self.feed)._engine)

    def skip_head(self) -> tuple[int, list[Any]]:
        """Read past the header and the first rows. Gives their end, and their columns."""
        columns = list(self._call(self._native.read, _HEAD_ROWS).values())
        if not self.feed.used_exactly:
            raise NotLean("its first rows don't end with a line")
        return self.feed.position, columns

    def start(self, rows: int, start: int, end: int) -> Future[Any]:
        self.waiting += 1
        return self._thread.submit(self._between, rows, start, end)

    def start_next(self, rows: int) -> Future[Any]:
        return self._thread.submit(self._next, rows)

    def close(self) -> None:
        self.feed.stop()
        self._thread.shutdown(cancel_futures=True)
        self._file.close()
        self._native = None

    def _call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Not in the caller's thread, where pandas can turn an interrupt into a ParserError."""
        with quiet():
            return self._thread.submit(function, argument).result()

    def _next(self, rows: int) -> Any:
        """The next piece, or None at the end of the file."""
        native, self._native = self._native, None  # A parser that has failed is not run again.
        with suppress(StopIteration):
            piece, self._native = native.read(rows), native
            return piece
        return None

    def _between(self, rows: int, start: int, end: int) -> Any:
        self.feed.send(start or self.feed.position, end)
        try:
            piece = self._next(rows)
        except ValueError:  # such as a quote that is still open at the cut
            if not self.feed.overrun:
                raise
        if not self.feed.used_exactly:
            raise _WrongCut
        return piece


class ReadAhead:
    """Stands in for the native reader inside pandas' parser, which still makes each frame."""

    def __init__(
        self, native: Any, path: str, rows: int, text: int, open_parser: Callable[[Feed], Any]
    ) -> None:
        self._native, self._path, self._rows, self._open_parser = native, path, rows, open_parser
        self._text = text
        self._lanes: list[_Lane] = []
        self._pieces: Generator[Any, None, None] | None = self._in_threads()
        self._taken = 0
        self._piece_text = self._piece_frame = 1
        # Where the pieces that were taken end.
        self.position = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def read(self, rows: int) -> Any:
        if self._pieces is not None:
            try:
                piece = next(self._pieces, None)
            except MemoryError:
                raise
            except Exception:  # Only a parser that has seen every line can say what is wrong.
                self.stop()
            else:
                if piece is None:
                    raise StopIteration
                self._taken += 1
                return piece
        while self._taken:
            self._taken -= 1
            with quiet():
                self._native.read(self._rows)
        return self._native.read(rows)

    def note(self, frame: pd.DataFrame) -> None:
        """Learn from the first piece how large the frame will be, and so what room there is."""
        if self._taken == 1:
            self._piece_frame = frame.index.nbytes + sum(a.nbytes for a in arrays_of(frame))

    def stop(self) -> None:
        if self._pieces is not None:
            self._pieces.close()
        self._pieces = None

    def _in_threads(self) -> Generator[Any, None, None]:
        try:
            head, columns = self._new_lane(0).skip_head()
            self._retire(self._lanes)
            self._piece_frame = _BYTES_A_VALUE * self._rows * len(columns)
            with suppress(_WrongCut), open(self._path, "rb", buffering=0) as file:
                ends = piece_ends(file, head, self._rows - _HEAD_ROWS, self._rows)
                self._piece_text = next(ends, 0)
                self._check_room(has_text=not all(is_flat(column.dtype) for column in columns))
                yield from self._up_to_each(chain([self._piece_text], ends))
            if any(lane.waiting for lane in self._lanes):
                self._retire(self._lanes)
            self._retire(self._lanes[1:])
            yield from self._to_the_end()
        finally:
            self._retire(self._lanes)

    def _up_to_each(self, ends: Iterator[int]) -> Iterator[Any]:
        running: deque[tuple[_Lane, int, Future[Any]]] = deque()
        start = 0
        taken: list[Any] = []
        while True:
            count = self._lanes_allowed()
            # With a second piece in its queue, a thread needn't wait for this one.
            while len(running) < 2 * count - 1 and (end := next(ends, None)):
                self._piece_text = max(self._piece_text, end - start)
                if len(self._lanes) < count and all(lane.waiting for lane in self._lanes):
                    self._new_lane(start)
                lane = min(self._lanes[:count], key=lambda lane: lane.waiting)
                running.append((lane, end, lane.start(self._rows, start, end)))
                start, count = end, self._lanes_allowed()
            self._retire([lane for lane in self._lanes[count:] if not lane.waiting])
            if taken:
                yield taken.pop()
            if not running:
                return
            taken.append(running[0][2].result())
            lane, self.position = running.popleft()[:2]
            lane.waiting -= 1

    def _to_the_end(self) -> Iterator[Any]:
        lane = self._lanes[0] if self._lanes else self._new_lane(self.position)
        lane.feed.send(self.position or lane.feed.position, None)
        future = lane.start_next(self._rows)
        while (piece := future.result()) is not None:
            self.position = lane.feed.position
            future = lane.start_next(self._rows)
            yield piece

    def _check_room(self, *, has_text: bool) -> None:
        """A thread maps about twice what it uses, and that stays mapped after it has ended."""
        if not self._piece_text:
            raise NotLean("it has only one piece")
        pieces = self._text / self._piece_text
        frame = pieces * self._piece_frame + self._text * has_text
        if frame + _most_lanes(pieces) * (2 * self._lane_bytes() + _STACK) > _address_room():
            raise NotLean("threads might not fit under the limit")

    def _lane_bytes(self) -> int:
        fields = self._rows * self._native.table_width
        return _lane_bytes(fields, self._piece_text, self._piece_frame)

    def _lanes_allowed(self) -> int:
        room = max(self._text - self.position, 0) / self._piece_text * self._piece_frame
        lane = self._lane_bytes()
        # Huge pages can take half of the room ahead of time; a second thread is worth that risk.
        return min(1 + int(room / lane + 1) // 2, _most_lanes(self._text / self._piece_text))

    def _new_lane(self, start: int) -> _Lane:
        self._lanes.append(lane := _Lane(self._path))
        lane.open(self._open_parser)
        if start:
            lane.skip_head()
        return lane

    def _retire(self, lanes: list[_Lane]) -> None:
        for lane in lanes:
            lane.feed.stop()
        for lane in lanes:
            lane.close()
        if lanes and self.position:
            release_unused()
        self._lanes = [lane for lane in self._lanes if lane not in lanes]


def _address_room() -> float:
    """What this process may still map, under the guard or a ``ulimit``."""
    if sys.platform != "linux":
        return math.inf
    import resource

    try:  # Not `getrlimit`, from which the guard hides its own limit.
        data, total = (
            resource.prlimit(0, k)[0] for k in (resource.RLIMIT_DATA, resource.RLIMIT_AS)
        )
    except OSError:
        return math.inf
    if total != resource.RLIM_INFINITY:
        return 0
    own = None if data == resource.RLIM_INFINITY else proc.status(os.getpid())
    return math.inf if own is None else data - own.data


@contextmanager
def reading_ahead(
    parser: Any, path: str, rows: int, text: int, open_parser: Callable[[Feed], Any]
) -> Iterator[ReadAhead | None]:
    """Meanwhile ``parser.get_chunk(rows)`` takes its pieces from threads, if it is the C parser."""
    native = getattr(parser._engine, "_reader", None)
    if native is None or rows <= _HEAD_ROWS:
        yield None
        return
    ahead = parser._engine._reader = ReadAhead(native, path, rows, text, open_parser)
    # pandas saves and restores the warning filters here and there, which threads do out of turn.
    with warnings.catch_warnings():
        try:
            yield ahead
        finally:
            ahead.stop()
            parser._engine._reader = native
