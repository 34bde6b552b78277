"""The folder of records: which of them are this notebook's, and keeping it small."""

from __future__ import annotations

import hashlib
import json
import os
import re
import socket
import time
from contextlib import suppress
from typing import Any, NamedTuple

from memguard.host import endings
from memguard.watch import record_files
from memguard.watch.death import Damaged, Death, parse

MOST_DAYS, MOST_BYTES, MOST_FILES = 30, 2 * 10**6, 200
_LARGEST_RECORD = 200_000
# A running cell's record is rewritten every few seconds. On another machine that is all there is
# to tell that its kernel lives.
_SILENT_SECONDS = 60
# Jupyter restarts a dead kernel within a few seconds.
_SUCCESSOR_SECONDS = 30
_NAME = re.compile(r"([0-9a-f]{16})-([0-9a-f]{16})-\d+-\d+\.json(\.\d+\.part)?")


class Owner(NamedTuple):
    """The notebook and the kernel that records belong to.

    A kernel keeps its connection file when it is restarted.
    """

    notebook: str | None
    connection: str | None
    folder: str


class Entry(NamedTuple):
    """A record that was found, or the reason why it can't be read."""

    path: str
    death: Death | Damaged
    # Otherwise it is only from a kernel without a notebook name, in the same folder.
    is_certain: bool


class Archive:
    """Names this kernel's record, finds those of dead kernels, and deletes old ones."""

    def __init__(self, folder: str, owner: Owner) -> None:
        self.folder, self._owner = folder, owner
        self._place = _digest(owner.notebook or f"in {owner.folder}")
        self._connection = _digest(owner.connection or self._place)
        pid = os.getpid()
        started = endings.start_of(pid)
        self.own_fields = {
            "notebook": owner.notebook,
            "host": socket.gethostname(),
            "boot": endings.boot(),
            "pid": pid,
            "started": started,
        }
        self.kernel = f"{pid}-{started or 0}"
        self.own_name = f"{self._place}-{self._connection}-{self.kernel}"
        self.own_path = os.path.join(folder, f"{self.own_name}.json")

    def claims(self, place: str, connection: str) -> bool | None:
        """Whether a name with these parts is surely this notebook's. None if it is another's."""
        if connection == self._connection:
            return True
        return self._owner.notebook is not None if place == self._place else None

    def latest(self) -> Entry | None:
        """The last record that a dead kernel of this notebook left."""
        found = []
        for path, _ in self._files():
            place, connection, unfinished = _NAME.findall(os.path.basename(path))[0]
            if (is_certain := self.claims(place, connection)) is not None and not unfinished:
                found.append((path, is_certain))
        for path, is_certain in sorted(found, key=lambda pair: not pair[1]):
            try:
                death = parse(_read(path))
            except FileNotFoundError:
                continue
            except Damaged as damage:
                return Entry(path, damage, is_certain)
            if not self._is_alive(death):
                return Entry(path, death, is_certain)
        return None

    def mark_announced(self, entry: Entry) -> None:
        """Note that this kernel has announced the death, so that the next one doesn't."""
        with suppress(OSError, Damaged):
            written = os.stat(entry.path).st_mtime
            record_files.write(entry.path, {**_read(entry.path), "told": self.kernel})
            os.utime(entry.path, (written, written))

    def is_successor(self, death: Death) -> bool:
        """Whether this kernel is the one that came next.

        A kernel that didn't load memguard leaves no trace, so it must have started at once.
        """
        is_soon = endings.own_start_time() < death.time + _SUCCESSOR_SECONDS
        return is_soon and death.told in (None, self.kernel)

    def has_restarted(self, death: Death) -> bool:
        """Whether the machine has restarted since."""
        host, boot = self.own_fields["host"], self.own_fields["boot"]
        return death.host == host and death.boot != boot

    def prune(self) -> None:
        total, now = 0, time.time()
        for count, (path, facts) in enumerate(self._files(), start=1):
            total += min(facts.st_size, _LARGEST_RECORD)
            is_part = path.endswith(record_files.UNFINISHED)
            is_old = now - facts.st_mtime > (_SILENT_SECONDS if is_part else MOST_DAYS * 86400)
            if is_old or total > MOST_BYTES or count > MOST_FILES:
                record_files.remove(path)

    def obstacle(self) -> str | None:
        """Why no record can be written, found by trying."""
        probe = f"{self.own_path}.0{record_files.UNFINISHED}"
        try:
            record_files.write(probe, {})
        except OSError as error:
            return error.strerror or str(error)
        record_files.remove(probe)
        return None

    def _files(self) -> list[tuple[str, os.stat_result]]:
        """The records' paths and file status, newest first."""
        found = []
        with suppress(OSError):
            record_files.check_private(self.folder)
            for file in list(os.scandir(self.folder)):
                with suppress(OSError):
                    if _NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                        found.append((file.path, file.stat()))
        return sorted(found, key=lambda pair: -pair[1].st_mtime)

    def _is_alive(self, death: Death) -> bool:
        if death.ending is not None or self.has_restarted(death):
            return False
        if death.host != self.own_fields["host"]:
            return time.time() - death.time < _SILENT_SECONDS
        return death.started is not None and endings.start_of(death.pid) == death.started


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _read(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            text = file.read(_LARGEST_RECORD + 1)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise Damaged(error.strerror) from None
    if len(text) > _LARGEST_RECORD:
        raise Damaged("it is larger than any record")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Damaged("it is cut short or not JSON") from None
