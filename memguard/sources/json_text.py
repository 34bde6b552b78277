"""The items of a JSON array in a large text, without parsing all of it."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from memguard.sources.load import Unsized
from memguard.sources.runs import RUNS, run_lengths, stretched
from memguard.sources.text import TextFile

_PROBE_BYTES = 2**13
_LONGEST_ITEM = 2**22
_HEAD_ERROR = 0.15
_LEAST_ERROR = 0.005
_BETWEEN = re.compile(r"\s*,\s*")
_FIRST_KEY = re.compile(rb'\{\s*"[^"\\]*"')
_STRUCTURE = re.compile(r'"(?:[^"\\]|\\.)*"?|[\[\]{},]')
_DECODER = json.JSONDecoder()


class JsonItems:
    """The items of an array that is the whole text. It has the interface of ``Records``."""

    def __init__(self, text: TextFile) -> None:
        self.text = text
        head = text.read(0, 2**12)
        self.start = len(head) - len(head[head.index(b"[") + 1 :].lstrip())
        first, size = self._take(self.start, 16)
        if not first:
            raise Unsized("one item of the JSON array is too long to sample")
        self.record_bytes = size / len(first)
        # In the middle of the text, an item is known by what comes before it and by its first key.
        key = _FIRST_KEY.match(first[0])
        gap = text.read(self.start + len(first[0]), 256)
        self._opening = key and gap[: len(gap) - len(gap.lstrip(b", \t\r\n"))] + key[0]
        self._keys = set(json.loads(first[0])) if key else set()
        length = text.reach - self.start
        places = [self._find(self.start + length * run // RUNS) for run in range(1, RUNS)]
        self._starts = sorted({self.start, *filter(None, places)})
        count = max(4, int(_PROBE_BYTES * RUNS / len(self._starts) / self.record_bytes))
        probes = [self._take(start, count) for start in self._starts]
        density = np.array([len(items) / size for items, size in probes if items])
        self.record_bytes = float(1 / density.mean())
        self.rows = round((text.size - self.start) / self.record_bytes)
        everywhere = len(self._starts) > RUNS // 2 and text.reach >= text.size
        noise = 3 * density.std() / density.mean() / np.sqrt(len(density))
        self.error = float(
            max(_LEAST_ERROR, noise) + text.size_error + _HEAD_ERROR * (not everywhere)
        )
        self.basis = f"the file's size and {'a sample' if everywhere else 'the start'} of its items"

    def _find(self, offset: int) -> int | None:
        if not self._opening:
            return None
        data = self.text.read(offset, int(_PROBE_BYTES + 4 * self.record_bytes))
        for match in re.finditer(re.escape(self._opening), data):
            start = offset + match.start() + self._opening.index(b"{")
            items, _ = self._take(start, 2)
            # An object nested in an item may start the same way, but has other keys.
            keys = [set(json.loads(item)) for item in items if item.startswith(b"{")]
            if len(keys) == 2 and all(2 * len(k & self._keys) > len(k | self._keys) for k in keys):
                return start
        return None

    def _take(self, offset: int, count: int) -> tuple[list[bytes], int]:
        """Up to ``count`` items from ``offset``, and the bytes that they span."""
        items: list[bytes] = []
        start, size = offset, int(count * getattr(self, "record_bytes", 256) * 1.2) + 256
        while len(items) < count:
            # Latin-1 keeps offsets in characters equal to those in bytes.
            data, at = self.text.read(offset, size).decode("latin-1"), 0
            while len(items) < count:
                try:
                    end = _DECODER.raw_decode(data, at)[1]
                except ValueError:
                    break
                after = _BETWEEN.match(data, end)
                if not after and data[end : end + 64].lstrip().startswith("]"):
                    return [*items, data[at:end].encode("latin-1")], offset + end - start
                if not after or after.end() == len(data):
                    break
                items.append(data[at:end].encode("latin-1"))
                at = after.end()
            offset += at
            if not at:
                if len(data) < size or size > _LONGEST_ITEM:
                    break
                size *= 4
        return items, offset - start

    def read(self, count: int) -> list[bytes]:
        if count >= self.rows * (1 - self.error) or len(self._starts) < RUNS:
            lengths = [-(-count // len(self._starts))] * len(self._starts)
            runs = (
                [(self.start, count)]
                if 2 * count > self.rows
                else zip(self._starts, lengths, strict=True)
            )
        else:
            runs = zip(self._starts, run_lengths(count), strict=True)
        items = [item for start, length in runs for item in self._take(start, length)[0]]
        return [items[at] for at in stretched(len(items), count)]


def parse_start(text: TextFile, size: int) -> tuple[Any, int]:
    """The value that the first bytes of a text would be if it ended there, and their number."""
    data = text.read(0, size).decode("latin-1")
    closers, cut, closing = [], 0, ""
    for match in _STRUCTURE.finditer(data):
        token = match[0]
        if token in ("[", "{"):
            closers.append("]" if token == "[" else "}")
        elif token in ("]", "}"):
            closers.pop()
        elif token == ",":
            cut, closing = match.start(), "".join(closers)
    if not cut:
        raise Unsized("the JSON text starts with one very long value")
    return json.loads(data[:cut].encode("latin-1") + closing[::-1].encode()), cut
