"""memguard beside `%%memit`, ipython-memory-usage and memray, in real kernels. Linux only.

    python benchmarks/peers.py [--rounds N] [load] [cost] [slowdown] [peaks]

Each tool has a kernel of its own, and they take turns in a new order each round.
"""

from __future__ import annotations

import argparse
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from kernel import Kernel
from tables import header, megabytes, row

MB, MIB = 10**6, 2**20


def last_report(kernel: Kernel, _printed: str, _folder: Path) -> float:
    # Not a cell, which `%memguard on` would report on in its turn.
    return int(kernel.evaluate("__import__('memguard').last_report().peak"))


def increment(_kernel: Kernel, printed: str, _folder: Path) -> float:
    return float(re.search(r"increment: (\S+) MiB", printed)[1]) * MIB


def used_and_peaked(_kernel: Kernel, printed: str, _folder: Path) -> float:
    return sum(map(float, re.search(r"used (\S+) MiB.*peaked (\S+) MiB", printed).groups())) * MIB


def flame_graph(_kernel: Kernel, _printed: str, folder: Path) -> float:
    page = max(folder.glob("memray-results/*/*.html"), key=lambda path: path.stat().st_mtime)
    number, unit = re.search(r"Peak memory usage: ([\d.]+) ?(\w+)", page.read_text()).groups()
    return float(number) * (1024 if "i" in unit else 1000) ** "BKMG".index(unit[0].upper())


class Tool(NamedTuple):
    load: str = ""
    magic: str = ""
    # What the magic needs to look at child processes.
    for_children: str = ""
    read_peak: Callable[[Kernel, str, Path], float] | None = None

    def cell(self, code: str, *, children: bool = False) -> str:
        return f"{self.magic} {self.for_children * children}\n{code}" if self.magic else code


PLAIN = "Plain"
TOOLS = {
    "`%%memguard`": Tool("%load_ext memguard", "%%memguard", "", last_report),
    "`%memguard on`": Tool("%load_ext memguard\n%memguard on", "", "", last_report),
    "`%%memit`": Tool("%load_ext memory_profiler", "%%memit", "-c", increment),
    "ipython-memory-usage": Tool(
        "%load_ext ipython_memory_usage\n%imu_start", "", "", used_and_peaked
    ),
    "memray": Tool("%load_ext memray", "%%memray_flamegraph", "--follow-fork", flame_graph),
}
SETUP = """
import multiprocessing, sqlite3, subprocess, sys, time
import numpy as np, pandas as pd, pyarrow as pa

values = np.random.default_rng(0).random(100_000)
frame = pd.DataFrame({"key": np.arange(2_000_000) % 1000, "value": np.arange(2_000_000.0)})
database = sqlite3.connect(":memory:")

def hold(size):
    block = np.ones(size, "u1")
    time.sleep(0.4)
"""
TRIVIAL = ("x = 1", "y = np.sqrt(x)")
WORK = {
    "A Python loop": "counts = {}\nfor n in range(2_000_000):\n    counts[n % 1000] = n",
    "Millions of small objects": "for _ in range(3):\n    len([str(n) for n in range(800_000)])",
    "A pandas group-by": "for _ in range(10):\n    frame.groupby('key')['value'].mean()",
}
# The memory that each really takes, and its code.
PEAKS = {
    "An array held for 0.4 s": (300 * MB, "hold(300_000_000)"),
    "An array made and dropped at once": (300 * MB, "len(np.ones(300_000_000, 'u1'))"),
    "A smaller one, for a few ms": (40 * MB, "len(np.ones(40_000_000, 'u1'))"),
    "A spike that holds the GIL": (300 * MB, "len(bytearray(b'x') * 300_000_000)"),
    "`malloc` in a C library": (
        100 * MB,
        "database.execute('select length(randomblob(100000000))').fetchall()",
    ),
    "An Arrow array": (
        320 * MB,
        "block = pa.repeat(1, 40_000_000)\ntime.sleep(0.2)\ndel block\n"
        "pa.default_memory_pool().release_unused()",
    ),
    "Zeros that are never written": (0, "block = np.zeros(10**8)\ntime.sleep(0.2)\ndel block"),
    "A child process": (
        300 * MB,
        "subprocess.run([sys.executable, '-S', '-c', "
        "'import time; block = bytes([1]) * 300_000_000; time.sleep(0.4)'])",
    ),
    "Two forked child processes": (
        300 * MB,
        "with multiprocessing.get_context('fork').Pool(2) as pool:\n"
        "    pool.map(hold, [150_000_000] * 2)",
    ),
}


