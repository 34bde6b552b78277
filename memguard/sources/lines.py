"""Records in a text: how many there are, and runs of them from all over it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from memguard.sources.load import Unsized
from memguard.sources.runs import RUNS, Positions, run_lengths, run_starts, stretched
from memguard.sources.text import TextFile
from memguard.values.objects import deep_bytes

# Lines are counted up to this size, and estimated from probes beyond it.
_COUNTED_BYTES = 32 * 2**20
# Rows are picked from a text of up to this size.
_PICKED_BYTES = 2**30
_BLOCK_BYTES = 2**18
_PROBES = 64
_PROBE_BYTES = 2**13
_LONGEST_RECORD = 2**24
# How far the records at the start of a text are taken to be from the rest in length.
_HEAD_ERROR = 0.12
_LEAST_ERROR = 0.002


class Splitter:
    """Where records end. A newline inside quotes ends none."""

    def __init__(
        self,
        newline: bytes = b"\n",
        separator: bytes = b"",
        quote: bytes = b"",
        escape: bytes = b"",
        comment: bytes = b"",
        keep_blank: bool = False,
    ) -> None:
        self.newline, self.separator, self.quote = newline, separator, quote
        self.comment, self.keep_blank = comment, keep_blank
        self.quoted: re.Pattern[bytes] | None = None
        if quote:
            mark, slash = re.escape(quote), re.escape(escape)
            plain = b"[^" + mark + slash + b"]*"
            special = mark * 2 + (b"|" + slash + b"." if escape else b"")
            # A quote opens a field only at the field's start: 5" nails is plain text.
            opening = mark + b"(?<![^" + re.escape(separator + newline) + b" ]" + mark + b")"
            body = plain + b"(?:(?:" + special + b")" + plain + b")*"
            self.quoted = re.compile(opening + body + b"(" + mark + b"|\\Z)", re.DOTALL)
            ending = b"(?![^" + re.escape(separator) + b"\\s])"
            self._whole_field = re.compile(opening + body + mark + ending, re.DOTALL)

    def split(self, data: bytes, at_end: bool) -> list[bytes]:
        """The whole records in ``data``, which starts with one, each without its newline."""
        lines = data.split(self.newline)
        if self.quoted and self.quote in data:
            lines = self._join_quoted(data, lines)
        last = lines.pop()
        return [*lines, last] if at_end and last else lines

    def _join_quoted(self, data: bytes, lines: list[bytes]) -> list[bytes]:
        assert self.quoted
        raw = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(raw == self.newline[0])
        quotes_before = np.searchsorted(np.flatnonzero(raw == self.quote[0]), ends)
        if not (quotes_before % 2).any():
            return lines
        spans = np.array([match.span() for match in self.quoted.finditer(data)]).reshape(-1)
        outside: list[int] = ends[np.searchsorted(spans, ends, side="right") % 2 == 0].tolist()
        starts = [0, *(end + 1 for end in outside)]
        return [data[a:b] for a, b in zip(starts, [*outside, len(data)], strict=True)]

    def rows(self, records: list[bytes]) -> list[bytes]:
        """Those of the records that are neither blank nor comments."""
        if not self.keep_blank:
            blanks = b" \t\r".replace(self.separator or b"\0", b"")
            records = [record for record in records if record.strip(blanks)]
        if self.comment:
            records = [record for record in records if not record.startswith(self.comment)]
        return records

    def shape(self, record: bytes) -> int:
        """The number of separators outside quotes, or -1 where a quote is left over."""
        if self.quoted and self.quote in record:
            record = self._whole_field.sub(b"", record)
            if self.quote in record:
                return -1
        return record.count(self.separator)


def walk(
    text: TextFile, splitter: Splitter, offset: int, guess: int = 2**12
) -> Iterator[list[bytes]]:
    """Lists of records from ``offset``, where one starts, as far as the text can be reached."""
    while offset < text.reach:
        data = text.read(offset, guess)
        ends = offset + len(data) >= text.reach or not data
        records = splitter.split(data, ends and text.reach >= text.size)
        if records:
            yield records
            offset += span(records)
        elif guess > _LONGEST_RECORD:
            raise Unsized("one record is too long to sample; a quote may be left open")
        if ends:
            return
        guess = min(guess * 2, _BLOCK_BYTES) if records else guess * 4


def span(records: list[bytes]) -> int:
    return sum(map(len, records)) + len(records)


def each(text: TextFile, splitter: Splitter, offset: int = 0) -> Iterator[bytes]:
    for records in walk(text, splitter, offset):
        yield from records


class Records:
    """The rows of a text from ``start``: all of them, or ``most`` after the first ``skip``."""

    def __init__(
        self, text: TextFile, splitter: Splitter, start: int, skip: int = 0, most: int | None = None
    ) -> None:
        self.text, self.splitter, self.start = text, splitter, start
        head = next(walk(text, splitter, start, 2**16), [])
        self._shapes = Counter(map(splitter.shape, splitter.rows(head[:32])))
        self._multiline = any(splitter.newline in record for record in head)
        self.record_bytes = span(head) / len(head) if head else 1.0
        # Offsets in the text, and how many rows come before each.
        self._offsets: list[int] = []
        self._rows_at: list[float] = []
        self.error = 0.0
        self._survey(text.reach)
        if most is not None and 2 * (skip + most) < self._rows_at[-1] and self.error:
            # Look again, more closely, at the part that is read.
            self._survey(int(np.interp(2 * (skip + most), self._rows_at, self._offsets)))
        reached = float(self._rows_at[-1])
        seen = max(int(self._offsets[-1]) - start, 1)
        total = reached * max(text.size - start, 0) / seen
        if text.reach < text.size:
            self.error += text.size_error + _HEAD_ERROR
        left = max(0, round(total) - skip)
        self.rows = left if most is None else min(left, most)
        if self.rows < left * (1 - self.error):
            self.error = 0.0
        elif self.rows:
            self.error *= total / self.rows
        part = "the start" if text.reach < text.size else "a sample"
        self.basis = f"the file's size and {part} of its rows"
        self._first = skip if skip < reached else 0
        self._reached = min(self.rows, round(reached) - self._first)
        self.record_bytes = seen / reached if reached else 1.0

    def _survey(self, end: int) -> None:
        """Set how many rows come before each of some offsets up to ``end``."""
        size = end - self.start
        self.error, self._counted = 0.0, False
        probe = int(max(_PROBE_BYTES, 4 * self.record_bytes))
        if size <= max(2 * _BLOCK_BYTES, 8 * probe):
            self._offsets, self._rows_at = [self.start], [0.0]
            for records in walk(self.text, self.splitter, self.start, _BLOCK_BYTES):
                self._offsets.append(min(self._offsets[-1] + span(records), self.text.reach))
                self._rows_at.append(self._rows_at[-1] + len(self.splitter.rows(records)))
                if self._offsets[-1] >= end:
                    break
            return
        self._counted = size <= _COUNTED_BYTES
        probes = int(np.clip(size // probe // 8, 8, _PROBES // 6 if self._counted else _PROBES))
        edges = [self.start + size * k // probes for k in range(probes + 1)]
        rows, lines, spans = np.array(
            [self._probe(edge + (size // probes - probe) // 2, probe) for edge in edges[:-1]]
        ).T
        if self._counted and (rows == lines).all():
            self._count_lines(end)
            return
        self._counted = False
        density = np.where(spans > 0, rows / np.maximum(spans, 1), 1 / self.record_bytes)
        self._offsets, self._rows_at = edges, [0.0, *np.cumsum(density * np.diff(edges))]
        # Differences between neighbours measure the noise, and not a trend along the file.
        noise = np.sqrt(np.mean(np.diff(density) ** 2) / 2 / probes)
        self.error = float(max(_LEAST_ERROR, 3 * noise / max(density.mean(), 1e-12)))

    def _probe(self, offset: int, size: int) -> tuple[int, int, int]:
        """The rows, lines and bytes of some whole records near ``offset``."""
        records = next(walk(self.text, self.splitter, self._boundary(offset), size), [])
        lines = len(records) + b"".join(records).count(self.splitter.newline)
        self._multiline |= lines > len(records)
        return len(self.splitter.rows(records)), lines, span(records)

    def _count_lines(self, end: int) -> None:
        newline = self.splitter.newline
        self._offsets, self._rows_at = [self.start], [0.0]
        for offset in range(self.start, end, _BLOCK_BYTES):
            block = self.text.read(offset, min(_BLOCK_BYTES, end - offset))
            count = np.count_nonzero(np.frombuffer(block, np.uint8) == newline[0])
            self._offsets.append(offset + len(block))
            self._rows_at.append(self._rows_at[-1] + count)
        if end >= self.text.size:
            # The last row may lack its newline, or be followed by blank lines.
            tail = self.text.read(max(self.start, end - 64), 64)
            ends = tail[len(tail.rstrip(b"\r\n")) :].count(newline)
            self._rows_at[-1] += not ends if self.splitter.keep_blank else 1 - ends

    def _boundary(self, offset: int) -> int:
        """The start of the first record that begins at or after ``offset``."""
        if offset <= self.start:
            return self.start
        offset += len(next(each(self.text, Splitter(self.splitter.newline), offset - 1), b""))
        if not self.splitter.quoted:
            return offset
        # The line may lie inside a quoted field. If so, what follows doesn't look like records.
        size, candidate = int(max(2**9, 4 * self.record_bytes)), offset
        for _ in range(256):
            data = self.text.read(candidate, size)
            if not self._multiline and self.splitter.quote not in data:
                return candidate
            records = self.splitter.split(data, False)
            odd = next((at for at, record in enumerate(records) if self._is_odd(record)), None)
            if records and odd is None:
                return candidate
            # Try again one line into the record that is odd, or that doesn't end.
            line_end = data.find(self.splitter.newline, span(records[: odd or 0]))
            if line_end < 0:
                break
            candidate += line_end + 1
        return candidate if self._multiline and candidate + size >= self.text.reach else offset

    def _is_odd(self, record: bytes) -> bool:
        return self.splitter.shape(record) not in self._shapes and bool(
            self.splitter.rows([record])
        )

    def _offset_of(self, row: int) -> int:
        if not self._counted or not row:
            return self._boundary(int(np.interp(row, self._rows_at, self._offsets)))
        block = int(np.searchsorted(self._rows_at, row)) - 1
        data = np.frombuffer(self.text.read(self._offsets[block], _BLOCK_BYTES), np.uint8)
        ends = np.flatnonzero(data == self.splitter.newline[0])
        found = self._offsets[block] + int(ends[row - int(self._rows_at[block]) - 1]) + 1
        return self._boundary(found)

    def _take(self, offset: int, count: int, skip: int = 0) -> list[bytes]:
        guess = int(min(_BLOCK_BYTES, (count + skip) * self.record_bytes * 1.1)) + 256
        batches = map(self.splitter.rows, walk(self.text, self.splitter, offset, guess))
        return list(islice((row for batch in batches for row in batch), skip, skip + count))

    def read(self, count: int) -> list[bytes]:
        """``count`` rows in runs, or fewer where no more can be reached."""
        small = self._offsets[-1] - self.start <= 4 * _BLOCK_BYTES
        starts = run_starts(self._reached)
        runs = zip(starts, run_lengths(min(count, self._reached)), strict=True)
        if small or (count >= self._reached and not self._first):
            rows = self._take(self.start, self._reached, self._first)
            return [row for start, length in runs for row in rows[start : start + length]]
        rows = []
        for start, length in runs:
            rows += self._take(self._offset_of(self._first + start), length) if length else []
        return rows

    @property
    def can_pick(self) -> bool:
        """Whether each row is one line, and all can be reached."""
        return not self._multiline and self.text.size <= min(self.text.reach, _PICKED_BYTES)

    def at(self, positions: Positions) -> list[bytes]:
        """The rows at these sorted positions, as far as lines and rows are the same."""
        lines, offset, done = [], self.start, -self._first
        while offset < self.text.size and done <= positions[-1]:
            data = self.text.read(offset, 4 * _BLOCK_BYTES)
            if offset + len(data) >= self.text.size:
                data += self.splitter.newline
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == self.splitter.newline[0])
            if not len(ends):
                break
            first, last = np.searchsorted(positions, [done, done + len(ends)])
            here = positions[first:last] - done
            starts = np.append(0, ends + 1)[here]
            lines += [data[a:b] for a, b in zip(starts.tolist(), ends[here].tolist(), strict=True)]
            offset, done = offset + int(ends[-1]) + 1, done + len(ends)
        return self.splitter.rows(lines)

    def exactly(self, count: int) -> list[bytes]:
        """``count`` rows, with some repeated where no more can be reached."""
        rows = self.read(count)
        return [rows[at] for at in stretched(len(rows), count).tolist()]

    def last(self) -> list[bytes]:
        """The final rows, if they are read and within reach: totals and oddities live there."""
        at_end = self._first + self.rows >= round(self._rows_at[-1])
        if not at_end or self._offsets[-1] < self.text.size:
            return []
        offset = self._boundary(int(self.text.size - RUNS * self.record_bytes))
        return self._take(offset, 16 * RUNS)


def split_bytes(lines: list[bytes], separator: bytes) -> float:
    """The mean size of a line as a list of strings."""
    between = separator.decode("latin-1").strip(" ") or None
    rows = [line.decode("latin-1").split(between) for line in lines]
    # Python keeps one copy of each single character.
    seen = {id(field) for row in rows for field in row if len(field) < 2}
    return deep_bytes(rows, seen) / max(len(rows), 1)
