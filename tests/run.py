"""Runs each folder of tests in a process of its own, a few at a time.

    python tests/run.py [PYTEST OPTIONS]

Many tests measure memory, which depends on what the process did before. This way each test has the
same history on every machine, whatever the number of cores.
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).parent
MOST_AT_ONCE = 4
# The longest go first, so that the cores finish together.
LONGEST = ("rehearsal", "fixes", "notebook", "watch")
# A cluster needs the cores to itself.
ALONE = "clusters"
ALL_SKIPPED = 5


def passes(name):
    paths = sorted(TESTS.glob("test_*.py")) if name == "top level" else [TESTS / name]
    command = [sys.executable, "-m", "pytest", "-q", "-rsfE", *paths, *sys.argv[1:]]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"== {name}\n{done.stdout}", flush=True)
    return done.returncode in (0, ALL_SKIPPED)


def main():
    began = time.monotonic()
    others = {path.parent.name for path in TESTS.glob("*/test_*.py")} - {*LONGEST, ALONE}
    names = [*LONGEST, *sorted(others), "top level"]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_AT_ONCE)) as pool:
        results = dict(zip(names, pool.map(passes, names), strict=True))
    results[ALONE] = passes(ALONE)
    failed = [name for name, passed in results.items() if not passed]
    minutes = (time.monotonic() - began) / 60
    print(f"Failed: {', '.join(failed)}" if failed else "All passed", f"({minutes:.1f} minutes)")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
