"""The watcher's side of ``%memguard why``: the running cell's record. Standard library only.

A record is on disk only while a cell has been running for a moment, and after a death.
"""

from __future__ import annotations

import errno
import json
import os
import signal
import time
from collections import deque
from contextlib import suppress
from typing import Any

from memguard.host import ceilings, endings, portable, proc
from memguard.host.tree import Tree
from memguard.watch.record_files import FORMAT, BackgroundWriter
from memguard.watch.running_cell_state import RunningCellState
from memguard.watch.shared_state import SharedState
from memguard.watch.thresholds import FILL_RATE
from memguard.watch.timeline import Timeline

_FIRST_READING, _FIRST_WRITE = 0.05, 0.5
_INTERVALS = (0.02, 0.2)
_LIMIT_SECONDS, _WRITE_SECONDS = 1.0, 5.0
_WORTH_A_WRITE = 16 * 10**6
_POINTS = 200
# A kill for memory is counted before its victim is gone, so older counts are kept to compare with.
_COUNTS_KEPT = 8
_DISK_TIMEOUT = 10.0


class CrashRecordWriter:
    """Samples the running cell's memory, keeps its record on disk, and adds how the kernel died."""

    def __init__(self, pid: int, shared: SharedState, *, portable: bool = False) -> None:
        self._pid, self._shared, self._portable = pid, shared, portable
        self._running: RunningCellState = shared.running_cell
        self._writer = BackgroundWriter()
        self._tree: Tree | None = None
        self._counts: deque[int] = deque(maxlen=_COUNTS_KEPT)
        self._path = ""
        self._cell = self._own = self._workers = self._others = 0
        self._limit, self._source = 0, ""
        self._due = 0.0
        self._switch_to_cell(0)

    def poll(self) -> float | None:
        """Measure, if that is due. Returns the seconds until the next, or None between cells."""
        cell = 0 if self._running.shutting_down else self._running.cell
        if cell != self._cell:
            self._switch_to_cell(cell)
        if not cell:
            return None
        age = self._age()
        if age >= self._due:
            self._due = age + _LIMIT_SECONDS
            # The guard runs in the same loop, and matters more.
            with suppress(Exception):
                self._due = age + self._follow(age)
        return self._due - age

    def record_exit(self) -> None:
        """Write down how the kernel ended, unless it was in the ordinary way."""
        running = self._running
        how = endings.exit_of(self._pid) if running.header and not running.shutting_down else None
        if running.cell != self._cell:
            self._switch_to_cell(running.cell)
        if how is not None:
            if at_rescue := self._shared.rescue.used:
                self._own = at_rescue
                self._timeline.add(self._age(), at_rescue + self._workers)
            count = endings.oom_kills(ceilings.limited_cgroups())
            kills = count - self._counts[0] if count is not None and self._counts else None
            fatal = self._shared.rescue.fatal_signal
            name = signal.Signals(fatal).name if fatal else how.signal
            if not self._limit or (fatal and self._limit_due == 0):
                self._read_limit()
            # Between cells a kill is most often a restart, and the count is old.
            is_large = self._own + self._workers > self._limit / 4
            if (
                running.cell
                or name in endings.CRASHES
                or (name == "SIGKILL" and kills and is_large)
            ):
                ending = {"signal": name, "status": how.status, "oom_kills": kills}
                self._write(ending | self._evidence_of_memory(name))
                self._path = ""
        self.close()

    def close(self) -> None:
        self._remove_record()
        self._writer.wait(_DISK_TIMEOUT)

    def _evidence_of_memory(self, name: str | None) -> dict[str, bool]:
        shared, rescue = self._shared, self._shared.rescue
        by_guard = shared.epoch and (shared.has_refused or (shared.has_rlimit and shared.breached))
        was_refused = bool(by_guard) or rescue.fatal_errno == errno.ENOMEM
        return {
            "ended_by_guard": bool(rescue.fatal_signal) and name == "SIGKILL",
            "refused": name in endings.CRASHES and was_refused,
        }

    def _age(self) -> float:
        """How long the cell has run, without the time that a rescue took."""
        return ((self._shared.rescue.began or time.monotonic_ns()) - self._running.began) / 1e9

    def _switch_to_cell(self, cell: int) -> None:
        self._remove_record()
        if self._portable:
            self._own = portable.held_by(self._pid) or self._own
        elif own := proc.status(self._pid):
            self._own = own.used
        self._cell, self._timeline, self._before = cell, Timeline(_POINTS), self._own
        self._due, self._limit_due, self._write_due = _FIRST_READING, 0.0, _FIRST_WRITE
        self._written = self._written_line = 0

    def _follow(self, age: float) -> float:
        if not self._measure():
            return _INTERVALS[0]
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
        moved_on = self._path and self._running.line != self._written_line
        if climbed or moved_on or age >= self._write_due:
            self._write_due = age + _WRITE_SECONDS
            self._written, self._written_line = max(self._written, used), self._running.line
            self._write(None)
        return min(max(room / FILL_RATE, _INTERVALS[0]), _INTERVALS[1])

    def _measure(self) -> bool:
        """Read what the kernel and its workers hold. False if the kernel is already exiting."""
        if self._portable:
            tree = portable.followed(self._pid)
            tree.search_if_due()
            sizes = tree.sizes()
            if is_there := self._pid in sizes:
                self._own, self._workers = sizes.pop(self._pid), sum(sizes.values())
            return is_there
        if self._shared.epoch:
            used = self._shared.used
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
        found = portable.all_ceilings(used) if self._portable else ceilings.read_all(cgroups)
        for total, source in json.loads(self._running.header)["declared"]:
            found.append(ceilings.Ceiling(total, max(0, total - used), source))
        if tightest := min(found, key=lambda ceiling: ceiling.free, default=None):
            self._limit, self._source = min(tightest.total, used + tightest.free), tightest.source
            self._others = tightest.total - self._limit
        if (count := endings.oom_kills(cgroups)) is not None:
            self._counts.append(count)

    def _write(self, ending: dict[str, Any] | None) -> None:
        running, shared = self._running, self._shared
        header = json.loads(running.header)
        cell = {
            "number": running.number or None,
            "code": running.code.decode(errors="ignore"),
            "line": running.line or None,
            "seconds": round(self._age(), 3),
            "guard_limit": shared.limit if shared.epoch and shared.enforce else None,
            "timeline": [[0, self._before], *([round(t, 3), n] for t, n in self._timeline.points)],
        }
        record = {
            "format": FORMAT,
            **header["fields"],
            "time": round(time.time(), 3),
            "cell": cell if running.cell else None,
            "kernel": self._own,
            "workers": self._workers,
            "others": self._others,
            "limit": self._limit,
            "source": self._source,
            "ending": ending,
            "rescued": os.fsdecode(shared.rescue.folder) or None,
        }
        if running.cell == self._cell:
            self._path = header["path"]
            self._writer.put(self._path, record)

    def _remove_record(self) -> None:
        if self._path:
            self._writer.put(self._path, None)
            self._path = ""
