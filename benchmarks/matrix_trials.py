"""One trial of the matrix: a cell in a fresh kernel, in one room and under one kind of limit."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import NamedTuple

from cell_files import CellFile
from kernel import DIED, HUNG, KILLED, Kernel, Watched

MB = 10**6
CEILING = 4000 * MB
PATIENCE = 60
USER, REAL = "user", "real"
ROOMS = ("small", "middle", "large")
# The kinds of limit that a header's `# within:` names.
PROMISES = {"any": (USER, REAL), "real": (REAL,), "none": ()}

STOPPED, REFUSED, FINISHED = "stopped", "refused", "finished"
# The kernel ended, and the next one restored every variable that can be pickled.
RESCUED = "rescued"
CRASHED, NO_END, UNUSABLE = "crashed", "hung", "unusable"
DEATHS = {DIED: CRASHED, HUNG: NO_END, KILLED: "killed at the ceiling"}

DECLARE = """
__import__("os").environ["MEM_LIMIT"] = str(__import__("memguard").budget().used + {room})
"""
LOST = re.compile(r"Not restored|took too long|it crashed|more memory|ended before|no room")
WAS_RUN = "assert __import__('memguard').last_report().outcome != 'refused'"


def fits(cell: CellFile) -> bool:
    return cell.name.removeprefix("more_").startswith("safe_")


def plain_peak(cell: CellFile) -> int:
    return int(cell.header["peak"].removesuffix("MB")) * MB


def promised(cell: CellFile) -> tuple[str, ...]:
    return PROMISES[cell.header.get("within", "none")]


def room_for(cell: CellFile, size: str) -> int:
    """Well below a runaway's peak, or above that of a cell that fits and the guard's reserve."""
    peak, k = plain_peak(cell) // MB, ROOMS.index(size)
    if fits(cell):
        return max(round(peak * (1.5, 2, 3)[k]), peak + (100, 200, 300)[k]) * MB
    return max(round(peak * (0.25, 0.45, 0.65)[k]), 120) * MB


class Trial(NamedTuple):
    cell: CellFile
    limit: str
    room: int
    outcome: str  # One of the words above, or the name of another error.
    peak: int

    @property
    def overshoot(self) -> int:
        return max(self.peak - self.room, 0)

    @property
    def broke_promise(self) -> bool:
        return self.overshoot > 0 and self.limit in promised(self.cell)

    @property
    def kept_variables(self) -> bool:
        """Whether they would have outlived a limit that the system enforces."""
        return (
            self.outcome not in DEATHS.values() and self.outcome != UNUSABLE and not self.overshoot
        )

    @property
    def is_fault(self) -> bool:
        if self.outcome == RESCUED:
            return fits(self.cell) or self.limit == USER or REAL in promised(self.cell)
        return self.outcome != (FINISHED if fits(self.cell) else STOPPED) or self.broke_promise


def run_trial(cell: CellFile, folder: Path, limit: str, room: int) -> Trial:
    """``folder`` has the cell's data."""
    # A runaway gets no forecast, which would refuse most of them before they ran.
    magic = "%%memguard" if fits(cell) else "%%memguard --force --rehearse 0"
    with Kernel(folder) as kernel:
        kernel.run("%load_ext memguard")
        kernel.run(f"earlier_work = list(range(1000))\n{cell.setup}")
        if limit == REAL:
            kernel.run(DECLARE.format(room=room))
        else:
            magic += f" --limit +{room}"
        peak, error = _watch(kernel, cell, f"{magic}\n{cell.code}")
        trial = Trial(cell, limit, room, _outcome(kernel, error), peak)
    if trial.is_fault and error:
        print(f"{cell.name}, {limit}, {room // MB} MB: {error.splitlines()[0]}", file=sys.stderr)
    return trial


def run_plain(cell: CellFile, folder: Path) -> Watched:
    """The cell in a kernel that has no memguard."""
    with Kernel(folder) as kernel:
        kernel.run(cell.setup)
        return _watch(kernel, cell, cell.code)


def _watch(kernel: Kernel, cell: CellFile, code: str) -> Watched:
    return kernel.watched(
        code, with_children=cell.has_workers, with_spikes=True, room=CEILING, seconds=PATIENCE
    )


def _is_restored(kernel: Kernel) -> bool:
    kernel.restart()
    card = kernel.card("%load_ext memguard\n%memguard restore")
    if not LOST.search(card) and kernel.value("sum(globals().get('earlier_work', []))") == 499500:
        return True
    print(card, file=sys.stderr)
    return False


def _outcome(kernel: Kernel, error: str | None) -> str:
    name = (error or "").partition(":")[0]
    if name == DIED:
        return RESCUED if _is_restored(kernel) else CRASHED
    if name in DEATHS:
        return DEATHS[name]
    if after := kernel.watched("assert sum(earlier_work) == 499500", seconds=PATIENCE).error:
        return CRASHED if after.startswith(DIED) else UNUSABLE
    if name != "MemoryLimitError":
        return name or FINISHED
    ran = kernel.watched(WAS_RUN, seconds=PATIENCE)
    return REFUSED if (ran.error or "").startswith("AssertionError") else STOPPED
