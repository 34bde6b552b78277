"""What a rehearsal hands back: plain data that can cross a pipe."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

# Line, column, end line and end column of an expression, as `ast` counts them.
Span = tuple[int, int, int, int]
Detail = TypeVar("Detail")


class CannotRehearse(BaseException):
    """A step can't be rehearsed. Not an ``Exception``, so that the cell's handlers let it by."""

    def __init__(self, reason: str, *, final: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        # The real cell will fail here too, so later lines don't matter.
        self.final = final


@dataclass(slots=True, unsafe_hash=True)
class ByteRange:
    """Bytes at full size: the best estimate and the ends of its range.

    Never change one. It isn't frozen only because that makes it several times slower to create.
    """

    best: float = 0
    low: float = 0
    high: float = 0

    @classmethod
    def within(cls, best: float, error_factor: float = 1) -> ByteRange:
        """An amount that may be off by a factor of ``error_factor`` either way."""
        low, high = best / error_factor, best * error_factor
        return cls(best, low, high) if low <= high else cls(best, high, low)

    def __add__(self, other: ByteRange) -> ByteRange:
        return ByteRange(self.best + other.best, self.low + other.low, self.high + other.high)

    def __sub__(self, other: ByteRange) -> ByteRange:
        return ByteRange(self.best - other.best, self.low - other.low, self.high - other.high)

    def times(self, factor: float) -> ByteRange:
        return ByteRange(self.best * factor, self.low * factor, self.high * factor)

    def at_least(self, other: ByteRange) -> ByteRange:
        return ByteRange(
            other.best if other.best > self.best else self.best,
            other.low if other.low > self.low else self.low,
            other.high if other.high > self.high else self.high,
        )


class CheckLimits(NamedTuple):
    """What is free for the cell, and the memory that a check on a larger sample may take."""

    free: float
    memory: int


class Evidence(enum.Enum):
    """What a step's size rests on. Samples alone refuse a cell only after a check."""

    SAMPLE = enum.auto()
    # A stated size, or keys, times and lengths that a rule has counted.
    RULE = enum.auto()
    # A file's metadata or length.
    FILE = enum.auto()


@dataclass
class StatementSize:
    """One statement of the cell, over all the times that it ran."""

    peak: ByteRange = field(default_factory=ByteRange)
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
    # The part of the peak that isn't in large arrays, and whether it has a `spill()` block.
    in_ram: ByteRange = field(default_factory=ByteRange)
    spills: bool = False


@dataclass(frozen=True)
class TableSummary:
    """A table or array as it would be at full size."""

    kind: str
    shape: tuple[int, ...]
    nbytes: int
    columns: tuple[object, ...] = ()
    dtypes: tuple[str, ...] = ()
    # How far off its size may be, as a factor.
    error_factor: float = 1


@dataclass
class CallObservation:
    """What one call, operator or subscript turned out to be, for the fixes to go by."""

    library: str
    name: str
    # The receiver, if there is one, and then the positional arguments.
    operands: tuple[TableSummary | None, ...]
    result: TableSummary | None
    # The arguments that are plain data, by position or keyword.
    arguments: dict[int | str, object]
    times: int = 1
    # What a rule has learned: records of the classes in ``details``, or of an adapter's own.
    details: list[object] = field(default_factory=list)

    def detail(self, kind: type[Detail]) -> Detail | None:
        return next((each for each in self.details if isinstance(each, kind)), None)


@dataclass
class Findings:
    """A cell's statements by their index, and what was seen along the way."""

    sizings: dict[int, StatementSize] = field(default_factory=dict)
    # By the function that holds the expression ("" for the cell) and its place in that source.
    observations: dict[tuple[str, Span], CallObservation] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Reports of memguard's own bugs, for the kernel to log.
    failures: list[str] = field(default_factory=list)
    # A run on a much larger sample bears the figures out.
    checked: bool = False
    # They are from that run, since smaller ones hadn't foretold them.
    corrected: bool = False

    def peak(self) -> ByteRange:
        """The highest of the statements that could be sized."""
        peak = ByteRange()
        for sizing in self.sizings.values():
            if sizing.floor or not sizing.unknown:
                peak = peak.at_least(sizing.peak)
        return peak
