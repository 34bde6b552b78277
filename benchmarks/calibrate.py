"""Refits the margins of a forecast's range to measured errors.

    python benchmarks/calibrate.py RESULTS.json... [--write]

The results are those that `notebooks.py --save` wrote with today's margins. The fit is the
narrowest that puts most peaks in a range no wider than a factor of two. `--write` puts it in
memguard/calibration.py.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import re
from pathlib import Path
from typing import NamedTuple

from notebooks import estimate_of
from scoring import FLOOR, Estimate, print_accuracy

from memguard import calibration
from memguard.calibration import Margin

# A step's own doubt counts at least in full, or a cell could be refused for a guess.
CANDIDATES = [Margin(known / 10, rest / 100) for known in range(10, 14) for rest in range(4, 41, 2)]


class Cell(NamedTuple):
    """A forecast without its margins: the errors that its steps account for, either way."""

    actual: int
    peak: float
    below: float
    above: float

    @classmethod
    def of(cls, estimate: Estimate) -> Cell:
        def known(end: float, margin: Margin) -> float:
            squared = (end - estimate.peak) ** 2 - margin.around(estimate.peak, 0) ** 2
            return math.sqrt(max(squared, 0)) / margin.known

        below, above = (
            known(estimate.low, calibration.BELOW),
            known(estimate.high, calibration.ABOVE),
        )
        return cls(estimate.actual, estimate.peak, below, above)

    def with_margins(self, below: Margin, above: Margin) -> Estimate:
        low = max(self.peak - below.around(self.peak, self.below), 0)
        return Estimate(
            self.actual, self.peak, low, self.peak + above.around(self.peak, self.above)
        )


def fitted(cells: list[Cell]) -> tuple[Margin, Margin]:
    def merit(margins: tuple[Margin, Margin]) -> tuple[int, float]:
        estimates = [cell.with_margins(*margins) for cell in cells]
        widths = ((each.high - each.low) / max(each.peak, FLOOR) for each in estimates)
        return sum(each.in_range for each in estimates), -sum(widths)

    return max(itertools.product(CANDIDATES, repeat=2), key=merit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--write", action="store_true", help="changes memguard's source")
    options = parser.parse_args()
    results = [result for path in options.results for result in json.loads(path.read_text())]
    # By the forecast too, or those that were too high would be left out.
    estimates = [e for e in map(estimate_of, results) if e.known and max(e.actual, e.peak) > FLOOR]
    cells = list(map(Cell.of, estimates))
    below, above = fitted(cells)
    print_accuracy({"Today's margins": list(estimates)})
    print_accuracy({"Refitted": [cell.with_margins(below, above) for cell in cells]})
    path = Path(calibration.__file__)
    source = path.read_text()
    for name, margin in (("BELOW", below), ("ABOVE", above)):
        print(line := f"{name} = Margin{tuple(margin)}")
        source = re.sub(rf"(?m)^{name} = .*", line, source)
    if options.write:
        path.write_text(source)


if __name__ == "__main__":
    main()
