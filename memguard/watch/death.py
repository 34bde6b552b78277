"""A dead kernel's record, checked as it is read, and what its evidence points to."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

from memguard.host.endings import KILLS
from memguard.watch.record_files import FORMAT

Cause = Literal["memory", "probably memory", "crash", "killed", "told to end", "exited", "unknown"]

# At this share of the limit, a death is put down to memory. Some killers act at 90%.
NEAR_LIMIT = 0.85
_LAST_SECONDS = 2.0
_REQUESTS = ("SIGTERM", "SIGHUP", "SIGINT")
_LARGEST = 2**62


class Damaged(Exception):
    """Raised for a record that can't be read. The message says why."""


@dataclass(frozen=True)
class LastCell:
    """The cell that was running when a kernel died."""

    number: int | None
    code: str
    line: int | None
    seconds: float
    guard_limit: int | None
    timeline: tuple[tuple[float, int], ...]


@dataclass(frozen=True)
class Ending:
    """How a kernel's process ended, and how many kills for memory the system counted."""

    signal: str | None
    status: int | None
    oom_kills: int | None
    # memguard ended it, a moment before the system would have.
    ended_by_guard: bool = False
    # It crashed after an allocation had been refused.
    refused: bool = False


@dataclass(frozen=True)
class Death:
    """A dead kernel's record, with the fields of format 1."""

    notebook: str | None
    host: str
    boot: str
    pid: int
    started: int | None
    time: float
    cell: LastCell | None
    kernel: int
    workers: int
    others: int
    limit: int
    source: str
    ending: Ending | None
    told: str | None
    # The folder in which its variables were saved.
    rescued: str | None = None

    @property
    def used(self) -> int:
        """The highest of the last readings, since a process that is being killed shrinks."""
        points = self.cell.timeline if self.cell else ()
        last = [used for at, used in points if at >= points[-1][0] - _LAST_SECONDS]
        return max([self.kernel + self.workers, *last])

    @property
    def is_near_limit(self) -> bool:
        return self.limit > 0 and self.used >= NEAR_LIMIT * self.limit

    @property
    def cause(self) -> Cause:
        ending = self.ending or Ending(None, None, None)
        if ending.ended_by_guard or ending.refused:
            return "memory"
        if ending.status is not None:
            return "exited"
        if ending.oom_kills and ending.signal in ("SIGKILL", None):
            return "memory" if self.cell else "probably memory"
        if self.is_near_limit:
            return "probably memory"
        if ending.signal is None:
            return "unknown"
        if ending.signal in _REQUESTS:
            return "told to end"
        return "killed" if ending.signal in KILLS else "crash"


def parse(record: Any) -> Death:
    """Check a record's JSON and make a ``Death`` of it, or raise ``Damaged``.

    Fields that this version doesn't know are passed over.
    """
    if (version := _field(record, "format", int)) != FORMAT:
        maker = "a newer memguard" if version > FORMAT else "no version of memguard"
        raise Damaged(f"its format, {version}, is that of {maker}")
    cell, ending = (_field(record, name, dict, optional=True) for name in ("cell", "ending"))
    sizes, texts = ("kernel", "workers", "others", "limit"), ("notebook", "told", "rescued")
    return Death(
        **{name: _field(record, name, str) for name in ("host", "boot", "source")},
        **{name: _field(record, name, str, optional=True) for name in texts},
        **{name: _field(record, name, int) for name in ("pid", *sizes)},
        started=_field(record, "started", int, optional=True),
        time=_field(record, "time", int, float),
        cell=None if cell is None else _parse_cell(cell),
        ending=None if ending is None else _parse_ending(ending),
    )


def _parse_cell(cell: dict[str, Any]) -> LastCell:
    timeline = _field(cell, "timeline", list)
    if not timeline or not all(map(_is_point, timeline)):
        raise Damaged("its timeline is not pairs of seconds and bytes")
    counts = ("number", "line", "guard_limit")
    return LastCell(
        **{name: _field(cell, name, int, optional=True) for name in counts},
        code=_field(cell, "code", str),
        seconds=_field(cell, "seconds", int, float),
        timeline=tuple((at, int(used)) for at, used in timeline),
    )


def _parse_ending(ending: dict[str, Any]) -> Ending:
    kinds = {"signal": str, "status": int, "oom_kills": int}
    return Ending(
        **{name: _field(ending, name, kind, optional=True) for name, kind in kinds.items()},
        ended_by_guard=ending.get("ended_by_guard") is True,
        refused=ending.get("refused") is True,
    )


def _is_point(point: Any) -> bool:
    return isinstance(point, list) and len(point) == 2 and all(map(_is_amount, point))


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _LARGEST and math.isfinite(value)


def _field(record: Any, name: str, *kinds: type, optional: bool = False) -> Any:
    value = record.get(name) if isinstance(record, dict) else None
    if value is None and optional:
        return None
    if type(value) not in kinds or (int in kinds and not _is_amount(value)):
        raise Damaged(f"its field {name!r} is {'missing' if value is None else 'not valid'}")
    return value
