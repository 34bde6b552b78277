"""Runaways survived and false stops: memguard beside no guard and fixed rlimits. Linux only.

    python benchmarks/runaways.py [PATTERN]

Each cell in benchmarks/runaways gets a fresh kernel and 600 MB of room; those named safe_* fit in
it. No memory really runs out: this process kills a kernel that outgrows its room, as the system
would, and that counts as a death.
"""

from __future__ import annotations

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from cell_files import CellFile, add_pattern, cell_files
from kernel import DIED, HUNG, KILLED, Kernel
from matrix_trials import DECLARE
from tables import header, row

ROOM = 600 * 10**6
PATIENCE = 30
# Set just before the cell, from what is reserved by then, so that the cell has all of its room.
RLIMIT = """
import resource
[_held] = [int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("{field}")]
resource.setrlimit(resource.{name}, (_held * 1024 + {room}, resource.RLIM_INFINITY))
"""
GUARDS = {
    "No guard": "",
    "Fixed `RLIMIT_AS`": RLIMIT.format(name="RLIMIT_AS", field="VmSize", room=ROOM),
    "Fixed `RLIMIT_DATA`": RLIMIT.format(name="RLIMIT_DATA", field="VmData", room=ROOM),
    "memguard": DECLARE.format(room=ROOM),
}
STOPPED, FINISHED, PARTIAL = "stopped", "finished", "went on with part of its data"
DEATHS = {KILLED: "killed", DIED: "crashed", HUNG: "hung"}


def is_safe(cell: CellFile) -> bool:
    return cell.name.startswith("safe_")


def set_up(cell: CellFile, folder: Path, guard: str, stack: ExitStack) -> Kernel:
    kernel = stack.enter_context(Kernel(folder))
    kernel.run("%load_ext memguard" * (guard == "memguard"))
    kernel.run(f"earlier_work = list(range(1000))\n{cell.setup}")
    return kernel


def outcome(cell: CellFile, kernel: Kernel, guard: str) -> str:
    code = cell.code
    if guard == "memguard":
        # A runaway gets no forecast, which would refuse most of them before they ran.
        code = f"%%memguard{' --force --rehearse 0' * (not is_safe(cell))}\n{code}"
    kernel.run(GUARDS[guard])
    _, error = kernel.watched(code, with_children=cell.has_workers, room=ROOM, seconds=PATIENCE)
    if death := DEATHS.get((error or "").partition(":")[0]):
        return death
    if kernel.watched("assert sum(earlier_work) == 499500", seconds=PATIENCE).error:
        return "unusable"
    if error:
        return STOPPED
    return FINISHED if is_safe(cell) else PARTIAL


def outcomes(cell: CellFile) -> list[str]:
    """The kernels are set up together, and then each has the machine to itself."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        cell.write_data(Path(name))
        stacks = [stack.enter_context(ExitStack()) for _ in GUARDS]
        with ThreadPoolExecutor(2) as pool:
            kernels = list(pool.map(lambda *args: set_up(cell, Path(name), *args), GUARDS, stacks))
        found = []
        for guard, kernel, own in zip(GUARDS, kernels, stacks, strict=True):
            with own:
                found.append(outcome(cell, kernel, guard))
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_pattern(parser)
    runaways, harmless = [], []
    header("Cell", *GUARDS)
    for cell in sorted(cell_files("runaways", parser.parse_args().pattern), key=is_safe):
        found = outcomes(cell)
        (harmless if is_safe(cell) else runaways).append(found)
        row(cell.name, *found)

    def counts(rows: list[list[str]], *among: str) -> list[int]:
        return [sum(found[k] in among for found in rows) for k in range(len(GUARDS))]

    header("In all", *GUARDS)
    row(f"Runaways survived, of {len(runaways)}", *counts(runaways, STOPPED, PARTIAL))
    row("Those that ended in no error", *counts(runaways, PARTIAL))
    stops = (len(harmless) - finished for finished in counts(harmless, FINISHED))
    row(f"False stops, of {len(harmless)} harmless cells", *stops)


if __name__ == "__main__":
    main()
