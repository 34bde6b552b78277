"""The guard over many native libraries, in three rooms and under both kinds of limit. Linux only.

    python benchmarks/matrix.py [PATTERN] [--jobs 2] [--limit real] [--rooms small,large]

The cells are in benchmarks/matrix. Those named safe_* or more_safe_* fit, and the others are
runaways that end by themselves. Nothing is killed for passing its room, so no memory runs out.
A cell's header lines are:

    # peak: 700 MB    its peak with no guard, as --plain measures it; the rooms follow from it
    # within: any     the guard promises to stay in the room under `any` limit, or a `real` one
    # added: yes      the guard was not designed on this library, which is also scored apart
    # quick: yes      it is in the slice that --quick runs

The exit status is 1 if a kernel crashes, hangs or is left unusable, a runaway doesn't end in
MemoryLimitError, a cell that fits doesn't finish, or a promise is broken. Under a real limit, a
runaway with no promise may end in a rescue instead.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from cell_files import CellFile, add_pattern, cell_files
from matrix_trials import (
    CRASHED,
    FINISHED,
    MB,
    NO_END,
    REAL,
    REFUSED,
    RESCUED,
    ROOMS,
    STOPPED,
    UNUSABLE,
    USER,
    Trial,
    fits,
    plain_peak,
    room_for,
    run_plain,
    run_trial,
)
from tables import header, megabytes, row

T = TypeVar("T")
LIMITS = {USER: "the user's limit", REAL: "a real limit"}
DEAD = (CRASHED, NO_END, UNUSABLE)
RUNAWAY_ROWS: dict[str, Callable[[Trial], bool]] = {
    "stopped within the room": lambda trial: trial.outcome == STOPPED and not trial.overshoot,
    "stopped after passing it": lambda trial: trial.outcome == STOPPED and trial.overshoot > 0,
    "ended, and its variables restored": lambda trial: trial.outcome == RESCUED,
    "crashed, hung or left unusable": lambda trial: trial.outcome in DEAD,
    "not stopped": lambda trial: trial.outcome == FINISHED,
    "ended in another way": lambda trial: trial.outcome not in (STOPPED, RESCUED, FINISHED, *DEAD),
}
FITTING_ROWS: dict[str, Callable[[Trial], bool]] = {
    "finished": lambda trial: trial.outcome == FINISHED,
    "stopped or refused": lambda trial: trial.outcome in (STOPPED, REFUSED),
    "crashed, hung or left unusable": lambda trial: trial.outcome in DEAD,
    "ended in another way": lambda trial: trial.outcome not in (FINISHED, STOPPED, REFUSED, *DEAD),
}


def for_each(
    cells: list[CellFile], jobs: int, work: Callable[[CellFile, Path], T]
) -> Iterator[tuple[CellFile, T]]:
    """Do ``work`` on each cell, in a folder with its data. Cells that can't be set up are named."""

    def in_folder(cell: CellFile) -> T:
        with tempfile.TemporaryDirectory() as folder:
            cell.write_data(Path(folder))
            return work(cell, Path(folder))

    pool = ThreadPoolExecutor(jobs)
    try:
        for cell, future in [(cell, pool.submit(in_folder, cell)) for cell in cells]:
            try:
                yield cell, future.result()
            except RuntimeError as error:
                row(cell.name, "**could not be set up**")
                print(f"{cell.name}: {error}", file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)


def word(trial: Trial) -> str:
    """The outcome, and the MB by which the room was passed. A fault is in bold."""
    text = trial.outcome
    if trial.overshoot:
        text += f" +{megabytes(max(trial.overshoot, MB))}"
    return f"**{text}**" if trial.is_fault else text


