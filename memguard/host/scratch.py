"""Where a large temporary file can go without taking memory."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

_IN_MEMORY = ("tmpfs", "ramfs")


def folder_on_disk() -> str | None:
    """The usual temporary folder, or another if that one is in RAM. None if they all are."""
    for folder in (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~"), os.curdir):
        if os.access(folder, os.W_OK) and _file_system(folder) not in _IN_MEMORY:
            return folder
    return None


def _file_system(folder: str) -> str:
    path, kinds = Path(folder).resolve(), {}
    with suppress(OSError):
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(True)}
    return next((str(kinds[place]) for place in (path, *path.parents) if place in kinds), "")
