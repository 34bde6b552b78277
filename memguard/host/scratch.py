"""Where a large temporary file can go without taking memory."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from pathlib import Path

_IN_MEMORY = ("tmpfs", "ramfs")


def folder_on_disk() -> str | None:
    """The usual temporary folder, or another if that one is in RAM. None if they all are."""
    for folder in (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~"), os.curdir):
        if os.access(folder, os.W_OK) and not is_in_memory(folder):
            return folder
    return None


def is_in_memory(folder: str) -> bool:
    return _file_system(folder) in _IN_MEMORY


def _file_system(folder: str) -> str:
    import psutil  # Loading the extension needn't wait for it.

    path, kinds = Path(folder).resolve(), {}
    with suppress(OSError):
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(True)}
    return next((str(kinds[place]) for place in (path, *path.parents) if place in kinds), "")
