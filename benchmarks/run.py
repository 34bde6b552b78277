"""Run every benchmark in turn, and save what each prints in benchmarks/results. Linux only.

    python benchmarks/run.py [SECTION ...]

A section that fails, or lacks a library, doesn't stop the others, but the exit status is then 1.
"""

from __future__ import annotations

import argparse
import os
import platform
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path

import psutil

FOLDER = Path(__file__).resolve().parent
RESULTS = FOLDER / "results"
# Each is a script and its arguments. Those that time things come first, and memory alone last.
SECTIONS = {
    "peers": ["peers.py"],
    "whole_notebooks": ["whole_notebooks.py"],
    "always_on": ["always_on.py"],
    "portable": ["portable.py"],
    "guard": ["guard.py"],
    "readers": ["readers.py"],
    "spilling": ["spilling.py"],
    "rescue": ["rescue.py"],
    "forecasts": ["forecasts.py", "--plot", str(RESULTS / "forecasts.png")],
    "runaways": ["runaways.py"],
    "matrix": ["matrix.py", "--jobs", "2"],
    "trend": ["trend.py"],
    "variables": ["variables.py"],
    "shrink": ["shrink.py"],
    "main_job": ["main_job.py"],
    "ray_batches": ["ray_batches.py"],
    "forecasts_late": ["forecasts.py", "--late", "--every", "6", "--brief"],
    "loads": ["loads.py"],
    "maps": ["maps.py"],
    "training": ["training.py"],
    "ray_stages": ["ray_stages.py"],
    "handoff": ["handoff.py"],
}
LIBRARIES = """jupyter-memguard ipython ipykernel numpy pandas pyarrow polars duckdb ray dask
memory-profiler ipython-memory-usage memray"""
PATIENCE = 30 * 60


def machine() -> str:
    def version(name: str) -> str:
        try:
            return f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            return f"no {name}"

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{date.today()}: {len(os.sched_getaffinity(0))} cores of "
        f"{processor[1] if processor else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux {platform.release()}, "
        f"Python {platform.python_version()}.\n{', '.join(map(version, LIBRARIES.split()))}."
    )


def run_section(name: str) -> tuple[str, float]:
    """The outcome and the seconds. Its stderr is shown but not saved."""
    script, *arguments = SECTIONS[name]
    # Load times are those of an installed package, which has its bytecode.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    began = time.monotonic()
    with (
        (RESULTS / f"{name}.md").open("w", buffering=1) as saved,
        subprocess.Popen(
            [sys.executable, "-u", FOLDER / script, *arguments],
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            start_new_session=True,
        ) as process,
    ):

        def relay() -> None:
            for line in process.stdout:
                print(line, end="", flush=True)
                if not line.startswith("\x1b"):  # Ray prints its warnings there, in colour.
                    saved.write(line)

        print(f"\n## {name}\n", flush=True)
        saved.write(f"## {name}\n\n{machine()}\nLoad at the start: {os.getloadavg()[0]:.1f}.\n\n")
        relaying = threading.Thread(target=relay)
        relaying.start()
        try:
            status = process.wait(PATIENCE)
            outcome = f"FAILED with status {status}" if status else "ok"
        except subprocess.TimeoutExpired:
            outcome = f"FAILED to end in {PATIENCE // 60} minutes"
        finally:
            end(process)
            relaying.join()
        seconds = time.monotonic() - began
        saved.write(f"\n{outcome}, {seconds:.0f} s\n")
    return outcome, seconds


def end(process: subprocess.Popen[str]) -> None:
    """Interrupt a script that still runs, so that it closes its kernels. Kill what it leaves."""
    with suppress(subprocess.TimeoutExpired):
        process.send_signal(signal.SIGINT)
        process.wait(10)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    chosen = parser.parse_args().sections or list(SECTIONS)
    if unknown := [name for name in chosen if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]!r}; there are {', '.join(SECTIONS)}")
    RESULTS.mkdir(exist_ok=True)
    print(machine())
    ended = {name: run_section(name) for name in chosen}
    print("\n| Section | Outcome | Seconds |\n|---|---|---|")
    for name, (outcome, seconds) in ended.items():
        print(f"| {name} | {outcome} | {seconds:.0f} |")
    print(f"\nSaved in {RESULTS}")
    return int(any(outcome != "ok" for outcome, _ in ended.values()))


if __name__ == "__main__":
    sys.exit(main())
