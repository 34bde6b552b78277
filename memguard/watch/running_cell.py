"""The kernel's side of ``%memguard why``: telling the watcher which cell runs. No disk is used."""

from __future__ import annotations

import json
import time
from collections.abc import Callable

from memguard.host.declared import declared_totals
from memguard.watch import record_files
from memguard.watch.archive import Archive
from memguard.watch.link import Link
from memguard.watch.running_cell_state import MOST_CODE_BYTES


class RunningCell:
    """Tells the watcher when each cell begins and ends, and which line it has reached."""

    def __init__(self, archive: Archive, connect: Callable[[], Link]) -> None:
        """``connect`` gives the link to a live watcher."""
        self.archive, self._connect = archive, connect
        self._declared: list[tuple[int, str]] | None = None
        self._link: Link | None = None
        self._cells = 0

    def begin(self, code: str, number: int | None) -> None:
        link = self._connect()
        running = link.shared.running_cell
        if link is not self._link:
            # A watcher that was killed can't have taken its record back.
            if self._link is not None:
                record_files.remove(self.archive.own_path)
            self._link, self._declared = link, None
        if (declared := declared_totals()) != self._declared:
            archive, self._declared = self.archive, declared
            header = {"path": archive.own_path, "fields": archive.own_fields, "declared": declared}
            running.header = json.dumps(header).encode()
        text = code[:MOST_CODE_BYTES].replace("\0", " ").encode(errors="replace")
        running.code, running.number, running.line = text[: MOST_CODE_BYTES - 1], number or 0, 0
        self._cells += 1
        running.began, running.shutting_down = time.monotonic_ns(), 0
        running.cell = self._cells
        link.wake()

    def await_watcher(self) -> None:
        if self._link:
            self._link.await_start()

    def set_line(self, line: int) -> None:
        if self._link and not self._link.detached:
            self._link.shared.running_cell.line = line

    def end(self) -> None:
        if self._link is None:
            return
        if self._link.detached:
            record_files.remove(self.archive.own_path)
        else:
            self._link.shared.running_cell.cell = 0
            self._link.wake()

    def note_shutdown(self) -> None:
        """Tell the watcher that until the next cell begins, an end of the kernel is not a death."""
        if self._link and not self._link.detached:
            self._link.shared.running_cell.shutting_down = 1
            self._link.wake()
        record_files.remove(self.archive.own_path)
