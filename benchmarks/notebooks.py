"""Scores the forecasts of whole notebooks, such as public ones, against their real peaks.

    python benchmarks/notebooks.py NOTEBOOK.ipynb... [--save FILE] [--plain]

Each notebook runs in a kernel of its own, in its own folder. Each cell is forecast and then run.
A cell is scored if it takes over 100 MB. A smaller one is listed if its forecast was far too high.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
from kernel import Kernel
from scoring import FLOOR, Estimate, print_accuracy
from tables import header, megabytes, row

MOST_BYTES, MOST_SECONDS = 4000 * 10**6, 300
FORECAST = """
import memguard as _memguard, time as _time
_began = _time.monotonic()
_said = _memguard.forecast({code!r}).to_dict() | {{"seconds": _time.monotonic() - _began}}
"""


def results_of(path: Path, *, forecasts: bool) -> Iterator[dict[str, Any]]:
    cells = nbformat.read(path, as_version=4).cells
    with Kernel(path.parent) as kernel:
        kernel.run("%load_ext memguard")
        for index, cell in enumerate(cells):
            if cell.cell_type != "code" or not cell.source.strip():
                continue
            said = {}
            if forecasts:
                kernel.run(FORECAST.format(code=cell.source))
                said = kernel.value("_said")
            actual, error = kernel.watched(
                cell.source,
                with_children="workers" in cell.metadata.get("tags", ()),
                with_spikes=True,
                room=MOST_BYTES,
                seconds=MOST_SECONDS,
            )
            if error:
                print(f"{path.stem}, cell {index}: {error[:300]}")
                return
            yield {"name": f"{path.stem} {index}", "actual": actual, "forecast": said}


def estimate_of(result: dict[str, Any]) -> Estimate:
    said = result["forecast"]
    known = said["verdict"] != "unknown"
    return Estimate(result["actual"], said["peak"], said["low"], said["high"], known)


def is_far_off(estimate: Estimate) -> bool:
    """Whether a confident forecast is over 50% low, or over twice too high."""
    return estimate.known and not -0.5 <= estimate.error <= 1


def print_result(result: dict[str, Any]) -> None:
    if not (said := result["forecast"]):
        if result["actual"] > FLOOR:
            row(result["name"], megabytes(result["actual"]), "", "", "")
        return
    estimate = estimate_of(result)
    if estimate.actual > FLOOR or is_far_off(estimate):
        peak, low, high = (megabytes(said[end]) for end in ("peak", "low", "high"))
        error = f"{estimate.error:+.0%}" if estimate.known else "unknown"
        figures = megabytes(estimate.actual), f"{peak} ({low}-{high})", error
        row(result["name"], *figures, f"{said['seconds']:.1f}")


def print_score(results: list[dict[str, Any]]) -> None:
    heavy = [result for result in results if result["actual"] > FLOOR]
    light = [estimate_of(result) for result in results if result["actual"] <= FLOOR]
    estimates = list(map(estimate_of, heavy))
    print_accuracy({"memguard": list(estimates)})
    seconds = statistics.median(result["forecast"]["seconds"] for result in heavy)
    print(f"\nConfident, and over 50% low or twice too high: {sum(map(is_far_off, estimates))}.")
    print(f"A forecast took a median of {seconds:.2f} s.")
    print(
        f"Of {len(light)} smaller cells, {sum(map(is_far_off, light))} were put over 100 MB too"
        f" high, and {sum(not each.known for each in light)} were unknown."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="+", type=Path)
    parser.add_argument("--save", type=Path, metavar="FILE", help="keeps the results, as JSON")
    parser.add_argument("--plain", action="store_true", help="only measures the cells")
    options = parser.parse_args()
    results = []
    header("Cell", "Actual MB", "Forecast MB", "Error", "Seconds to forecast")
    for path in options.notebooks:
        for result in results_of(path, forecasts=not options.plain):
            results.append(result)
            print_result(result)
        if options.save:
            options.save.write_text(json.dumps(results))
    if not options.plain and any(result["actual"] > FLOOR for result in results):
        print_score(results)


if __name__ == "__main__":
    main()
