"""What a cell takes in RAM once its large arrays go to disk."""

from __future__ import annotations

from dataclasses import astuple, replace
from typing import NamedTuple

from memguard.rehearsal.model.findings import ByteRange, Findings
from memguard.spilling import allowance

# How far off the figure for what stays in RAM may be, as a factor.
_ERROR = 1.25


class StoppedRun(NamedTuple):
    """What a stopped run had taken or asked for."""

    taken: int
    # The part in Python's small objects, and all that isn't known to be in large arrays.
    objects: int
    in_ram: int


def spilled(findings: Findings, free: int, *, all_lines: bool) -> tuple[Findings, int]:
    """The findings with RAM alone, and the most that is on disk.

    Unless ``all_lines``, only the statements with a ``spill()`` block in them spill.
    """
    sizings, moved, most, start = {}, 0.0, 0.0, 0.0
    for index, sizing in sorted(findings.sizings.items()):
        peak, kept = sizing.peak - ByteRange.within(moved), sizing.kept - moved
        if all_lines or sizing.spills:
            # Arrays stay in RAM until the allowance is taken, and other memory may come after them.
            allowed = ByteRange.within(start + allowance(free))
            level, _, high = astuple(allowed + sizing.in_ram)
            low = min(peak.low, sizing.in_ram.low / _ERROR)
            peak = ByteRange(min(peak.best, level), low, min(peak.high, high * _ERROR))
            most = max(most, sizing.peak.best - peak.best)
            kept = min(kept, level)
            moved = moved if sizing.unknown else sizing.kept - kept
        start = start if all_lines or sizing.unknown else max(kept, 0)
        peak, spills = peak.at_least(ByteRange()), all_lines or sizing.spills
        sizings[index] = replace(sizing, peak=peak, kept=kept, spills=spills)
    return replace(findings, sizings=sizings), round(most)
