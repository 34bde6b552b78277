"""The frozen records that the parts of memguard pass to each other and to the user.

Every size is an ``int`` of bytes.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

Verdict = Literal["fits", "tight", "exceeds", "unknown"]
Outcome = Literal["finished", "failed", "refused", "stopped", "forecast-only"]


class _Record:
    """Gives a record its ``to_dict``, and its card as text and as HTML."""

    def to_dict(self) -> dict[str, Any]:
        """The record as dicts, lists, strings and numbers, which ``json.dumps`` accepts."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {f.name: _plain(getattr(self, f.name)) for f in fields}

    def __repr__(self) -> str:
        from memguard import views

        return views.as_text(self)

    def _repr_html_(self) -> str:
        from memguard import views

        return views.as_html(self)


def _plain(value: Any) -> Any:
    if isinstance(value, _Record):
        return value.to_dict()
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value


# Ray begins to write objects to disk when its store is this full.
SPILLS_AT = 0.8
# How the `basis` of a loop that may go on for ever ends.
NO_KNOWN_END = "a loop with no known end"


@dataclass(frozen=True, repr=False)
class Budget(_Record):
    """How much memory the kernel and its descendants may use, and where that limit comes from."""

    limit: int
    used: int
    free: int
    source: str


@dataclass(frozen=True, repr=False)
class Step(_Record):
    """One statement of a cell. Its figures count from the start of the cell.

    ``peak`` and ``kept`` are ``None`` where it can't be sized. ``basis`` says how it was sized, or
    why it wasn't; ``cause`` says what takes the memory, where there is something to say.
    """

    line: int
    code: str
    peak: int | None
    kept: int | None
    basis: str
    cause: str = ""


@dataclass(frozen=True, repr=False)
class Fix(_Record):
    """A whole cell, rewritten to need less. Unless ``exact``, ``caveat`` says what changes.

    ``fits`` says whether it is expected to run in the free memory without being stopped.
    """

    title: str
    code: str
    peak: int
    exact: bool
    caveat: str = ""
    fits: bool = True


@dataclass(frozen=True, repr=False)
class Forecast(_Record):
    """What a cell is expected to need. With the verdict ``unknown``, ``peak`` is a lower bound.

    ``code`` is the text that was forecast, without the magic. ``fixes_skipped`` is true where the
    always-on mode saved time by not looking for fixes. ``from_earlier_run`` is true where the
    figures come from what the cell took on inputs of the same size. ``on_disk`` is what a cell that
    spills is expected to have there, which the other figures leave out. ``constraint`` says
    what makes the cell tight, where that is a cluster and not the kernel's memory.
    """

    peak: int
    low: int
    high: int
    kept: int
    verdict: Verdict
    steps: tuple[Step, ...]
    fixes: tuple[Fix, ...]
    budget: Budget
    notes: tuple[str, ...] = ()
    code: str = ""
    fixes_skipped: bool = False
    from_earlier_run: bool = False
    on_disk: int = 0
    constraint: str = ""


@dataclass(frozen=True, repr=False)
class Report(_Record):
    """What happened to one cell or block. ``timeline`` is pairs of seconds and used bytes.

    ``applied_fix`` is the fix that ran in place of the cell, and ``stop`` is where it was stopped.
    ``interrupted`` is true where the user's interrupt ended the run, or its forecast.
    """

    outcome: Outcome
    forecast: Forecast | None
    peak: int
    kept: int
    seconds: float
    timeline: tuple[tuple[float, int], ...]
    budget: Budget
    notes: tuple[str, ...] = ()
    applied_fix: Fix | None = None
    stop: Stop | None = None
    interrupted: bool = False


@dataclass(frozen=True, repr=False)
class Stop(_Record):
    """Where a run was stopped, and what it left behind."""

    line: int | None
    code: str
    # The size of the allocation that was refused, where the library said.
    requested: int | None = None
    # Names that the cell had bound or grown, with their sizes, largest first.
    partial_results: tuple[tuple[str, int], ...] = ()
    ended_processes: int = 0
    # The first and last of the lines that ran to their end, and of those that ran in part.
    ran: tuple[int, int] | None = None
    ran_in_part: tuple[int, int] | None = None
    # Earlier variables that the cell reassigned, deleted or resized, and those that it may have
    # changed in place. `created` are its new ones.
    changed: tuple[str, ...] = ()
    may_have_changed: tuple[str, ...] = ()
    created: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Stage(_Record):
    """One operator of a Ray Data pipeline, as Ray fuses them. A size is ``None`` if unknown.

    ``heap`` is the peak of one task's process, ``output`` one block, and ``store`` what the stage
    holds in the object store while the consumer is slow. ``tasks`` run at once, and together they
    put out ``total``. ``basis`` says how it was sized, or why it wasn't.
    """

    name: str
    heap: int | None
    output: int | None
    store: int | None
    tasks: int = 0
    total: int | None = None
    basis: str = ""


class Stages(list[Stage]):
    """A pipeline's stages. Together they take ``heap`` of the cluster's ``memory`` for tasks, and
    hold ``store`` of its ``object_store``."""

    heap = memory = store = object_store = 0
    notes: tuple[str, ...] = ()

    __repr__ = _Record.__repr__
    _repr_html_ = _Record._repr_html_
