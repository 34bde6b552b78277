"""The private folder of rescues: making one, finding a notebook's, and deleting them."""

from __future__ import annotations

import os
import re
import shutil
import sys
import time
from contextlib import suppress

from memguard import spilling
from memguard.errors import OptionError
from memguard.rescue import index
from memguard.watch import record_files
from memguard.watch.archive import Archive

LEAST_DAYS, MOST_DAYS, MOST_BYTES = 1, 7, 20 * 10**9
_NAME = re.compile(r"([0-9a-f]{16})-([0-9a-f]{16})-\d+-\d+")


def root() -> str:
    """The folder of this user's rescues. Raises ``OptionError`` if there is no place for it."""
    user = "" if sys.platform == "win32" else f"-{os.geteuid()}"
    return os.path.join(spilling.folder(), f"memguard-rescued{user}")


def create(archive: Archive) -> str:
    """Make this kernel's folder. Raises ``OptionError`` or ``OSError``."""
    os.makedirs(parent := root(), 0o700, exist_ok=True)
    record_files.check_private(parent)
    os.mkdir(folder := os.path.join(parent, archive.own_name), 0o700)
    return folder


def of_notebook(archive: Archive, recorded: str | None) -> list[tuple[str, bool]]:
    """Its rescues, and whether each is certainly its own. Those come first, the newest first.

    ``recorded`` is where the record of a death says that one is, which may be another place.
    """
    found = {}
    for folder in _folders(recorded):
        place, connection = _NAME.findall(os.path.basename(folder))[0]
        if (is_certain := archive.claims(place, connection)) is not None:
            found[folder] = is_certain
    return sorted(found.items(), key=lambda pair: not pair[1])


def prune(recorded: str | None = None) -> None:
    """Delete the old rescues, and the oldest beyond a total size."""
    total = 0
    for folder in _folders(recorded):
        with suppress(OSError):
            size = sum(file.stat().st_size for file in os.scandir(folder))
            days = (time.time() - _written(folder)) / 86400
            if days > MOST_DAYS or (days > LEAST_DAYS and total + size > MOST_BYTES):
                delete(folder)
            else:
                total += size


def note_restored(rescue: index.Index, names: list[str]) -> None:
    """Delete what no name waits for any more."""
    index.append(rescue.folder, {"restored": names})
    waiting = [each.number for each in rescue.saved() if set(each.waiting) - set(names)]
    if not waiting:
        return delete(rescue.folder)
    for number in rescue.variables.keys() - {each.number for each in rescue.with_needs(waiting)}:
        record_files.remove(index.file_of(rescue.folder, number))


def delete(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _folders(recorded: str | None) -> list[str]:
    """The rescues in folders that only this user can write to, the newest first."""
    parents = {os.path.dirname(recorded)} if recorded else set()
    with suppress(OptionError):
        parents.add(root())
    found = {}
    for parent in parents:
        with suppress(OSError):
            record_files.check_private(parent)
            for entry in list(os.scandir(parent)):
                with suppress(OSError):
                    if _NAME.fullmatch(entry.name):
                        record_files.check_private(entry.path)
                        found[entry.path] = _written(entry.path)
    return sorted(found, key=found.__getitem__, reverse=True)


def _written(folder: str) -> float:
    """When the kernel died. The folder's own time changes as it is restored."""
    with suppress(OSError):
        return os.stat(os.path.join(folder, index.STAMP)).st_mtime
    return os.stat(folder).st_mtime
