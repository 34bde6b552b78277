"""The peak memory of one call in a fresh process, without the files that it maps. Linux only."""

from __future__ import annotations

import json
import mmap
import re
import select
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Pages of libraries that a call may map and unmap without spoiling the high-water mark.
_STRAY_PAGES = 5 * 10**6


def status() -> dict[str, int]:
    lines = Path("/proc/self/status").read_text()
    return {name: int(size) * 1024 for name, size in re.findall(r"(\w+):\s+(\d+) kB", lines)}


def used(now: dict[str, int]) -> int:
    return now.get("RssAnon", 0) + now.get("RssShmem", 0)


def measured(call: Callable[[], Any]) -> Any:
    """In the child: make the call, print its figures as a line of JSON, and give its result."""
    before = used(status())
    Path("/proc/self/clear_refs").write_text("5")
    started = time.perf_counter()
    result = call()
    seconds, after = time.perf_counter() - started, status()
    figures = {"seconds": seconds, "start": before, "kept": used(after) - before}
    figures |= {"high_water": after["VmHWM"] - after["RssFile"], "mapped": after["RssFile"]}
    print(json.dumps(figures), flush=True)
    return result


def figures_of(command: list[str], **options: Any) -> dict[str, Any]:
    """Run a child that prints lines of JSON, and merge them. After `measured`, adds "peak"."""
    polled = mapped = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        while not select.select([process.stdout], [], [], 0.004)[0]:
            pages = Path(f"/proc/{process.pid}/statm").read_text().split()
            resident, shared = (int(count) * mmap.PAGESIZE for count in pages[1:3])
            polled, mapped = max(polled, resident - shared), max(mapped, shared)
        figures = {k: v for line in process.stdout for k, v in json.loads(line).items()}
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    if "high_water" in figures:
        # The high-water mark misses no spike, but counts a file that was mapped for a while.
        exact = mapped < figures["mapped"] + _STRAY_PAGES
        highest = max(polled, figures["high_water"] * exact) - figures["start"]
        figures["peak"] = max(highest, figures["kept"])
    return figures
