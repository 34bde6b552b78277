"""The kernel's side of ``%memguard why``: telling the watcher which cell runs. No disk is used."""

from __future__ import annotations

import json
import time
from collections.abc import Callable

from memguard.host.declared import declared_ceilings
from memguard.watch import record_files
from memguard.watch.archive import Archive
from memguard.watch.diary_page import MOST_CODE_BYTES
from memguard.watch.link import Link


class Diary:
    def __init__(self, archive: Archive, connect: Callable[[], Link]) -> None:
        """``connect`` gives the link to a live watcher."""
        self.archive, self._connect = archive, connect
        declared = [(ceiling.total, ceiling.source) for ceiling in declared_ceilings(0)]
        heading = {"path": archive.own_path, "fields": archive.own_fields, "declared": declared}
        self._heading = json.dumps(heading).encode()
        self._link: Link | None = None
        self._cells = 0

    def begin(self, code: str, number: int | None) -> None:
        link = self._connect()
        page = link.board.diary
        if link is not self._link:
            # A watcher that was killed can't have taken its record back.
            if self._link is not None:
                record_files.remove(self.archive.own_path)
            page.heading, self._link = self._heading, link
        text = code[:MOST_CODE_BYTES].replace("\0", " ").encode(errors="replace")
        page.code, page.number, page.line = text[: MOST_CODE_BYTES - 1], number or 0, 0
        self._cells += 1
        page.began, page.leaving = time.monotonic_ns(), 0
        page.cell = self._cells
        link.wake()

    def await_watcher(self) -> None:
        if self._link:
            self._link.await_start()

    def reach(self, line: int) -> None:
        if self._link and not self._link.forgotten:
            self._link.board.diary.line = line

    def end(self) -> None:
        if self._link is None:
            return
        if self._link.forgotten:
            record_files.remove(self.archive.own_path)
        else:
            self._link.board.diary.cell = 0
            self._link.wake()

    def leave(self) -> None:
        """Until the next cell begins, an end of the kernel is not a death."""
        if self._link and not self._link.forgotten:
            self._link.board.diary.leaving = 1
            self._link.wake()
        record_files.remove(self.archive.own_path)
