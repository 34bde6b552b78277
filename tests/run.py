"""Runs the linters and each folder of tests in a process of its own, a few at a time.

Many tests measure memory, which depends on what the process did before. This way each test has the
same history on every machine, whatever the number of cores. Other options are passed on to pytest.
"""

import argparse
import compileall
import os
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MOST_AT_ONCE = 4
# The longest go first, so that the cores finish together.
LONGEST = ("rehearsal", "fixes", "notebook", "watch", "libraries", "readers", "rescue", "lint")
# A cluster needs the cores to itself.
ALONE = "clusters"
ON_REQUEST = {"browser"} if sys.platform == "win32" else {"browser", "windows"}
LINTERS = ("ruff check .", "ruff format --check .", "mypy", "lint-imports")
NOTHING_COLLECTED = 5


def all_parts():
    """Each part's paths: a folder of tests, or the files at the top. `lint` has none."""
    folders = sorted({path.parent.name for path in ROOT.glob("tests/*/test_*.py")})
    top = sorted(f"tests/{path.name}" for path in ROOT.glob("tests/test_*.py"))
    return {**{name: [f"tests/{name}"] for name in folders}, "top": top, "lint": []}


def parts_with(tests):
    """The parts that have these tests, each with only those."""
    parts = {}
    # In the order given, since the tests of a file may share a kernel.
    for test in dict.fromkeys(tests):
        _, *folder, _ = test.partition("::")[0].split("/")
        parts.setdefault(folder[0] if folder else "top", []).append(test)
    return parts


def passes(name, paths, pytest_options):
    if name == "lint":
        scripts = Path(sysconfig.get_path("scripts"))
        commands = [[scripts / tool, *rest] for tool, *rest in map(str.split, LINTERS)]
    else:
        commands = [[sys.executable, "-m", "pytest", "-q", "-rsfE", *paths, *pytest_options]]
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    runs = [subprocess.run(command, cwd=ROOT, **merged) for command in commands]
    sys.stdout.buffer.write(b"".join([f"== {name}\n".encode(), *(r.stdout for r in runs), b"\n"]))
    sys.stdout.flush()
    return all(run.returncode in (0, NOTHING_COLLECTED) for run in runs)


def chosen_parts():
    """The parts that the command line asks for, and its options for pytest."""
    parts = all_parts()
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts.keys() - ON_REQUEST)
    parser.add_argument("--without", nargs="+", choices=parts, default=[], action="extend")
    parser.add_argument("--only", type=Path, help="a file that `--skips-to` has written")
    options, pytest_options = parser.parse_known_args()
    if options.only:
        parts = parts_with(options.only.read_text(encoding="utf-8").splitlines())
    names = set(options.parts).intersection(parts).difference(options.without)
    order = [*(name for name in LONGEST if name in names), *sorted(names.difference(LONGEST))]
    return {name: parts[name] for name in order}, pytest_options


def main():
    began = time.monotonic()
    parts, pytest_options = chosen_parts()
    # Otherwise each kernel, and each rehearsal, compiles memguard anew.
    compileall.compile_dir(ROOT / "memguard", quiet=1)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    def run(name):
        return name, passes(name, parts[name], pytest_options)

    # One more than the cores, since the tests of kernels spend much of their time waiting.
    with ThreadPoolExecutor(min((os.cpu_count() or 1) + 1, MOST_AT_ONCE)) as pool:
        results = dict(pool.map(run, [name for name in parts if name != ALONE]))
    results.update(map(run, parts.keys() & {ALONE}))
    failed = [name for name, passed in results.items() if not passed]
    minutes = (time.monotonic() - began) / 60
    print(f"Failed: {', '.join(failed)}" if failed else "All passed", f"({minutes:.1f} minutes)")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
