"""What a card holds, apart from how it is laid out. In its prose, `backticks` mark code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from memguard.host.cluster_usage import ClusterUsage
from memguard.records import Budget

Tone = Literal["calm", "good", "warning", "danger"]


@dataclass(frozen=True)
class Gauge:
    """One bar and its trace. Every figure is a level of used bytes, not a growth."""

    limit: int
    before: int
    forecast: tuple[int, int, int] | None = None  # low, likely, high
    at_least: bool = False
    now: int | None = None
    peak: int | None = None
    running: bool = False
    died: bool = False
    timeline: tuple[tuple[float, int], ...] = ()
    # While it runs: where the growth leads, and each worker's process id and bytes.
    projection: str = ""
    is_warning: bool = False
    workers: tuple[tuple[int, int], ...] = ()
    meters: tuple[ClusterUsage, ...] = ()
    on_disk: int = 0
    # What the guard keeps back below the limit, where that explains the card.
    reserve: int = 0


@dataclass(frozen=True)
class Row:
    """One line of the cell. The shares are of the highest peak in the cell."""

    line: int | None
    code: str
    figures: str
    cause: str = ""
    basis: str = ""
    peak_share: float | None = None
    kept_share: float = 0.0
    responsible: bool = False


@dataclass(frozen=True)
class Offer:
    """One fix. Each line of ``diff`` is a sign (-, +, a space, or … for a gap) and its text."""

    number: int | None
    title: str
    peak: str
    fit: Literal["fits", "may fit", "doesn't fit"]
    exact: bool
    result: str
    diff: tuple[tuple[str, str], ...]
    # What the Insert button puts in a new cell; no button if empty.
    cell: str = ""


@dataclass(frozen=True)
class Card:
    """All that is shown for one record. A ``quiet`` card is a line and its notes, with no frame."""

    title: str
    summary: str
    tone: Tone = "calm"
    quiet: bool = False
    gauge: Gauge | None = None
    rows: tuple[Row, ...] = ()
    # Said above the rows, where their figures could be taken for measurements.
    rows_caption: str = ""
    # Every line, where ``rows`` leaves out some that take memory.
    all_rows: tuple[Row, ...] = ()
    notes: tuple[str, ...] = ()
    offers: tuple[Offer, ...] = ()
    advice: tuple[str, ...] = ()
    # Only for a card that is still being updated: its title once the updates have ceased.
    stale_title: str = ""

    @property
    def headline(self) -> str:
        return ": ".join(part for part in (self.title, self.summary) if part)


class CellEntry(NamedTuple):
    """One cell on the dashboard. ``peak`` and ``kept`` are growths; ``timeline`` has levels.

    An entry with no ``number`` is a change between cells.
    """

    number: int | None
    code: str
    forecast: int | None = None
    at_least: bool = False
    outcome: str = "running"
    peak: int = 0
    kept: int = 0
    seconds: float = 0
    timeline: tuple[tuple[float, int], ...] = ()


class Variable(NamedTuple):
    """One value, under all its names, such as ``df`` or ``Cfg.data``. Deleting frees ``own``."""

    names: tuple[str, ...]
    identity: int
    description: str
    own: int
    # What it keeps alive together with others, and the chief of those.
    shared: int = 0
    partners: tuple[str, ...] = ()
    mapped: int = 0
    complete: bool = True


class Inventory(NamedTuple):
    """Where used memory is. Each byte is in one of the totals."""

    budget: Budget
    variables: tuple[Variable, ...]
    in_variables: int
    in_results: int
    in_tracebacks: int
    in_allocators: int

    @property
    def releasable(self) -> int:
        return self.in_results + self.in_tracebacks + self.in_allocators
