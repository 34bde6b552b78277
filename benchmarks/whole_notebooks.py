"""What `%memguard on` adds to whole notebooks, with the machine's limit and with 1 GB of room.

    python benchmarks/whole_notebooks.py [NOTEBOOK...] [--rounds N] [--slowest N]

A notebook is an `.ipynb` file, or a `.cells` file, in which `# %%` begins a cell and the lines
above the first write the data. Each way of running it has a fresh kernel in each round. The kernels
take each cell in turn, in an order that rotates, and a cell's time is its least over the rounds.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import nbformat
import numpy as np
from kernel import Kernel
from tables import header, row

OWN = Path(__file__).with_suffix("")
ON = "%load_ext memguard\n%memguard on"
# A kernel takes about 50 MB before its first cell.
ROOM = {"MEM_LIMIT": str(1050 * 10**6)}
# Each way's first cell and environment.
WAYS = {
    "Plain": ("pass", {}),
    "Plain again": ("pass", {}),
    "On": (ON, {}),
    "On, 1 GB of room": (ON, ROOM),
}


def cells_of(path: Path, scratch: Path) -> tuple[list[str], Path]:
    """A notebook's cells, and the folder that they run in."""
    if path.suffix == ".ipynb":
        cells = nbformat.read(path, as_version=4).cells
        return [c.source for c in cells if c.cell_type == "code" and c.source.strip()], path.parent
    data, *cells = path.read_text().split("# %%\n")
    subprocess.run([sys.executable, "-c", data], cwd=scratch, check=True)
    return [cell.rstrip() for cell in cells], scratch


def one_round(cells: list[str], folder: Path, turn: int) -> np.ndarray:
    """Seconds by way and by cell. The first cell is the way's own."""
    seconds = np.zeros((len(WAYS), len(cells) + 1))
    with ExitStack() as stack:
        kernels = []
        for _, environment in WAYS.values():
            with mock.patch.dict(os.environ, environment):
                kernels.append(stack.enter_context(Kernel(folder)))
        for number, cell in enumerate([None, *cells]):
            errors = set()
            for way in np.roll(range(len(WAYS)), number + turn):
                code, began = cell or [*WAYS.values()][way][0], time.perf_counter()
                error = kernels[way].execute(code, lambda _: None)
                seconds[way, number] = time.perf_counter() - began
                errors.add(error and error.partition(":")[0])
            if len(errors) > 1:
                raise SystemExit(f"This cell ended in different ways, {errors}:\n{cell}")
    return seconds


def print_row(name: str, seconds: np.ndarray) -> None:
    plain = seconds[0]
    figures = []
    for times in seconds[1:]:
        median, tail, most = np.percentile((times - plain) * 1000, [50, 95, 100])
        figures.append(f"{times.sum() / plain.sum():.2f} / {median:.1f} / {tail:.0f} / {most:.0f}")
    row(name, len(plain), f"{plain.sum():.1f}", *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(OWN.glob("*.cells")))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--slowest", type=int, default=0, help="lists the most slowed cells")
    options = parser.parse_args()
    print("Time over plain time / ms added to the median cell / to one in twenty / at most.")
    header("Notebook", "Cells", "Plain s", *[*WAYS][1:])
    times, loads, texts = [], [], []
    for path in options.notebooks:
        with tempfile.TemporaryDirectory() as scratch:
            cells, folder = cells_of(path, Path(scratch))
            rounds = [one_round(cells, folder, turn) for turn in range(options.rounds)]
        least = np.min(rounds, axis=0)
        loads.append(least[2, 0] - least[0, 0])
        times.append(least[:, 1:])
        texts += cells
        print_row(path.stem, times[-1])
    print_row("**All**", seconds := np.hstack(times))
    with_loads = (seconds[2].sum() + sum(loads)) / seconds[0].sum()
    print(
        f"\nLoading memguard and the mode takes {np.median(loads) * 1000:.0f} ms more, once"
        f' in each notebook. With that, the column "On" comes to {with_loads:.2f}.'
    )
    added = (seconds[2:] - seconds[:2].min(axis=0)) * 1000
    for cell in np.argsort(-added.max(axis=0))[: options.slowest]:
        print(f"{seconds[0, cell]:.3f} s, plus {added[:, cell].round()} ms: {texts[cell][:150]!r}")


if __name__ == "__main__":
    main()
