"""What a rewrite hands to the search, and the words that caveats share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memguard.cells.editing import Edit
from memguard.fixes.script import Script

_NAMES_SHOWN = 4
NARROWER = (
    "every stored value is the same, but later arithmetic keeps about seven digits in float32 and "
    "overflows past 2.1 billion in int32"
)
IN_PLACE = "Load it in place"
AS_READ = "Join the files as they are read"


@dataclass(frozen=True)
class Proposal:
    """One rewrite's edits to a cell, and what the user must know about them."""

    title: str
    edits: Sequence[Edit]
    # What ends up different. The rewrite is exact if this is empty.
    changes: str = ""
    # Something else to know, which leaves the result as it was.
    warning: str = ""
    # It takes the place of an earlier rewrite of the read, which then goes unmentioned.
    replaces_read: bool = False
    # The rewritten cell's peak, where a rehearsal can't give it. Nothing is added to such a fix.
    peak: int | None = None
    # Text found in the steps that it edits and that were unsized before, as they still will be.
    stays_unsized: str = ""
    # It is offered only if running the cell on disk may not do, and after that fix.
    slower_than_disk: bool = False


Rewrite = Callable[[Script], Iterable[Proposal]]


class Ranked(NamedTuple):
    """A rewrite, and its place in the order of preference: the lowest rank is tried first."""

    rank: int
    rewrite: Rewrite
    # Its peak doesn't depend on the size of the files.
    on_disk: bool = False
    # The cell is most likely wrong as it is, so this comes before running it on disk.
    mends_a_mistake: bool = False


def listed(labels: Iterable[object]) -> str:
    """`a`, `b` and `c`, cut short if there are many."""
    names = [f"`{' '.join(str(label).replace('`', ' ').split())}`" for label in labels]
    if len(names) > _NAMES_SHOWN:
        names[_NAMES_SHOWN - 1 :] = [f"{len(names) - _NAMES_SHOWN + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def no_longer_made(script: Script, names: Iterable[str]) -> str:
    names = sorted(set(names))
    if not names:
        return ""
    # Later cells would use an earlier value without any error.
    stale = [name for name in names if name in script.namespace]
    stays = f", so the old {listed(stale)} {'stays' if len(stale) == 1 else 'stay'}" * bool(stale)
    return f"{listed(names)} {'is' if len(names) == 1 else 'are'} no longer made{stays}"


def joined(*clauses: str) -> str:
    return "; ".join(dict.fromkeys(filter(None, clauses)))
