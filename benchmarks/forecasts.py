"""Forecast against actual peak for the cells in benchmarks/cells, and what a forecast costs.

    python benchmarks/forecasts.py [--late] [--memory] [--data FOLDER] [PATTERN]

A cell file has three sections: `data` writes its files, `setup` is the notebook so far, and `cell`
is forecast and then run in the same kernel. Errors on peaks under 100 MB count against 100 MB.
Under a line `# workers: yes`, the peak counts the kernel's child processes too.
"""

from __future__ import annotations

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kernel import Kernel

MB = 10**6
FLOOR = 100 * MB
TIMED = """
_started = __import__("time").perf_counter()
_forecast = __import__("memguard").forecast({code!r})
_seconds = __import__("time").perf_counter() - _started
"""


@dataclass
class Score:
    error: float
    in_range: bool
    known: bool
    # A kernel's first forecast also imports the forecaster.
    seconds: float
    seconds_again: float
    memory: int


def sections(path: Path) -> dict[str, str]:
    parts = re.split(r"(?m)^# %% (\w+)\n", path.read_text())
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def score(path: Path, data: Path, options: argparse.Namespace) -> Score:
    cell, folder = sections(path), data / path.stem
    if not folder.exists():
        folder.mkdir(parents=True)
        subprocess.run([sys.executable, "-c", cell["data"]], cwd=folder, check=True)
    with Kernel(folder) as kernel:
        kernel.run(f"{'import pandas' if options.late else ''}\n%load_ext memguard")
        kernel.run(cell["setup"])
        timed = TIMED.format(code=cell["cell"])
        kernel.run(timed)
        forecast, seconds = kernel.value("[_forecast.to_dict(), _seconds]")
        kernel.run(timed)
        again = kernel.value("_seconds")
        # Reading the memory of forks slows them, so that is a forecast of its own.
        memory = kernel.peak(timed, with_children=True) if options.memory else 0
        actual = kernel.peak(cell["cell"], with_children="# workers: yes" in path.read_text())
    low, high = forecast["low"], forecast["high"]
    result = Score(
        error=(forecast["peak"] - actual) / max(actual, FLOOR),
        in_range=low <= actual <= high <= max(2 * low, low + FLOOR),
        known=forecast["verdict"] != "unknown",
        seconds=seconds,
        seconds_again=again,
        memory=memory,
    )
    shown = f"{forecast['peak'] / MB:.0f} ({low / MB:.0f}-{high / MB:.0f})"
    error = f"{result.error:+.0%}" if result.known else "unknown"
    cost = f"{seconds:.2f} s, then {again:.2f} s" + (f", {memory / MB:.0f} MB" if memory else "")
    print(f"| {path.stem} | {actual / MB:.0f} | {shown} | {error} | {cost} |", flush=True)
    return result


def trivial_milliseconds(folder: Path) -> float:
    with Kernel(folder) as kernel:
        kernel.run("%load_ext memguard\nimport memguard, timeit\nnames = ['a', 'b']")
        kernel.run("trivial = lambda: memguard.forecast('total = len(names) + 1\\nprint(total)')")
        return 1000 * statistics.median(kernel.value("timeit.repeat(trivial, number=1, repeat=51)"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--late", action="store_true", help="import pandas before memguard")
    parser.add_argument("--memory", action="store_true", help="measure each forecast's memory")
    parser.add_argument("--data", type=Path, help="keep the cells' files here between runs")
    options = parser.parse_args()
    cells = sorted((Path(__file__).parent / "cells").glob("*.cell"))
    chosen = [path for path in cells if re.search(options.pattern, path.stem)]
    print("| Cell | Actual MB | Forecast MB | Error | Cost |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        scores = [score(path, options.data or Path(scratch), options) for path in chosen]
        trivial = trivial_milliseconds(Path(scratch))
    errors = [abs(s.error) if s.known else 1 for s in scores]
    print(
        f"\n{len(scores)} cells: median error {statistics.median(errors):.1%}, "
        f"{sum(error <= 0.25 for error in errors)} within 25%, "
        f"{sum(s.in_range and s.known for s in scores)} in range, "
        f"{sum(not s.known for s in scores)} unknown.\n"
        f"Median cost {statistics.median(s.seconds for s in scores):.2f} s, "
        f"then {statistics.median(s.seconds_again for s in scores):.2f} s; "
        f"a cell with nothing large in it {trivial:.1f} ms."
    )
    if options.memory:
        print(f"Most memory {max(s.memory for s in scores) / MB:.0f} MB.")


if __name__ == "__main__":
    main()
