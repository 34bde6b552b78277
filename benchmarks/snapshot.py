"""Records the forecasts of the cells in benchmarks/cells, to show what a change does to them.

    python benchmarks/snapshot.py FILE [--against FILE] [--data FOLDER] [PATTERN]

No cell is run. With ``--against`` it lists the forecasts that differ from an earlier snapshot by
more than noise, and exits with 1 if there are any. It also lists each rule that failed.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from cell_files import CellFile, add_pattern, cell_files
from kernel import Kernel
from tables import header, megabytes, row

NOISE = 0.1
LEAST_PEAK = 100 * 10**6
# Much more time than usual, so that a busy machine gives the same figures.
FORECAST = """
import logging as _logging, memguard as _memguard, os as _os
_failures = []
_log = _logging.getLogger("memguard.failures")
_log.setLevel("INFO")
_log.addFilter(lambda record: _failures.append(record.getMessage()))
_os.environ["MEMGUARD_REHEARSE"] = "5"
_forecast = _memguard.forecast({code!r})
"""


def snapshot_of(cell: CellFile, data: Path) -> dict[str, Any]:
    folder = data / cell.name
    if not folder.exists():
        (draft := data / f"{cell.name}.draft").mkdir(parents=True, exist_ok=True)
        cell.write_data(draft)
        draft.rename(folder)
    with Kernel(folder) as kernel:
        kernel.run("%load_ext memguard")
        kernel.run(cell.setup)
        kernel.run(FORECAST.format(code=cell.code))
        said, failures = kernel.value("[_forecast.to_dict(), _failures]")
    return {name: said[name] for name in ("peak", "low", "high", "verdict")} | {
        "failures": failures
    }


def differs(before: dict[str, Any], after: dict[str, Any]) -> bool:
    moved = any(
        abs(after[end] - before[end]) > NOISE * max(before[end], LEAST_PEAK)
        for end in ("peak", "low", "high")
    )
    return moved or (before["verdict"] == "unknown") != (after["verdict"] == "unknown")


def shown(said: dict[str, Any]) -> str:
    peak, low, high = (megabytes(said[end]) for end in ("peak", "low", "high"))
    return f"{peak} ({low}-{high}) {said['verdict']}"


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="where the snapshot goes, as JSON")
    add_pattern(parser)
    parser.add_argument("--against", type=Path, metavar="FILE", help="an earlier snapshot")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="keeps the cells' files")
    options = parser.parse_args()
    earlier = json.loads(options.against.read_text()) if options.against else {}
    taken, changed = {}, False
    header("Cell", "Before, MB", "After, MB")
    with tempfile.TemporaryDirectory() as scratch:
        for cell in cell_files("cells", options.pattern):
            said = taken[cell.name] = snapshot_of(cell, options.data or Path(scratch))
            options.file.write_text(json.dumps(taken, indent=1))
            if cell.name in earlier and differs(earlier[cell.name], said):
                changed = True
                row(cell.name, shown(earlier[cell.name]), shown(said))
    for name, said in taken.items():
        for failure in said["failures"]:
            print(f"\n{name}: {failure}")
    return changed


if __name__ == "__main__":
    raise SystemExit(main())
