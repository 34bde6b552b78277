"""How soon and how well a leak is foretold, and whether harmless cells are left alone. Linux only.

    python benchmarks/trend.py [leaks|harmless]

Each cell runs under `%%memguard` in a kernel of its own, and the warning is read off its gauge. The
leaks run until the guard stops them, which is the true time. The cells mostly sleep, so several run
at once; the whole takes about five minutes and needs `datasets`.
"""

from __future__ import annotations

import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from kernel import Kernel

# The guard stops a cell at 360 MB of this room, which a leak of 3 MB a second takes two minutes to.
HEADER = "%%memguard --limit +432MB --force --rehearse 0\n"
WARNING = re.compile(r"Warning\.</b> ([^<]* in ([\d.]+) (second|minute|hour)s?\.)")
UNITS = {"second": 1, "minute": 60, "hour": 3600}

SETUP = """
%load_ext memguard
import math, random, time
from tqdm.auto import tqdm
held = []

def ticks(seconds, every=0.1):
    began = time.monotonic()
    for n in range(1, int(seconds / every) + 1):
        time.sleep(max(0, began + n * every - time.monotonic()))
        yield n * every

def hold(megabytes):
    while len(held) < megabytes * 5:
        held.append(b"x" * 200_000)
    del held[int(megabytes * 5):]

def leaky(row, size):
    held.append(b"x" * size)
    time.sleep(0.05)
    return row
"""
DATASET = """
import datasets
rows = datasets.Dataset.from_dict({"n": list(range(8000))})
"""

LEAKS = {
    "`Dataset.map`": "rows.select(range(4000)).map(leaky, fn_kwargs={'size': 150_000})",
    "`Dataset.map`, two workers": (
        "def leaky_worker(row):\n"
        "    import time\n"
        "    vars(time).setdefault('held', []).append(b'x' * 68_000)\n"
        "    time.sleep(0.05)\n"
        "    return row\n"
        # Otherwise a full collection in the workers copies 70 MB of shared pages, all at once.
        "__import__('gc').freeze()\n"
        "rows.map(leaky_worker, num_proc=2)"
    ),
    "a loop with no bar, in uneven steps": (
        "random.seed(0)\nfor _ in ticks(200): held.append(b'x' * random.randrange(600_000))"
    ),
}
HARMLESS = {
    "level": "for t in ticks(45): pass",
    "a warm-up, then a plateau": "for t in ticks(45): hold(40 * min(t, 6))",
    "a warm-up that tapers": "for t in ticks(45): hold(250 * (1 - math.exp(-t / 8)))",
    "a cache that fills": "for t in ticks(45): hold(40 * math.log1p(t))",
    "a quick sawtooth": "for t in ticks(45): hold(100 * (t % 1.5))",
    "a slow sawtooth": "for t in ticks(45): hold(30 * (t % 7))",
    "three loads": "for t in ticks(45): hold(80 * ((t > 2) + (t > 14) + (t > 30)))",
    "batches of random sizes": (
        "random.seed(0)\nfor t in ticks(45, every=1): hold(random.uniform(20, 200))"
    ),
    "a trickle": "for t in ticks(45): hold(0.2 * t)",
    "results that pile up but fit, with a bar": "for t in tqdm(ticks(45), total=450): hold(6 * t)",
}


class Outcome(NamedTuple):
    seconds: float
    stopped: bool
    # When the first warning came, its words, and the seconds that it said were left.
    warning: tuple[float, str, float] | None


def observe(cell: str) -> Outcome:
    warnings = []

    def read_gauge(message: dict[str, Any]) -> None:
        if found := WARNING.search(str(message["content"])):
            left = float(found[2]) * UNITS[found[3]]
            warnings.append((time.monotonic() - began, found[1], left))

    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.run(SETUP + DATASET * ("rows." in cell))
        began = time.monotonic()
        reply = kernel._client.execute_interactive(HEADER + cell, output_hook=read_gauge)["content"]
        if reply.get("ename") not in (None, "MemoryLimitError"):
            raise RuntimeError(f"{reply['ename']}: {reply['evalue']}\n{cell}")
        return Outcome(time.monotonic() - began, "ename" in reply, min(warnings, default=None))


def observe_all(cells: dict[str, str]) -> dict[str, Outcome]:
    with ThreadPoolExecutor(5) as pool:
        return dict(zip(cells, pool.map(observe, cells.values()), strict=True))


def leaks() -> None:
    print("| Leak | Stopped after | Warned after | Its estimate | Said |\n|---|---|---|---|---|")
    for name, (seconds, stopped, warning) in observe_all(LEAKS).items():
        row = ["never", "", ""]
        if warning:
            at, words, left = warning
            row = [f"{at:.1f} s ({at / seconds:.0%})", f"{left / (seconds - at) - 1:+.0%}", words]
        print(f"| {name} | {f'{seconds:.0f} s' if stopped else 'never'} | {' | '.join(row)} |")


def harmless() -> None:
    print("| Harmless cell | Ran for | Warning |\n|---|---|---|")
    for name, (seconds, stopped, warning) in observe_all(HARMLESS).items():
        said = warning[1] if warning else "none"
        print(f"| {name} | {seconds:.0f} s{', stopped' * stopped} | {said} |")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("leaks", "harmless"):
        {"leaks": leaks, "harmless": harmless}[part]()
        print()
