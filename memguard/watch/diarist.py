"""The watcher's side of ``%memguard why``: the running cell's record. Standard library only.

A record is on disk only while a cell has been running for a moment, and after a death.
"""

from __future__ import annotations

import json
import signal
import time
from collections import deque
from contextlib import suppress
from typing import Any

from memguard.host import ceilings, endings, proc
from memguard.host.tree import Tree
from memguard.watch.board import Board
from memguard.watch.diary_page import DiaryPage
from memguard.watch.record_files import FORMAT, Scribe
from memguard.watch.timeline import Timeline

_FIRST_READING, _FIRST_WRITE = 0.05, 0.5
_FILL_RATE = 20e9
_NAPS = (0.02, 0.2)
# Reading through psutil is slow, and takes the GIL from the cell.
_PORTABLE_NAP = 1.0
_LIMIT_SECONDS, _WRITE_SECONDS = 1.0, 5.0
_WORTH_A_WRITE = 16 * 10**6
_POINTS = 200
# A kill for memory is counted before its victim is gone, so older counts are kept to compare with.
_COUNTS_KEPT = 8
_DISK_PATIENCE = 10.0
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")


class Diarist:
    def __init__(self, pid: int, board: Board, *, portable: bool = False) -> None:
        self._pid, self._board, self._portable = pid, board, portable
        self._page: DiaryPage = board.diary
        self._scribe = Scribe()
        self._tree: Tree | None = None
        self._counts: deque[int] = deque(maxlen=_COUNTS_KEPT)
        self._path = ""
        self._cell = self._own = self._workers = self._others = 0
        self._limit, self._source = 0, ""
        self._due = 0.0
        self._turn_page(0)

    def poll(self) -> float | None:
        """Returns the seconds until the next reading, or None between cells."""
        cell = 0 if self._page.leaving else self._page.cell
        if cell != self._cell:
            self._turn_page(cell)
        if not cell:
            return None
        age = self._age()
        if age >= self._due:
            self._due = age + _LIMIT_SECONDS
            # The guard runs in the same loop, and matters more.
            with suppress(Exception):
                self._due = age + self._follow(age)
        return self._due - age

    def conclude(self) -> None:
        """The kernel seems to have gone: write down how, unless it was in the ordinary way."""
        page = self._page
        how = endings.exit_of(self._pid) if page.heading and not page.leaving else None
        if page.cell != self._cell:
            self._turn_page(page.cell)
        if how is not None:
            count = endings.oom_kills(ceilings.limited_cgroups())
            kills = count - self._counts[0] if count is not None and self._counts else None
            name = _signal_name(how.signal)
            if not self._limit:
                self._read_limit()
            # Between cells a kill is most often a restart, and the count is old.
            is_large = self._own + self._workers > self._limit / 4
            if page.cell or name in _CRASHES or (name == "SIGKILL" and kills and is_large):
                self._write({"signal": name, "status": how.status, "oom_kills": kills})
                self._path = ""
        self.close()

    def close(self) -> None:
        self._withdraw()
        self._scribe.wait(_DISK_PATIENCE)

    def _age(self) -> float:
        return (time.monotonic_ns() - self._page.began) / 1e9

    def _turn_page(self, cell: int) -> None:
        self._withdraw()
        if own := proc.status(self._pid):
            self._own = own.used
        self._cell, self._timeline, self._before = cell, Timeline(_POINTS), self._own
        self._due, self._limit_due, self._write_due = _FIRST_READING, 0.0, _FIRST_WRITE
        self._written = self._written_line = 0

    def _follow(self, age: float) -> float:
        if not self._measure():
            return _NAPS[0]
        used, is_first = self._own + self._workers, not self._timeline.points
        if is_first:
            self._before = self._written = self._before + self._workers if self._before else used
            self._counts.clear()
        self._timeline.add(age, used)
        if age >= self._limit_due:
            self._limit_due = age + _LIMIT_SECONDS
            self._read_limit()
        room = max(0, self._limit - used)
        # If the watcher is killed along with the kernel, the last write is all there is.
        climbed = used - self._written > max(_WORTH_A_WRITE, room / 4)
        moved_on = self._path and self._page.line != self._written_line
        if climbed or moved_on or age >= self._write_due:
            self._write_due = age + _WRITE_SECONDS
            self._written, self._written_line = max(self._written, used), self._page.line
            self._write(None)
        return _PORTABLE_NAP if self._portable else min(max(room / _FILL_RATE, _NAPS[0]), _NAPS[1])

    def _measure(self) -> bool:
        """False if the kernel is on its way out, when what it holds says nothing."""
        if self._portable:
            from memguard.host import portable

            sizes = portable.used_by_each()
            self._own, self._workers = sizes.pop(self._pid), sum(sizes.values())
            return True
        if self._board.epoch:
            used = self._board.used
        else:
            self._tree = self._tree or Tree(self._pid)
            used = self._tree.read()
        own = proc.status(self._pid)
        if own:
            self._own = min(own.used, used)
            self._workers = used - self._own
        return own is not None

    def _read_limit(self) -> None:
        cgroups, used = ceilings.limited_cgroups(), self._own + self._workers
        found = ceilings.read_all(cgroups)
        if self._portable and not found:
            from memguard.host import portable

            found = [portable.ram()]
        for total, source in json.loads(self._page.heading)["declared"]:
            found.append(ceilings.Ceiling(total, max(0, total - used), source))
        if tightest := min(found, key=lambda ceiling: ceiling.free, default=None):
            self._limit, self._source = min(tightest.total, used + tightest.free), tightest.source
            self._others = tightest.total - self._limit
        if (count := endings.oom_kills(cgroups)) is not None:
            self._counts.append(count)

    def _write(self, ending: dict[str, Any] | None) -> None:
        page, board = self._page, self._board
        heading = json.loads(page.heading)
        cell = {
            "number": page.number or None,
            "code": page.code.decode(errors="ignore"),
            "line": page.line or None,
            "seconds": round(self._age(), 3),
            "guard_limit": board.limit if board.epoch and board.enforce else None,
            "timeline": [[0, self._before], *([round(t, 3), n] for t, n in self._timeline.points)],
        }
        record = {
            "format": FORMAT,
            **heading["fields"],
            "time": round(time.time(), 3),
            "cell": cell if page.cell else None,
            "kernel": self._own,
            "workers": self._workers,
            "others": self._others,
            "limit": self._limit,
            "source": self._source,
            "ending": ending,
        }
        if page.cell == self._cell:
            self._path = heading["path"]
            self._scribe.put(self._path, record)

    def _withdraw(self) -> None:
        if self._path:
            self._scribe.put(self._path, None)
            self._path = ""


def _signal_name(number: int | None) -> str | None:
    names = {int(known): known.name for known in signal.Signals}
    return None if number is None else names.get(number, f"signal {number}")
