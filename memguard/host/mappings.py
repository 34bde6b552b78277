"""Which of this process's addresses are backed by files, and so don't count as used."""

from __future__ import annotations

from memguard.host.proc import read

# These have a path too, but live in memory.
_IN_MEMORY = (b"/dev/", b"/memfd:", b"/SYSV", b"/run/shm/")


def mapped_files() -> list[tuple[int, int]] | None:
    """The start and end of each mapping of a file, in order. None where the system doesn't tell."""
    ranges = []
    for line in read("/proc/self/maps").splitlines():
        place, _, path = line.partition(b" /")
        if path and not (b"/" + path).startswith(_IN_MEMORY):
            start, _, end = place.partition(b" ")[0].partition(b"-")
            ranges.append((int(start, 16), int(end, 16)))
    return ranges or None
