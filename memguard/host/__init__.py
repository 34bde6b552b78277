"""Limits and usage. Nothing else in memguard reads psutil, /proc or cgroups."""

from __future__ import annotations

import os

from memguard import settings
from memguard.host import ceilings, facilities, proc
from memguard.host.declared import declared_ceilings
from memguard.records import Budget
from memguard.sizes import parse_size

__all__ = ["budget", "used"]

# Tests point this at a file tree shaped like another machine's.
_ROOT = ""


def budget(limit: str | int | None = None) -> Budget:
    """How much memory this process and its descendants may use, read afresh.

    The limit is the tightest of RAM, every enclosing cgroup, ``MEM_LIMIT``, SLURM and ``limit``,
    less what other processes under it hold. ``limit`` is a size such as ``"8GB"``, ``"80%"`` or
    ``"+500MB"``; it defaults to ``MEMGUARD_LIMIT``. Swap and GPU memory are not counted.
    """
    return budget_given(used(), limit)


def budget_given(now: int, limit: str | int | None) -> Budget:
    """As ``budget``, for a caller that has just measured what is used."""
    given = settings.limit() if limit is None else limit
    size = None if given is None else parse_size(given)
    found = [*enforced_ceilings(), *declared_ceilings(now)]
    tightest = min(found, key=lambda ceiling: min(ceiling.total, now + ceiling.free))
    most, source = min(tightest.total, now + tightest.free), tightest.source
    if size and (asked := size.resolve(detected=most, used=now)) <= most:
        source = _setting_name() if limit is None else "the limit you gave"
        return Budget(asked, now, max(0, asked - now), source, _real_limit=most)
    return Budget(most, now, max(0, most - now), source)


def is_counted_from_usage(limit: str | int | None) -> bool:
    """Whether the limit is one like ``"+500MB"``, under which freeing memory gains no room."""
    given = settings.limit() if limit is None else limit
    return given is not None and parse_size(given).kind == "above"


def used() -> int:
    """Memory of this process and its descendants that can't be reclaimed."""
    if facilities.available().proc:
        return proc.used_by([os.getpid(), *proc.descendants(os.getpid())])
    from memguard.host import portable

    return portable.used()


def enforced_ceilings() -> list[ceilings.Ceiling]:
    """The limits that end in a kill: RAM and cgroups."""
    found = ceilings.read_all(ceilings.limited_cgroups(_ROOT), _ROOT)
    if not any(ceiling.source == ceilings.RAM for ceiling in found):
        from memguard.host import portable

        found.append(portable.ram())
    return found


def _setting_name() -> str:
    return "MEMGUARD_LIMIT" if settings.configured.get("limit") is None else "MemGuard.limit"
