"""The unnamed files that hold spilled memory, and the folder that they are in."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from memguard import settings
from memguard.errors import OptionError
from memguard.host import scratch
from memguard.sizes import format_size

# The disk keeps this much free, or this share if it is small, so that a notebook can be saved.
_LEFT_FREE, _LEFT_FREE_SHARE = 500 * 10**6, 0.05
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ELSEWHERE = "The setting `spill_folder` names another place."


class CannotSpill(Exception):
    """The disk has no room for a block, or can't be written. The text says so for the user."""


def folder() -> str:
    """The folder for the files. Raises ``OptionError`` if the setting names one that won't do."""
    chosen = settings.spill_folder()
    if chosen is None:
        if found := scratch.folder_on_disk():
            return found
        raise OptionError(f"No folder on a real disk was found to spill to. {_ELSEWHERE}")
    chosen = os.path.abspath(os.path.expanduser(chosen))
    if scratch.is_in_memory(chosen):
        raise OptionError(f"spill_folder is {chosen!r}, which is in RAM. Name a folder on a disk.")
    try:
        os.makedirs(chosen, stat.S_IRWXU, exist_ok=True)
    except OSError as error:
        raise OptionError(f"spill_folder {chosen!r} can't be made: {error.strerror}.") from None
    return chosen


def room(place: str) -> int:
    """How much may still be written in a folder."""
    disk = shutil.disk_usage(place)
    return max(0, disk.free - min(_LEFT_FREE, round(disk.total * _LEFT_FREE_SHARE)))


@contextmanager
def new_file(place: str, size: int, offset: int = 0) -> Iterator[int]:
    """The descriptor of a file of zeros, which has no name and which only its owner may open.

    ``size`` bytes from ``offset`` are reserved now: a mapped page that finds the disk full ends the
    process.
    """
    try:
        if size > room(place):
            raise OSError(errno.ENOSPC, "")
        with tempfile.TemporaryFile(buffering=0, prefix="memguard-", dir=place) as file:
            os.posix_fallocate(file.fileno(), offset, size)
            yield file.fileno()
    except OSError as error:
        if error.errno in _FULL:
            reason = f"The disk is full: `{place}` had no room to spill {format_size(size)} more."
        else:
            reason = f"Spilling to the disk at `{place}` failed: {error.strerror}."
        raise CannotSpill(f"{reason} {_ELSEWHERE}") from None