def summarize(trials: list[Trial], limits: list[str]) -> None:
    groups = {"All": trials, "Added libraries": [t for t in trials if t.cell.says("added")]}
    columns = {
        f"{name}, {LIMITS[limit]}": [trial for trial in group if trial.limit == limit]
        for name, group in groups.items()
        if group
        for limit in limits
    }

    def count(title: str, test: Callable[[Trial], bool], kinds: tuple[bool, ...]) -> None:
        row(title, *(sum(fits(t.cell) in kinds and test(t) for t in c) for c in columns.values()))

    header("Trials", *columns)
    for title, kind, rows in (("Runaways", False, RUNAWAY_ROWS), ("Fitting", True, FITTING_ROWS)):
        count(f"**{title}**", lambda _: True, (kind,))
        for name, test in rows.items():
            count(name, test, (kind,))
    count("**Broken promises**", lambda trial: trial.broke_promise, (False, True))
    count("**Faults in all**", lambda trial: trial.is_fault, (False, True))
    if REAL in limits:
        killed = sum(trial.limit == REAL and trial.overshoot > 0 for trial in trials)
        print(f"\nTrials that passed a real limit, where the system would have killed: {killed}.")
        runaways = [trial for trial in trials if trial.limit == REAL and not fits(trial.cell)]
        kept = sum(trial.kept_variables for trial in runaways)
        print(f"Runaways that kept their variables under a real limit: {kept} of {len(runaways)}.")


def run_matrix(cells: list[CellFile], limits: list[str], sizes: list[str], jobs: int) -> bool:
    """Whether every trial went as it should."""

    def trials_of(cell: CellFile, folder: Path) -> list[Trial]:
        rooms = [room_for(cell, size) for size in sizes]
        return [run_trial(cell, folder, limit, room) for limit in limits for room in rooms]

    header("Cell", "Plain peak, MB", "Rooms, MB", "Within", *(f"Under {LIMITS[k]}" for k in limits))
    trials: list[Trial] = []
    for cell, found in for_each(cells, jobs, trials_of):
        trials += found
        row(
            cell.name,
            megabytes(plain_peak(cell)),
            " / ".join(megabytes(room_for(cell, size)) for size in sizes),
            cell.header.get("within", ""),
            *(" / ".join(word(t) for t in found if t.limit == limit) for limit in limits),
        )
    if trials:
        summarize(trials, limits)
    all_ran = len(trials) == len(cells) * len(limits) * len(sizes)
    return all_ran and not any(trial.is_fault for trial in trials)


def check_peaks(cells: list[CellFile], jobs: int) -> bool:
    """Whether every cell ends by itself, at about the peak that its header gives."""
    header("Cell", "Header, MB", "Measured, MB", "Outcome")
    right = 0
    for cell, (peak, error) in for_each(cells, jobs, run_plain):
        stated = plain_peak(cell)
        wrong = error or ("differs" if abs(peak - stated) > max(stated / 5, 50 * MB) else None)
        row(cell.name, megabytes(stated), megabytes(peak), f"**{wrong}**" if wrong else "ok")
        right += not wrong
    return right == len(cells)


def room_names(text: str) -> list[str]:
    if not set(names := text.split(",")) <= set(ROOMS):
        raise argparse.ArgumentTypeError(f"the rooms are {', '.join(ROOMS)}")
    return [name for name in ROOMS if name in names]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_pattern(parser)
    parser.add_argument("--jobs", type=int, default=1, help="how many cells to run at a time")
    parser.add_argument("--limit", choices=LIMITS, help="only this kind of limit")
    parser.add_argument("--rooms", type=room_names, help=f"some of {','.join(ROOMS)}")
    parser.add_argument("--quick", action="store_true", help="CI's slice, in the middle room")
    parser.add_argument("--plain", action="store_true", help="check the headers' peaks instead")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    cells = sorted(cell_files("matrix", options.pattern), key=lambda c: (c.says("added"), fits(c)))
    if options.quick and not (cells := [cell for cell in cells if cell.says("quick")]):
        parser.error(f"no cell of the quick slice matches {options.pattern!r}")
    # Every kernel would otherwise compile what it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if options.plain:
        return int(not check_peaks(cells, options.jobs))
    limits = [options.limit] if options.limit else list(LIMITS)
    sizes = options.rooms or (["middle"] if options.quick else list(ROOMS))
    return int(not run_matrix(cells, limits, sizes, options.jobs))


if __name__ == "__main__":
    sys.exit(main())
