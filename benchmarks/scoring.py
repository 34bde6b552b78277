"""How close estimates of a peak came, as a table and as a plot."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from tables import header, row

MB = 10**6
FLOOR = 100 * MB
CLOSE = 0.25


@dataclass(frozen=True)
class Estimate:
    actual: int
    peak: float
    low: float
    high: float
    known: bool = True

    @classmethod
    def around(cls, peak: float, actual: int) -> Estimate:
        """A rule of thumb has no range, so it gets the widest that counts."""
        low = max(min(peak / math.sqrt(2), peak - FLOOR / 2), 0)
        return cls(actual, peak, low, cls._widest(low))

    @staticmethod
    def _widest(low: float) -> float:
        return max(2 * low, low + FLOOR)

    @property
    def error(self) -> float:
        return (self.peak - self.actual) / max(self.actual, FLOOR)

    @property
    def miss(self) -> float:
        return abs(self.error) if self.known else 1

    @property
    def in_range(self) -> bool:
        return self.known and self.low <= self.actual <= self.high <= self._widest(self.low)


# For each method, one estimate a cell, or None where it doesn't apply. The first is memguard.
Methods = dict[str, list[Estimate | None]]


def _median_miss(estimates: list[Estimate]) -> float:
    return statistics.median(estimate.miss for estimate in estimates)


def _print_row(title: str, estimates: list[Estimate]) -> None:
    def share(count: int) -> str:
        return f"{count} ({count / len(estimates):.0%})"

    row(
        title,
        len(estimates),
        f"{_median_miss(estimates):.1%}",
        share(sum(each.miss <= CLOSE for each in estimates)),
        share(sum(each.in_range for each in estimates)),
        sum(each.known and each.error < -CLOSE for each in estimates),
        sum(not each.known for each in estimates),
    )


def _times(factor: float, estimates: list[Estimate]) -> list[Estimate]:
    return [Estimate.around(each.peak * factor, each.actual) for each in estimates]


def print_accuracy(methods: Methods) -> None:
    (name, ours), *rules = methods.items()
    header("Method", "Cells", "Median error", "Within 25%", "In range", "Over 25% low", "Unknown")
    _print_row(name, ours)
    for name, column in rules:
        if theirs := list(filter(None, column)):
            _print_row(name, theirs)
            factors = (tenths / 10 for tenths in range(1, 101))
            best = min(factors, key=lambda factor: _median_miss(_times(factor, theirs)))
            _print_row(f"The same x {best:g}, the best factor in hindsight", _times(best, theirs))
            same = [our for our, their in zip(ours, column, strict=True) if their]
            _print_row("memguard on those cells", same)


def plot(methods: Methods, path: Path) -> None:
    """One log-log panel a method. Marks differ in shape and fill as well as in colour."""
    from matplotlib.figure import Figure

    least, most = 30, 3000
    marks = {
        "within 25%": {"marker": "o", "color": "#0072b2", "alpha": 0.65, "linewidths": 0},
        "further off": {"marker": "x", "color": "#d55e00"},
        "unknown (its lower bound)": {"marker": "^", "facecolors": "none", "edgecolors": "black"},
    }
    figure = Figure(figsize=(3.7 * len(methods), 4.5), layout="constrained")
    panels = figure.subplots(1, len(methods), sharey=True, squeeze=False)[0]
    for panel, (name, column) in zip(panels, methods.items(), strict=True):
        estimates = list(filter(None, column))
        steps = [least * (most / least) ** (k / 200) for k in range(201)]
        slack = [CLOSE * max(size, FLOOR / MB) for size in steps]
        edges = (
            [size + sign * gap for size, gap in zip(steps, slack, strict=True)] for sign in (-1, 1)
        )
        panel.fill_between(steps, *edges, color="0.9", linewidth=0)
        panel.plot(steps, steps, color="0.4", linewidth=0.8, label="exact")
        for kind, (label, style) in enumerate(marks.items()):
            chosen = [e for e in estimates if kind == (e.miss > CLOSE) + (not e.known)]
            x, y = (
                [min(max(getattr(each, field) / MB, least), most) for each in chosen]
                for field in ("actual", "peak")
            )
            panel.scatter(x, y, s=26, label=label, clip_on=False, zorder=3, **style)
        summary = f"median error {_median_miss(estimates):.0%}" if estimates else "no figure"
        panel.set_title(f"{name.replace('`', '')}\n{len(estimates)} cells, {summary}", fontsize=11)
        panel.set(xscale="log", yscale="log", xlim=(least, most), ylim=(least, most), aspect=1)
        panel.set_xlabel("Actual peak, MB")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_ticks([30, 100, 300, 1000, 3000], ["≤30", "100", "300", "1,000", "≥3,000"])
    panels[0].set_ylabel("Forecast, MB")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
