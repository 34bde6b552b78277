"""Forecast against actual peak for the cells in benchmarks/cells, beside two rules of thumb.

    python benchmarks/forecasts.py [--late] [--every N] [--plot FILE] [PATTERN]

Each cell is forecast and then run in the same kernel. Its own row goes to stderr, and the summary
to stdout. Errors on peaks under 100 MB count against 100 MB.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from cell_files import CellFile, add_pattern, cell_files
from kernel import Kernel
from scoring import Estimate, plot, print_accuracy
from tables import header, megabytes, row

FILE_FACTOR = 5
# With less than this left in frames and arrays, nobody would go by `memory_usage`.
SMALLEST_RESULT = 10 * 10**6
WORST = 8
MEMORY_EVERY = 8
TIMED = """
_started = __import__("time").perf_counter()
_forecast = __import__("memguard").forecast({code!r})
_seconds = __import__("time").perf_counter() - _started
"""
SIZES = f"__import__('runpy').run_path({str(Path(__file__).with_name('nominal_sizes.py'))!r})"
SIZES += "['nominal_sizes'](globals())"


@dataclass
class Score:
    name: str
    forecast: Estimate
    by_file_size: Estimate | None
    by_memory_usage: Estimate | None
    # A kernel's first forecast also imports the forecaster.
    seconds: float
    memory: int | None

    def print(self) -> None:
        said = self.forecast
        span = f"{megabytes(said.peak)} ({megabytes(said.low)}-{megabytes(said.high)})"
        error = f"{said.error:+.0%}" if said.known else "unknown"
        row(self.name, megabytes(said.actual), span, error, f"{self.seconds:.2f}")


def cell_header(title: str) -> None:
    header(title, "Actual MB", "Forecast MB", "Error", "Seconds to forecast")


class Notebook:
    """A kernel that has run all that comes before a cell."""

    def __init__(self, cell: CellFile, *, late: bool) -> None:
        self.cell = cell
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            cell.write_data(folder)
            self.file_bytes = sum(p.stat().st_size for p in folder.rglob("*") if p.is_file())
            self.kernel = stack.enter_context(Kernel(folder))
            self.kernel.run(f"{'import pandas' * late}\n%load_ext memguard")
            self.kernel.run(cell.setup)
            self.close = stack.pop_all().close

    def forecast(self, *, with_memory: bool) -> None:
        timed = TIMED.format(code=self.cell.code)
        self.kernel.run(timed)
        self.said, self.seconds = self.kernel.value("[_forecast.to_dict(), _seconds]")
        # Reading the memory of forks slows them, so that is a forecast of its own.
        self.memory = self.kernel.peak(timed, with_children=True) if with_memory else None

    def score(self) -> Score:
        before, said = self.kernel.value(SIZES), self.said
        actual = self.kernel.peak(self.cell.code, with_children=self.cell.has_workers)
        after = self.kernel.value(SIZES)
        made = sum(max(size - before.get(key, 0), 0) for key, size in after.items())
        return Score(
            self.cell.name,
            Estimate(actual, said["peak"], said["low"], said["high"], said["verdict"] != "unknown"),
            Estimate.around(FILE_FACTOR * self.file_bytes, actual) if self.file_bytes else None,
            Estimate.around(made, actual) if made >= SMALLEST_RESULT else None,
            self.seconds,
            self.memory,
        )


def scored(cells: list[CellFile], *, late: bool) -> Iterator[Score | str]:
    """A score or a failure for each cell.

    The next notebook is set up while a cell runs. A forecast has the machine to itself, since its
    rehearsal has a time limit.
    """
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(Notebook, cells[0], late=late)
        for number, cell in enumerate(cells):
            try:
                with ExitStack() as stack:
                    try:
                        notebook = coming.result()
                        stack.callback(notebook.close)
                        notebook.forecast(with_memory=number % MEMORY_EVERY == 0)
                    finally:
                        if number + 1 < len(cells):
                            coming = pool.submit(Notebook, cells[number + 1], late=late)
                    yield notebook.score()
            except RuntimeError as error:
                yield f"{cell.name}: {error}"


def trivial_milliseconds() -> float:
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.run("%load_ext memguard\nimport memguard, timeit\nnames = ['a', 'b']")
        kernel.run("trivial = lambda: memguard.forecast('total = len(names) + 1\\nprint(total)')")
        return 1000 * statistics.median(kernel.value("timeit.repeat(trivial, number=1, repeat=51)"))


def print_costs(scores: list[Score]) -> None:
    seconds = [score.seconds for score in scores]
    memory = [score.memory for score in scores if score.memory is not None]
    header("Cost of a forecast", "Median", "Most")
    row("A kernel's first, seconds", f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}")
    if memory:
        figures = map(megabytes, (statistics.median(memory), max(memory)))
        row(f"Its second, MB, on {len(memory)} of the cells", *figures)
    row("A cell with nothing large in it, ms", f"{trivial_milliseconds():.1f}", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_pattern(parser)
    parser.add_argument("--late", action="store_true", help="import pandas before memguard")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth cell")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw forecast against actual")
    parser.add_argument("--brief", action="store_true", help="print only memguard's accuracy")
    options = parser.parse_args()
    cells = cell_files("cells", options.pattern)[:: options.every]
    scores, failures = [], []
    with redirect_stdout(sys.stderr):
        cell_header("Cell")
        for result in scored(cells, late=options.late):
            if isinstance(result, str):
                failures.append(result)
            else:
                scores.append(result)
                result.print()
    if scores:
        methods = {
            "memguard" + ", with pandas imported first" * options.late: [s.forecast for s in scores]
        }
        if not options.brief:
            methods[f"File size x {FILE_FACTOR}"] = [s.by_file_size for s in scores]
            methods["`memory_usage`, scaled"] = [s.by_memory_usage for s in scores]
        print_accuracy(methods)
        if not options.brief:
            cell_header("The worst cells")
            for score in sorted(scores, key=lambda score: -score.forecast.miss)[:WORST]:
                score.print()
            print_costs(scores)
        if options.plot:
            plot(methods, options.plot)
    if failures:
        raise SystemExit("These cells could not be scored:\n" + "\n".join(failures))


if __name__ == "__main__":
    main()
