"""Limits and usage. Nothing else in memguard reads psutil, /proc or cgroups."""

from __future__ import annotations

import os
from typing import NamedTuple

from memguard import settings
from memguard.host import ceilings, facilities, portable, proc
from memguard.host.declared import declared_ceilings
from memguard.records import Budget
from memguard.sizes import parse_size

__all__ = ["budget", "used"]

# Tests point this at a file tree shaped like another machine's.
_ROOT = ""


class Limits(NamedTuple):
    """A budget, and the limit that it would have if the user had given none."""

    budget: Budget
    real_limit: int
    # The tightest limit that the environment declares and no cgroup shows, or 0.
    declared_limit: int


def budget(limit: str | int | None = None) -> Budget:
    """How much memory this process and its descendants may use, read afresh.

    The limit is the tightest of RAM, every enclosing cgroup, ``MEM_LIMIT``, SLURM and ``limit``,
    less what other processes under it hold. ``limit`` is a size such as ``"8GB"``, ``"80%"`` or
    ``"+500MB"``; it defaults to ``MEMGUARD_LIMIT``. Swap and GPU memory are not counted.
    """
    return limits(used(), limit).budget


def limits(now: int, limit: str | int | None) -> Limits:
    """The budget and the real limit, for a caller that has just measured that ``now`` is used."""
    given = settings.limit() if limit is None else limit
    size = None if given is None else parse_size(given)
    enforced, declared = enforced_ceilings(now), declared_ceilings(now)
    found, least = [*enforced, *declared], min(ceiling.total for ceiling in enforced)
    unseen = min((min(c.total, now + c.free) for c in declared if c.total < least), default=0)
    tightest = min(found, key=lambda ceiling: min(ceiling.total, now + ceiling.free))
    most, source = min(tightest.total, now + tightest.free), tightest.source
    if size and (asked := size.resolve(detected=most, used=now)) <= most:
        source = _setting_name() if limit is None else "the limit you gave"
        return Limits(Budget(asked, now, max(0, asked - now), source), most, unseen)
    return Limits(Budget(most, now, max(0, most - now), source), most, unseen)


def is_counted_from_usage(limit: str | int | None) -> bool:
    """Whether the limit is one like ``"+500MB"``, under which freeing memory gains no room."""
    given = settings.limit() if limit is None else limit
    return given is not None and parse_size(given).kind == "above"


def used(*, search: bool = True) -> int:
    """Memory of this process and its descendants that can't be reclaimed.

    Without ``search``, Windows counts only the descendants that were found the last time.
    """
    if facilities.available().proc:
        return proc.used_by([os.getpid(), *proc.descendants(os.getpid())])
    return sum(portable.own_tree(search=search).sizes().values())


def used_by_this_process() -> int:
    """As ``used``, without the descendants."""
    own = proc.status(os.getpid()) if facilities.available().proc else None
    return own.used if own else portable.held_by(os.getpid())


def enforced_ceilings(now: int | None = None) -> list[ceilings.Ceiling]:
    """The limits that end in a kill, or in an unusable machine: RAM and cgroups."""
    found = ceilings.read_all(ceilings.limited_cgroups(_ROOT), _ROOT)
    if not any(ceiling.source == ceilings.RAM for ceiling in found):
        found.append(portable.ram(used(search=False) if now is None else now))
    return found


def _setting_name() -> str:
    return "MEMGUARD_LIMIT" if settings.configured.get("limit") is None else "MemGuard.limit"
