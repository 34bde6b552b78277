"""Finding steady growth in a timeline, and where it leads.

Only a stretch that ends now counts, and only if both its peaks and its troughs rose in every
quarter. That leaves out a warm-up that is over, a plateau, a single jump and a sawtooth.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Points = Sequence[tuple[float, int]]

SHORTEST_SPAN = 6.0
_LEAST_GAIN = 4 * 10**6
_READINGS = 48
# Each stretch that is tried is this share of the one before.
_NARROWING = 0.8
# No quarter of a steady stretch gains less than this share of the average.
_EVENNESS = 0.35
# The distance from a straight line, as a share of the gain, that is as good as none.
_STRAIGHT = 0.012
_ROUGHEST = 0.15
# The two halves of a stretch differ if they are this far apart, beyond their noise.
_BEND = 0.06
_TINY = 1e-6


class Trend(NamedTuple):
    """Growth of ``rate`` bytes a second from ``level``, at ``age`` seconds into the run."""

    age: float
    span: float
    level: float
    rate: float
    # The rate falls as age to this power: 0 for a leak, about 0.4 for a vocabulary.
    slowing: float = 0.0
    # The most slowing that the noise could hide.
    most_slowing: float = 0.0

    def at_best(self) -> Trend:
        return self._replace(slowing=self.most_slowing)

    def level_after(self, seconds: float) -> float:
        power = 1 - self.slowing or _TINY
        stretched = math.pow(1 + seconds / self.age, power)
        return self.level + self.rate * self.age * (stretched - 1) / power

    def seconds_to(self, level: float) -> float:
        """Infinite if the growth dies away first."""
        power = 1 - self.slowing or _TINY
        base = 1 + power * max(0.0, level - self.level) / (self.rate * self.age)
        if base <= 0 or math.log(base) / power > 30:
            return math.inf
        return self.age * (math.pow(base, 1 / power) - 1)


class _Line(NamedTuple):
    """A straight line fitted to levels of used memory."""

    slope: float
    # The root mean square of what it leaves unexplained, and the slope's standard error.
    scatter: float
    slope_error: float


class _Stretch(NamedTuple):
    """The last ``span`` seconds of a timeline, evenly resampled, with the line that fits them."""

    span: float
    levels: list[float]
    line: _Line

    @property
    def gain(self) -> float:
        return self.line.slope * self.span

    @property
    def misfit(self) -> float:
        return self.line.scatter / self.gain


def find(points: Points, since: float = 0.0) -> Trend | None:
    """The steady growth with which a timeline of seconds and used bytes ends, if any."""
    steady = list(_steady_stretches(points, since))
    if not steady:
        return None
    enough = max(_STRAIGHT, 1.5 * min(stretch.misfit for stretch in steady))
    stretch = next(stretch for stretch in steady if stretch.misfit <= enough)
    age, span, levels = points[-1][0], stretch.span, stretch.levels
    if span < 2 * _longest_sawtooth(points, age - span, stretch.gain):
        return None
    trend = Trend(age, span, max(levels[-_READINGS // 4 :]), stretch.line.slope)
    early, late = (_fit(half, span / 2) for half in _split(levels, 2))
    change, slope_error = late.slope - early.slope, math.hypot(early.slope_error, late.slope_error)
    if late.slope <= 0:
        return None
    lately = age - span / 4
    ageing = math.log(lately / (age - span * 3 / 4))
    slowing = math.log(max(early.slope, 1.0) / late.slope) / ageing
    if _was_faster(points, trend):
        trend = trend._replace(
            most_slowing=max(0.0, slowing + 2 * slope_error / trend.rate / ageing)
        )
    if abs(change) < _BEND * trend.rate + 4 * slope_error:
        return trend
    if change > 0:
        return trend._replace(rate=late.slope)
    rate = late.slope * (lately / age) ** slowing
    return trend._replace(rate=rate, slowing=slowing, most_slowing=max(slowing, trend.most_slowing))


def _steady_stretches(points: Points, since: float) -> Iterator[_Stretch]:
    """The stretches of steady growth that end now, longest first."""
    age = points[-1][0] if points else 0.0
    span = min(age * 0.95, age - since)
    # A coarse timeline says nothing about a short stretch.
    shortest = max(SHORTEST_SPAN, age / 25)
    while span >= shortest:
        has_grown = points[-1][1] - _level_at(points, age - span) > _LEAST_GAIN / 2
        if has_grown and _rises_evenly(points, age - span):
            step = span / (_READINGS - 1)
            levels = [_level_at(points, age - step * n) for n in reversed(range(_READINGS))]
            stretch = _Stretch(span, levels, _fit(levels, span))
            if stretch.gain >= _LEAST_GAIN and stretch.misfit < _ROUGHEST:
                yield stretch
        span = max(span * _NARROWING, shortest) if span > shortest else 0


def _index(points: Points, moment: float) -> int:
    return bisect.bisect_left(points, (moment,))


def _level_at(points: Points, moment: float) -> float:
    after = min(max(1, _index(points, moment)), len(points) - 1)
    (start, low), (end, high) = points[after - 1], points[after]
    return low + (high - low) * (moment - start) / (end - start) if end > start else high


def _rises_evenly(points: Points, since: float) -> bool:
    edges = [since + (points[-1][0] - since) * n / 4 for n in range(5)]
    quarters = [
        [used for _, used in points[_index(points, start) : _index(points, end)]]
        or [int(_level_at(points, start))]
        for start, end in itertools.pairwise(edges)
    ]
    for pick in (min, max):
        gains = [later - earlier for earlier, later in itertools.pairwise(map(pick, quarters))]
        if min(gains) <= max(0.0, _EVENNESS * sum(gains) / len(gains)):
            return False
    return True


def _was_faster(points: Points, trend: Trend) -> bool:
    """Whether memory grew faster before the stretch, which may then be the tail of a warm-up."""
    end = trend.age - trend.span
    start = max(0.0, end - max(trend.span, end / 2))
    return _level_at(points, end) - _level_at(points, start) > 1.1 * trend.rate * (end - start)


def _split(levels: list[float], parts: int) -> list[list[float]]:
    size = len(levels) // parts
    return [levels[start : start + size] for start in range(0, len(levels), size)]


def _fit(levels: list[float], span: float) -> _Line:
    count = len(levels)
    moments = [span * n / count for n in range(count)]
    slope, intercept = statistics.linear_regression(moments, levels)
    errors = [level - intercept - slope * at for at, level in zip(moments, levels, strict=True)]
    scatter = math.hypot(*errors) / math.sqrt(count)
    return _Line(slope, scatter, scatter * math.sqrt(12 / count) / span)


def _longest_sawtooth(points: Points, before: float, gain: float) -> float:
    """How long the longest earlier rise took, of those that were given back."""
    earlier = [point for point in points if point[0] <= before + SHORTEST_SPAN / 4]
    longest, trough, peak = 0.0, points[0], points[0]
    for point in earlier:
        height = peak[1] - trough[1]
        if height > gain / 4 and point[1] < peak[1] - height / 2:
            longest = max(longest, peak[0] - trough[0])
            trough = peak = point
        elif point[1] <= trough[1] + gain / 50 and height <= gain / 4:
            trough = peak = (point[0], min(point[1], trough[1]))
        elif point[1] > peak[1] + gain / 50:
            peak = point
    return longest
