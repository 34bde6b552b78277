"""The `.cell` files that the benchmarks run.

A file has three sections: `data` writes its files, `setup` is the notebook so far, and `cell` is
what is measured. Above them are header lines, `# name: value`. Under `# workers: yes`, its memory
counts child processes too.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class CellFile(NamedTuple):
    name: str
    data: str
    setup: str
    code: str
    header: dict[str, str]

    @property
    def has_workers(self) -> bool:
        return self.says("workers")

    def says(self, name: str) -> bool:
        return self.header.get(name) == "yes"

    def write_data(self, folder: Path) -> None:
        if self.data.strip():
            written = subprocess.run(
                [sys.executable, "-c", self.data], cwd=folder, capture_output=True, text=True
            )
            if written.returncode:
                raise RuntimeError(written.stderr)


def add_pattern(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")


def cell_files(folder: str, pattern: str) -> list[CellFile]:
    found = []
    for path in sorted((Path(__file__).parent / folder).glob("*.cell")):
        header, data, setup, code = re.split(r"(?m)^# %% \w+\n", path.read_text())
        if re.search(pattern, path.stem):
            lines = dict(re.findall(r"(?m)^# (\w+): *(.*?) *$", header))
            found.append(CellFile(path.stem, data, setup, code, lines))
    if not found:
        raise SystemExit(f"No name in benchmarks/{folder} matches {pattern!r}.")
    return found
