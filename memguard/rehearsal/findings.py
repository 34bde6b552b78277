"""What a rehearsal hands back: plain data that can cross a pipe."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

# Line, column, end line and end column of an expression, as `ast` counts them.
Span = tuple[int, int, int, int]


class Halt(BaseException):
    """A step can't be rehearsed. Not an ``Exception``, so that the cell's handlers let it by."""

    def __init__(self, reason: str, *, final: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        # The real cell will fail here too, so later lines don't matter.
        self.final = final


@dataclass(frozen=True)
class Amount:
    """Bytes at full size: the best estimate and the ends of its range."""

    best: float = 0
    low: float = 0
    high: float = 0

    @classmethod
    def within(cls, best: float, doubt: float = 1) -> Amount:
        """An amount that may be off by a factor of ``doubt`` either way."""
        return cls(best, *sorted((best / doubt, best * doubt)))

    def __add__(self, other: Amount) -> Amount:
        return Amount(self.best + other.best, self.low + other.low, self.high + other.high)

    def __sub__(self, other: Amount) -> Amount:
        return Amount(self.best - other.best, self.low - other.low, self.high - other.high)

    def times(self, factor: float) -> Amount:
        return Amount(self.best * factor, self.low * factor, self.high * factor)

    def at_least(self, other: Amount) -> Amount:
        return Amount(
            max(self.best, other.best), max(self.low, other.low), max(self.high, other.high)
        )


class Evidence(enum.Enum):
    """What a step's size rests on. Always-on doesn't refuse a cell for samples alone."""

    SAMPLE = enum.auto()
    # A stated size, or keys, times and lengths that a rule has counted.
    RULE = enum.auto()
    # A file's metadata or length.
    FILE = enum.auto()


@dataclass
class Sizing:
    """One statement of the cell, over all the times that it ran."""

    peak: Amount = Amount()
    kept: float = 0
    basis: str = ""
    evidence: Evidence = Evidence.SAMPLE
    # The least that its largest call into native code adds, whatever samples may have got wrong.
    in_one_call: float = 0
    cause: str = ""
    # Why it couldn't be sized. `peak` is then only what had been seen so far.
    unknown: str = ""
    # The step asked for at least `peak`, although its real need is unknown.
    floor: bool = False


@dataclass(frozen=True)
class Glimpse:
    """A table or array as it would be at full size."""

    kind: str
    shape: tuple[int, ...]
    nbytes: int
    columns: tuple[object, ...] = ()
    dtypes: tuple[str, ...] = ()


@dataclass
class Sighting:
    """What one call, operator or subscript turned out to be, for the fixes to go by."""

    library: str
    name: str
    # The receiver, if there is one, and then the positional arguments.
    operands: tuple[Glimpse | None, ...]
    result: Glimpse | None
    # The arguments that are plain data, by position or keyword.
    arguments: dict[int | str, object]
    times: int = 1
    # What a rule learned, such as the distinct values of each encoded column.
    facts: dict[str, object] = field(default_factory=dict)


@dataclass
class Findings:
    """A cell's statements by their index, and what was seen along the way."""

    sizings: dict[int, Sizing] = field(default_factory=dict)
    # By the function that holds the expression ("" for the cell) and its place in that source.
    sightings: dict[tuple[str, Span], Sighting] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
