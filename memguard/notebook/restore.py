"""``%memguard restore``, and what a new kernel says about rescued variables."""

from __future__ import annotations

import functools
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from memguard import settings
from memguard.notebook import history, rescues
from memguard.notebook.live import show
from memguard.rescue import index, restoring, store
from memguard.run import Options
from memguard.run.blocks import Guard
from memguard.views import rescue as views
from memguard.views.model import Card
from memguard.watch.archive import Archive
from memguard.watch.death import Damaged, Death

NAMELESS = (
    "Neither that kernel nor this one knows its notebook's name. It ran in the same folder, but"
    " may have been another notebook's."
)


class Found(NamedTuple):
    """A rescue, and whether it is certainly this notebook's."""

    rescue: index.Index
    is_certain: bool


def find(archive: Archive) -> tuple[list[Found], list[str]]:
    """This notebook's rescues, the likeliest first, and a remark on each that can't be read."""
    entry = archive.latest()
    recorded = entry.death.rescued if entry and isinstance(entry.death, Death) else None
    found, remarks = [], []
    for folder, is_certain in store.of_notebook(archive, recorded):
        try:
            found.append(Found(index.read(folder), is_certain))
        except Damaged as damage:
            remarks.append(f"The variables in {folder} can't be restored: {damage}.")
    return found, remarks


def news(archive: Archive) -> str:
    """A sentence on the latest rescue, the first time that a kernel asks."""
    for rescue, is_certain in find(archive)[0][:1]:
        if is_certain and not rescue.is_announced:
            with suppress(OSError):
                index.append(rescue.folder, {"announced": True})
            return views.offer(rescue)
    return ""


def restore(shell: Any, archive: Archive, names: list[str], always: Options | None) -> None:
    """Bring back those names, or all. ``always`` has the options of ``%memguard on``."""

    def is_taken(name: str) -> bool:
        return name in shell.user_ns and not history.is_ipythons(shell, name)

    found, remarks = find(archive)
    chosen: Found | None
    if names:
        chosen = _with_names(found, names)
    else:
        with_news = (each for each in found if not all(map(is_taken, each.rescue.waiting())))
        chosen = next(with_news, found[0] if found else None)
    if chosen is None:
        show(shell, Card("memguard", _why_none(), quiet=True, notes=tuple(remarks)))
        return
    options = replace(always or Options(), forecasts=False, unreported=True, spill=False)
    guard = functools.partial(Guard, options)
    result = restoring.restore(chosen.rescue, names, shell.user_ns, is_taken, guard)
    remarks += [NAMELESS] * (not chosen.is_certain)
    others = [each.rescue for each in found if each is not chosen]
    if any(not is_taken(name) for other in others for name in other.waiting()):
        remarks.append(
            "Another kernel left variables too. A second `%memguard restore` gets those."
        )
    show(shell, views.outcome(chosen.rescue, result, tuple(remarks)))


def _with_names(found: list[Found], names: list[str]) -> Found:
    """The newest rescue that knows all the names."""

    def known(rescue: index.Index) -> set[str]:
        unsaved = (
            name for each in rescue.variables.values() if each.failure for name in each.names
        )
        return {*rescue.waiting(), *unsaved}

    for each in found:
        if known(each.rescue).issuperset(names):
            return each
    if not found:
        raise UsageError(f"There is nothing to restore: {_why_none()}")
    missing = ", ".join(repr(name[:60]) for name in names if name not in known(found[0].rescue))
    waiting = ", ".join(found[0].rescue.waiting()[:50]) or "none"
    raise UsageError(f"No saved variable is called {missing}. Those still on disk: {waiting}.")


def _why_none() -> str:
    if not rescues.is_possible():
        return "variables are saved only on Linux, on x86-64 with glibc."
    off = "" if settings.rescue() else " `%config MemGuard.rescue = True` turns saving on."
    return f"no kernel of this notebook has left variables to restore.{off}"
