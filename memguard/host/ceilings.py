"""The limits that Linux enforces: RAM and cgroups. The watcher imports this: standard library only.

``root`` stands for ``/``, so that tests can supply a file tree.
"""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from memguard.host.proc import field, read

RAM = "this machine's RAM"

# Version 1 writes "no limit" as a number close to 2^63.
_UNLIMITED = 2**60


class Ceiling(NamedTuple):
    """A limit, and how much of it nobody holds."""

    total: int
    free: int
    source: str


class _CgroupVersion(NamedTuple):
    """The names of the memory files and statistics in one version of cgroups."""

    limit: str
    usage: str
    reclaimable: tuple[bytes, ...]


# The file lists leave out shared memory, which can't be reclaimed.
_V1 = _CgroupVersion(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    (b"total_inactive_file ", b"total_active_file "),
)
_V2 = _CgroupVersion(
    "memory.max", "memory.current", (b"inactive_file ", b"active_file ", b"slab_reclaimable ")
)


class Cgroup(NamedTuple):
    """One cgroup's folder, from which its limit and usage are read afresh."""

    folder: str
    version: _CgroupVersion
    source: str
    # Whether this is the last one that can be seen from here.
    outermost: bool = True

    def limit(self) -> int | None:
        text = read(f"{self.folder}/{self.version.limit}").strip()
        limit = int(text) if text.isdigit() else _UNLIMITED
        if self.version is _V1 and self.outermost:
            # This also covers ancestors that are hidden from the container.
            stat = read(f"{self.folder}/memory.stat")
            limit = min(limit, field(stat, b"hierarchical_memory_limit ") or _UNLIMITED)
        return limit if limit < _UNLIMITED else None

    def ceiling(self) -> Ceiling | None:
        limit = self.limit()
        if limit is None:
            return None
        usage = read(f"{self.folder}/{self.version.usage}").strip()
        stat = read(f"{self.folder}/memory.stat")
        reclaimable = sum(field(stat, name) or 0 for name in self.version.reclaimable)
        held = max(0, (int(usage) if usage.isdigit() else 0) - reclaimable)
        return Ceiling(limit, max(0, limit - held), self.source)

    def free_swap(self) -> int:
        def room(limit: str, usage: str) -> int:
            most, used = (read(f"{self.folder}/{name}").strip() for name in (limit, usage))
            return int(most) - int(used) if most.isdigit() and used.isdigit() else _UNLIMITED

        if self.version is _V2:
            return max(0, room("memory.swap.max", "memory.swap.current"))
        # Version 1 limits RAM and swap together.
        both = room("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")
        return both if both == _UNLIMITED else max(0, both - room(_V1.limit, _V1.usage))


def free_swap(cgroups: list[Cgroup], root: str = "") -> int:
    """How much more this process could be swapped out. A container is often allowed no swap."""
    free = (field(read(f"{root}/proc/meminfo"), b"SwapFree:") or 0) * 1024
    return min([free, *(cgroup.free_swap() for cgroup in cgroups)]) if free else 0


def ram(root: str = "") -> Ceiling | None:
    text = read(f"{root}/proc/meminfo")
    total, available = field(text, b"MemTotal:"), field(text, b"MemAvailable:")
    if total is None or available is None:
        return None
    return Ceiling(total * 1024, min(total * 1024, available * 1024 + _zfs_cache(root)), RAM)


def _zfs_cache(root: str) -> int:
    """What ZFS gives back on demand. Unlike other caches, it isn't in ``MemAvailable``."""
    rows = map(bytes.split, read(f"{root}/proc/spl/kstat/zfs/arcstats").splitlines())
    sizes = {row[0]: int(row[2]) for row in rows if len(row) == 3 and row[2].isdigit()}
    return max(0, sizes.get(b"size", 0) - sizes.get(b"c_min", 0))


def read_all(cgroups: list[Cgroup], root: str = "") -> list[Ceiling]:
    found = [*(cgroup.ceiling() for cgroup in cgroups), ram(root)]
    return [ceiling for ceiling in found if ceiling]


def limited_cgroups(root: str = "") -> list[Cgroup]:
    """The cgroups around this process that have a memory limit, innermost first."""
    around = _cgroups(read(f"{root}/proc/self/cgroup"), root)
    return [cgroup for cgroup in around if cgroup.limit() is not None]


@functools.lru_cache(maxsize=1)
def _cgroups(membership: bytes, root: str) -> list[Cgroup]:
    """The memory cgroups around a process, innermost first.

    They are cached: limits may change at any time, but where the cgroups are mounted doesn't.
    """
    found = []
    for line in os.fsdecode(membership).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "memory" in controllers.split(","):
            version = _V1 if controllers else _V2
            source = "SLURM" if "slurm" in path else "the container"
            folders = _folders(path, version, root)
            found += [Cgroup(root + f, version, source, f == folders[-1]) for f in folders]
    return found


def _folders(path: str, version: _CgroupVersion, root: str) -> list[str]:
    mounts = _mounts(version, root)
    folders: list[str] = []
    for top, mount_point in mounts:
        prefix = top.rstrip("/") + "/"
        parts = [part for part in path[len(prefix) :].split("/") if part]
        if (path + "/").startswith(prefix) and ".." not in parts:
            folders += ["/".join([mount_point, *parts[:n]]) for n in range(len(parts), -1, -1)]
    # Seen from another cgroup namespace the paths don't line up, but the mounts are its own.
    return list(dict.fromkeys(folders or [mount_point for _, mount_point in mounts]))


def _mounts(version: _CgroupVersion, root: str) -> list[tuple[str, str]]:
    """For each mount of the memory hierarchy, the cgroup at its top and where it is mounted."""
    mounts = []
    for line in os.fsdecode(read(f"{root}/proc/self/mountinfo")).splitlines():
        place, _, kind = (part.split() for part in line.partition(" - "))
        if len(place) < 5 or not kind:
            continue
        is_v1 = kind[0] == "cgroup" and "memory" in kind[-1].split(",")
        if is_v1 if version is _V1 else kind[0] == "cgroup2":
            mounts.append((_unescape(place[3]), _unescape(place[4])))
    return mounts


def _unescape(path: str) -> str:
    return path.replace("\\040", " ").replace("\\134", "\\")
