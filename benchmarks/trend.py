"""How soon and how well a leak is foretold, and whether harmless cells are left alone. Linux only.

    python benchmarks/trend.py

Each cell runs under `%%memguard` in a kernel of its own, and the warning is read off its gauge. The
leaks run until the guard stops them, which is the true time. The cells mostly sleep, so all run
at once. It takes about three minutes and needs `datasets`.
"""

from __future__ import annotations

import re
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from kernel import Kernel
from tables import header, row

# A leak of 3 MB a second is stopped after about two minutes.
HEADER = "%%memguard --limit +432MB --force --rehearse 0\n"
WARNING = re.compile(r"Warning\.</b> [^<]* in ([\d.]+) (second|minute|hour)s?\.")
APART = 2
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
    # When the first warning came, and the seconds that it said were left.
    warning: tuple[float, float] | None


def observe(cell: str, all_set_up: threading.Barrier) -> Outcome:
    warnings = []

    def read_gauge(content: dict[str, Any]) -> None:
        if found := WARNING.search(str(content)):
            warnings.append((time.monotonic() - began, float(found[1]) * UNITS[found[2]]))

    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.run(SETUP + DATASET * ("rows." in cell))
        # In turn, since cells that all fill memory at once would slow each other.
        time.sleep(all_set_up.wait() * APART)
        began = time.monotonic()
        error = kernel.execute(HEADER + cell, read_gauge)
        if error and not error.startswith("MemoryLimitError"):
            raise RuntimeError(f"{error}\n{cell}")
        return Outcome(time.monotonic() - began, bool(error), min(warnings, default=None))


def main() -> None:
    cells = LEAKS | HARMLESS
    all_set_up = threading.Barrier(len(cells), timeout=300)
    with ThreadPoolExecutor(len(cells)) as pool:
        running = {name: pool.submit(observe, cell, all_set_up) for name, cell in cells.items()}
    outcomes = {name: future.result() for name, future in running.items()}
    header("A steady leak", "Stopped after", "Warned after", "Error of the time left")
    for name in LEAKS:
        seconds, stopped, warning = outcomes[name]
        said = ["never", ""]
        if warning:
            at, left = warning
            said = [f"{at:.1f} s", f"{left / (seconds - at) - 1:+.0%}"]
        row(name, f"{seconds:.0f} s" if stopped else "never", *said)
    alarms = [
        f"{name} ({'stopped' if outcome.stopped else f'at {outcome.warning[0]:.0f} s'})"
        for name, outcome in outcomes.items()
        if name in HARMLESS and (outcome.stopped or outcome.warning)
    ]
    print(f"\nOf {len(HARMLESS)} harmless long cells, these had a warning or a stop: ", end="")
    print(f"{'; '.join(alarms) or 'none'}.")


if __name__ == "__main__":
    main()
