"""Parses a large JSON text in little memory: its long arrays and objects are read in part."""

from __future__ import annotations

import itertools
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from memguard.sources.documents import WHOLE_BYTES, Document, Effort
from memguard.sources.load import Unsized
from memguard.sources.runs import RUNS, spread
from memguard.sources.text import TextFile

_BLOCK_BYTES = 2**17
_SHORT_BYTES = 2**16
# An object with up to this many keys keeps them all.
_FEW_KEYS = 64
# The text that is read for each item that is asked for. Fewer are read where they are longer.
_ITEM_BYTES = 128
# The error in the length of a container that is taken to last to the end of the text.
_START_ERROR = 0.3
_MARKS = re.compile(rb'["\[\]{},]')
_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = bytes(1 if code in b"[{" else 255 if code in b"]}" else 0 for code in range(256))
_KEY = re.compile(rb'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*|\s*\}')


class _Survey(NamedTuple):
    """A container's number of items, the offsets of some, and its last offset if that was met."""

    items: int
    starts: list[int]
    last: int | None


class _Scanner:
    """Finds a container's own commas and its end, in blocks of text from the start of an item."""

    def __init__(self) -> None:
        self._depth, self._quoted = 0, False

    def scan(self, data: bytes) -> tuple[Any, int | None]:
        """The commas and the end, as numbers of marks, which ``offset_of`` turns into offsets."""
        self._data = data.replace(b"\\\\", b"  ").replace(b'\\"', b"  ") if b"\\" in data else data
        marks = self._data.translate(None, _OTHER_BYTES) + b" "
        codes = np.frombuffer(marks, np.uint8)
        outside = np.logical_xor.accumulate(codes == ord('"')) == self._quoted
        steps = np.frombuffer(marks.translate(_STEPS), np.int8) * outside
        depths = np.cumsum(steps, dtype=np.int32) + self._depth
        self._depth, self._quoted = int(depths[-1]), not outside[-1]
        end = int(np.argmax(depths < 0)) if depths.min() < 0 else None
        return np.flatnonzero(((codes == ord(",")) & outside & (depths == 0))[:end]), end

    def offset_of(self, mark: int) -> int:
        return next(itertools.islice(_MARKS.finditer(self._data), mark, None)).start()


def parse(text: TextFile, effort: Effort) -> Document:
    parser, head = _Parser(text, effort), text.read(0, _SHORT_BYTES)
    parser.document.value, _ = parser.value(len(head) - len(head.lstrip(b"\xef\xbb\xbf \t\r\n")))
    return parser.document


class _Parser:
    def __init__(self, text: TextFile, effort: Effort) -> None:
        self._text, self._effort = text, effort
        self.document = Document()

    def _loads(self, data: bytes) -> Any:
        return json.loads(data.decode(self._text.encoding or "utf-8"))

    def value(self, at: int) -> tuple[Any, int | None]:
        """The value at an offset, and the offset after it, if that could be found."""
        self._effort.check()
        data = self._text.read(at, _SHORT_BYTES)
        with suppress(ValueError):
            # Latin-1 keeps offsets in characters equal to those in bytes.
            length = json.JSONDecoder().raw_decode(data.decode("latin-1"))[1]
            return self._loads(data[:length]), at + length
        if data[:1] not in (b"[", b"{"):
            raise Unsized("it has a very long string, or isn't JSON")
        return (data[:1] == b"{" and self._few_keys(at)) or self._long(at, data[:1])

    def _few_keys(self, start: int) -> tuple[Any, int | None] | None:
        at: int | None = start
        found: dict[str, Any] = {}
        cut = dict(self.document.cut)
        while at is not None:
            key = _KEY.match(self._text.read(at, _SHORT_BYTES))
            if not key or len(found) > _FEW_KEYS:
                self.document.cut = cut
                return None
            if not key[1]:
                return found, at + key.end()
            found[self._loads(key[1])], at = self.value(at + key.end())
        return found, None

    def _long(self, at: int, opener: bytes) -> tuple[Any, int | None]:
        if at not in self._effort.surveys:
            self._effort.surveys[at] = self._survey(at + 1)
        items, starts, last = self._effort.surveys[at]
        size = (last or self._text.size) - at
        if last and size <= WHOLE_BYTES:
            return self._loads(self._text.read(at, size + 1)), last + 1
        wanted = min(self._effort.items * _ITEM_BYTES, self._effort.memory // 8)
        wanted = min(wanted, 2 * self._effort.items * size // items)
        if size / items > self._effort.memory / 32:
            raise Unsized("its items are too large to try")
        starts = spread(starts, min(RUNS, max(2, wanted * items // size // 2)))
        length = max(wanted // len(starts), 2 * size // items)
        runs = b",".join(filter(None, (self._run(start, length) for start in starts)))
        if not (value := self._loads(opener + runs + (b"]" if opener == b"[" else b"}"))):
            raise Unsized("its items are too large to try")
        if items > len(value):
            self.document.cut[id(value)] = value, items - len(value), 0 if last else _START_ERROR
        return value, last and last + 1

    def _run(self, start: int, length: int) -> bytes:
        """The whole items within that length."""
        data, scanner = self._text.read(start, length), _Scanner()
        commas, end = scanner.scan(data)
        marks = [*commas[-1:]] if end is None else [end]
        return data[: scanner.offset_of(marks[0])] if marks else b""

    def _survey(self, first: int) -> _Survey:
        scanner, at, items, starts = _Scanner(), first, 1, [first]
        # A block never ends inside an escape.
        while data := self._text.read(at, _BLOCK_BYTES).rstrip(b"\\"):
            commas, end = scanner.scan(data)
            items += len(commas)
            if len(commas) and at > first:
                starts.append(at + scanner.offset_of(commas[0]) + 1)
            if end is not None:
                return _Survey(items, starts, at + scanner.offset_of(end))
            at += len(data)
            if self._effort.is_late():
                break
        return _Survey(round(items * (self._text.size - first) / (at - first)), starts, None)
