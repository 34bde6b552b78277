"""Writing a kernel's record to disk, whole or not at all. Standard library only."""

from __future__ import annotations

import json
import os
import stat
import sys
import threading
from contextlib import suppress
from typing import Any

FORMAT = 1
UNFINISHED = ".part"


def check_private(folder: str) -> None:
    """Close the folder to other users. Raises ``OSError`` if it isn't this user's own."""
    facts = os.lstat(folder)
    if not stat.S_ISDIR(facts.st_mode):
        raise NotADirectoryError("it is not a folder")
    if sys.platform != "win32":
        if facts.st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        if facts.st_mode & 0o077:
            os.chmod(folder, facts.st_mode & 0o700)


def write(path: str, record: dict[str, Any]) -> None:
    """Replace the file with ``record`` as JSON. On an ``OSError`` the old file stays."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    check_private(os.path.dirname(path))
    part = f"{path}.{os.getpid()}{UNFINISHED}"
    try:
        with open(part, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(json.dumps(record, separators=(",", ":")).encode())
        os.replace(part, path)
    finally:
        remove(part)


def remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


class BackgroundWriter:
    """Writes records on a thread, so that a slow disk can't hold up the guard.

    Of several that wait for one path, only the latest is written.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pending: dict[str, dict[str, Any] | None] = {}
        self._thread: threading.Thread | None = None

    def put(self, path: str, record: dict[str, Any] | None) -> None:
        """Queue ``record`` to be written to ``path``. None removes the file."""
        with self._lock, suppress(RuntimeError):  # No thread can be started.
            self._pending[path] = record
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="memguard record", daemon=True)
                thread.start()
                self._thread = thread

    def wait(self, seconds: float) -> None:
        if thread := self._thread:
            thread.join(seconds)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    self._thread = None
                    return
                path, record = self._pending.popitem()
            with suppress(OSError, MemoryError):
                remove(path) if record is None else write(path, record)