def in_turns(names: list[str], rounds: int) -> Iterator[str]:
    for _ in range(rounds):
        yield from random.sample(names, len(names))


def timed(kernel: Kernel, code: str) -> float:
    began = time.perf_counter()
    kernel.run(code)
    return time.perf_counter() - began


class Bench:
    def __init__(self, folder: Path, rounds: int, stack: ExitStack) -> None:
        self.folder, self.rounds = folder, rounds
        self.tools = {PLAIN: Tool(), "Plain again": Tool(), **TOOLS}
        self.kernels = {name: stack.enter_context(Kernel(folder)) for name in self.tools}
        for name, kernel in self.kernels.items():
            kernel.run(self.tools[name].load)
            kernel.run(SETUP)

    def run(self, name: str, code: str) -> float:
        seconds = timed(self.kernels[name], self.tools[name].cell(code))
        # A sampler that outlives its cell is not to slow the next kernel.
        time.sleep(0.005)
        return seconds

    def load(self) -> None:
        found: dict[str, list[tuple[float, float, int]]] = {name: [] for name in TOOLS}
        for name in in_turns(list(TOOLS), max(self.rounds // 3, 1)):
            with Kernel(self.folder) as kernel:
                kernel.run("import math")
                idle, before = timed(kernel, "pass"), kernel.used(with_children=True)
                loading = timed(kernel, TOOLS[name].load) - idle
                first = timed(kernel, TOOLS[name].cell("y = math.sqrt(2)")) - idle
                found[name].append((loading, first, kernel.used(with_children=True) - before))
        medians = (map(statistics.median, zip(*runs, strict=True)) for runs in found.values())
        loading, first, memory = zip(*medians, strict=True)
        header("In a fresh kernel", *TOOLS)
        row("Loading, ms", *(f"{1000 * seconds:.0f}" for seconds in loading))
        row("The first cell, ms", *(f"{1000 * seconds:.0f}" for seconds in first))
        row("Memory taken by then, MB", *map(megabytes, memory))

    def cost(self) -> None:
        header("Added to a cell, ms", *list(self.tools)[1:])
        for code in TRIVIAL:
            found: dict[str, list[float]] = {name: [] for name in self.tools}
            for name in in_turns(list(self.tools), 2 * self.rounds + 1):
                found[name].append(self.run(name, code))
            plain, *others = map(statistics.median, found.values())
            row(f"`{code}`", *(f"{1000 * (seconds - plain):.1f}" for seconds in others))

    def slowdown(self) -> None:
        """The code is timed within the cell, and the whole wait from the client."""
        header("Time over plain time: the code (the whole wait)", *list(self.tools)[1:])
        for title, work in WORK.items():
            code = f"began = time.perf_counter()\n{work}\ntook = time.perf_counter() - began"
            found: dict[str, list[tuple[float, float]]] = {name: [] for name in self.tools}
            for name in in_turns(list(self.tools), self.rounds):
                wait = self.run(name, code)
                found[name].append((float(self.kernels[name].evaluate("took")), wait))
            (own, whole), *others = (
                tuple(map(statistics.median, zip(*runs, strict=True))) for runs in found.values()
            )
            row(f"{title}, {own:.2f} s", *(f"{a / own:.2f} ({b / whole:.2f})" for a, b in others))

    def peaks(self) -> None:
        header("Peak reported, MB: the worst of 3", "True", *TOOLS)
        for title, (true, code) in PEAKS.items():
            found: dict[str, list[float]] = {name: [] for name in TOOLS}
            for name in in_turns(list(TOOLS), 3):
                tool, kernel = TOOLS[name], self.kernels[name]
                printed = kernel.run(tool.cell(code, children="child" in title))
                found[name].append(tool.read_peak(kernel, printed, self.folder))
            worst = (max(peaks, key=lambda peak: abs(peak - true)) for peaks in found.values())
            row(title, megabytes(true), *map(megabytes, worst))


def main() -> None:
    parts = ("load", "cost", "slowdown", "peaks")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        bench = Bench(Path(folder), options.rounds, stack)
        for part in options.parts or parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
