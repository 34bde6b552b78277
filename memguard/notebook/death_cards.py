"""Showing a dead kernel's record: in a line on load, and in full for ``%memguard why``.

It is imported only when there is something to show, which keeps ``%load_ext`` quick.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Any

from memguard import settings
from memguard.notebook import restore
from memguard.notebook.live import show
from memguard.views import death as deaths
from memguard.views.model import Card
from memguard.views.rescue import offer
from memguard.watch.archive import Archive, Entry
from memguard.watch.death import Damaged, Death


def announce(shell: Any, archive: Archive, entry: Entry | None) -> None:
    """Mention a death and the variables that were saved, unless an earlier kernel already has."""
    saved = restore.news(archive)
    if entry and isinstance(entry.death, Damaged):
        # It can't be marked as told, so it is mentioned only while it is news.
        with suppress(OSError):
            if time.time() - os.stat(entry.path).st_mtime < 3600:
                show(shell, _account(archive, ()))
    elif entry and isinstance(death := entry.death, Death) and death.told is None:
        archive.mark_announced(entry)
        if death.cause != "told to end":
            return show(shell, deaths.line(death, which=_which(archive, death), saved=saved))
    if saved:
        show(shell, Card("memguard", f"a kernel of this notebook died. {saved}", quiet=True))
    return None


def explain(shell: Any, archive: Archive) -> None:
    """Show the full account of the last death, and anything that prevents recording the next."""
    remarks = [offer(found.rescue) for found in restore.find(archive)[0][:1]]
    if not settings.record():
        remarks.append("Recording is off: `%config MemGuard.record = True` turns it on.")
    elif obstacle := archive.obstacle():
        remarks.append(
            f"No record can be kept in {archive.folder} ({obstacle}):"
            " `%config MemGuard.record_folder` names another place."
        )
    show(shell, _account(archive, tuple(remarks)))


def _which(archive: Archive, death: Death) -> str:
    return "The last kernel" if archive.is_successor(death) else "An earlier kernel"


def _account(archive: Archive, remarks: tuple[str, ...]) -> Card:
    entry = archive.latest()
    if entry is None:
        summary = (
            "no kernel of this notebook is known to have died. An ordinary restart leaves no"
            " record, nor does a kernel in which memguard was not loaded."
        )
        return Card("memguard", summary, quiet=True, notes=remarks)
    death = entry.death
    if isinstance(death, Damaged):
        summary = f"a kernel left a record that can't be read: {death}. It is {entry.path}."
        return Card("memguard", summary, quiet=True, notes=remarks)
    which = _which(archive, death)
    if not entry.is_certain:
        which, remarks = "A kernel in this folder", (restore.NAMELESS, *remarks)
    restarted = archive.has_restarted(death)
    return deaths.account(death, which=which, restarted=restarted, remarks=remarks)
